//go:build !nocuda

package cuda

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/ffi"
)

// Count returns the number of visible GPUs, which is at least 1 unless there is an error.
func Count() (int, error) {
	if err := load(); err != nil {
		return 0, err
	}
	var count int32
	if err := cuDeviceGetCount.call(ffi.Addr(&count)); err != nil {
		return 0, unavailable(err)
	}
	if count == 0 {
		return 0, unavailable(errors.New("the driver sees none"))
	}
	return int(count), nil
}

// Open opens the primary context of a visible GPU. That is the context of the CUDA runtime, so memory
// from cudaMalloc and streams from cudaStreamCreate work with the result.
func Open(index int) (*device.Device, error) {
	count, err := Count()
	if err != nil {
		return nil, err
	}
	if index < 0 || index >= count {
		return nil, fmt.Errorf("cuda: there is no GPU %d: the visible ones are 0 to %d", index, count-1)
	}
	var id int32
	var context uintptr
	if err = cuDeviceGet.call(ffi.Addr(&id), uintptr(index)); err == nil {
		err = cuDevicePrimaryCtxRetain.call(ffi.Addr(&context), uintptr(id))
	}
	if err != nil {
		return nil, fmt.Errorf("cuda: opening GPU %d: %w", index, err)
	}
	g, err := newGPU(context)
	if err != nil {
		return nil, errors.Join(err, cuDevicePrimaryCtxRelease.call(uintptr(id)))
	}
	g.retained = true
	return device.New(g), nil
}

// WrapContext wraps a CUcontext that other code made. The context must outlive the result, whose
// Close releases only what was made through it.
func WrapContext(context uintptr) (*device.Device, error) {
	if err := load(); err != nil {
		return nil, err
	}
	if context == 0 {
		return nil, errors.New("cuda: WrapContext of a null context")
	}
	g, err := newGPU(context)
	if err != nil {
		return nil, err
	}
	return device.New(g), nil
}

// Current is [WrapContext] of the calling thread's current context, such as the one that cudaSetDevice
// chose. Contexts are current on threads, so call runtime.LockOSThread before choosing it.
func Current() (*device.Device, error) {
	if err := load(); err != nil {
		return nil, err
	}
	var context uintptr
	if err := cuCtxGetCurrent.call(ffi.Addr(&context)); err != nil {
		return nil, fmt.Errorf("cuda: %w", err)
	}
	if context == 0 {
		return nil, errors.New("cuda: no context is current on this thread; call runtime.LockOSThread before making one current")
	}
	return WrapContext(context)
}

// WrapStream wraps a CUstream or cudaStream_t of d's context; 0 is the default stream. The stream must
// outlive the result, whose Close leaves it alone.
func WrapStream(d *device.Device, handle uintptr) (*device.Stream, error) {
	const perThread = 2 // CU_STREAM_PER_THREAD
	g, err := gpuOf(d)
	if err != nil {
		return nil, err
	}
	if handle == perThread {
		return nil, errors.New("cuda: the per-thread default stream cannot be wrapped, since goroutines change threads")
	}
	var context uintptr
	if err := g.call(cuStreamGetCtx, handle, ffi.Addr(&context)); err != nil {
		return nil, fmt.Errorf("cuda: wrapping stream %#x: %w", handle, err)
	}
	if context != g.info.Context {
		return nil, fmt.Errorf("cuda: stream %#x belongs to context %#x, not to the device's %#x", handle, context, g.info.Context)
	}
	return d.Adopt(&stream{gpu: g, handle: handle, foreign: true}), nil
}

// Bind locks the goroutine to its thread and makes d's context current there, as C libraries such as
// cuBLAS, MPI and NCCL need. The same goroutine must call release, which undoes both. Bind allocates
// nothing, and does nothing if d is nil or of another back end.
func Bind(d *device.Device) (release func(), err error) {
	if d != nil {
		if g, ok := d.Driver().(*gpu); ok {
			if err := g.enter(); err != nil {
				return nil, err
			}
			return leave, nil
		}
	}
	return func() {}, nil
}

func gpuOf(d *device.Device) (*gpu, error) {
	if d == nil {
		return nil, errors.New("cuda: the device is nil")
	}
	g, ok := d.Driver().(*gpu)
	if !ok {
		return nil, fmt.Errorf("cuda: %v is not a CUDA device", d)
	}
	return g, nil
}

// Values of CUdevice_attribute.
const (
	attributeMaxPitch        = 11
	attributeMultiprocessors = 16
	attributeMemOps64Legacy  = 93 // CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS_V1
	attributeMemOps64        = 122
)

// supportsStreamMemOps reports whether the loaded version of cuStreamWaitValue64 and its kin works on g.
func (g *gpu) supportsStreamMemOps() bool {
	attribute := uintptr(attributeMemOps64)
	if cuStreamWaitValue64.legacy {
		attribute = attributeMemOps64Legacy
	}
	var supported int32
	return cuDeviceGetAttribute.call(ffi.Addr(&supported), attribute, uintptr(g.id)) == nil && supported != 0
}

func newGPU(context uintptr) (*gpu, error) {
	g := &gpu{info: driver.Info{Backend: "cuda", Context: context}, held: map[resource]int{}}
	var name [256]byte
	err := g.call(cuCtxGetDevice, ffi.Addr(&g.id))
	if err == nil {
		id := uintptr(g.id)
		err = errors.Join(
			cuDeviceGetName.call(ffi.Addr(&name), uintptr(len(name)), id),
			cuDeviceGetUUID.call(ffi.Addr(&g.info.UUID), id),
			cuDeviceGetAttribute.call(ffi.Addr(&g.maxPitch), attributeMaxPitch, id),
			cuDeviceGetAttribute.call(ffi.Addr(&g.multiprocessors), attributeMultiprocessors, id))
	}
	if err != nil {
		return nil, fmt.Errorf("cuda: describing context %#x: %w", context, err)
	}
	g.info.Name, g.info.NoStreamMemOps = unix.ByteSliceToString(name[:]), !g.supportsStreamMemOps()
	return g, nil
}
