// Package driver is what a device back end implements. Programs use package device instead.
//
// Every method is safe for concurrent use from any goroutine, leaves the calling thread's current
// context as it was, and allocates no Go memory when it only queues work or asks about it.
// Only Device.Close may invalidate a graph capture that is open on a stream other than the receiver.
package driver

import (
	"errors"
	"unsafe"

	"github.com/gpucomm/gpucomm/reduceops"
)

// ErrOutOfMemory is wrapped by the error of an allocation that the device has no room for.
var ErrOutOfMemory = errors.New("out of device memory")

// Device is one context on one GPU.
type Device interface {
	// Info describes the GPU and the context.
	Info() Info
	// Memory reports the GPU's free and total bytes.
	Memory() (free, total int, err error)

	// Alloc returns device memory that can be exported.
	Alloc(bytes int) (uintptr, error)
	// Free releases the result of Alloc, which no context may still import. It may wait for all work
	// on the device.
	Free(ptr uintptr) error
	// Lookup describes the allocation that holds ptr, and fails if that is not device memory.
	Lookup(ptr uintptr) (Allocation, error)

	// Register pins whole pages of host memory off the Go heap, and returns the address at which
	// streams see them. It may wait for all work on the device.
	Register(host unsafe.Pointer, bytes int) (uintptr, error)
	// Unregister undoes Register. The work that uses the memory must have finished. It may wait for
	// all work on the device.
	Unregister(host unsafe.Pointer) error

	// Export names the allocation that starts at base to other contexts of the node.
	Export(base uintptr) (Handle, error)
	// Import maps an exported allocation, also one of this process, and returns its first byte.
	Import(h *Handle) (uintptr, error)
	// Unimport undoes Import, even if it fails, so it is never retried. The work that uses the mapping
	// must have finished. It may wait for all work on the device.
	Unimport(base uintptr) error

	// LoadKernels makes the kernels for t ready, so that launching one never waits for the device.
	// Launches call it themselves. Kernels that only move data belong to [reduceops.TypeOpaque].
	LoadKernels(t reduceops.Type) error

	// NewStream makes a stream that is ordered with no other.
	NewStream() (Stream, error)
	// NewEvent makes an event, which counts as done until it is first recorded.
	NewEvent() (Event, error)

	// Close releases the context, if the back end made it.
	Close() error
}

// Info describes a GPU and a context on it.
type Info struct {
	Backend string   // "cuda" or "sim"
	Name    string   // the model
	UUID    [16]byte // the same in every process, unlike an index
	Context uintptr  // equal for two Devices of a process that can use each other's memory and streams
	// Isolated is true if a stalled stream cannot hold up other Devices of this process.
	Isolated bool
	// NoStreamMemOps is true if the GPU or its driver lacks WriteWord, WaitWord and WaitWords.
	NoStreamMemOps bool
}

// Allocation is one block of device memory.
type Allocation struct {
	Base  uintptr
	Bytes int
	// ID is never used again in this process, even if Base is.
	ID uint64
	// Exportable is false for memory from a pool, mapped by the virtual memory calls, or managed.
	Exportable bool
}

// Handle is an exported allocation. It is plain bytes, and comes from a peer: Import checks it.
type Handle [96]byte

// Event marks a point in a stream.
type Event interface {
	// Done reports whether the work before the latest Record has finished, or how it failed.
	Done() (bool, error)
	// Close releases the event.
	Close() error
}
