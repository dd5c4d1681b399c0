// Devices, contexts, and the hooks of package cudatest.
#include "standin.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

// The globals are never destroyed, as other threads may still call the driver during exit().
extern "C" __attribute__((visibility("hidden"))) int __cxa_atexit(void (*)(void *), void *, void *) noexcept { return 0; }

std::mutex stateLock;
std::map<const void *, CUcontext> liveObjects;

static bool initialised;
static int gpuCount;
static std::map<CUdevice, CUctx_st> primaries;
static std::set<CUcontext> contexts;
static thread_local std::vector<CUcontext> contextStack;
static std::map<std::string, long> calls;
static std::map<std::string, CUresult> nextFailure;

CUcontext current() { return contextStack.empty() ? nullptr : contextStack.back(); }

bool owned(const void *handle) {
    auto found = liveObjects.find(handle);
    return found != liveObjects.end() && found->second == current();
}

CUresult admit(const char *name, bool needsContext) {
    calls[name]++;
    if (auto failure = nextFailure.extract(name)) return failure.mapped();
    REQUIRE(initialised, NOT_INITIALIZED);
    if (CUresult prohibited = checkCaptureMode(name)) return prohibited;
    if (!needsContext) return CUDA_SUCCESS;
    REQUIRE(current(), INVALID_CONTEXT);
    REQUIRE(current()->references > 0, CONTEXT_IS_DESTROYED);
    return current()->fault;
}

extern "C" long cudatestCalls(const char *name) {
    std::lock_guard lock(stateLock);
    return calls[name];
}

extern "C" void cudatestFailNext(const char *name, CUresult result) {
    std::lock_guard lock(stateLock);
    nextFailure[name] = result;
}

extern "C" long cudatestLive() {
    std::lock_guard lock(stateLock);
    long live = liveObjects.size() + liveRanges();
    for (CUcontext context : contexts) live += context->references;
    return live;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
#define NAME(e) {CUDA_ERROR_##e, "CUDA_ERROR_" #e}
    static const std::map<CUresult, const char *> names = {
        NAME(INVALID_VALUE), NAME(OUT_OF_MEMORY), NAME(NOT_INITIALIZED), NAME(NO_DEVICE), NAME(INVALID_DEVICE),
        NAME(INVALID_CONTEXT), NAME(INVALID_PTX), NAME(INVALID_HANDLE), NAME(NOT_FOUND), NAME(MISALIGNED_ADDRESS),
        NAME(CONTEXT_IS_DESTROYED), NAME(PEER_ACCESS_UNSUPPORTED), NAME(HOST_MEMORY_ALREADY_REGISTERED),
        NAME(HOST_MEMORY_NOT_REGISTERED), NAME(ILLEGAL_STATE), NAME(NOT_SUPPORTED), NAME(STREAM_CAPTURE_UNSUPPORTED),
        NAME(STREAM_CAPTURE_INVALIDATED), NAME(CAPTURED_EVENT)};
    *name = names.count(error) ? names.at(error) : nullptr;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult, const char **text) {
    *text = "refused by the stand-in for libcuda";
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    std::lock_guard lock(stateLock);
    REQUIRE(flags == 0, INVALID_VALUE);
    const char *count = getenv("GPUCOMM_TEST_GPUS");
    gpuCount = count ? atoi(count) : 2;
    REQUIRE(gpuCount > 0, NO_DEVICE);
    initialised = true;
    return CUDA_SUCCESS;
}

// A CUdevice differs from its ordinal here, so that mixing up the two fails.
constexpr CUdevice firstDevice = 100;

static bool exists(CUdevice device) { return firstDevice <= device && device < firstDevice + gpuCount; }

CUresult cuDeviceGetCount(int *count) {
    ANYWHERE;
    *count = gpuCount;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ANYWHERE;
    REQUIRE(exists(firstDevice + ordinal), INVALID_DEVICE);
    *device = firstDevice + ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    ANYWHERE;
    REQUIRE(exists(device), INVALID_DEVICE);
    snprintf(name, length, "Stand-in for libcuda");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    ANYWHERE;
    REQUIRE(exists(device), INVALID_DEVICE);
    memset(uuid, device, sizeof *uuid);
    return CUDA_SUCCESS;
}

bool supportsStreamMemOps() {
    static const bool supported = !getenv("GPUCOMM_TEST_NO_STREAM_MEM_OPS");
    return supported;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ANYWHERE;
    REQUIRE(exists(device), INVALID_DEVICE);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH: *value = maxPitch; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 1; break;
    case CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS: *value = supportsStreamMemOps(); break;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

static CUcontext retain(CUcontext context, CUdevice device) {
    context->device = device;
    context->references++;
    contexts.insert(context);
    return context;
}

static CUresult release(CUcontext context) {
    REQUIRE(contexts.count(context) && context->references > 0, INVALID_CONTEXT);
    if (--context->references == 0) {
        *context = {};
        for (CUcontext other : contexts) other->peers.erase(context);
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ANYWHERE;
    REQUIRE(exists(device), INVALID_DEVICE);
    *context = retain(&primaries[device], device);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    ANYWHERE;
    return release(&primaries[device]);
}

CUresult cuCtxCreate(CUcontext *context, unsigned, CUdevice device) {
    ANYWHERE;
    REQUIRE(exists(device), INVALID_DEVICE);
    contextStack.push_back(*context = retain(new CUctx_st, device));
    return CUDA_SUCCESS;
}

CUresult cuCtxDestroy(CUcontext context) {
    ANYWHERE;
    if (current() == context) contextStack.pop_back();
    return release(context);
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    ANYWHERE;
    *context = current();
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    ANYWHERE;
    REQUIRE(!context || contexts.count(context), INVALID_CONTEXT);
    if (current()) contextStack.pop_back();
    if (context) contextStack.push_back(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    ANYWHERE;
    REQUIRE(contexts.count(context), INVALID_CONTEXT);
    contextStack.push_back(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    ANYWHERE;
    REQUIRE(current(), INVALID_CONTEXT);
    *context = current();
    contextStack.pop_back();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    IN_CONTEXT;
    *device = current()->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
    IN_CONTEXT;
    return invalidateCaptures(nullptr); // in every capture mode
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags == 0, INVALID_VALUE);
    REQUIRE(contexts.count(peer) && peer != current(), INVALID_CONTEXT);
    REQUIRE(peer->device != current()->device, PEER_ACCESS_UNSUPPORTED);
    REQUIRE(current()->peers.insert(peer).second, PEER_ACCESS_ALREADY_ENABLED);
    return CUDA_SUCCESS;
}
