// Package exports lists the device allocations of this process that peers may have mapped.
//
// CUDA leaves it undefined to free an allocation before every importer has closed its mapping. So the
// IPC transport registers each export here, and whatever frees device memory first invalidates it.
// An allocation is named by its base address, which is unique among all contexts of a process.
package exports

import (
	"context"
	"slices"
	"sync"
	"time"
)

// Export is one export of an allocation. An allocation may have several.
type Export struct {
	base       uintptr
	invalidate func()
	waiters    []*waiter
	removed    bool
}

// waiter is a callback that is due when remaining reaches 0.
type waiter struct {
	remaining int
	done      func()
}

var (
	mu     sync.Mutex
	byBase = map[uintptr][]*Export{}
)

// Register adds an export of the allocation at base. The function invalidate must tell the importers
// to close their mappings without waiting for them, and may be called more than once.
func Register(base uintptr, invalidate func()) *Export {
	mu.Lock()
	defer mu.Unlock()
	e := &Export{base: base, invalidate: invalidate}
	byBase[base] = append(byBase[base], e)
	return e
}

// Unregister removes an invalidated export that has no importers left. It runs the callbacks of
// [Invalidate] that were waiting only for e, which may block.
func (e *Export) Unregister() {
	mu.Lock()
	e.removed = true
	if byBase[e.base] = slices.DeleteFunc(byBase[e.base], func(other *Export) bool { return other == e }); len(byBase[e.base]) == 0 {
		delete(byBase, e.base)
	}
	due := slices.DeleteFunc(e.waiters, func(w *waiter) bool {
		w.remaining--
		return w.remaining > 0
	})
	e.waiters = nil
	mu.Unlock()
	for _, w := range due {
		w.done()
	}
}

// Invalidate invalidates every export of the allocations at bases, and never waits. If some still have
// importers it returns true, and the [Export.Unregister] of the last of them calls done.
func Invalidate(done func(), bases ...uintptr) (deferred bool) {
	var found []*Export
	mu.Lock()
	for _, base := range bases {
		found = append(found, byBase[base]...)
	}
	mu.Unlock()
	for _, e := range found {
		e.invalidate()
	}

	mu.Lock()
	defer mu.Unlock()
	w := &waiter{done: done}
	for _, e := range found {
		if !e.removed {
			e.waiters = append(e.waiters, w)
			w.remaining++
		}
	}
	return w.remaining > 0
}

// InvalidateAndWait is [Invalidate] that waits for the importers, or returns the cause of ctx.
func InvalidateAndWait(ctx context.Context, bases ...uintptr) error {
	unmapped := make(chan struct{})
	if !Invalidate(func() { close(unmapped) }, bases...) {
		return nil
	}
	select {
	case <-unmapped:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// CloseTimeout is how long closing a device waits for the importers of its allocations.
const CloseTimeout = 5 * time.Second

// WaitOnClose is [InvalidateAndWait] for a device that is closing. It reports whether the allocations
// at bases lost their importers within [CloseTimeout]. If not, releaseLate runs when they have.
func WaitOnClose(bases []uintptr, releaseLate func()) (unmapped bool) {
	ctx, cancel := context.WithTimeout(context.Background(), CloseTimeout)
	defer cancel()
	return InvalidateAndWait(ctx, bases...) == nil || !Invalidate(releaseLate, bases...)
}
