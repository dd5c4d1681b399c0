package p2p

import (
	"slices"
	"time"
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/wait"
)

// controlMessage is a frame about a communicator, for a rank that shares no memory with this one.
type controlMessage struct {
	rank    int
	kind    frameKind
	context uint64
	body    []byte
}

// queryInterval is how often a remote rank that is being waited for is asked whether it has closed.
// Asking is cheaper than every rank telling every other.
const queryInterval = 200 * time.Millisecond

// Abort tells ranks that a communicator has broken, and polls for up to a tick for the frames to leave.
func (e *Engine) Abort(context uint64, ranks []int, cause []byte) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, rank := range ranks {
		e.controlQueue = append(e.controlQueue, controlMessage{rank, frameAbort, context, cause})
	}
	for end := wait.Now() + wait.Tick; e.hasUnsentFrames() && wait.Now() < end; {
		e.progress()
	}
	e.flushLater()
}

// SendPosition sends body to the [Control] of ranks, and does not wait.
func (e *Engine) SendPosition(context uint64, ranks []int, body []byte) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.err != nil {
		return
	}
	for _, rank := range ranks {
		e.controlQueue = append(e.controlQueue, controlMessage{rank, framePosition, context, body})
	}
	e.sendControlMessages()
	e.flushLater()
}

func (e *Engine) sendControlMessages() {
	e.controlQueue = slices.DeleteFunc(e.controlQueue, func(n controlMessage) bool {
		p := &e.peers[n.rank]
		h, body := p.reserve(len(n.body))
		if h == nil {
			return false
		}
		*h = header{kind: n.kind, Address: Address{Context: n.context}, bytes: len(n.body)}
		copy(unsafe.Slice((*byte)(body), len(n.body)), n.body)
		e.commit(p)
		return true
	})
}

// queryLimiter limits each rank to one state query for each communicator in a queryInterval.
type queryLimiter struct {
	intervalStart time.Duration
	sent          map[queryKey]bool
}

type queryKey struct {
	context uint64
	rank    int // or transport.AnyRank
}

// tryAdd reports whether key has had no query in the current interval, and records one.
func (p *queryLimiter) tryAdd(key queryKey, now time.Duration) bool {
	if p.sent == nil {
		p.sent = map[queryKey]bool{}
	}
	if now-p.intervalStart > queryInterval {
		p.intervalStart = now
		clear(p.sent)
	}
	wasSent := p.sent[key]
	p.sent[key] = true
	return !wasSent
}

func (e *Engine) queryCommState(m *Message, now time.Duration) {
	isLocal := e.config.Far == nil || m.Peer >= 0 && e.config.Near.Has(m.Peer)
	if !isLocal && now-m.sweptAt >= queryInterval && e.queries.tryAdd(queryKey{m.Context, m.Peer}, now) {
		e.queueStateQuery(m.Context, m.Peer)
	}
}

// queueStateQuery asks rank whether it has closed context. A receive from any rank can complete while one
// rank is open, so a negative rank queries only the first remote rank that is not known to have closed.
func (e *Engine) queueStateQuery(context uint64, rank int) {
	if rank < 0 {
		rank = e.config.Control.FindOpenRank(context)
	}
	// Queries to a rank that is not polling must not accumulate.
	n := controlMessage{rank: rank, kind: frameStateQuery, context: context}
	isQueued := func(other controlMessage) bool {
		return other.rank == n.rank && other.kind == frameStateQuery && other.context == context
	}
	if rank >= 0 && !slices.ContainsFunc(e.controlQueue, isQueued) {
		e.controlQueue = append(e.controlQueue, n)
	}
}

func (e *Engine) handleControlMessage(rank int, h *header, body []byte) {
	switch control := e.config.Control; h.kind {
	case frameAbort:
		control.Aborted(h.Context, slices.Clone(body))
		e.nextSweep = 0
	case framePosition:
		control.HandlePosition(h.Context, rank, body)
	case frameClosed:
		control.Closed(h.Context, rank)
		if e.queries.sent[queryKey{h.Context, transport.AnyRank}] { // the next rank need not wait for an interval
			e.queueStateQuery(h.Context, transport.AnyRank)
		}
	default:
		if isClosed, cause := control.State(h.Context); cause != nil {
			e.controlQueue = append(e.controlQueue, controlMessage{rank, frameAbort, h.Context, cause})
		} else if isClosed {
			e.controlQueue = append(e.controlQueue, controlMessage{rank: rank, kind: frameClosed, context: h.Context})
		}
	}
}

// hasUnsentFrames reports whether frames have yet to leave.
func (e *Engine) hasUnsentFrames() bool {
	return e.err == nil && e.config.Far != nil && (len(e.controlQueue) > 0 || !e.config.Far.Flushed())
}

// flushLater keeps frames moving after the last waiter has gone.
func (e *Engine) flushLater() {
	const delay = 200 * time.Microsecond
	if e.flushing || !e.hasUnsentFrames() {
		return
	}
	if e.flushing = true; e.flusher != nil {
		e.flusher.Reset(delay)
		return
	}
	e.flusher = time.AfterFunc(delay, func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.flushing = false
		if e.err == nil && e.progressOwner == nil {
			e.progress()
		}
		e.flushLater()
	})
}
