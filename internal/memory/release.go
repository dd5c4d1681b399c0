package memory

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/exports"
)

const (
	releasePollInterval = time.Millisecond
	// pendingFreeTimeout bounds an allocation's wait for pending frees, since the peer that delays one may
	// in turn be waiting for the caller.
	pendingFreeTimeout = time.Minute
	// sharedGPUTimeout is how long an allocation waits with no pending free in this process. Another
	// process on the GPU may have one.
	sharedGPUTimeout = 250 * time.Millisecond
)

// pendingFreeCounts maps the UUID of a GPU to its *atomic.Int64.
var pendingFreeCounts sync.Map

// getPendingFreeCount returns the count of this process's allocations on d's GPU that have been freed
// but not yet released.
func getPendingFreeCount(d *device.Device) *atomic.Int64 {
	count, _ := pendingFreeCounts.LoadOrStore(d.Info().UUID, new(atomic.Int64))
	return count.(*atomic.Int64)
}

// allocWithRetry allocates n bytes, and waits for pending frees if the GPU is full.
func allocWithRetry(gpu driver.Device, n int, pendingFrees *atomic.Int64) (uintptr, error) {
	start := time.Now()
	for lastPending := start; ; time.Sleep(releasePollInterval) {
		pendingCount, now := pendingFrees.Load(), time.Now()
		ptr, err := gpu.Alloc(n)
		switch {
		case !errors.Is(err, driver.ErrOutOfMemory):
			return ptr, err
		case pendingCount > 0 && now.Sub(start) >= pendingFreeTimeout:
			return 0, fmt.Errorf("%w; after %v, %d freed buffers are still used by an operation or mapped by a peer", err, pendingFreeTimeout, pendingCount)
		case pendingCount > 0:
			lastPending = now
		case now.Sub(lastPending) >= sharedGPUTimeout:
			return 0, err
		}
	}
}

func (a *Allocation) addPendingFrees(delta int64) {
	if a.pendingFrees != nil {
		a.pendingFrees.Add(delta)
	}
}

// Free releases the memory, now or when its last holder and its last importer have let go.
func (a *Allocation) Free() error {
	if a == nil {
		return nil
	}
	a.addPendingFrees(1) // first, as the last holder may release the memory at once
	switch before := a.state.Or(freed); {
	case before&freed != 0:
		a.addPendingFrees(-1)
		return a.Err()
	case before == 0:
		return a.destroy()
	}
	return nil
}

// FreeAndWait is Free, unless that has been called, and then waits until the memory has no holder and
// no importer.
func (a *Allocation) FreeAndWait(ctx context.Context) error {
	if err := a.Free(); a == nil || err != nil && !errors.Is(err, ErrFreed) {
		return err
	}
	for !a.released.Load() {
		select {
		case <-time.After(releasePollInterval):
		case <-ctx.Done():
			return fmt.Errorf("an operation still uses the memory, or a peer still maps it: %w", context.Cause(ctx))
		}
	}
	if a.free != nil { // its address may be another allocation's by now
		return nil
	}
	if err := exports.InvalidateAndWait(ctx, a.GPU.Base); err != nil {
		return fmt.Errorf("a peer still maps the memory: %w", err)
	}
	return nil
}

// destroy releases memory that has no holder, now or when it has no importer. Wrapped memory without an
// owner stays mapped, as nothing is released and it may be wrapped again.
func (a *Allocation) destroy() error {
	if a.GPU.Exportable && (a.free != nil || a.owner != nil) &&
		exports.Invalidate(func() { logReleaseError(a.releaseMemory()) }, a.GPU.Base) {
		return nil
	}
	return a.releaseMemory()
}

func (a *Allocation) releaseMemory() error {
	defer a.released.Store(true)
	defer a.addPendingFrees(-1)
	a.owner = nil
	if a.free == nil {
		return nil
	}
	return a.free()
}

func logReleaseError(err error) {
	if err != nil {
		slog.Warn("gpucomm: releasing a freed buffer failed", "error", err)
	}
}
