// Package staging lets a transport that takes only host memory serve device memory. It has the capped
// pool of pinned memory, and the one pipeline that moves any operation through it in windows, with
// download, communication and upload overlapping.
//
// Package comm drives it. Programs set its limit with GPUCOMM_STAGING_LIMIT or comm.WithStagingLimit.
package staging

import (
	"errors"
	"log/slog"
	"sync"

	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/gpu"
	"github.com/gpucomm/gpucomm/internal/heap"
	"github.com/gpucomm/gpucomm/internal/memory"
)

// The limits on a rank's pinned memory, in bytes.
const (
	DefaultLimit = 64 << 20
	MinLimit     = 256 << 10
)

// maxSlab is pinned in about 15 ms, and holds windows long enough to fill a PCIe link.
const maxSlab = 16 << 20

// maxReserved bounds what reserve pins, since a limit may be set far above the machine's memory.
const maxReserved = 1 << 30

// Pool is a rank's pinned memory. It grows a slab at a time, and never beyond its limit. Slabs lie in
// the shared heap, so the node's ranks reduce each other's windows in place.
//
// Nothing waits for the pool, as two lanes could then wait for each other on two ranks. Where it is
// empty, or the driver refuses to pin, operations go through pageable memory instead.
type Pool struct {
	limit, slabBytes int

	growMutex sync.Mutex // held across driver calls, which mu never is
	pinFailed bool
	reserved  sync.Once

	mu     sync.Mutex
	slabs  []*slab
	pinned int
}

type slab struct {
	memory.Region
	device  driver.Device // nil if pageable
	address uintptr       // as streams see it
	free    heap.Extents
}

// lease is a part of a slab, or pageable memory of its own.
type lease struct {
	memory.Region
	slab   *slab
	offset int
}

// NewPool returns an empty pool. All ranks of a job use one limit, as it sets the size of windows.
func NewPool(limit int) *Pool {
	return &Pool{limit: limit, slabBytes: min(limit/4/heap.PageSize*heap.PageSize, maxSlab)}
}

// Peak returns the most bytes that have been pinned.
func (p *Pool) Peak() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.pinned
}

func (l *lease) pinned() bool { return l.slab != nil && l.slab.device != nil }

// lease returns n bytes, or none if the pool is exhausted.
func (p *Pool) lease(device driver.Device, n int) (lease, error) {
	if l, ok := p.tryLease(n); ok || n > p.slabBytes {
		return l, nil
	}
	p.growMutex.Lock()
	defer p.growMutex.Unlock()
	for {
		if l, ok := p.tryLease(n); ok {
			return l, nil
		}
		if (len(p.slabs)+1)*p.slabBytes > p.limit {
			return lease{}, nil
		}
		if err := p.grow(device); err != nil {
			return lease{}, err
		}
	}
}

// reserve grows the pool to its limit, once. Pinning waits for the GPU, which drains the enqueued
// operations, so growing on demand would block an Enqueue in step after step.
func (p *Pool) reserve(device driver.Device) {
	p.reserved.Do(func() {
		p.growMutex.Lock()
		defer p.growMutex.Unlock()
		for !p.pinFailed && (len(p.slabs)+1)*p.slabBytes <= min(p.limit, maxReserved) {
			if p.grow(device) != nil {
				return // lease reports the error if it needs the slab
			}
		}
	})
}

func (p *Pool) tryLease(n int) (lease, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.slabs {
		if offset, ok := s.free.Take(n, alignment); ok {
			return lease{s.Window(offset, n), s, offset}, true
		}
	}
	return lease{}, false
}

func (p *Pool) grow(device driver.Device) error {
	region, err := memory.AllocHost(p.slabBytes)
	if err != nil {
		return err
	}
	s := &slab{Region: region}
	s.free.Give(0, p.slabBytes)
	if s.address, err = device.Register(s.Ptr, s.Bytes); err == nil {
		s.device = device
	} else if !p.pinFailed {
		p.pinFailed = true
		slog.Warn("gpucomm: pinning memory was refused, so staging uses pageable memory, which is slower", "error", err)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.slabs = append(p.slabs, s); s.device != nil {
		p.pinned += s.Bytes
	}
	return nil
}

// release makes no driver call.
func (p *Pool) release(l lease) {
	if l.slab == nil {
		_ = l.Mem.Free() // fails only for memory that is not ours
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	l.slab.free.Give(l.offset, l.Bytes)
}

// Close unpins and frees the pool, which nothing may be using.
func (p *Pool) Close() (err error) {
	for _, s := range p.slabs {
		if s.device != nil {
			err = errors.Join(err, gpu.Unregister(s.device, s.Ptr))
		}
		err = errors.Join(err, s.Mem.Free())
	}
	p.slabs = nil
	return err
}
