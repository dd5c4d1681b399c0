package wait

import (
	"math"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// EventCount lets waiters in any process sleep until shared memory changes. It is an event count: the low
// bit says that someone may be asleep, and the other bits count notifications.
//
// A waiter calls Arm, polls once more, then calls Sleep. A writer stores its value atomically, then
// calls NotifyAll. Go's atomics are sequentially consistent on every architecture, so either the last
// poll sees the value or NotifyAll sees the bit. NotifyAll then changes the word, so a Sleep that has not yet
// begun returns at once.
type EventCount struct{ word atomic.Uint32 }

// The futex operations, in the form that works between processes.
const (
	futexWait = 0
	futexWake = 1
)

// Arm registers a sleeper, and returns the key for Sleep.
func (e *EventCount) Arm() uint32 { return e.word.Or(1) | 1 }

// Sleep blocks until a NotifyAll that follows the key's Arm, for at most d. It may return early.
func (e *EventCount) Sleep(key uint32, d time.Duration) {
	ts := unix.NsecToTimespec(int64(d))
	_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(e)), futexWait, uintptr(key),
		uintptr(unsafe.Pointer(&ts)), 0, 0)
}

// NotifyAll wakes all sleepers. With none it is one load.
func (e *EventCount) NotifyAll() {
	if word := e.word.Load(); word&1 != 0 {
		e.wake(word)
	}
}

func (e *EventCount) wake(word uint32) {
	if e.word.CompareAndSwap(word, word+1) { // whoever wins a race here wakes everybody
		_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(e)), futexWake, math.MaxInt32)
	}
}
