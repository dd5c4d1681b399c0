//go:build !nocuda

package cuda

import (
	"errors"
	"fmt"
	"sync"

	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/ffi"
)

// The driver's functions. cuda.h renames many by macro, and under the plain name the library keeps an
// older function with other parameters, so each is listed as the header resolves it.
var (
	cuInit           = required("cuInit")
	cuGetErrorName   = required("cuGetErrorName")
	cuGetErrorString = required("cuGetErrorString")

	cuDeviceGetCount          = required("cuDeviceGetCount")
	cuDeviceGet               = required("cuDeviceGet")
	cuDeviceGetName           = required("cuDeviceGetName")
	cuDeviceGetUUID           = required("cuDeviceGetUuid_v2") // tells MIG instances apart
	cuDeviceGetAttribute      = required("cuDeviceGetAttribute")
	cuDevicePrimaryCtxRetain  = required("cuDevicePrimaryCtxRetain")
	cuDevicePrimaryCtxRelease = required("cuDevicePrimaryCtxRelease_v2")

	cuCtxGetCurrent       = required("cuCtxGetCurrent")
	cuCtxGetDevice        = required("cuCtxGetDevice")
	cuCtxPushCurrent      = required("cuCtxPushCurrent_v2")
	cuCtxPopCurrent       = required("cuCtxPopCurrent_v2")
	cuCtxEnablePeerAccess = required("cuCtxEnablePeerAccess")
	cuCtxSynchronize      = required("cuCtxSynchronize")

	cuThreadExchangeStreamCaptureMode = required("cuThreadExchangeStreamCaptureMode")

	cuMemGetInfo              = required("cuMemGetInfo_v2")
	cuMemAlloc                = required("cuMemAlloc_v2")
	cuMemFree                 = required("cuMemFree_v2")
	cuMemHostRegister         = required("cuMemHostRegister_v2")
	cuMemHostUnregister       = required("cuMemHostUnregister")
	cuMemHostGetDevicePointer = required("cuMemHostGetDevicePointer_v2")
	cuPointerGetAttributes    = required("cuPointerGetAttributes")
	cuIpcGetMemHandle         = required("cuIpcGetMemHandle")
	cuIpcOpenMemHandle        = required("cuIpcOpenMemHandle_v2") // counts references
	cuIpcCloseMemHandle       = required("cuIpcCloseMemHandle")

	cuMemcpyAsync     = required("cuMemcpyAsync")
	cuMemcpyHtoDAsync = required("cuMemcpyHtoDAsync_v2")
	cuMemcpyDtoHAsync = required("cuMemcpyDtoHAsync_v2")
	cuMemcpy2DAsync   = required("cuMemcpy2DAsync_v2")

	cuStreamCreate      = required("cuStreamCreate")
	cuStreamDestroy     = required("cuStreamDestroy_v2")
	cuStreamGetCtx      = required("cuStreamGetCtx")
	cuStreamSynchronize = required("cuStreamSynchronize")
	cuStreamWaitEvent   = required("cuStreamWaitEvent")
	// Before CUDA 11.7 only the plain names exist, and a kernel module option must enable them.
	cuStreamWaitValue64  = required("cuStreamWaitValue64_v2", "cuStreamWaitValue64")
	cuStreamWriteValue64 = required("cuStreamWriteValue64_v2", "cuStreamWriteValue64")
	cuStreamBatchMemOp   = required("cuStreamBatchMemOp_v2", "cuStreamBatchMemOp")

	cuEventCreate  = required("cuEventCreate")
	cuEventDestroy = required("cuEventDestroy_v2")
	cuEventRecord  = required("cuEventRecord")
	cuEventQuery   = required("cuEventQuery")

	cuModuleLoadDataEx  = required("cuModuleLoadDataEx")
	cuModuleUnload      = required("cuModuleUnload")
	cuModuleGetFunction = required("cuModuleGetFunction")
	cuLaunchKernel      = required("cuLaunchKernel")
	cuFuncLoad          = optional("cuFuncLoad")         // since CUDA 12.4
	cuFuncGetParamInfo  = optional("cuFuncGetParamInfo") // since CUDA 12.4
)

// Values of CUresult.
const (
	errorInvalidValue             = 1
	errorOutOfMemory              = 2
	errorNotReady                 = 600
	errorPeerAccessAlreadyEnabled = 704
)

// function is a driver function that returns a CUresult.
type function struct {
	ffi.Func          // 0 if it is optional and absent
	symbols  []string // in order of preference
	optional bool
	legacy   bool // the driver lacks the first of symbols
}

var functions []*function

func required(symbols ...string) *function {
	f := &function{symbols: symbols}
	functions = append(functions, f)
	return f
}

func optional(symbol string) *function {
	f := required(symbol)
	f.optional = true
	return f
}

// load loads and initialises the driver.
var load = sync.OnceValue(func() error {
	library, err := ffi.Open("libcuda.so.1")
	if err != nil {
		return unavailable(err)
	}
	for _, f := range functions {
		for i := 0; i < len(f.symbols) && f.Func == 0; i++ {
			f.Func, f.legacy = ffi.Func(library.Lookup(f.symbols[i])), i > 0
		}
		if f.Func == 0 && !f.optional {
			return unavailable(fmt.Errorf("the driver is older than CUDA 11.4: it lacks %s", f.symbols[0]))
		}
	}
	if err := cuInit.call(0); err != nil {
		return unavailable(err)
	}
	return nil
})

// call calls f under whatever context is current.
func (f *function) call(args ...uintptr) error { return f.check(f.Int(args...)) }

func (f *function) check(result int32) error {
	if result == 0 {
		return nil
	}
	return &callError{f, result}
}

// callError is a CUresult other than success.
type callError struct {
	function *function
	result   int32
}

func (e *callError) Error() string {
	var name, text uintptr
	cuGetErrorName.Int(uintptr(e.result), ffi.Addr(&name))
	cuGetErrorString.Int(uintptr(e.result), ffi.Addr(&text))
	if name == 0 {
		return fmt.Sprintf("%s: CUDA error %d", e.function.symbols[0], e.result)
	}
	return fmt.Sprintf("%s: %s (%s)", e.function.symbols[0], ffi.GoString(text), ffi.GoString(name))
}

func (e *callError) Is(target error) bool {
	return target == driver.ErrOutOfMemory && e.result == errorOutOfMemory && e.function != cuMemHostRegister
}

func failedWith(err error, result int32) bool {
	e, ok := errors.AsType[*callError](err)
	return ok && e.result == result
}
