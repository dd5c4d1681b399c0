// Modules and launches. A kernel's PTX gives its name and parameters; its code is the host function
// of the same name, in this library or in any that was loaded globally.
#include "platform.cuh"
#include "standin.h"

#include <cstdio>
#include <cstring>
#include <dlfcn.h>
#include <vector>

thread_local HostThread hostThread;

struct CUfunc_st {
    CUmodule module;
    std::string name;
    std::vector<size_t> paramSizes;
    void (*run)(void **params);
};

struct CUmod_st {
    std::string ptx;
    std::map<std::string, CUfunc_st> functions;
};

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *options, void **values) {
    IN_CONTEXT;
    char *log = nullptr;
    size_t logBytes = 0;
    for (unsigned i = 0; i < count; i++) {
        switch (options[i]) {
        case CU_JIT_ERROR_LOG_BUFFER: log = static_cast<char *>(values[i]); break;
        case CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES: logBytes = size_t(values[i]); break;
        default: return CUDA_ERROR_INVALID_VALUE;
        }
    }
    auto ptx = static_cast<const char *>(image);
    if (!strstr(ptx, ".version")) {
        snprintf(log, logBytes, "Missing .version directive");
        return CUDA_ERROR_INVALID_PTX;
    }
    liveObjects[*module = new CUmod_st{ptx, {}}] = current();
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    IN_CONTEXT;
    REQUIRE(owned(module), INVALID_HANDLE);
    liveObjects.erase(module);
    delete module;
    return CUDA_SUCCESS;
}

// Reads declarations such as ".param .u64 x" and ".param .align 8 .b8 args[544]".
static std::vector<size_t> paramSizes(const std::string &list) {
    std::vector<size_t> sizes;
    for (size_t at = 0; (at = list.find(".param", at)) != list.npos; at++) {
        size_t bits = 0, count = 1;
        if (sscanf(&list[at], ".param .align %*u .b%zu %*[^[][%zu]", &bits, &count) < 2) sscanf(&list[at], ".param .%*c%zu", &bits);
        sizes.push_back(bits / 8 * count);
    }
    return sizes;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    IN_CONTEXT;
    REQUIRE(owned(module), INVALID_HANDLE);
    const std::string &ptx = module->ptx;
    size_t entry = ptx.find(".entry " + std::string(name) + "(");
    auto run = reinterpret_cast<void (*)(void **)>(dlsym(RTLD_DEFAULT, name));
    REQUIRE(entry != ptx.npos && run, NOT_FOUND);
    auto sizes = paramSizes(ptx.substr(entry, ptx.find(')', entry) - entry));
    *function = &module->functions.emplace(name, CUfunc_st{module, name, sizes, run}).first->second;
    return CUDA_SUCCESS;
}

CUresult cuFuncLoad(CUfunction function) {
    IN_CONTEXT;
    REQUIRE(owned(function->module), INVALID_HANDLE);
    return CUDA_SUCCESS;
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t *offset, size_t *size) {
    IN_CONTEXT;
    REQUIRE(index < function->paramSizes.size(), INVALID_VALUE);
    *offset = 0;
    for (size_t i = 0; i < index; i++) *offset += function->paramSizes[i];
    *size = function->paramSizes[index];
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gridX, unsigned gridY, unsigned gridZ, unsigned blockX, unsigned blockY,
                        unsigned blockZ, unsigned sharedBytes, CUstream stream, void **params, void **extra) {
    IN_CONTEXT;
    REQUIRE(isUsable(stream) && owned(function->module), INVALID_HANDLE);
    u64 blocks = u64(gridX) * gridY * gridZ, threads = u64(blockX) * blockY * blockZ;
    REQUIRE(blocks > 0 && gridX <= 0x7fffffff && gridY <= 0xffff && gridZ <= 0xffff, INVALID_VALUE);
    REQUIRE(threads > 0 && threads <= 1024 && sharedBytes <= 48 << 10 && params && !extra, INVALID_VALUE);
    if (CUresult refused = admit(function->name.c_str(), true)) return refused;

    lock.unlock();
    for (hostThread = {0, blocks * threads, false}; hostThread.index < hostThread.count; hostThread.index++) function->run(params);
    lock.lock();
    if (hostThread.misaligned) current()->fault = CUDA_ERROR_MISALIGNED_ADDRESS;
    return CUDA_SUCCESS;
}

// The host's version of the kernel in package cuda's example.
extern "C" void scale(void **params) {
    u64 x = *static_cast<u64 *>(params[0]);
    float factor = *static_cast<float *>(params[1]);
    if (threadIndex() < *static_cast<u32 *>(params[2])) at<float>(x + threadIndex() * sizeof(float)) *= factor;
}
