package p2pcoll

import (
	"errors"
	"sync"

	"github.com/gpucomm/gpucomm/internal/freelist"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// Scratch is a bounded pool of shared memory for all of a rank's teams, so that an idle team holds none.
// The zero value is ready.
type Scratch struct {
	mu          sync.Mutex
	idle        []memory.Region
	closed      bool
	bruckStates freelist.List[*bruck]
}

const (
	minRegionBytes     = 2 * transport.ScratchBytes
	maxIdleRegions     = 4
	maxIdleBruckStates = 16
)

// Get returns at least n bytes.
func (s *Scratch) Get(n int) (memory.Region, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, r := range s.idle {
		if last := len(s.idle) - 1; r.Bytes >= n {
			s.idle[i], s.idle = s.idle[last], s.idle[:last]
			return r, nil
		}
	}
	return memory.AllocHost(max(n, minRegionBytes))
}

// Return puts r back in the pool. If the operation failed with err, a peer may still write to r, so
// its release is deferred.
func (s *Scratch) Return(w *transport.Waiter, r memory.Region, err error) {
	mem := r.Mem
	if err != nil {
		w.AbortChecker.DeferRelease(func() { _ = mem.Free() })
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.idle = append(s.idle, r); len(s.idle) > maxIdleRegions || s.closed {
		_ = s.idle[0].Mem.Free() // fails only for memory that is not ours
		s.idle = append(s.idle[:0], s.idle[1:]...)
	}
}

// Close frees the idle memory.
func (s *Scratch) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	var err error
	for _, r := range s.idle {
		err = errors.Join(err, r.Mem.Free())
	}
	s.idle, s.closed = nil, true
	s.bruckStates.Drain()
	return err
}
