package sim

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/reduceops"
)

// work is one entry of a queue. Its operands are queued beside it.
type work struct {
	call     Call
	ticket   uint64 // rises across the context
	operands int
	delay    time.Duration // before it starts
	doom     error         // an injected fault that takes its place

	n, size   int // elements, and bytes in each
	dsts      int // how many of Combine's operands are outputs
	reduction *reduceops.Reduction
	word      *atomic.Uint64
	value     uint64
	after     mark
	kernel    func(Kernel)
}

// mark is a point in a queue. The zero mark has been reached.
type mark struct {
	queue  *queue
	ticket uint64
}

func (m mark) reached() bool { return m.queue == nil || m.queue.finished >= m.ticket }

// queue is a hardware queue. A goroutine runs its work in order, and exits when there is none.
type queue struct {
	*context
	start func() // run, bound once so that starting the goroutine allocates nothing

	// Guarded by the context's lock.
	work     ring[work] // an entry stays here until it has finished
	spans    ring[span]
	finished uint64 // the ticket of the latest work to finish
	uploaded uint64 // the ticket of the latest upload that has read its source
	delays   *rand.Rand

	// The goroutine's own.
	args     []span
	pointers [2 * driver.MaxOperands]unsafe.Pointer
	targeted []uint64 // a bit for each target of Accumulate
	timer    *time.Timer
}

func newQueue(c *context) *queue {
	q := &queue{
		context: c,
		delays:  rand.New(rand.NewPCG(c.random.Uint64(), 0)),
		timer:   time.NewTimer(time.Hour),
	}
	q.timer.Stop()
	q.start = q.run
	return q
}

func (q *queue) randomDelay() time.Duration {
	if q.config.MaxDelay < 0 {
		return 0
	}
	return time.Duration(q.delays.Int64N(int64(q.config.MaxDelay))) + 1
}

// push queues w. Work on an idle queue is always late, and other work one time in four.
func (q *queue) push(w work, operands []span) mark {
	idle := q.work.len == 0
	if idle || q.delays.IntN(4) == 0 {
		w.delay += q.randomDelay()
	}
	q.queued++
	w.ticket, w.operands = q.queued, len(operands)
	q.work.push(w)
	for _, s := range operands {
		q.spans.push(s)
	}
	if idle {
		q.busy = append(q.busy, q)
		go q.start()
	}
	return mark{q, w.ticket}
}

func (q *queue) run() {
	debug.SetPanicOnFault(true)
	var w work
	more := true
	defer func() {
		if !more {
			return
		}
		// The work touched a bad address, panicked or called runtime.Goexit.
		if q.finish(&w, crash(recover())) {
			go q.start()
		}
	}()
	for more {
		q.mu.Lock()
		w = *q.work.first()
		q.args = q.args[:0]
		for range w.operands {
			q.args = append(q.args, q.spans.pop())
		}
		q.mu.Unlock()
		more = q.finish(&w, q.execute(&w))
	}
}

func crash(cause any) error {
	switch cause := cause.(type) {
	case nil:
		return errors.New("the kernel ended its goroutine")
	case interface{ Addr() uintptr }:
		return fmt.Errorf("illegal access to address %#x", cause.Addr())
	case error:
		return cause
	default:
		return fmt.Errorf("panic: %v", cause)
	}
}

// finish retires w, and reports whether more work is queued.
func (q *queue) finish(w *work, err error) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if err != nil && q.fault.Load() == nil {
		q.setFault(fmt.Errorf("a queued %v failed: %w", w.call, err))
	}
	clear(q.args)
	q.work.pop()
	q.finished = w.ticket
	q.progress.Broadcast()
	if q.work.len > 0 {
		return true
	}
	i := slices.Index(q.busy, q)
	q.busy = slices.Delete(q.busy, i, i+1)
	return false
}

func (q *queue) execute(w *work) error {
	q.pause(w.delay)
	if err := q.fault.Load(); err != nil {
		return *err
	}
	if w.doom != nil {
		return w.doom
	}
	switch w.call {
	case CallRecord:
		return nil
	case CallWaitWord:
		return q.waitWord(w.word, w.value)
	case CallWait:
		q.mu.Lock()
		defer q.mu.Unlock()
		q.waitFor(w.after)
		return nil
	}

	q.running.RLock()
	defer q.running.RUnlock()
	for i := range q.args {
		if r := q.args[i].region; r != nil && r.gone.Load() {
			return fmt.Errorf("the memory at %#x was released before the work ran", r.base)
		}
	}
	return q.touch(w, q.args)
}

// waitFor waits for the work before m, which is dropped quickly if the context breaks or closes.
func (c *context) waitFor(m mark) {
	for !m.reached() {
		c.progress.Wait()
	}
}
