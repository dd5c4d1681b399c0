// Package memory is the untyped side of buffers: who owns memory, views of it, and copies between them.
package memory

import (
	"errors"
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/ffi"
	"github.com/gpucomm/gpucomm/internal/heap"
)

// ErrFreed is the error of any use of memory after Free, a second Free included.
var ErrFreed = errors.New("the buffer has been freed")

// Allocation is memory off the Go heap. It outlives Free for as long as anyone holds it.
type Allocation struct {
	// state is twice the number of holders, plus freed.
	state atomic.Int64
	// Block is set for host memory, which the node's ranks can map.
	Block *heap.Block
	// GPU describes device memory.
	GPU driver.Allocation

	stamp   atomic.Uint64 // see Region.Rewritten
	free    func() error
	owner   any
	invalid error
	// wrappedPtr is the address given to WrapDevice. It is 0 for memory that this package frees.
	wrappedPtr uintptr

	released atomic.Bool
	// pendingFrees counts this allocation from Free until its release. It is nil unless from AllocDevice.
	pendingFrees *atomic.Int64
}

const freed = 1

// AllocHost returns n zeroed bytes that the node's ranks can map.
func AllocHost(n int) (Region, error) {
	if n == 0 {
		return Region{Mem: new(Allocation)}, nil
	}
	block, err := heap.Alloc(n)
	if err != nil {
		return Region{}, err
	}
	return Region{Ptr: block.Ptr(), Bytes: n, Mem: &Allocation{Block: block, free: block.Free}}, nil
}

// AllocDevice returns n bytes on the device of s.
func AllocDevice(s *device.Stream, n int) (Region, error) {
	if n == 0 {
		return Region{Mem: new(Allocation), Stream: s}, nil
	}
	gpu := s.Device().Driver()
	pendingFrees := getPendingFreeCount(s.Device())
	ptr, err := allocWithRetry(gpu, n, pendingFrees)
	if err != nil {
		return Region{}, err
	}
	r, err := WrapDevice(s, ptr, n, nil)
	if err != nil {
		return Region{}, errors.Join(err, gpu.Free(ptr))
	}
	r.Mem.pendingFrees, r.Mem.wrappedPtr = pendingFrees, 0
	r.Mem.free = func() error {
		if err := gpu.Free(ptr); !errors.Is(err, device.ErrClosed) { // closing the device has freed it
			return err
		}
		return nil
	}
	return r, nil
}

// WrapDevice returns a view of n bytes of device memory, and keeps their owner alive.
func WrapDevice(s *device.Stream, ptr uintptr, n int, owner any) (Region, error) {
	if n == 0 {
		return AllocDevice(s, 0)
	}
	gpu := s.Device().Driver()
	found, err := gpu.Lookup(ptr)
	if err != nil {
		return Region{}, fmt.Errorf("%#x is not device memory: %w", ptr, err)
	}
	if available := found.Bytes - int(ptr-found.Base); n > available {
		// Only the virtual memory calls put several allocations side by side on purpose.
		if _, err := gpu.Lookup(ptr + uintptr(n) - 1); err != nil || found.Exportable {
			return Region{}, fmt.Errorf("%d bytes at %#x overrun their allocation, which has %d from there", n, ptr, available)
		}
	}
	return Region{Ptr: ffi.Pointer(ptr), Bytes: n, Mem: &Allocation{GPU: found, owner: owner, wrappedPtr: ptr}, Stream: s}, nil
}

// Invalid returns an empty region whose every use fails with err.
func Invalid(err error) Region {
	a := &Allocation{invalid: err}
	a.state.Store(freed)
	return Region{Mem: a}
}

// Err reports why the memory cannot be used. Go's own memory is the nil Allocation.
func (a *Allocation) Err() error {
	switch {
	case a == nil || a.state.Load()&freed == 0:
		return nil
	case a.invalid != nil:
		return a.invalid
	}
	return ErrFreed
}

// Hold keeps the memory allocated until Release.
func (a *Allocation) Hold() error {
	for a != nil {
		state := a.state.Load()
		if state&freed != 0 {
			return a.Err()
		}
		if a.state.CompareAndSwap(state, state+2) {
			break
		}
	}
	return nil
}

// Release undoes Hold.
func (a *Allocation) Release() {
	if a != nil && a.state.Add(-2) == freed {
		go func() { logReleaseError(a.destroy()) }() // freeing waits for the GPU, which may be waiting for this goroutine
	}
}

// Of returns a view of a Go slice whose elements hold no pointers.
func Of[T any](s []T) Region {
	var zero T
	return Region{Ptr: unsafe.Pointer(unsafe.SliceData(s)), Bytes: len(s) * int(unsafe.Sizeof(zero))}
}
