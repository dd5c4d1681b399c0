// A synchronous stand-in for libcuda. Every function is defined against the real cuda.h, which gives
// it the real symbol name, parameters and constants. A call does its work before it returns.
#pragma once
#include <cuda.h>

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

struct Block;

struct CUctx_st {
    CUdevice device = 0;
    int references = 0;
    CUresult fault = CUDA_SUCCESS; // of a kernel; it stays, as on a GPU
    std::set<CUcontext> peers;
    std::weak_ptr<Block> smallBlock;
};

extern std::mutex stateLock;
extern std::map<const void *, CUcontext> liveObjects; // streams, events and modules

constexpr size_t maxPitch = 0x7fffffff;

CUcontext current();
size_t liveRanges();

// Counts a call, and returns the failure that a test asked for or that the thread's context implies.
CUresult admit(const char *name, bool needsContext);

// Fails, and invalidates the captures concerned, if the thread's capture mode prohibits the named call.
CUresult checkCaptureMode(const char *name);

// Invalidates the captures in the current context: that on stream, or all if stream is null.
// It fails if there was one.
CUresult invalidateCaptures(CUstream stream);
bool isCapturing(CUstream stream);

// False if GPUCOMM_TEST_NO_STREAM_MEM_OPS is set.
bool supportsStreamMemOps();

// Whether the handle is a live object of the current context.
bool owned(const void *handle);
bool isUsable(CUstream stream);

enum class Place { nowhere, device, registered };

// Where the bytes lie, if they are all in one range that the current context can reach.
Place placeOf(CUdeviceptr ptr, size_t bytes);

#define REQUIRE(condition, error) \
    if (!(condition)) return CUDA_ERROR_##error

#define ADMIT(needsContext)                \
    std::unique_lock lock(stateLock);      \
    if (CUresult refused = admit(__func__, needsContext)) return refused

#define ANYWHERE ADMIT(false)
#define IN_CONTEXT ADMIT(true)
