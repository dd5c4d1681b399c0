// Device memory is a memfd, which another process opens through /proc.
#include "standin.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

constexpr size_t totalBytes = 16ull << 30, blockBytes = 2 << 20, granule = 512;

// As in the real driver, small allocations share a block, and a peer maps the whole of it.
struct Block {
    int fd;
    struct stat file = {};
    CUdeviceptr start;
    size_t used = 0;

    explicit Block(int fd) : fd(fd) {
        fstat(fd, &file);
        start = CUdeviceptr(mmap(nullptr, file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
    }
    ~Block() {
        munmap((void *)start, file.st_size);
        close(fd);
    }
    bool mapped() const { return start != CUdeviceptr(MAP_FAILED); }

    // An importer holds a read lock on the allocation's first byte, which the kernel drops if it dies.
    // Returns the lock's type after the command.
    short controlLock(int command, short type, CUdeviceptr ptr) const {
        struct flock lock = {type, SEEK_SET, off_t(ptr - start), 1, 0};
        fcntl(fd, command, &lock);
        return lock.l_type;
    }
};

enum class Kind { plain, managed, pooled, imported, registered };

struct Range {
    Kind kind;
    size_t bytes;
    std::shared_ptr<Block> block;
    CUcontext context = current();
    int references = 1;
    unsigned long long id = ++lastId;
    static inline unsigned long long lastId;
};

static std::map<CUdeviceptr, Range> ranges;

size_t liveRanges() { return ranges.size(); }

static auto rangeHolding(CUdeviceptr ptr) {
    auto found = ranges.upper_bound(ptr);
    if (found == ranges.begin()) return ranges.end();
    --found;
    return ptr - found->first < found->second.bytes ? found : ranges.end();
}

static bool reachable(const Range &r) {
    return r.kind == Kind::registered || r.kind == Kind::managed || r.context == current() || current()->peers.count(r.context);
}

Place placeOf(CUdeviceptr ptr, size_t bytes) {
    auto found = rangeHolding(ptr);
    if (found == ranges.end() || !reachable(found->second) || ptr + bytes > found->first + found->second.bytes) return Place::nowhere;
    return found->second.kind == Kind::registered ? Place::registered : Place::device;
}

static size_t freeBytes() {
    size_t free = totalBytes;
    for (auto &[start, r] : ranges) {
        if (r.kind < Kind::imported && r.context->device == current()->device) free -= r.bytes;
    }
    return free;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    IN_CONTEXT;
    *free = freeBytes();
    *total = totalBytes;
    return CUDA_SUCCESS;
}

static CUresult allocate(CUdeviceptr *ptr, size_t bytes, Kind kind) {
    REQUIRE(bytes > 0, INVALID_VALUE);
    REQUIRE(bytes <= freeBytes(), OUT_OF_MEMORY);
    auto block = current()->smallBlock.lock();
    if (!block || block->used + bytes > blockBytes) {
        int fd = memfd_create("cudatest", MFD_CLOEXEC);
        bool sized = ftruncate(fd, std::max(bytes, blockBytes)) == 0;
        block = std::make_shared<Block>(fd);
        REQUIRE(sized && block->mapped(), OUT_OF_MEMORY);
        if (bytes < blockBytes) current()->smallBlock = block;
    }
    *ptr = block->start + block->used;
    block->used += (bytes + granule - 1) / granule * granule;
    ranges.emplace(*ptr, Range{kind, bytes, block});
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *ptr, size_t bytes) {
    IN_CONTEXT;
    return allocate(ptr, bytes, Kind::plain);
}

CUresult cuMemAllocManaged(CUdeviceptr *ptr, size_t bytes, unsigned) {
    IN_CONTEXT;
    return allocate(ptr, bytes, Kind::managed);
}

CUresult cuMemAllocAsync(CUdeviceptr *ptr, size_t bytes, CUstream) {
    IN_CONTEXT;
    return allocate(ptr, bytes, Kind::pooled);
}

// Drops a reference to the range that starts at ptr, if its kind is from first to last.
static bool drop(CUdeviceptr ptr, Kind first, Kind last) {
    auto found = ranges.find(ptr);
    if (found == ranges.end() || found->second.kind < first || found->second.kind > last) return false;
    if (--found->second.references > 0) return true;
    if (found->second.kind == Kind::imported) found->second.block->controlLock(F_SETLK, F_UNLCK, ptr);
    ranges.erase(found);
    return true;
}

// Breaks the context, so that the error shows even where the caller ignores it.
static CUresult reportUndefinedBehavior(const char *description) {
    fprintf(stderr, "libcuda stand-in: undefined behavior: %s\n", description);
    return current()->fault = CUDA_ERROR_ILLEGAL_STATE;
}

CUresult cuMemFree(CUdeviceptr ptr) {
    IN_CONTEXT;
    auto found = ranges.find(ptr);
    if (found != ranges.end() && found->second.kind == Kind::plain && found->second.block->controlLock(F_GETLK, F_WRLCK, ptr) != F_UNLCK) {
        return reportUndefinedBehavior("cuMemFree of memory that another process has not closed");
    }
    REQUIRE(drop(ptr, Kind::plain, Kind::pooled), INVALID_VALUE);
    return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *host, size_t bytes, unsigned flags) {
    IN_CONTEXT;
    auto start = CUdeviceptr(host);
    REQUIRE(host && bytes > 0 && flags == (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP), INVALID_VALUE);
    REQUIRE(rangeHolding(start) == ranges.end() && ranges.lower_bound(start) == ranges.lower_bound(start + bytes),
            HOST_MEMORY_ALREADY_REGISTERED);
    ranges.emplace(start, Range{Kind::registered, bytes, nullptr});
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *host) {
    IN_CONTEXT;
    REQUIRE(drop(CUdeviceptr(host), Kind::registered, Kind::registered), HOST_MEMORY_NOT_REGISTERED);
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *ptr, void *host, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags == 0 && placeOf(CUdeviceptr(host), 1) == Place::registered, INVALID_VALUE);
    *ptr = CUdeviceptr(host);
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **data, CUdeviceptr ptr) {
    IN_CONTEXT;
    auto found = rangeHolding(ptr);
    bool known = found != ranges.end();
    const Range r = known ? found->second : Range{};
    for (unsigned i = 0; i < count; i++) {
        auto answer = [&](auto value) { *static_cast<decltype(value) *>(data[i]) = known ? value : decltype(value){}; };
        switch (attributes[i]) {
        case CU_POINTER_ATTRIBUTE_CONTEXT: answer(r.kind == Kind::pooled ? nullptr : r.context); break;
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: answer(r.kind == Kind::registered ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE); break;
        case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: answer(reachable(r) ? ptr : 0); break;
        case CU_POINTER_ATTRIBUTE_BUFFER_ID: answer(r.id); break;
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: answer(r.kind == Kind::managed); break;
        case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: answer(r.kind == Kind::plain); break;
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: answer(known ? found->first : 0); break;
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE: answer(r.bytes); break;
        default: return CUDA_ERROR_INVALID_VALUE;
        }
    }
    return CUDA_SUCCESS;
}

// It fills the handle to the last byte, so that passing only a part of one fails.
struct Exported {
    long pid, fd, inode, offset, bytes, unused[2], mark;
};
static_assert(sizeof(Exported) == sizeof(CUipcMemHandle));
constexpr long exportedMark = 0x0123456789abcdef;

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr ptr) {
    IN_CONTEXT;
    auto found = ranges.find(ptr);
    REQUIRE(found != ranges.end() && found->second.kind == Kind::plain, INVALID_VALUE);
    const Block &block = *found->second.block;
    Exported e{getpid(), block.fd, long(block.file.st_ino), long(ptr - block.start), long(found->second.bytes), {}, exportedMark};
    memcpy(handle, &e, sizeof e);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *ptr, CUipcMemHandle handle, unsigned flags) {
    IN_CONTEXT;
    Exported e;
    memcpy(&e, &handle, sizeof e);
    REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS && e.mark == exportedMark, INVALID_VALUE);
    REQUIRE(e.pid != getpid(), INVALID_CONTEXT);

    std::shared_ptr<Block> block;
    for (auto &[start, r] : ranges) {
        if (r.kind == Kind::imported && r.context == current() && long(r.block->file.st_ino) == e.inode) block = r.block;
    }
    if (!block) {
        std::string path = "/proc/" + std::to_string(e.pid) + "/fd/" + std::to_string(e.fd);
        struct stat file;
        REQUIRE(stat(path.c_str(), &file) == 0 && long(file.st_ino) == e.inode, INVALID_HANDLE);
        block = std::make_shared<Block>(open(path.c_str(), O_RDWR | O_CLOEXEC));
        REQUIRE(block->mapped(), INVALID_HANDLE);
    }
    *ptr = block->start + e.offset;
    block->controlLock(F_SETLK, F_RDLCK, *ptr);
    auto [entry, added] = ranges.emplace(*ptr, Range{Kind::imported, size_t(e.bytes), block});
    if (!added) entry->second.references++;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr ptr) {
    IN_CONTEXT;
    if (!drop(ptr, Kind::imported, Kind::imported)) return reportUndefinedBehavior("cuIpcCloseMemHandle of a mapping that is not open");
    return CUDA_SUCCESS;
}
