//go:build !nocuda

package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/exports"
	"github.com/gpucomm/gpucomm/internal/ffi"
)

// gpu implements driver.Device on one CUcontext.
type gpu struct {
	info                      driver.Info
	id                        int32 // the CUdevice
	maxPitch, multiprocessors int32
	retained                  bool // the context is the primary one, and Close releases it
	closed                    atomic.Bool
	builtins                  builtins

	// releasing is read-locked during a release and locked by Close, so that a release in the background
	// never outlives the context, and one that Close has taken over does not return early.
	releasing sync.RWMutex

	// The context may outlive the gpu, so Close has to know what to give back. No driver call is made
	// under mu, since it might wait for a stream that waits for another goroutine.
	mu   sync.Mutex
	held map[resource]int // with its count of references; nil once closed
}

// resource is something that was made in the context.
type resource struct {
	destroy *function // nil if there is nothing to tell the driver
	handle  uintptr
}

var (
	errClosed = fmt.Errorf("cuda: the device is %w", device.ErrClosed)

	// words lends out-parameters.
	words ffi.Pool[[2]uintptr]
)

// enter makes the context current until leave. Contexts are current on threads, so it also keeps the
// goroutine on its thread.
func (g *gpu) enter() error {
	if g.closed.Load() {
		return errClosed
	}
	return push(g.info.Context)
}

func push(context uintptr) error {
	runtime.LockOSThread()
	err := cuCtxPushCurrent.call(context)
	if err != nil {
		runtime.UnlockOSThread()
	}
	return err
}

func leave() {
	popped := words.Get()
	cuCtxPopCurrent.Int(ffi.Addr(popped)) // fails only on an empty stack, which needs no popping
	words.Put(popped)
	runtime.UnlockOSThread()
}

// call calls f in the context, in the relaxed capture mode.
func (g *gpu) call(f *function, args ...uintptr) error {
	if err := g.enter(); err != nil {
		return err
	}
	defer leaveRelaxed(relaxCaptureMode())
	return f.call(args...)
}

// create calls f, whose first parameter receives a new handle, and holds that handle.
func (g *gpu) create(f, destroy *function, args ...uintptr) (uintptr, error) {
	var handle uintptr
	if err := g.call(f, append([]uintptr{ffi.Addr(&handle)}, args...)...); err != nil {
		return 0, err
	}
	g.hold(resource{destroy, handle})
	return handle, nil
}

func (g *gpu) hold(r resource) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.held != nil {
		g.held[r]++
	}
}

// drop takes one reference to r off the books, and reports whether there was one.
func (g *gpu) drop(r resource) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	count := g.held[r]
	if count > 1 {
		g.held[r]--
	} else {
		delete(g.held, r)
	}
	return count > 0
}

// release destroys r, which is described by what. After Close that has been done already.
func (g *gpu) release(r resource, what string) error {
	g.releasing.RLock()
	defer g.releasing.RUnlock()
	if g.drop(r) {
		return g.destroy(r)
	}
	if g.closed.Load() {
		return nil
	}
	return fmt.Errorf("cuda: %#x is not %s of this device", r.handle, what)
}

// destroy does not wait for queued work. That would take cuCtxSynchronize, which invalidates every graph
// capture in the context, whatever the capture modes.
func (g *gpu) destroy(r resource) error {
	if r.destroy == nil {
		return nil
	}
	if r.destroy == cuMemHostUnregister {
		pinned.remove(r.handle)
	}
	return g.callWhileClosing(r.destroy, r.handle)
}

// callWhileClosing is call without the check that g is open.
func (g *gpu) callWhileClosing(f *function, args ...uintptr) error {
	if err := push(g.info.Context); err != nil {
		return err
	}
	defer leaveRelaxed(relaxCaptureMode())
	return f.call(args...)
}

func (g *gpu) Info() driver.Info { return g.info }

// Close closes its own imports before it waits for those of its peers, which may be closing too.
func (g *gpu) Close() error {
	if g.closed.Swap(true) {
		return nil
	}
	allocations, err := g.destroyAllButAllocations()
	unmapped := exports.WaitOnClose(allocations, func() {
		if !g.retained { // the context's owner may have destroyed it
			return
		}
		if err := g.releaseContext(allocations); err != nil {
			slog.Warn("gpucomm: releasing a closed device failed", "error", err)
		}
	})
	switch {
	case unmapped:
		return cmp.Or(err, g.releaseContext(allocations))
	case !g.retained:
		return errors.Join(err, fmt.Errorf("cuda: a peer still maps device memory after %v, so %d allocations stay in context %#x",
			exports.CloseTimeout, len(allocations), g.info.Context))
	}
	return err
}

// destroyAllButAllocations returns only the first error: after a fault on the GPU, every call repeats it.
func (g *gpu) destroyAllButAllocations() (allocations []uintptr, first error) {
	g.releasing.Lock()
	defer g.releasing.Unlock()
	g.mu.Lock()
	held := g.held
	g.held = nil
	g.mu.Unlock()

	// Queued work may still use a mapping, a module or pinned memory.
	synchronize := sync.OnceValue(func() error { return g.callWhileClosing(cuCtxSynchronize) })
	for r, count := range held {
		switch r.destroy {
		case cuMemFree:
			allocations = append(allocations, r.handle)
			continue
		case nil, cuIpcCloseMemHandle, cuModuleUnload, cuMemHostUnregister:
			first = cmp.Or(first, synchronize())
		}
		for range count {
			first = cmp.Or(first, g.destroy(r))
		}
	}
	return allocations, first
}

// releaseContext frees allocations, and releases the context if g has retained it.
func (g *gpu) releaseContext(allocations []uintptr) (first error) {
	for _, ptr := range allocations {
		first = cmp.Or(first, g.callWhileClosing(cuMemFree, ptr))
	}
	if g.retained {
		first = cmp.Or(first, cuDevicePrimaryCtxRelease.call(uintptr(g.id)))
	}
	return first
}
