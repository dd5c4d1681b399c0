package wait

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
)

// maxDirectSleepers is how many sleepers of a [Multiplexer] block a thread each.
const maxDirectSleepers = 4

// Multiplexer lets any number of goroutines sleep on different event counts with a bounded number of
// threads. The first few sleep in the kernel. The others park, and one watcher goroutine sleeps for
// them on an event count that all notifiers share.
type Multiplexer struct {
	shared      *EventCount
	directCount atomic.Int32

	mu         sync.Mutex
	parked     []parkedSleeper
	isWatching bool
}

type parkedSleeper struct {
	events *EventCount
	key    uint32
	wake   chan struct{}
}

var wakeChannels = sync.Pool{New: func() any { return make(chan struct{}, 1) }}

// NewMultiplexer returns a multiplexer whose notifiers, in any process, all use shared.
func NewMultiplexer(shared *EventCount) *Multiplexer { return &Multiplexer{shared: shared} }

// NotifyAll is [EventCount.NotifyAll] for an event count whose sleepers use a multiplexer.
func (m *Multiplexer) NotifyAll(events *EventCount) {
	if events.word.Load()&1 != 0 {
		m.wake(events)
	}
}

func (m *Multiplexer) wake(events *EventCount) {
	events.NotifyAll()
	m.shared.NotifyAll()
}

// Sleep is [EventCount.Sleep] with a timeout of one [Tick].
func (m *Multiplexer) Sleep(events *EventCount, key uint32) {
	if m.directCount.Add(1) <= maxDirectSleepers {
		defer m.directCount.Add(-1)
		events.Sleep(key, Tick)
		return
	}
	m.directCount.Add(-1)
	m.mu.Lock()
	if events.word.Load() != key { // the watcher may have handled this notification already
		m.mu.Unlock()
		return
	}
	wake := wakeChannels.Get().(chan struct{})
	if m.parked = append(m.parked, parkedSleeper{events, key, wake}); !m.isWatching {
		m.isWatching = true
		go m.runWatcher()
	}
	m.mu.Unlock()
	<-wake
	wakeChannels.Put(wake)
}

// runWatcher accesses shared memory only while a sleeper is parked, so nothing waits for it before unmapping.
func (m *Multiplexer) runWatcher() {
	for deadline := Now() + Tick; ; {
		m.mu.Lock()
		if m.isWatching = len(m.parked) > 0; !m.isWatching {
			m.mu.Unlock()
			return
		}
		key, now := m.shared.Arm(), Now()
		isExpired := now >= deadline
		if isExpired {
			deadline = now + Tick
		}
		m.wakeSleepers(isExpired)
		m.mu.Unlock()
		runtime.Gosched() // runs a woken goroutine on this thread, without a second wake-up
		m.shared.Sleep(key, max(deadline-Now(), 0))
	}
}

func (m *Multiplexer) wakeSleepers(isExpired bool) {
	m.parked = slices.DeleteFunc(m.parked, func(s parkedSleeper) bool {
		if !isExpired && s.events.word.Load() == s.key {
			return false
		}
		s.wake <- struct{}{}
		return true
	})
}
