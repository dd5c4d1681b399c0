// A mock libnvidia-ml with 8 GPUs on two sockets. It is compiled against the real nvml.h, which
// supplies the signatures, struct layouts, constants and symbol versions. Tests override the macros.
#include <nvml.h>
#include <stdio.h>
#include <string.h>

#ifndef NVLINK_COUNT
#define NVLINK_COUNT 0
#endif
#ifndef REMOTE_TYPE // of every NVLink; NVML_NVLINK_DEVICE_TYPE_GPU connects GPU i to GPU i^1
#define REMOTE_TYPE NVML_NVLINK_DEVICE_TYPE_GPU
#endif
#ifndef INIT_STATUS
#define INIT_STATUS NVML_SUCCESS
#endif
#ifndef COUNT_STATUS
#define COUNT_STATUS NVML_SUCCESS
#endif
#ifndef HANDLE_STATUS // may depend on index
#define HANDLE_STATUS NVML_SUCCESS
#endif
#ifndef ATTRIBUTE_STATUS // the out-parameter is written even on failure
#define ATTRIBUTE_STATUS NVML_SUCCESS
#endif

enum { GPU_COUNT = 8 };
static char devices[GPU_COUNT];
static int reference_count;

static int get_index(nvmlDevice_t device) { return (char *)device - devices; }

int get_reference_count(void) { return reference_count; }

nvmlReturn_t nvmlInit(void) {
  reference_count += INIT_STATUS == NVML_SUCCESS;
  return INIT_STATUS;
}

nvmlReturn_t nvmlShutdown(void) {
  reference_count--;
  return NVML_SUCCESS;
}

const char *nvmlErrorString(nvmlReturn_t status) {
  switch (status) {
  case NVML_ERROR_DRIVER_NOT_LOADED: return "Driver Not Loaded";
  case NVML_ERROR_GPU_IS_LOST: return "GPU is lost";
  default: return "Unknown Error";
  }
}

static nvmlReturn_t write_string(char *text, unsigned length, unsigned min_length, const char *prefix, int number) {
  if (length < min_length) return NVML_ERROR_INSUFFICIENT_SIZE;
  memset(text, 0, length);
  snprintf(text, length, "%s%d", prefix, number);
  return ATTRIBUTE_STATUS;
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned length) {
  return write_string(version, length, NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE, "550.", 54);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned length) {
  return write_string(name, length, NVML_DEVICE_NAME_V2_BUFFER_SIZE, "Mock ", get_index(device));
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length) {
  return write_string(uuid, length, NVML_DEVICE_UUID_V2_BUFFER_SIZE, "GPU-", get_index(device));
}

nvmlReturn_t nvmlDeviceGetCount(unsigned *count) {
  *count = GPU_COUNT;
  return reference_count > 0 ? COUNT_STATUS : NVML_ERROR_UNINITIALIZED;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned index, nvmlDevice_t *device) {
  *device = (nvmlDevice_t)&devices[index];
  return HANDLE_STATUS;
}

static nvmlReturn_t write_pci_info(int index, nvmlPciInfo_t *pci) {
  *pci = (nvmlPciInfo_t){.domain = 1, .bus = 16 + index, .device = 2};
  return ATTRIBUTE_STATUS;
}

nvmlReturn_t nvmlDeviceGetPciInfo(nvmlDevice_t device, nvmlPciInfo_t *pci) { return write_pci_info(get_index(device), pci); }

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
  *memory = (nvmlMemory_t){.total = 40ULL << 30, .free = 39ULL << 30, .used = 1ULL << 30};
  return ATTRIBUTE_STATUS;
}

nvmlReturn_t nvmlDeviceGetCpuAffinity(nvmlDevice_t device, unsigned word_count, unsigned long *mask) {
  static const unsigned long sockets[2][2] = {{0xffff, 1 << 8}, {0xffffUL << 48, 3}};
  memset(mask, 0, word_count * sizeof *mask);
  memcpy(mask, sockets[get_index(device) / 4], sizeof sockets[0]);
  return ATTRIBUTE_STATUS;
}

nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t a, nvmlDevice_t b, nvmlGpuTopologyLevel_t *level) {
  static const nvmlGpuTopologyLevel_t levels[GPU_COUNT] = {
      [1] = NVML_TOPOLOGY_INTERNAL, NVML_TOPOLOGY_SINGLE, NVML_TOPOLOGY_MULTIPLE,    NVML_TOPOLOGY_HOSTBRIDGE,
      NVML_TOPOLOGY_NODE,           NVML_TOPOLOGY_SYSTEM, NVML_TOPOLOGY_SYSTEM + 10, // a level of a future driver
  };
  *level = levels[get_index(a) ^ get_index(b)];
  return ATTRIBUTE_STATUS;
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, nvmlEnableState_t *state) {
  if (link >= NVML_NVLINK_MAX_LINKS) return NVML_ERROR_INVALID_ARGUMENT;
  *state = (int)link < NVLINK_COUNT ? NVML_FEATURE_ENABLED : NVML_FEATURE_DISABLED;
  return ATTRIBUTE_STATUS;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo(nvmlDevice_t device, unsigned link, nvmlPciInfo_t *pci) {
  return write_pci_info(get_index(device) ^ 1, pci);
}

#ifndef OLD_DRIVER
nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned link, nvmlIntNvLinkDeviceType_t *type) {
  *type = REMOTE_TYPE;
  return ATTRIBUTE_STATUS;
}
#endif

_Static_assert(sizeof(nvmlPciInfo_t) == GO_PCI_INFO_BYTES, "pciInfo differs in size from nvmlPciInfo_t");
_Static_assert(sizeof(nvmlMemory_t) == GO_MEMORY_INFO_BYTES, "memoryInfo differs in size from nvmlMemory_t");
_Static_assert(NVML_NVLINK_MAX_LINKS <= GO_MAX_NVLINKS, "maxNVLinks is below NVML_NVLINK_MAX_LINKS");
