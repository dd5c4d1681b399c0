package core

import (
	"sync"
	"time"

	"github.com/gpucomm/gpucomm/internal/wait"
)

// proxyIdle lets a proxy sleep through operations that need nothing of the host, such as direct ones.
// Spinning for them would take a core from the program that is busy queueing more.
type proxyIdle struct {
	mu          sync.Mutex
	woken       sync.Cond
	activeCount int // Flushes, and queued operations that do need the host
	alarm       *time.Timer
	set         bool
}

// addActiveCount adds to the reasons for staying awake.
func (z *proxyIdle) addActiveCount(delta int) {
	z.mu.Lock()
	z.activeCount += delta
	z.mu.Unlock()
	if delta > 0 {
		z.woken.Broadcast()
	}
}

// sleep reports false, at once, if there is a reason to stay awake.
func (z *proxyIdle) sleep(d time.Duration) bool {
	z.mu.Lock()
	defer z.mu.Unlock()
	switch {
	case z.activeCount > 0:
		return false
	case z.alarm == nil:
		z.woken.L = &z.mu
		z.alarm = time.AfterFunc(d, func() {
			z.mu.Lock()
			z.set = false
			z.mu.Unlock()
			z.woken.Broadcast()
		})
	case !z.set:
		z.alarm.Reset(d)
	}
	z.set = true
	z.woken.Wait()
	return true
}

// pollableOp is a queued route in which the host only looks on.
type pollableOp interface {
	Passed() (bool, error)
	Lagging() []int
}

// getPollableOp returns nil if the host has a part in o, or a trace wants the exact time of its end.
func (o *operation) getPollableOp() pollableOp {
	if route, ok := o.execution.queued.(pollableOp); ok && o.waiter.Track == nil {
		return route
	}
	return nil
}

// waitIdle returns when the stream has passed o, when activeCount > 0, or when the wait is hopeless.
func (o *operation) waitIdle(route pollableOp) {
	for nap := wait.Tick / 8; ; nap = wait.Tick / 2 {
		if passed, _ := route.Passed(); passed || !o.comm.proxy.idle.sleep(nap) {
			return
		}
		if passed, _ := route.Passed(); passed || o.Check(route.Lagging()) != nil {
			return
		}
	}
}
