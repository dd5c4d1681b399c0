package ipc

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
)

// maxRetryShift limits the backoff of a failing import to 2^maxRetryShift calls.
const maxRetryShift = 8

// peerImports is what a rank has imported from one peer. The cache's mu guards it.
type peerImports struct {
	byID        map[uint64]*mapping // the valid imports
	invalidated []*mapping          // to be closed once they have no users
	logPosition uint64              // in the peer's invalidation log
}

// mapping is the import of one export, or the failure to import it.
type mapping struct {
	entry shm.Import
	base  uintptr
	bytes int
	users atomic.Int32
	// invalidated is set when it leaves byID. The cache's mu guards it.
	invalidated bool

	// An error may be transient, but a hidden GPU must not be tried on every call. So after the nth
	// failure in a row, the import is tried again on the 2^(n-1)th call.
	err          error
	failureCount int
	skipCount    int // the calls that have yet to get err without a try
}

// acquireMapping maps a peer's export, and counts the caller among its users.
func (c *RegistrationCache) acquireMapping(rank int, d *descriptor) (*mapping, error) {
	if m, ok := c.acquireCached(rank, d.id); ok {
		return m, m.err
	}
	c.remapping.Lock()
	defer c.remapping.Unlock()
	previous, ok := c.acquireCached(rank, d.id)
	if ok {
		return previous, previous.err
	}
	c.closeInvalidated(rank)
	entry, err := c.node.AddImport(rank, d.index, d.id)
	if err != nil {
		return nil, fmt.Errorf("rank %d: %w", rank, err)
	}
	m := &mapping{entry: entry}
	if m.base, m.bytes, m.err = c.openHandle(d); m.err == nil {
		m.users.Add(1)
	} else {
		entry.Remove()
		c.logFallback(fmt.Errorf("rank %d: %w", rank, m.err))
		if previous != nil {
			m.failureCount = previous.failureCount
		}
		m.skipCount = 1<<min(m.failureCount, maxRetryShift) - 1
		m.failureCount++
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.imports[rank].byID[d.id] = m
	c.scheduleSweep()
	return m, m.err
}

// acquireCached returns the cache's entry, if any, and false if the import has to be tried.
func (c *RegistrationCache) acquireCached(rank int, id uint64) (*mapping, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	peer := c.imports[rank]
	if peer == nil {
		peer = &peerImports{byID: map[uint64]*mapping{}}
		c.imports[rank] = peer
	}
	m := peer.byID[id]
	switch {
	case m == nil || m.err != nil && m.skipCount == 0:
		return m, false
	case m.err != nil:
		m.skipCount--
	default:
		m.users.Add(1)
	}
	return m, true
}

func (c *RegistrationCache) openHandle(d *descriptor) (base uintptr, bytes int, err error) {
	gpu := c.gpu.Device.Driver()
	if base, err = gpu.Import(&d.handle); err != nil {
		return 0, 0, err
	}
	found, err := gpu.Lookup(base) // the size according to the driver, not to the peer
	if err != nil {
		return 0, 0, errors.Join(err, gpu.Unimport(base))
	}
	return base, found.Bytes - int(base-found.Base), nil
}

// closeMapping is called once for m. An Unimport that fails has dropped its reference all the same, so
// a retry could close a later mapping at that address.
func (c *RegistrationCache) closeMapping(m *mapping) error {
	if m.err != nil {
		return nil
	}
	defer m.entry.Remove()
	if err := c.gpu.Device.Driver().Unimport(m.base); !errors.Is(err, device.ErrClosed) { // closing the device has closed it
		return err
	}
	return nil
}

// closeInvalidated closes the imports that rank has invalidated and no operation uses. The caller holds
// remapping.
func (c *RegistrationCache) closeInvalidated(rank int) {
	for _, m := range c.takeInvalidated(rank) {
		if err := c.closeMapping(m); err != nil {
			slog.Warn("gpucomm: closing the mapping of a peer's device memory failed", "rank", c.node.Rank(), "peer", rank, "error", err)
		}
	}
}

// takeInvalidated scans all of a peer's imports only if its log has overflowed or it has exited.
func (c *RegistrationCache) takeInvalidated(rank int) (unused []*mapping) {
	c.mu.Lock()
	defer c.mu.Unlock()
	peer := c.imports[rank]
	invalidate := func(id uint64) {
		if m := peer.byID[id]; m != nil {
			m.invalidated, peer.invalidated = true, append(peer.invalidated, m)
			delete(peer.byID, id)
		}
	}
	complete := c.node.GetInvalidationLog(rank).Read(&peer.logPosition, invalidate)
	if exited := len(peer.byID) > 0 && !c.node.Alive(rank); exited || !complete {
		for id, m := range peer.byID {
			if exited || !m.entry.IsValid() {
				invalidate(id)
			}
		}
	}
	peer.invalidated = slices.DeleteFunc(peer.invalidated, func(m *mapping) bool {
		if m.users.Load() > 0 {
			return false
		}
		unused = append(unused, m)
		return true
	})
	return unused
}
