package core

import (
	"sync"
	"time"

	"github.com/gpucomm/gpucomm/internal/transport/p2p"
)

// progressTimer looks after brief requests that have no goroutine. Waking one costs several times as much as
// such an operation, so a request gets one only if its caller has not come to wait for it soon. Those
// that are only messages get none even then: one timer polls for them all, however many they are.
type progressTimer struct {
	engine *p2p.Engine

	mu       sync.Mutex
	requests []*Request
	timer    *time.Timer
	delay    time.Duration // of the timer; zero unless it is set
}

const (
	firstDelay = 200 * time.Microsecond
	lastDelay  = 4 * time.Millisecond
)

func (s *progressTimer) add(r *Request) {
	s.mu.Lock()
	for n := len(s.requests); n > 0 && s.requests[n-1].task.Load() == nil; n-- {
		s.requests[n-1], s.requests = nil, s.requests[:n-1]
	}
	if s.requests = append(s.requests, r); s.delay != firstDelay {
		s.arm(firstDelay)
	}
	s.mu.Unlock()
}

func (s *progressTimer) arm(delay time.Duration) {
	if s.delay = delay; s.timer == nil {
		s.timer = time.AfterFunc(delay, s.expire)
	} else {
		s.timer.Reset(delay)
	}
}

func (s *progressTimer) expire() {
	s.mu.Lock()
	delay := s.delay
	s.delay = 0
	s.mu.Unlock()
	if s.startAsyncProgress(); s.engine.ProgressAsync() {
		s.keepArmed(min(delay+firstDelay, lastDelay))
	}
}

func (s *progressTimer) keepArmed(delay time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.delay == 0 {
		s.arm(delay)
	}
}

// startAsyncProgress makes every request advance without its caller from now on.
func (s *progressTimer) startAsyncProgress() {
	s.mu.Lock()
	requests := s.requests
	s.requests = nil
	s.mu.Unlock()
	for _, r := range requests {
		if r.registerAsync(s) {
			s.keepArmed(firstDelay)
		} else {
			r.detach()
		}
	}
}

// registerAsync leaves a request's messages to the engine, which hands it back to s when they have ended.
func (r *Request) registerAsync(s *progressTimer) (entrusted bool) {
	if r.batch == nil || r.task.Load() == nil {
		return false
	}
	return s.engine.RegisterAsync(r.batch, r.cancelled, func() bool { return r.task.Load() != nil }, func() { s.add(r) })
}
