package p2p

import (
	"time"

	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/wait"
)

// followerPolls is how often a waiter polls for itself before it leaves that to the progress owner.
const followerPolls = 64

// Wait returns when all messages of b have ended, and makes b ready for more.
//
// One waiter at a time is the progress owner, which polls and sleeps for all. The others park, so
// thousands of pending operations cost no more to wait for than one.
func (e *Engine) Wait(w *transport.Waiter, b *Batch) error {
	e.mu.Lock()
	if e.unregisterAsync(b); b.pending > 0 {
		e.await(w, b)
	}
	err := b.err
	b.err, b.messages = nil, nil
	if e.config.Far != nil {
		e.flushLater()
	}
	e.mu.Unlock()
	return err
}

func (e *Engine) await(w *transport.Waiter, b *Batch) {
	start := w.Track.Now()
	var backoff wait.Backoff
	for idle := 0; ; {
		moved := e.poll(b)
		if b.pending == 0 {
			break
		}
		if e.progressOwner == nil {
			e.progressOwner = b
		}
		if moved {
			w.Waited += backoff.Waited()
			backoff = wait.Backoff{}
		} else if idle++; e.progressOwner != b && idle > followerPolls {
			e.park(w, b)
			continue
		}
		e.mu.Unlock()
		shouldSleep := !moved && backoff.Pause(w.Policy, wait.CostlyPoll)
		e.mu.Lock()
		if shouldSleep && e.progressOwner == b {
			w.CaptureStack()
			e.sleep(b, &backoff)
		}
	}
	if e.progressOwner == b {
		e.progressOwner = nil
	}
	if next := e.parked.getFirst(); e.progressOwner == nil && next != nil {
		next.parked.remove()
		next.wake <- struct{}{}
	}
	if waited := backoff.Waited(); waited != 0 {
		w.Waited += waited
		w.Track.Span("waiting for peers", start)
	}
}

// poll makes progress on behalf of b, unless that is done, and periodically runs the abort checks.
func (e *Engine) poll(b *Batch) (moved bool) {
	if b != nil && b.pending == 0 {
		return false
	}
	e.polling = b
	moved = e.progress()
	if e.polls++; e.polls%256 == 0 {
		e.sweep()
	}
	e.polling = nil
	return moved
}

// Poll makes progress for a caller that waits for something else.
func (e *Engine) Poll() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.poll(nil)
}

func (e *Engine) park(w *transport.Waiter, b *Batch) {
	if b.wake == nil {
		b.wake = make(chan struct{}, 1)
	}
	w.CaptureStack()
	e.parked.moveToBack(&b.parked, b)
	e.mu.Unlock()
	start := wait.Now()
	<-b.wake
	w.Waited += wait.Now() - start
	e.mu.Lock()
}

func (e *Engine) sleep(b *Batch, backoff *wait.Backoff) {
	key := e.events.Arm()
	e.sweep()
	if e.poll(b) || b.pending == 0 {
		*backoff = wait.Backoff{}
		return
	}
	timeout := wait.Tick
	if e.config.Far != nil { // which does not notify e.events
		if timeout = backoff.Nap(); e.zeroCopy.running.length > 0 {
			timeout /= 16 // a transfer may move only while it is polled
		}
	}
	e.mu.Unlock()
	e.events.Sleep(key, timeout)
	e.mu.Lock()
}

// sweep fails the batches whose wait must end.
func (e *Engine) sweep() {
	start := wait.Now()
	if start < e.nextSweep {
		return
	}
	for at := e.live.first; at != nil; {
		b := at.item
		at = at.next
		e.checkBatch(b, start)
	}
	for k, batches := range e.sweepGroups {
		for at, isHealthy := batches.first, false; at != nil && !isHealthy; {
			b := at.item
			at = at.next
			isHealthy = e.checkBatch(b, start)
		}
		if batches.length == 0 {
			delete(e.sweepGroups, k)
		}
	}
	// With very many messages pending, sweeping must still be a small part of the time.
	now := wait.Now()
	e.nextSweep = now + min(max(wait.Tick/2, 50*(now-start)), 2*wait.Tick)
}

// checkBatch fails b if its wait must end, and reports whether all its abort checks passed.
func (e *Engine) checkBatch(b *Batch, now time.Duration) (isHealthy bool) {
	isHealthy = true
	for m := b.messages; m != nil && b.pending > 0; m = m.sibling {
		if m.batch == nil {
			continue
		}
		e.awaited[0] = m.Peer
		err := m.AbortChecker.Check(e.awaited[:])
		switch isHealthy = isHealthy && err == nil; {
		case err == nil && m.sweptAt == 0:
			m.sweptAt = now
		case err == nil:
			e.queryCommState(m, now)
		case !m.failedLastCheck: // the peer may have done its part first, and its frames get until the next sweep
			m.failedLastCheck = true
		default:
			e.failMessage(m, err)
		}
	}
	return isHealthy
}
