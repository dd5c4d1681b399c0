// Streams, events, copies and stream memory operations.
#include "standin.h"

#include <cstring>
#include <unistd.h>
#include <vector>

// A Hold plays a kernel that does not end. Until it is over, the events, word writes and
// synchronisations behind it wait; copies and launches still happen at once.
struct Hold {
    bool over = false;
    std::vector<std::pair<cuuint64_t *, cuuint64_t>> writes;
};

struct Holdable {
    Hold *hold = nullptr;
    bool held() const { return hold && !hold->over; }
};

struct CUstream_st : Holdable {};
struct CUevent_st : Holdable {
    CUstream capturedOn = nullptr; // if it was last recorded in a capture
};

extern "C" Hold *cudatestHold(CUstream stream) {
    std::lock_guard lock(stateLock);
    return stream->hold = new Hold;
}

extern "C" void cudatestLetGo(Hold *hold) {
    std::lock_guard lock(stateLock);
    hold->over = true;
    for (auto [word, value] : hold->writes) __atomic_store_n(word, value, __ATOMIC_SEQ_CST);
}

static bool isDefault(CUstream stream) { return stream == nullptr || stream == CU_STREAM_LEGACY; }

bool isUsable(CUstream stream) { return isDefault(stream) || owned(stream); }

static Hold *holdOf(CUstream stream) { return !isDefault(stream) && stream->held() ? stream->hold : nullptr; }

#define ON_STREAM \
    IN_CONTEXT;   \
    REQUIRE(isUsable(stream), INVALID_HANDLE)

template <class T> static CUresult create(T **handle) {
    liveObjects[*handle = new T] = current();
    return CUDA_SUCCESS;
}

template <class T> static CUresult destroy(T *handle) {
    REQUIRE(owned(handle), INVALID_HANDLE);
    liveObjects.erase(handle);
    delete handle;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags == CU_STREAM_NON_BLOCKING, INVALID_VALUE);
    return create(stream);
}

CUresult cuStreamDestroy(CUstream stream) {
    IN_CONTEXT;
    return destroy(stream);
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    IN_CONTEXT;
    REQUIRE(isDefault(stream) || liveObjects.count(stream), INVALID_HANDLE);
    *context = isDefault(stream) ? current() : liveObjects[stream];
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    ON_STREAM;
    if (isCapturing(stream)) return invalidateCaptures(stream);
    for (Hold *hold = holdOf(stream); hold && !hold->over; lock.lock()) {
        lock.unlock();
        usleep(20);
    }
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags == CU_EVENT_DISABLE_TIMING, INVALID_VALUE);
    return create(event);
}

CUresult cuEventDestroy(CUevent event) {
    IN_CONTEXT;
    return destroy(event);
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ON_STREAM;
    REQUIRE(owned(event), INVALID_HANDLE);
    event->hold = holdOf(stream);
    event->capturedOn = isCapturing(stream) ? stream : nullptr;
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    IN_CONTEXT;
    REQUIRE(owned(event), INVALID_HANDLE);
    if (event->capturedOn) {
        invalidateCaptures(event->capturedOn);
        return CUDA_ERROR_CAPTURED_EVENT;
    }
    REQUIRE(!event->held(), NOT_READY);
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    ON_STREAM;
    REQUIRE(liveObjects.count(event), INVALID_HANDLE);
    REQUIRE(flags == CU_EVENT_WAIT_DEFAULT, INVALID_VALUE);
    if (event->held() && !isDefault(stream)) stream->hold = event->hold;
    return CUDA_SUCCESS;
}

static bool isWord(CUdeviceptr address) { return address % 8 == 0 && placeOf(address, 8) != Place::nowhere; }

CUresult cuStreamWriteValue64(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned flags) {
    ON_STREAM;
    REQUIRE(supportsStreamMemOps(), NOT_SUPPORTED);
    REQUIRE(flags == CU_STREAM_WRITE_VALUE_DEFAULT && isWord(address), INVALID_VALUE);
    if (Hold *hold = holdOf(stream)) hold->writes.emplace_back((cuuint64_t *)address, value);
    else __atomic_store_n((cuuint64_t *)address, value, __ATOMIC_SEQ_CST);
    return CUDA_SUCCESS;
}

