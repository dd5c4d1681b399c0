package ipc

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/freelist"
	"github.com/gpucomm/gpucomm/internal/gpu"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
)

// signal is a rank's pair of words for one executable, in memory that all the node's streams
// see. Its stream sets the first to sequence when its buffers are ready. It sets the second to sequence
// when it has done its share, and to sequence+1 when all shares are done. Sequence numbers only grow, so a pair
// can be used again while a slow peer has yet to look at it.
type signal struct {
	word     int // within the rank's
	sequence uint64
}

const (
	ready = 0
	done  = 1

	sequencePerRun = 2
	// sequenceGap follows a signal's last run. A peer that has enqueued further runs and fails raises
	// the words that far, which must not pass for the runs of their next user.
	sequenceGap = 1 << 22
)

// words hands out a rank's signals.
type words struct {
	once         sync.Once
	address      uintptr // of all the node's, as streams see them; 0 if they could not be registered
	free         freelist.List[int]
	lastSequence atomic.Uint64
}

func (w *words) take(device driver.Device, node *shm.Node, s *signal) bool {
	w.once.Do(func() {
		all := node.Words()
		if address, err := device.Register(unsafe.Pointer(&all[0]), 8*len(all)); err == nil {
			w.address = address
			for word := shm.WordsPerRank - 2; word >= 0; word -= 2 {
				w.give(signal{word: word}, 0)
			}
		}
	})
	word, ok := w.free.Get()
	if ok {
		*s = signal{word, w.lastSequence.Add(sequenceGap)}
	}
	return ok
}

func (w *words) give(s signal, runCount uint64) {
	if s.word >= 0 {
		w.lastSequence.Add(sequencePerRun * runCount)
		w.free.Put(s.word, shm.WordsPerRank)
	}
}

func (w *words) close(device driver.Device, node *shm.Node) error {
	if w.address == 0 {
		return nil
	}
	return gpu.Unregister(device, unsafe.Pointer(&node.Words()[0]))
}

// word returns the index among the node's words of one of a rank's pair, and its sequence.
func (t *Transfer) word(rank, which int) (index int, sequence uint64) {
	c, _ := t.getInfo(rank)
	return t.cache.node.FirstWord(t.ranks[rank]) + max(c.signal.word, 0) + which, c.signal.sequence + t.offset
}

func (t *Transfer) write(s driver.Stream, which int, beyond uint64) error {
	index, sequence := t.word(t.call.Rank, which)
	return s.WriteWord(t.cache.words.address+uintptr(8*index), sequence+beyond)
}

// sets reports whether a rank's word is one that others wait for.
func (t *Transfer) sets(rank, which int) bool {
	return which == ready || slices.Contains(t.launchers, rank)
}

// wait stalls s until every peer has set its word.
func (t *Transfer) wait(s driver.Stream, which int) error {
	t.waits = t.waits[:0]
	for rank := range t.call.Size {
		if index, sequence := t.word(rank, which); rank != t.call.Rank && t.sets(rank, which) {
			t.waits = append(t.waits, driver.Word{Address: t.cache.words.address + uintptr(8*index), Value: sequence})
		}
	}
	return s.WaitWords(t.waits)
}

func (t *Transfer) reached(rank, which int, beyond uint64) bool {
	index, sequence := t.word(rank, which)
	return t.cache.node.Words()[index].Load() >= sequence+beyond
}

// Queue implements [transport.StreamOp].
func (t *Transfer) Queue(s driver.Stream, phase int) error {
	switch {
	case phase == 0:
		return t.write(s, ready, 0)
	case phase == 1 && t.worker.Index >= 0:
		if err := t.wait(s, ready); err != nil {
			return err
		}
		if err := t.launch(s); err != nil {
			return err
		}
		return t.write(s, done, 0)
	case phase == 2:
		if err := t.wait(s, done); err != nil {
			return err
		}
		return t.write(s, done, 1)
	}
	return nil
}

// ErrForced is the error of an operation whose stream was freed because the communicator broke.
var ErrForced = errors.New("the stream was let go before the data arrived")

// Serve implements [transport.StreamOp].
func (t *Transfer) Serve(w *transport.Waiter) error {
	return t.verdict(w.WaitUntil(t.Passed, t.Lagging))
}

// Passed reports whether this rank's stream has passed the operation. It never fails.
func (t *Transfer) Passed() (bool, error) { return t.reached(t.call.Rank, done, 1), nil }

func (t *Transfer) verdict(err error) error {
	if err == nil && t.segment.Forced() {
		return ErrForced
	}
	return err
}

func (t *Transfer) haveAllReached(which int) bool {
	for rank := range t.call.Size {
		if t.sets(rank, which) && !t.reached(rank, which, 0) {
			return false
		}
	}
	return true
}

// MarkReady sets this rank's ready word from the host, and reports whether all ranks have set theirs.
// The work on the buffers' streams must have ended. Either Queue or RunOnHost may follow.
func (t *Transfer) MarkReady() bool {
	t.raise(t.call.Rank, ready)
	return t.haveAllReached(ready)
}

// RunOnHost does on the host what this rank's stream would, which the peers cannot tell from Queue.
// The work on the buffers' streams must have ended.
func (t *Transfer) RunOnHost(w *transport.Waiter) error {
	all := func(which int) error {
		return w.WaitUntil(func() (bool, error) { return t.haveAllReached(which), nil }, t.Lagging)
	}
	t.raise(t.call.Rank, ready)
	if err := t.verdict(all(ready)); err != nil {
		return err
	}
	if err := t.doShare(w); err != nil {
		return err
	}
	t.raise(t.call.Rank, done)
	return t.verdict(all(done))
}

// Lagging returns the ranks whose streams have yet to do their part.
func (t *Transfer) Lagging() []int {
	t.awaited = t.awaited[:0]
	for rank := range t.call.Size {
		if !t.reached(rank, ready, 0) || t.sets(rank, done) && !t.reached(rank, done, 0) {
			t.awaited = append(t.awaited, t.ranks[rank])
		}
	}
	return t.awaited
}

// UnblockStream implements [transport.StreamOp].
func (t *Transfer) UnblockStream() {
	t.segment.Force()
	for i := range 2 * len(t.ranks) { // t.call may be another call's by now
		t.raise(i/2, i%2)
	}
}

// raise sets a word to its sequence from the host, unless it has got that far.
func (t *Transfer) raise(rank, which int) {
	index, sequence := t.word(rank, which)
	word := &t.cache.node.Words()[index]
	for old := word.Load(); old < sequence && !word.CompareAndSwap(old, sequence); {
		old = word.Load()
	}
}

var _ transport.StreamOp = (*Transfer)(nil)
