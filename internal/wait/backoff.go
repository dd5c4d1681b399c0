// Package wait is how ranks wait for each other: they spin, then yield, then sleep.
package wait

import (
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/internal/cache"
)

// Tick is the longest that a waiter sleeps before it looks for deadlines and dead peers.
const Tick = 10 * time.Millisecond

const (
	// spins lasts a few microseconds: about what it costs to give the core away and get it back.
	spins = 200
	// briefYields is how often a waiter yields before it reads the clock, or yields to other goroutines too.
	briefYields = 8
	// yieldTime makes a wake-up from sleep, at tens of microseconds, a small part of any wait.
	yieldTime = 2 * time.Millisecond
	// maxSleep keeps a waiter that nobody can wake well under 2% of a core.
	maxSleep = 4 * time.Millisecond
)

// Policy suits waiting to the machine. The zero value sleeps at once.
type Policy struct {
	spins      int
	yield      time.Duration
	goroutines bool
}

// NewPolicy returns the policy for ranks that share cores, as goroutines or as processes.
func NewPolicy(ranks, cores int, goroutines bool) Policy {
	p := Policy{yield: yieldTime, goroutines: goroutines}
	if ranks <= cores { // otherwise the awaited rank may need this very core
		p.spins = spins
	}
	return p
}

// Spins reports whether every rank has a core.
func (p *Policy) Spins() bool { return p.spins > 0 }

// Backoff paces one wait. The zero value is a wait that has just begun.
type Backoff struct {
	spent, yields int
	began         time.Duration
}

// What a poll costs, as a share of the spinning.
const (
	CheapPoll  = 1 // a load
	CostlyPoll = 2 // a lock, or a call into a library
)

// Pause is called between two polls. It reports true once the waiter ought to sleep instead.
func (b *Backoff) Pause(p *Policy, cost int) bool { return !b.Spin(p, cost) && b.yield(p) }

// Spin is the part of Pause that keeps the core. It reports false once that is over.
func (b *Backoff) Spin(p *Policy, cost int) bool {
	if b.spent += cost; b.spent > p.spins {
		return false
	}
	cache.Relax()
	return true
}

// Linger is the start of Pause: a spin, or a few yields where ranks share cores. It reports false once
// that is over.
func (b *Backoff) Linger(p *Policy, cost int) bool {
	if p.Spins() {
		return b.Spin(p, cost)
	}
	if b.yields++; p.yield == 0 || b.yields > briefYields {
		return false
	}
	p.yieldProcessor(false)
	return true
}

func (p *Policy) yieldProcessor(toAll bool) {
	if p.goroutines || toAll {
		runtime.Gosched()
	}
	if !p.goroutines || toAll {
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
	}
}

func (b *Backoff) yield(p *Policy) bool {
	b.yields++
	yields := b.yields
	if yields == 1 {
		b.began = Now()
	}
	if p.yield == 0 || yields > briefYields && Now()-b.began > p.yield {
		return true
	}
	p.yieldProcessor(yields%briefYields == 0)
	return false
}

// Waited returns the time since spinning ended.
func (b *Backoff) Waited() time.Duration {
	if b.began == 0 {
		return 0
	}
	return Now() - b.began
}

// Nap is how long to sleep where nobody can wake the waiter: a small part of the wait so far.
func (b *Backoff) Nap() time.Duration { return min(b.Waited()/16+10*time.Microsecond, maxSleep) }

// maxNanosleepers is how many calls of Sleep block a thread each.
const maxNanosleepers = 16

var nanosleeperCount atomic.Int32

// Sleep blocks for d, which may be far below the millisecond that Go's timers resolve. Callers beyond
// maxNanosleepers use those timers, to bound the number of threads.
func Sleep(d time.Duration) {
	if nanosleeperCount.Add(1) > maxNanosleepers {
		nanosleeperCount.Add(-1)
		time.Sleep(d)
		return
	}
	defer nanosleeperCount.Add(-1)
	ts := unix.NsecToTimespec(int64(d))
	_ = unix.Nanosleep(&ts, nil) // a signal only makes the caller poll early
}

var epoch = time.Now().Add(-time.Nanosecond)

// Now returns a monotonic time that is never zero, at half the cost of time.Now.
func Now() time.Duration { return time.Since(epoch) }
