package core

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// Prepared is comm.Prepared.
type Prepared struct {
	comm        *communicator
	lane        int
	members     []*member
	signature   transport.Signature // of the first
	held        []*memory.Allocation
	onDevice    bool // some buffer is device memory
	pollerCount int  // members that the fast path can run

	state    atomic.Uint32
	released sync.Once
}

// The bits of Prepared.state.
const (
	preparedRunning = 1 << iota
	preparedClosed
)

// SetPrepared makes the zero o a run of p.
func (o *Op) SetPrepared(p *Prepared) { o.extra = p }

// beginRun keeps p open until endRun. An executable has the state of only one run on the host.
func (p *Prepared) beginRun(c *communicator, lane int) error {
	switch {
	case p == nil:
		return errors.New("the Prepared is nil")
	case p.comm != c:
		return errors.New("it was prepared on another communicator")
	case p.lane != lane:
		return fmt.Errorf("it was prepared on lane %d, and cannot run on lane %d", p.lane, lane)
	case p.state.CompareAndSwap(0, preparedRunning):
		return nil
	case p.state.Load()&preparedClosed != 0:
		return errors.New("the Prepared has been closed")
	}
	return errors.New("its previous run has not ended")
}

func (p *Prepared) endRun() {
	if !p.state.CompareAndSwap(preparedRunning, 0) {
		if err := p.release(); err != nil {
			slog.Warn("gpucomm: releasing a closed Prepared failed", "error", err)
		}
	}
}

// Close is comm.Prepared.Close.
func (p *Prepared) Close() error {
	if p == nil || p.state.Or(preparedClosed) != 0 {
		return nil
	}
	return p.release()
}

// release returns when p is released, whichever goroutine does that.
func (p *Prepared) release() (err error) {
	p.released.Do(func() {
		for _, m := range p.members {
			err = errors.Join(err, m.release())
		}
		for _, mem := range p.held {
			mem.Release()
		}
		p.comm.prepared.remove(p)
	})
	return err
}

var errPreparedTwice = errors.New("it is prepared already")

// addPrepared adds an operation for each member of p, or returns the one that is refused.
func (t *task) addPrepared(p *Prepared) (*operation, error) {
	err := errPreparedTwice
	if t.preparing == nil {
		err = p.beginRun(t.comm, t.lane)
	}
	if err != nil {
		o := t.add()
		if o.call.Signature = (transport.Signature{}); p != nil && len(p.members) > 0 {
			_ = o.describe(&p.members[0].op) // for the error's text
			o.call.PreparedID = p.members[0].id
		}
		return o, err
	}
	t.running = append(t.running, p)
	for _, m := range p.members {
		o := t.add()
		o.member = m
		if err := o.prepare(&m.op); err != nil {
			return o, err
		}
	}
	return nil, nil
}

// areAllPersistent reports whether no operation of the task has to wait for a peer before it is posted.
func (t *task) areAllPersistent() bool {
	return !slices.ContainsFunc(t.operations, func(o *operation) bool {
		return o.member == nil || o.member.runner == nil && o.member.edges == nil && o.peer != NoRank
	})
}

// preparedSet is the open prepared operations of a communicator.
//
// It is also an [outcome.Log]. A peer may enqueue a run before this rank does. If that run fails, its
// stream is unblocked and writes to buffers of this rank that an earlier run has completed.
type preparedSet struct {
	comm      *communicator
	sequences atomic.Pointer[map[int]*sequence] // by lane; replaced under mu
	isMapped  atomic.Bool                       // peers map buffers of one of them, or have
	reported  atomic.Bool                       // a Flush has returned the failure

	mu   sync.Mutex
	open map[*Prepared]bool
}

func (s *preparedSet) add(p *Prepared) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open == nil {
		s.open = map[*Prepared]bool{}
	}
	s.open[p] = true
}

func (s *preparedSet) remove(p *Prepared) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.open, p)
}

// closeAll is called when no run is under way.
func (s *preparedSet) closeAll() (err error) {
	s.mu.Lock()
	open := slices.Collect(maps.Keys(s.open))
	s.mu.Unlock()
	for _, p := range open {
		p.state.Or(preparedClosed)
		err = errors.Join(err, p.release())
	}
	return err
}

func (s *preparedSet) hasForcedWrite() bool { return s.isMapped.Load() && s.comm.segment.Forced() }

// IsSettled implements [outcome.Log].
func (s *preparedSet) IsSettled(int64) bool { return s.reported.Load() || s.comm.closed.Load() }

// GetFailure implements [outcome.Log].
func (s *preparedSet) GetFailure(int64) error {
	c := s.comm
	defer c.exit()
	if c.pending.Add(1) >= closing || !s.hasForcedWrite() {
		return nil
	}
	return fmt.Errorf("gpucomm: a failed run may have written to the buffers of a prepared operation: %w", c.getBrokenError())
}
