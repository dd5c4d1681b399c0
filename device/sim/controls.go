package sim

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/gpucomm/gpucomm/device"
)

// Controls lets a test watch and disturb one simulated context. It is safe for concurrent use.
type Controls struct{ context *context }

// Control returns the controls of d. It panics if d is not simulated.
func Control(d *device.Device) *Controls {
	c, ok := d.Driver().(*context)
	if !ok {
		panic(fmt.Sprintf("sim.Control: %v is not simulated", d))
	}
	return &Controls{c}
}

func (t *Controls) locked(f func(*context)) {
	t.context.mu.Lock()
	defer t.context.mu.Unlock()
	f(t.context)
}

// Counters returns the context's counters.
func (t *Controls) Counters() (n Counters) {
	t.locked(func(c *context) { n = c.counters })
	return n
}

// Count returns how many calls of one kind have been made.
func (t *Controls) Count(call Call) (n int) {
	if call == anyCall {
		return t.Counters().Calls
	}
	t.locked(func(c *context) { n = c.calls[call] })
	return n
}

// ResetCounters zeroes the counts of bytes moved and calls made, and lowers the peak of pinned memory
// to what is pinned now.
func (t *Controls) ResetCounters() {
	t.locked(func(c *context) {
		n := c.counters
		c.calls = [callCount]int{}
		c.counters = Counters{
			PinnedBytes: n.PinnedBytes, PeakPinnedBytes: n.PinnedBytes, DeviceBytes: n.DeviceBytes,
			Imports: n.Imports, Streams: n.Streams, Events: n.Events,
		}
	})
}

// Fail arms a fault, beside any others. To fail each call of a program in turn, run it with Nth of 1,
// 2 and so on, until [Counters.Injected] stays 0.
func (t *Controls) Fail(f Fault) {
	t.locked(func(c *context) { c.faults, c.checkFaults = append(c.faults, f), injectFault })
}

// ClearFaults disarms all faults. A broken context stays broken.
func (t *Controls) ClearFaults() {
	t.locked(func(c *context) { c.faults = nil })
}

// Hide makes Import fail for memory on a GPU, as when a scheduler hides it from the process.
func (t *Controls) Hide(gpu int) {
	t.locked(func(c *context) { c.hidden[gpu] = true })
}

// AllocUnexportable is Alloc for memory that Export refuses, as it does memory from a pool, from the
// virtual memory calls, or managed. The driver's Free releases it.
func (t *Controls) AllocUnexportable(bytes int) (uintptr, error) {
	return t.context.alloc(bytes, false)
}

// Delay queues a pause of at least d on s, like a long kernel. It is not counted as a call.
func (t *Controls) Delay(s *device.Stream, d time.Duration) {
	t.queue(s, work{call: CallRecord, delay: max(d, 0)})
}

// Hold stalls s, after the work now queued, until release is called or the device is closed. It is
// not counted as a call, and release may be called more than once.
func (t *Controls) Hold(s *device.Stream) (release func()) {
	released := new(atomic.Uint64)
	t.queue(s, work{call: CallWaitWord, word: released, value: 1})
	return func() { released.Store(1) }
}

func (t *Controls) unwrapStream(s *device.Stream) *stream {
	own, ok := s.Driver().(*stream)
	if !ok || own.context != t.context {
		panic("sim: the stream is not of the device under control")
	}
	return own
}

func (t *Controls) queue(s *device.Stream, w work) {
	own := t.unwrapStream(s)
	t.locked(func(c *context) {
		if c.usable() == nil {
			own.end = own.end.queue.push(w, nil)
		}
	})
}
