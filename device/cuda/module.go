//go:build !nocuda

package cuda

import (
	"errors"
	"fmt"
	"math"
	"reflect"
	"runtime"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/internal/ffi"
)

// Module is GPU code that is loaded into one context.
type Module struct {
	gpu    *gpu
	handle uintptr
	closed atomic.Bool
}

var errModuleClosed = fmt.Errorf("cuda: the module is %w", device.ErrClosed)

// LoadModule loads PTX text, or the bytes of a cubin or fatbin, into d's context. An error holds the
// compiler's messages. Loading may wait for all work on the GPU, so do it before any is enqueued.
func LoadModule(d *device.Device, image string) (*Module, error) {
	g, err := gpuOf(d)
	if err != nil {
		return nil, err
	}
	return g.loadModule(image)
}

func (g *gpu) loadModule(image string) (*Module, error) {
	const errorLog, errorLogSize = 5, 6 // CU_JIT_ERROR_LOG_BUFFER and its _SIZE_BYTES
	var log [4096]byte
	text := ffi.CString(image)
	options := [...]int32{errorLog, errorLogSize}
	values := [...]uintptr{ffi.Addr(&log), uintptr(len(log))}
	handle, err := g.create(cuModuleLoadDataEx, cuModuleUnload,
		ffi.Addr(text), uintptr(len(options)), ffi.Addr(&options), ffi.Addr(&values))
	runtime.KeepAlive(text)
	runtime.KeepAlive(&options)
	runtime.KeepAlive(&values)
	if messages := unix.ByteSliceToString(log[:]); err != nil && messages != "" {
		err = fmt.Errorf("%w: %s", err, messages)
	}
	if err != nil {
		return nil, fmt.Errorf("cuda: loading a module: %w", err)
	}
	return &Module{gpu: g, handle: handle}, nil
}

// Close waits for all work on the GPU and unloads the module. Closing the device does so too.
func (m *Module) Close() error {
	if m.closed.Swap(true) {
		return nil
	}
	if m.gpu.closed.Load() {
		return nil
	}
	return errors.Join(m.gpu.call(cuCtxSynchronize), m.unload())
}

func (m *Module) unload() error { return m.gpu.release(resource{cuModuleUnload, m.handle}, "a module") }

// Kernel is a kernel whose parameters are the fields of the struct Params, in order. A device pointer
// is a uintptr. It is safe for concurrent use.
type Kernel[Params any] struct {
	module  *Module
	name    string
	handle  uintptr
	offsets []uintptr // of the fields
	frames  ffi.Pool[launchFrame[Params]]
}

// launchFrame is what cuLaunchKernel reads: the parameters, and the address of each.
type launchFrame[Params any] struct {
	params    Params
	addresses []uintptr
}

// NewKernel finds the kernel of that name, as the PTX spells it, and loads it, so that no launch has to.
// From CUDA 12.4 on it also checks the number and the sizes of the parameters.
func NewKernel[Params any](m *Module, name string) (*Kernel[Params], error) {
	k := &Kernel[Params]{module: m, name: name}
	if err := k.load(); err != nil {
		return nil, fmt.Errorf("cuda: kernel %s: %w", name, err)
	}
	return k, nil
}

func (k *Kernel[Params]) load() error {
	params := reflect.TypeFor[Params]()
	if params.Kind() != reflect.Struct || !isPlain(params) {
		return fmt.Errorf("%v must be a struct of numbers, with a uintptr for each device pointer", params)
	}
	for field := range params.Fields() {
		k.offsets = append(k.offsets, field.Offset)
	}
	if k.module.closed.Load() {
		return errModuleClosed
	}
	g, name := k.module.gpu, ffi.CString(k.name)
	// Under lazy loading it is this call that loads the code.
	err := g.call(cuModuleGetFunction, ffi.Addr(&k.handle), k.module.handle, ffi.Addr(name))
	runtime.KeepAlive(name)
	if err == nil && cuFuncLoad.Func != 0 {
		err = g.call(cuFuncLoad, k.handle)
	}
	if err == nil && cuFuncGetParamInfo.Func != 0 {
		err = g.checkParams(k.handle, params)
	}
	return err
}

func isPlain(t reflect.Type) bool {
	switch t.Kind() {
	case reflect.Array:
		return isPlain(t.Elem())
	case reflect.Struct:
		for field := range t.Fields() {
			if !isPlain(field.Type) {
				return false
			}
		}
		return true
	}
	return t.Kind() <= reflect.Complex128
}

func (g *gpu) checkParams(kernel uintptr, params reflect.Type) error {
	var offset, size uintptr
	for i := 0; ; i++ {
		err := g.call(cuFuncGetParamInfo, kernel, uintptr(i), ffi.Addr(&offset), ffi.Addr(&size))
		runtime.KeepAlive(&offset)
		switch past := failedWith(err, errorInvalidValue); {
		case past && i == params.NumField():
			return nil
		case past:
			return fmt.Errorf("it has %d parameters, but %v has %d fields", i, params, params.NumField())
		case err != nil:
			return err
		case i < params.NumField() && params.Field(i).Type.Size() != size:
			field := params.Field(i)
			return fmt.Errorf("parameter %d has %d bytes, but field %s has %d", i, size, field.Name, field.Type.Size())
		}
	}
}

// Launch queues the kernel on s, and allocates nothing. A grid of no blocks does nothing.
func (k *Kernel[Params]) Launch(s *device.Stream, grid Grid, params Params) error {
	if s == nil {
		return errors.New("cuda: Launch on a nil stream")
	}
	own, ok := s.Driver().(*stream)
	if !ok || own.gpu.info.Context != k.module.gpu.info.Context {
		return fmt.Errorf("cuda: kernel %s is not loaded in the context of the stream's device, %v", k.name, s.Device())
	}
	frame := k.frames.Get()
	frame.params = params
	return k.launch(own, grid, frame)
}

// launch queues the kernel with a frame from k.frames, and puts the frame back.
func (k *Kernel[Params]) launch(s *stream, grid Grid, frame *launchFrame[Params]) error {
	defer k.frames.Put(frame)
	if k.module.closed.Load() || k.module.gpu.closed.Load() {
		return errModuleClosed
	}
	blocks, threads := grid.Blocks, grid.Threads
	if uint(blocks[0]|blocks[1]|blocks[2]|threads[0]|threads[1]|threads[2]|grid.SharedBytes) > math.MaxInt32 {
		return fmt.Errorf("cuda: kernel %s: the grid %+v is out of range", k.name, grid)
	}
	if blocks[0] == 0 {
		return nil
	}
	if frame.addresses == nil {
		frame.addresses = make([]uintptr, len(k.offsets)+1) // never empty
		for i, offset := range k.offsets {
			frame.addresses[i] = ffi.Addr(&frame.params) + offset
		}
	}
	err := s.call(cuLaunchKernel, k.handle,
		uintptr(blocks[0]), uintptr(max(blocks[1], 1)), uintptr(max(blocks[2], 1)),
		uintptr(threads[0]), uintptr(max(threads[1], 1)), uintptr(max(threads[2], 1)),
		uintptr(grid.SharedBytes), s.handle, ffi.Addr(&frame.addresses[0]), 0)
	if err != nil {
		return fmt.Errorf("cuda: kernel %s: %w", k.name, err)
	}
	return nil
}
