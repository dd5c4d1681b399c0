// A stand-in for libnccl, on top of the stand-in for libcuda. Every function is defined against the
// real nccl.h. It keeps NCCL's hazards: calls finish in the background, a GPU runs one kernel at a
// time, Min and Max drop NaN, and sums run in another order than the ranks'. Misuse ends the process.
#include <cuda.h>
#include <nccl.h>

#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <fcntl.h>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <sys/mman.h>
#include <thread>
#include <unistd.h>
#include <utility>
#include <vector>

#define MUST(condition) \
    if (!(condition)) fprintf(stderr, "stand-in for libnccl: %s: %s\n", __func__, #condition), _exit(70)

struct Hold;
extern "C" Hold *cudatestHold(CUstream);
extern "C" void cudatestLetGo(Hold *);

using Bytes = std::vector<char>;

// One direction between two ranks. The sender sets filled, and the receiver clears it.
struct Mailbox {
    std::atomic<size_t> filled;
    char data[64 << 10];
};

// It fills the ID to the last byte, so that passing only a part of one fails.
struct Meeting {
    long pid, fd, unused[13], mark;
};
static_assert(sizeof(Meeting) == sizeof(ncclUniqueId));
constexpr long meetingMark = 0x0123456789abcdef;

struct ncclComm {
    int rank, size;
    CUcontext context;
    std::mutex *gpu;
    Mailbox *boxes;
    std::thread worker;
    std::atomic<ncclResult_t> state{ncclSuccess};
    std::atomic<bool> aborted{false};
    bool finalized = false, freed = false;
    Hold *hold = nullptr;
};

// What tests can ask of the next launch, and count. The numbers are also in standin_test.go.
enum Fault { none, hangInLaunch, hangInKernel, networkError, refuse };
static std::atomic<int> nextFault, live, aborts, launches;
extern "C" void nccltestFailNext(int fault) { nextFault = fault; }
extern "C" int nccltestLive() { return live; }
extern "C" int nccltestAborts() { return aborts; }
extern "C" int nccltestLaunches() { return launches; }

static std::atomic<ncclComm_t> stalled;
extern "C" void nccltestLoseNetwork() { stalled.load()->state = ncclRemoteError; }

const char *ncclGetErrorString(ncclResult_t result) { return result == ncclRemoteError ? "network error" : "invalid usage"; }
const char *ncclGetLastError(ncclComm_t) { return "says the stand-in"; }

ncclResult_t ncclGetVersion(int *version) {
    const char *override = getenv("NCCLTEST_VERSION");
    return *version = override ? atoi(override) : NCCL_VERSION_CODE, ncclSuccess;
}

static CUcontext current() {
    CUcontext context = nullptr;
    cuCtxGetCurrent(&context);
    return context;
}

static std::mutex *currentGPU() {
    static std::mutex lock;
    static std::map<CUcontext, std::mutex> gpus;
    std::lock_guard guard(lock);
    return &gpus[current()];
}

static void inBackground(ncclComm_t comm, std::function<void()> work) {
    MUST(!comm->freed && comm->state == ncclSuccess && current() == comm->context);
    if (comm->worker.joinable()) comm->worker.join();
    comm->state = ncclInProgress;
    comm->worker = std::thread([=] {
        cuCtxSetCurrent(comm->context);
        work();
        auto expected = ncclInProgress;
        comm->state.compare_exchange_strong(expected, ncclSuccess);
    });
}

// Moves out[peer] to each peer, and fills in[peer].
static void exchange(ncclComm_t comm, const std::map<int, Bytes> &out, std::map<int, Bytes> &in) {
    std::map<int, size_t> sent, received;
    for (bool busy = true; busy && !comm->aborted; usleep(20)) {
        busy = false;
        for (auto &[peer, data] : out) {
            Mailbox &box = comm->boxes[comm->rank * comm->size + peer];
            if (size_t n = std::min(sizeof box.data, data.size() - sent[peer]); n && !box.filled) {
                memcpy(box.data, data.data() + sent[peer], n);
                box.filled = n;
                sent[peer] += n;
            }
            busy |= sent[peer] < data.size();
        }
        for (auto &[peer, data] : in) {
            Mailbox &box = comm->boxes[peer * comm->size + comm->rank];
            if (size_t n = box.filled; n && received[peer] < data.size()) {
                MUST(n == std::min(sizeof box.data, data.size() - received[peer]));
                memcpy(data.data() + received[peer], box.data, n);
                box.filled = 0;
                received[peer] += n;
            }
            busy |= received[peer] < data.size();
        }
    }
}

static void barrier(ncclComm_t comm) {
    std::map<int, Bytes> out, in;
    for (int peer = 0; peer < comm->size; peer++) out[peer] = in[peer] = Bytes(1);
    exchange(comm, out, in);
}

static bool isEnabled(const char *variable) { return getenv(variable) && atoi(getenv(variable)); }

// Two ranks may share a GPU only if their host IDs differ, or from 2.30 on if a variable allows it.
static void checkGPUSharing(ncclComm_t comm) {
    struct {
        CUuuid uuid;
        char host[256];
    } own{};
    CUdevice device;
    MUST(cuCtxGetDevice(&device) == CUDA_SUCCESS && cuDeviceGetUuid_v2(&own.uuid, device) == CUDA_SUCCESS);
    if (const char *id = getenv("NCCL_HOSTID")) snprintf(own.host, sizeof own.host, "%s", id);
    else gethostname(own.host, sizeof own.host);
    std::map<int, Bytes> out, in;
    for (int peer = 0; peer < comm->size; peer++) out[peer] = Bytes((char *)&own, (char *)(&own + 1)), in[peer] = Bytes(sizeof own);
    exchange(comm, out, in);
    int version;
    ncclGetVersion(&version);
    bool allowed = version >= NCCL_VERSION(2, 30, 0) && isEnabled("NCCL_MULTI_RANK_GPU_ENABLE");
    for (auto &[peer, theirs] : in) MUST(allowed || peer == comm->rank || theirs != out[peer]);
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    Meeting meeting{getpid(), memfd_create("nccltest", MFD_CLOEXEC), {}, meetingMark};
    memcpy(id, &meeting, sizeof meeting);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *result, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
    Meeting meeting;
    memcpy(&meeting, &id, sizeof meeting);
    MUST(meeting.mark == meetingMark && 0 <= rank && rank < size && current());
    MUST(config->size >= offsetof(ncclConfig_t, cgaClusterSize) && config->magic == NCCL_API_MAGIC && config->blocking == 0);
    MUST(!isEnabled("NCCL_COMM_BLOCKING"));
    int fd = open(("/proc/" + std::to_string(meeting.pid) + "/fd/" + std::to_string(meeting.fd)).c_str(), O_RDWR);
    size_t bytes = size * size * sizeof(Mailbox);
    if (fd < 0 || ftruncate(fd, bytes)) return ncclSystemError;
    ncclComm_t comm = *result = new ncclComm;
    comm->rank = rank, comm->size = size, comm->context = current(), comm->gpu = currentGPU();
    comm->boxes = (Mailbox *)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    live++;
    inBackground(comm, [=] { checkGPUSharing(comm); });
    return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    MUST(!comm->freed);
    return *state = comm->state, ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    comm->finalized = true;
    inBackground(comm, [=] { barrier(comm); });
    return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    MUST(!comm->freed && (comm->aborted || (comm->finalized && comm->state == ncclSuccess)));
    comm->freed = true; // and kept, to catch a later use
    comm->worker.join();
    live--;
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    aborts++;
    comm->aborted = true;
    ncclCommDestroy(comm);
    if (comm->hold) cudatestLetGo(comm->hold);
    return ncclSuccess;
}

// A kernel sends blocks of device memory, and then either stores or combines those that it gets.
struct Kernel {
    ncclComm_t comm;
    CUstream stream;
    struct Block {
        const void *start;
        size_t bytes;
    };
    std::map<int, Block> out, in;
    std::function<void(Bytes &, const Bytes &)> combine;

    void run() const {
        std::lock_guard alone(*comm->gpu);
        std::map<int, Bytes> sent, got;
        for (auto [peer, b] : out) {
            sent[peer].resize(b.bytes);
            MUST(cuMemcpyDtoHAsync(sent[peer].data(), CUdeviceptr(b.start), b.bytes, stream) == CUDA_SUCCESS);
        }
        for (auto [peer, b] : in) got[peer].resize(b.bytes);
        exchange(comm, sent, got);
        for (auto it = got.rbegin(); it != got.rend() && !comm->aborted; ++it) {
            auto &[peer, data] = *it;
            if (combine && got.count(peer + 1)) combine(data, got[peer + 1]);
            MUST(cuMemcpyHtoDAsync(CUdeviceptr(in.at(peer).start), data.data(), data.size(), stream) == CUDA_SUCCESS);
        }
    }

    ncclResult_t launch() const {
        int fault = nextFault.exchange(none);
        if (fault == refuse) return ncclInvalidUsage;
        launches++;
        inBackground(comm, [*this, fault] {
            if (fault == none) return run();
            stalled = comm;
            if (fault == hangInKernel) comm->hold = cudatestHold(stream);
            if (fault == networkError) comm->state = ncclRemoteError;
            while (fault == hangInLaunch && !comm->aborted) usleep(100);
        });
        return ncclInProgress;
    }
};

template <class T> static T apply(ncclRedOp_t op, T a, T b) {
    if constexpr (std::is_integral_v<T>) {
        if (op == ncclSum) return T(uint64_t(a) + uint64_t(b));
        if (op == ncclProd) return T(uint64_t(a) * uint64_t(b));
        return op == ncclMin ? std::min(a, b) : std::max(a, b);
    } else {
        double x = a, y = b;
        return T(op == ncclSum ? x + y : op == ncclProd ? x * y : op == ncclMin ? fmin(x, y) : fmax(x, y));
    }
}

template <class T> static size_t combineAs(Kernel &k, ncclRedOp_t op) {
    MUST(op == ncclSum || op == ncclProd || op == ncclMin || op == ncclMax);
    k.combine = [op](Bytes &acc, const Bytes &next) {
        for (size_t i = 0; i < acc.size() / sizeof(T); i++) ((T *)acc.data())[i] = apply(op, ((T *)acc.data())[i], ((T *)next.data())[i]);
    };
    return sizeof(T);
}

// Returns the size of an element.
static size_t setCombine(Kernel &k, ncclDataType_t type, ncclRedOp_t op) {
    switch (type) {
    case ncclInt8: return combineAs<int8_t>(k, op);
    case ncclUint8: return combineAs<uint8_t>(k, op);
    case ncclInt32: return combineAs<int32_t>(k, op);
    case ncclUint32: return combineAs<uint32_t>(k, op);
    case ncclInt64: return combineAs<int64_t>(k, op);
    case ncclUint64: return combineAs<uint64_t>(k, op);
    case ncclFloat16: return combineAs<__half>(k, op);
    case ncclBfloat16: return combineAs<__nv_bfloat16>(k, op);
    case ncclFloat32: return combineAs<float>(k, op);
    case ncclFloat64: return combineAs<double>(k, op);
    default: MUST(!"a known type"); return 0;
    }
}

constexpr int everybody = -1;

static ncclResult_t reduce(const void *src, void *dst, size_t count, ncclDataType_t type, ncclRedOp_t op, int root, bool split,
                           ncclComm_t comm, CUstream stream) {
    Kernel k{comm, stream};
    size_t bytes = count * setCombine(k, type, op);
    for (int peer = 0; peer < comm->size; peer++) {
        if (root == everybody || root == peer) k.out[peer] = {(const char *)src + split * peer * bytes, bytes};
        if (root == everybody || root == comm->rank) k.in[peer] = {dst, bytes};
    }
    return k.launch();
}

ncclResult_t ncclReduce(const void *src, void *dst, size_t count, ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
    return reduce(src, dst, count, type, op, root, false, comm, stream);
}

ncclResult_t ncclAllReduce(const void *src, void *dst, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    return reduce(src, dst, count, type, op, everybody, false, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *src, void *dst, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    return reduce(src, dst, count, type, op, everybody, true, comm, stream);
}

ncclResult_t ncclBroadcast(const void *src, void *dst, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
    MUST(type == ncclUint8);
    Kernel k{comm, stream};
    for (int peer = 0; peer < comm->size && comm->rank == root; peer++) k.out[peer] = {src, count};
    k.in[root] = {dst, count};
    return k.launch();
}

ncclResult_t ncclAllGather(const void *src, void *dst, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
    MUST(type == ncclUint8);
    Kernel k{comm, stream};
    for (int peer = 0; peer < comm->size; peer++) k.out[peer] = {src, count}, k.in[peer] = {(char *)dst + peer * count, count};
    return k.launch();
}

// A group belongs to its thread.
static thread_local Kernel *group;

ncclResult_t ncclGroupStart() {
    MUST(!group);
    return group = new Kernel{}, ncclSuccess;
}

static Kernel &joinGroup(ncclDataType_t type, ncclComm_t comm, CUstream stream) {
    MUST(group && type == ncclUint8);
    group->comm = comm, group->stream = stream;
    return *group;
}

ncclResult_t ncclSend(const void *src, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    return joinGroup(type, comm, stream).out[peer] = {src, count}, ncclSuccess;
}

ncclResult_t ncclRecv(void *dst, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    return joinGroup(type, comm, stream).in[peer] = {dst, count}, ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    MUST(group);
    Kernel k = *group;
    delete std::exchange(group, nullptr);
    return k.comm ? k.launch() : ncclSuccess;
}
