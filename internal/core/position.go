package core

import (
	"encoding/binary"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpucomm/gpucomm/internal/transport"
)

// Prepared collectives exchange no header, so ranks that run different ones only wait. Each rank counts
// the collectives of a lane, and the runs of each prepared one. After a long wait it sends both counts to
// the ranks that it waits for. One that has reached that position without that run has called another.

// position is where a run of a prepared collective is in its lane.
type position struct {
	Lane, Index, ID, Run int64
}

// sequence counts the collectives of a lane, from its first Prepare of one.
type sequence struct {
	lane  int
	count atomic.Int64

	mu       sync.Mutex
	counters map[uint32]*runCounter // by ID
	remote   map[int]position       // the latest from each job rank, until it is checked
}

// runCounter counts the runs of a prepared collective.
type runCounter struct {
	sequence *sequence
	id       uint32
	count    atomic.Int64
}

func (s *preparedSet) findSequence(lane int) *sequence {
	if sequences := s.sequences.Load(); sequences != nil {
		return (*sequences)[lane]
	}
	return nil
}

func (s *preparedSet) getSequence(lane int) *sequence {
	s.mu.Lock()
	defer s.mu.Unlock()
	if found := s.findSequence(lane); found != nil {
		return found
	}
	sequences := map[int]*sequence{lane: {lane: lane, counters: map[uint32]*runCounter{}, remote: map[int]position{}}}
	if earlier := s.sequences.Load(); earlier != nil {
		maps.Copy(sequences, *earlier)
	}
	s.sequences.Store(&sequences)
	return sequences[lane]
}

func (s *sequence) addCounter(id uint32) *runCounter {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counters[id] = &runCounter{sequence: s, id: id}
	return s.counters[id]
}

func (r *runCounter) remove() {
	if r != nil {
		r.sequence.mu.Lock()
		defer r.sequence.mu.Unlock()
		delete(r.sequence.counters, r.id)
	}
}

// takePosition counts the run before the position, and findMismatch reads them in the other order.
func (s *sequence) takePosition(r *runCounter) position {
	run := r.count.Add(1)
	return position{int64(s.lane), s.count.Add(1), int64(r.id), run}
}

// takePosition counts a collective, and returns its position if it is a prepared one.
func (s *preparedSet) takePosition(lane int, m *member) position {
	if m != nil {
		return m.counter.sequence.takePosition(m.counter)
	}
	if found := s.findSequence(lane); found != nil {
		found.count.Add(1)
	}
	return position{}
}

func (t *task) assignPositions() {
	if t.preparing == nil && t.comm.prepared.sequences.Load() == nil {
		return
	}
	for _, o := range t.operations {
		if !o.call.Kind.Collective() {
			continue
		}
		if t.preparing != nil {
			t.comm.prepared.getSequence(t.lane)
		}
		o.position = t.comm.prepared.takePosition(t.lane, o.member)
	}
}

// firstAnnouncement is how long a prepared collective waits before it sends its position.
const firstAnnouncement = 100 * time.Millisecond

// checkPositions is called in a long wait, which for o has lasted waited.
func (o *operation) checkPositions(awaited []int, waited time.Duration) error {
	c := o.comm
	sequences := c.prepared.sequences.Load()
	if sequences == nil {
		return nil
	}
	if o.member != nil && o.call.Kind.Collective() && len(awaited) > 0 && waited >= max(o.announceAt, firstAnnouncement) {
		o.announceAt = 2 * waited
		body, _ := binary.Append(nil, binary.NativeEndian, o.position)
		go c.job.engine.SendPosition(c.context, slices.Clone(awaited), body) // the caller may hold the engine's lock
	}
	for _, s := range *sequences {
		if rank, theirs, found := s.findMismatch(); found {
			return fmt.Errorf("%w: rank %d waits in run %d of the prepared collective with ID %d, but rank %d called another collective at that position of lane %d",
				transport.ErrMismatch, c.rankOf(rank), theirs.Run, theirs.ID, c.rank, s.lane)
		}
	}
	return nil
}

func (s *sequence) findMismatch() (rank int, theirs position, found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for rank, theirs := range s.remote {
		if s.count.Load() < theirs.Index {
			continue
		}
		if r := s.counters[uint32(theirs.ID)]; r != nil && r.count.Load() < theirs.Run {
			return rank, theirs, true
		}
		delete(s.remote, rank)
	}
	return 0, position{}, false
}

// HandlePosition implements [p2p.Control].
func (j *job) HandlePosition(context uint64, rank int, body []byte) {
	var theirs position
	j.mu.Lock()
	c := j.contexts[context]
	j.mu.Unlock()
	if _, err := binary.Decode(body, binary.NativeEndian, &theirs); err != nil || c == nil {
		return
	}
	if s := c.prepared.findSequence(int(theirs.Lane)); s != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.remote[rank] = theirs
	}
}
