// Graph capture: only the rules for what invalidates one. Work on a capturing stream still runs.
#include "standin.h"

#include <thread>

struct Capture {
    CUcontext context;
    CUstreamCaptureMode mode;
    std::thread::id thread;
    bool invalidated;
};

struct CUgraph_st {};

static std::map<CUstream, Capture> captures;
static thread_local CUstreamCaptureMode threadCaptureMode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool isCapturing(CUstream stream) { return captures.count(stream); }

template <class Predicate> static CUresult invalidateIf(Predicate matches) {
    CUresult result = CUDA_SUCCESS;
    for (auto &[stream, capture] : captures) {
        if (!matches(stream, capture)) continue;
        capture.invalidated = true;
        result = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    }
    return result;
}

CUresult invalidateCaptures(CUstream only) {
    return invalidateIf([&](CUstream stream, Capture &capture) { return capture.context == current() && (!only || stream == only); });
}

// cuda.h does not list the potentially unsafe calls, so this takes all that allocate, release or wait.
static bool isPotentiallyUnsafe(const std::string &name) {
    for (const char *prefix : {"cuMemAlloc", "cuMemFree", "cuMemHost", "cuIpc", "cuModule", "cuFuncLoad", "cuCtxEnablePeerAccess",
                               "cuEventQuery", "cuEventDestroy", "cuStreamSynchronize", "cuStreamDestroy"}) {
        if (name.rfind(prefix, 0) == 0) return true;
    }
    return false;
}

CUresult checkCaptureMode(const char *name) {
    if (captures.empty() || threadCaptureMode == CU_STREAM_CAPTURE_MODE_RELAXED || !isPotentiallyUnsafe(name)) return CUDA_SUCCESS;
    return invalidateIf([](CUstream, Capture &capture) {
        if (capture.thread == std::this_thread::get_id()) return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
        return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && threadCaptureMode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    REQUIRE(unsigned(*mode) <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE);
    std::swap(*mode, threadCaptureMode);
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    IN_CONTEXT;
    REQUIRE(owned(stream), INVALID_HANDLE);
    REQUIRE(captures.emplace(stream, Capture{current(), mode, std::this_thread::get_id(), false}).second, ILLEGAL_STATE);
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    IN_CONTEXT;
    REQUIRE(isCapturing(stream), ILLEGAL_STATE);
    Capture capture = captures.extract(stream).mapped();
    *graph = nullptr;
    REQUIRE(capture.mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture.thread == std::this_thread::get_id(), STREAM_CAPTURE_WRONG_THREAD);
    REQUIRE(!capture.invalidated, STREAM_CAPTURE_INVALIDATED);
    liveObjects[*graph = new CUgraph_st] = current();
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    ANYWHERE;
    REQUIRE(liveObjects.erase(graph), INVALID_VALUE);
    delete graph;
    return CUDA_SUCCESS;
}
