// Package trace writes one Chrome trace for a whole job, which Perfetto opens.
//
// Every rank adds its events to the same file, ten times a second. The file is valid JSON after each
// addition, so a job that fails, hangs or is killed leaves a trace up to its last moments.
package trace

import (
	"errors"
	"fmt"
	"sync"
	"time"
)

const (
	// A rank tries to write once it holds flushBytes, and waits for the lock once it holds maxBytes.
	flushBytes = 64 << 10
	maxBytes   = 1 << 20
	// tick is the longest that an event is held, and how long an operation runs before the trace shows it.
	tick = 100 * time.Millisecond
	// lockTimeout is how long a blocking flush waits for another to finish writing.
	lockTimeout = 5 * time.Second
)

// Recorder writes one rank's events. The nil Recorder records nothing.
type Recorder struct {
	rank int
	zero time.Time

	mu      sync.Mutex
	file    file
	pending []byte
	flushAt int
	timer   *time.Timer
	tracks  []*Track
	busy    int   // all tracks before this one are
	err     error // the first failure, after which nothing is written
	closed  bool
}

// Open joins the trace that [Create] started at path, as a rank.
func Open(path string, rank int) (*Recorder, error) {
	f, zero, err := openFile(path)
	if err != nil {
		return nil, err
	}
	r := &Recorder{rank: rank, zero: zero, file: f, flushAt: flushBytes}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.add(event{phase: metadata, name: "process_name", details: map[string]any{"name": fmt.Sprint("rank ", rank)}})
	r.add(event{phase: metadata, name: "process_sort_index", details: map[string]any{"sort_index": rank}})
	r.timer = time.AfterFunc(tick, r.handleTick)
	return r, nil
}

func (r *Recorder) now() int64 { return max(int64(time.Since(r.zero)), 0) }

func (r *Recorder) add(e event) {
	if r.err != nil || r.closed {
		return
	}
	r.pending, r.err = e.appendTo(r.pending, r.rank)
	switch {
	case len(r.pending) >= maxBytes:
		r.flushBlocking()
	case len(r.pending) >= r.flushAt:
		r.tryFlush(0)
	}
}

// tryFlush writes what is pending, unless another rank is writing for longer than timeout.
func (r *Recorder) tryFlush(timeout time.Duration) (written bool) {
	if r.err == nil && len(r.pending) > 0 {
		err := r.file.add(r.pending, timeout)
		if errors.Is(err, errLocked) {
			r.flushAt = len(r.pending) + flushBytes/8
			return false
		}
		r.err = err
	}
	r.pending, r.flushAt = r.pending[:0], flushBytes
	return true
}

func (r *Recorder) flushBlocking() {
	if !r.tryFlush(lockTimeout) {
		r.pending, r.err = nil, errLocked
	}
}

func (r *Recorder) handleTick() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.closed {
		r.writeRunning(r.now() - int64(tick))
		r.tryFlush(tick / 10)
		r.timer.Reset(tick)
	}
}

// Flush writes what is pending and shows what is running, for a process that may be about to exit.
// It does not wait long for another writer, since a failure is waiting to be reported.
func (r *Recorder) Flush() {
	if r == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.writeRunning(r.now())
	r.tryFlush(tick / 10)
}

// Close writes the rest, and reports the first failure to write.
func (r *Recorder) Close() error {
	if r == nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return nil
	}
	r.timer.Stop()
	r.flushBlocking()
	r.closed = true
	if err := errors.Join(r.err, r.file.Close()); err != nil {
		return fmt.Errorf("the trace is incomplete: %w", err)
	}
	return nil
}