// It is the caller that waits, there being no queue.
CUresult cuStreamWaitValue64(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned flags) {
    ON_STREAM;
    REQUIRE(supportsStreamMemOps(), NOT_SUPPORTED);
    REQUIRE(flags == CU_STREAM_WAIT_VALUE_GEQ && isWord(address), INVALID_VALUE);
    lock.unlock();
    while (int64_t(__atomic_load_n((cuuint64_t *)address, __ATOMIC_SEQ_CST) - value) < 0) usleep(20);
    return CUDA_SUCCESS;
}

CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams *params, unsigned flags) {
    {
        ON_STREAM;
        REQUIRE(flags == 0 && count > 0 && count < 256, INVALID_VALUE);
    }
    for (unsigned i = 0; i < count; i++) {
        auto &wait = params[i].waitValue;
        REQUIRE(wait.operation == CU_STREAM_MEM_OP_WAIT_VALUE_64, INVALID_VALUE);
        if (CUresult result = cuStreamWaitValue64(stream, wait.address, wait.value64, wait.flags)) return result;
    }
    return CUDA_SUCCESS;
}

// One side of a copy.
struct End {
    CUmemorytype type;
    CUdeviceptr start;
    size_t pitch;

    bool holds(size_t width, size_t height) const {
        Place place = placeOf(start, (height - 1) * pitch + width);
        switch (type) {
        case CU_MEMORYTYPE_HOST: // wholly registered or wholly not
            return start && place != Place::device && place == placeOf(start, 1);
        case CU_MEMORYTYPE_DEVICE:
        case CU_MEMORYTYPE_UNIFIED: return place != Place::nowhere;
        default: return false;
        }
    }
};

static CUresult copy(std::unique_lock<std::mutex> &lock, End dst, End src, size_t width, size_t height = 1) {
    if (width == 0 || height == 0) return CUDA_SUCCESS;
    REQUIRE(dst.holds(width, height) && src.holds(width, height), INVALID_VALUE);
    lock.unlock();
    for (size_t row = 0; row < height; row++) {
        memmove((void *)(dst.start + row * dst.pitch), (void *)(src.start + row * src.pitch), width);
    }
    return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t bytes, CUstream stream) {
    ON_STREAM;
    return copy(lock, {CU_MEMORYTYPE_UNIFIED, dst, 0}, {CU_MEMORYTYPE_UNIFIED, src, 0}, bytes);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dst, const void *src, size_t bytes, CUstream stream) {
    ON_STREAM;
    return copy(lock, {CU_MEMORYTYPE_DEVICE, dst, 0}, {CU_MEMORYTYPE_HOST, CUdeviceptr(src), 0}, bytes);
}

CUresult cuMemcpyDtoHAsync(void *dst, CUdeviceptr src, size_t bytes, CUstream stream) {
    ON_STREAM;
    return copy(lock, {CU_MEMORYTYPE_HOST, CUdeviceptr(dst), 0}, {CU_MEMORYTYPE_DEVICE, src, 0}, bytes);
}

CUresult cuMemcpyDtoH(void *dst, CUdeviceptr src, size_t bytes) { return cuMemcpyDtoHAsync(dst, src, bytes, nullptr); }

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *c, CUstream stream) {
    ON_STREAM;
    bool toHost = c->dstMemoryType == CU_MEMORYTYPE_HOST, fromHost = c->srcMemoryType == CU_MEMORYTYPE_HOST;
    End dst{c->dstMemoryType, toHost ? CUdeviceptr(c->dstHost) : c->dstDevice, c->dstPitch};
    End src{c->srcMemoryType, fromHost ? CUdeviceptr(c->srcHost) : c->srcDevice, c->srcPitch};
    REQUIRE(!c->dstXInBytes && !c->dstY && !c->dstArray && !c->srcXInBytes && !c->srcY && !c->srcArray, INVALID_VALUE);
    REQUIRE(std::min(dst.pitch, src.pitch) >= c->WidthInBytes && std::max(dst.pitch, src.pitch) <= maxPitch, INVALID_VALUE);
    // The real one may refuse any pitch within a GPU that is not from cuMemAllocPitch.
    bool withinGPU = placeOf(dst.start, 1) == Place::device && placeOf(src.start, 1) == Place::device;
    REQUIRE(!withinGPU || (dst.pitch | src.pitch) % 2 == 0, INVALID_VALUE);
    return copy(lock, dst, src, c->WidthInBytes, c->Height);
}
