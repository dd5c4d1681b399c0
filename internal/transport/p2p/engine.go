// Package p2p is point-to-point messaging over any [link.Link]: tags, lanes, matching, long messages
// and cancellation, written once for shared memory and for MPI.
package p2p

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/gpucomm/gpucomm/internal/cache"
	"github.com/gpucomm/gpucomm/internal/heap"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/link"
	"github.com/gpucomm/gpucomm/internal/wait"
)

// ShmLink is a link through shared memory.
type ShmLink interface {
	link.Link
	// Has reports whether the link reaches a rank.
	Has(rank int) bool
	// PollPeer is Poll for one rank's frames. It reports whether r wants more.
	PollPeer(rank int, r link.Receiver) (more bool, err error)
	// Heap returns the heap of a rank that it reaches.
	Heap(rank int) *heap.Peer
	// GetEventCount returns the event count that is notified when there may be frames, or space for them.
	GetEventCount() *wait.EventCount
}

// NetLink is a link that reaches every rank.
type NetLink interface {
	link.Link
	link.ZeroCopyLink
}

// Control carries the state of communicators between nodes. It is called with the engine locked.
type Control interface {
	// Aborted says that a communicator has broken elsewhere.
	Aborted(context uint64, cause []byte)
	// Closed says that a rank has closed a communicator.
	Closed(context uint64, rank int)
	// FindOpenRank returns a remote rank of a communicator that is not known to have closed it, or -1.
	FindOpenRank(context uint64) int
	// CheckNotAborted fails if a peer may have taken back memory that has just been read, for a pending message.
	CheckNotAborted(context uint64) error
	// Expects reports whether a receive may yet be posted on a communicator.
	Expects(context uint64) bool
	// HandlePosition gets what a rank has passed to SendPosition. The body is valid only during the call.
	HandlePosition(context uint64, rank int, body []byte)
	// IsAwaited reports whether this rank waits for rank, directly or through other ranks of its node,
	// by waits confirmed after since, in Unix nanoseconds.
	IsAwaited(rank int, since int64) bool
	// AbortContext breaks a communicator on this node, and returns what its other nodes must be sent.
	AbortContext(context uint64, err error) (remoteRanks []int, cause []byte)
	// State tells a peer whether a communicator is closed here, or why it is broken.
	State(context uint64) (isClosed bool, cause []byte)
}

// Config is what an [Engine] runs on.
type Config struct {
	Rank, Size int
	Near       ShmLink
	Far        NetLink // nil on one node
	AllFar     bool    // use Far for the node's other ranks too
	Control    Control
	// MaxUnmatched is the limit in bytes of the unexpected queue.
	MaxUnmatched int
}

// Engine moves one rank's messages. It has no goroutine: whoever waits makes progress for all.
type Engine struct {
	config Config
	peers  []peer
	events *wait.EventCount

	mu           sync.Mutex
	err          error // ends everything
	postedQueue  table[Message]
	anyCount     int // of the receives, those from any rank
	order        uint64
	unexpected   unexpectedQueue
	byID         table[Message]
	lastID       uint32
	busyPeers    []*peer // those with a message in one of their queues
	controlQueue []controlMessage
	queries      queryLimiter
	zeroCopy     zeroCopyState
	eagerReceive eagerReceive

	creditThreshold int      // the least credit that is returned
	creditors       []*peer  // those that are owed that much
	overflowed      []uint64 // contexts of which messages were dropped, so that no later one may match

	live, parked  list[Batch]
	sweepGroups   map[sweepKey]*list[Batch] // lists of live batches that are not in live
	progressOwner *Batch                    // whose waiter polls and sleeps for all
	polling       *Batch                    // whose waiter is in a poll now
	polls         int
	asyncCount    int // batches
	nextSweep     time.Duration
	awaited       [1]int
	flusher       *time.Timer
	flushing      bool
}

type peer struct {
	rank         int
	link         link.Link
	heap         *heap.Peer    // nil on a network link
	writer       *cache.Writer // nil on a network link
	frame        int           // the longest body
	backlog      list[Message] // sends that wait for credit or link space
	active       list[Message] // matched messages with work at this end
	deferred     list[Message] // zero-copy receives that have yet to start
	receiveCount int           // running zero-copy receives
	isBusy       bool          // in Engine.busyPeers
	credit       int           // bytes that may still be sent to it
	creditOwed   int           // bytes received from it since credit was last returned
	exemptedAt   int64         // when it last got credit although it was throttled, in Unix nanoseconds
	postedCount  int           // unmatched receives from it
}

// New returns an engine.
func New(config Config) *Engine {
	e := &Engine{config: config, peers: make([]peer, config.Size), events: config.Near.GetEventCount(), sweepGroups: map[sweepKey]*list[Batch]{}}
	for rank := range e.peers {
		p := &e.peers[rank]
		if p.rank, p.link = rank, config.Far; config.Near.Has(rank) && (!config.AllFar || rank == config.Rank) {
			p.link, p.heap, p.writer = config.Near, config.Near.Heap(rank), new(cache.Writer)
		}
		p.frame, p.credit = (p.link.MaxFrame()-headerBytes)&^63, getCreditWindow(config.Size)
	}
	e.creditThreshold = getCreditWindow(config.Size) / 2
	return e
}

