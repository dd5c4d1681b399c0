package sim

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/driver"
)

// Kernel is a running kernel's access to device memory, through [Slice].
type Kernel struct{ context *context }

// Launch queues a Go function as a kernel on a simulated stream. It runs later, on another
// goroutine, and must not call the device. If it panics the context is broken, and Sync says why.
func Launch(s *device.Stream, kernel func(k Kernel)) error {
	if s == nil || kernel == nil {
		return callLaunch.failed(errors.New("the stream or the kernel is nil"))
	}
	own, ok := s.Driver().(*stream)
	if !ok {
		return callLaunch.failed(fmt.Errorf("%v is not simulated", s.Device()))
	}
	return own.do(callLaunch, func() error {
		if err := own.makeRoom(); err != nil {
			return err
		}
		own.context.counters.Launches++
		own.push(work{call: callLaunch, kernel: kernel})
		return nil
	})
}

// Slice returns the n elements at the device address ptr, for use until the kernel returns. T must
// hold no pointers. Memory that is misaligned, out of bounds or not of the kernel's context ends the
// kernel and breaks the context, as an illegal access does on a GPU.
func Slice[T any](k Kernel, ptr uintptr, n int) []T {
	if n == 0 {
		return nil
	}
	var zero T
	return unsafe.Slice((*T)(k.memory(ptr, product(n, int(unsafe.Sizeof(zero))), unsafe.Alignof(zero))), n)
}

func (k Kernel) memory(ptr uintptr, bytes int, align uintptr) unsafe.Pointer {
	c := k.context
	c.mu.Lock()
	defer c.mu.Unlock()
	s, err := c.resolve(driver.View{Ptr: ptr}, bytes)
	if err == nil && ptr%align != 0 {
		err = fmt.Errorf("%#x is misaligned for a type that needs %d", ptr, align)
	}
	if err != nil {
		panic(fmt.Errorf("sim.Slice: %w", err))
	}
	if s.onHost() { // the kernel may go either way
		c.counters.moved([]span{s}, []span{s}, bytes)
	}
	return s.pointer(0)
}