// Post starts m as a part of b. Messages match in the order in which they are posted.
func (e *Engine) Post(b *Batch, m *Message) {
	e.mu.Lock()
	e.post(b, m)
	e.wakeProgressOwner()
	e.mu.Unlock()
}

// wakeProgressOwner wakes the progress owner if there is work for it.
func (e *Engine) wakeProgressOwner() {
	if e.progressOwner != nil && len(e.busyPeers) > 0 {
		e.events.NotifyAll()
	}
}

func (e *Engine) post(b *Batch, m *Message) {
	if b.err == nil {
		b.err = e.err
	}
	if b.err != nil {
		b.matched = true
		return
	}
	if b.messages == nil {
		b.matched = false
	}
	if b.pending++; b.pending == 1 {
		e.live.moveToBack(&b.live, b)
	}
	m.state = state{}
	m.batch, m.sibling, b.messages = b, b.messages, m
	if m.Send {
		e.send(m)
	} else {
		e.receive(m)
	}
}

// completeMessage completes m without error, and wakes the waiter when m.batch.pending reaches 0.
func (e *Engine) completeMessage(m *Message) {
	b := m.batch
	if b == nil {
		return
	}
	e.byID.remove(&m.byID)
	m.queued.remove()
	m.batch, b.matched = nil, true
	if b.pending--; b.pending == 0 {
		e.completeBatch(b)
	}
}

func (e *Engine) completeBatch(b *Batch) {
	if onComplete := e.unregisterAsync(b); onComplete != nil {
		onComplete()
	}
	b.live.remove()
	if b.parked.list != nil {
		b.parked.remove()
		b.wake <- struct{}{}
	} else if b == e.progressOwner && b != e.polling {
		e.events.NotifyAll()
	}
}

// failMessage ends all that is pending in the batch of culprit. Nothing touches their Go memory afterwards.
func (e *Engine) failMessage(cause *Message, err error) {
	if b := cause.batch; b != nil {
		b.firstFailed = cause
		e.failBatch(b, err)
	}
}

func (e *Engine) failBatch(b *Batch, err error) {
	for m := b.messages; m != nil; m = m.sibling {
		if m.batch == nil {
			continue
		}
		b.matched = b.matched || m.posted.next == nil
		e.removePosted(m)
		e.byID.remove(&m.byID)
		m.queued.remove()
		e.abandonTransfer(m)
		m.batch = nil
	}
	b.err, b.pending = err, 0
	e.completeBatch(b)
}

// failEngine fails everything, now and later, once the links cannot be trusted.
func (e *Engine) failEngine(err error) {
	if e.err == nil {
		e.err = err
	}
	for _, batches := range append(slices.Collect(maps.Values(e.sweepGroups)), &e.live) {
		for b := batches.getFirst(); b != nil; b = batches.getFirst() {
			b.matched = true
			e.failBatch(b, e.err)
		}
	}
}

func (e *Engine) commit(p *peer) {
	if err := p.link.Commit(p.rank); err != nil {
		e.failEngine(err)
	}
}

// Deliver implements [link.Receiver].
func (e *Engine) Deliver(rank int, frame []byte) (more bool) {
	var h header
	body, err := parseFrame(frame, &h)
	if err == nil && (h.kind == frameEager || h.kind == frameRTS) {
		e.countReceived(&e.peers[rank], len(body))
		if slices.Contains(e.overflowed, h.Context) {
			return e.err == nil
		}
	}
	if err == nil {
		// A frame that was kept may be an earlier message for the same receive.
		if e.eagerReceive.active && e.unexpected.bytes == 0 && e.eagerReceive.tryComplete(rank, &h, body) {
			return false
		}
		switch h.kind {
		case frameEager, frameRTS:
			e.handleFirstFrame(rank, &h, body)
		case frameCredit:
			e.peers[rank].credit += h.bytes
		case frameAbort, frameStateQuery, frameClosed, framePosition:
			e.handleControlMessage(rank, &h, body)
		default:
			err = e.handleMatchedFrame(rank, &h, body)
		}
	}
	if err != nil {
		e.failEngine(fmt.Errorf("protocol violation by rank %d: %w", rank, err))
	}
	// What follows the awaited frame stays in the link, which holds back a fast sender.
	return e.err == nil && !e.eagerReceive.active && (e.polling == nil || e.polling.pending > 0)
}

// progress does all that can be done without waiting, and reports whether that was anything.
func (e *Engine) progress() bool {
	if e.err != nil {
		return false
	}
	moved, err := e.config.Near.Poll(e)
	if netLink := e.config.Far; netLink != nil && err == nil {
		var movedNet bool
		movedNet, err = netLink.Poll(e)
		moved = e.testTransfers() || movedNet || moved
		moved = e.reapAbandoned() || moved
	}
	if err != nil {
		e.failEngine(err)
	}
	if len(e.creditors) > 0 {
		e.returnCredit()
	}
	if len(e.busyPeers)+len(e.controlQueue) > 0 {
		moved = e.serveQueues() || moved
		e.sendControlMessages() // which brings no waiter nearer to its end
	}
	return moved
}

// Close makes sure that the links are not used again. Nothing may be pending.
func (e *Engine) Close() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.failEngine(fmt.Errorf("%w: this rank has closed", transport.ErrPeerLost))
	if e.flusher != nil {
		e.flusher.Stop()
	}
}

// NearOnly reports whether all messages go through shared memory.
func (e *Engine) NearOnly() bool { return e.config.Far == nil }
