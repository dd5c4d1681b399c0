package p2p

import (
	"fmt"
	"math/bits"
	"slices"
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/transport"
)

// unexpectedMessage is the first frame of a message that matches no posted receive.
type unexpectedMessage struct {
	byPeer, byAny node[unexpectedMessage]
	rank          int
	header        header
	body          []byte
}

type unexpectedQueue struct {
	byPeer, byAny table[unexpectedMessage]
	bytes         int
	// spare goes by the length of the body. In one list, every body would in time grow to the longest.
	spare [8][]*unexpectedMessage
}

const (
	unexpectedMessageBytes = int(unsafe.Sizeof(unexpectedMessage{}))
	// The most messages of one length that are kept for reuse, and the most bytes in their bodies.
	maxSpare, maxSpareBytes = 256, 512 << 10
)

func (s *unexpectedQueue) getSpareList(body []byte) *[]*unexpectedMessage {
	return &s.spare[min(bits.Len(uint(len(body))/256), len(s.spare)-1)]
}

func (s *unexpectedQueue) add(rank int, h *header, body []byte) {
	var a *unexpectedMessage
	if spare := s.getSpareList(body); len(*spare) > 0 {
		last := len(*spare) - 1
		a, *spare = (*spare)[last], (*spare)[:last]
	} else {
		a = new(unexpectedMessage)
	}
	a.rank, a.header, a.body = rank, *h, append(a.body[:0], body...)
	s.byPeer.add(&a.byPeer, h.makeKey(rank), a)
	s.byAny.add(&a.byAny, h.makeKey(transport.AnyRank), a)
	s.bytes += getCharge(len(body))
}

func (s *unexpectedQueue) remove(a *unexpectedMessage) {
	s.byPeer.remove(&a.byPeer)
	s.byAny.remove(&a.byAny)
	s.bytes -= getCharge(len(a.body))
	if spare := s.getSpareList(a.body); len(*spare) < maxSpare && len(*spare)*len(a.body) < maxSpareBytes {
		*spare = append(*spare, a)
	}
}

// send sends the first frame of m, unless earlier sends to its peer are still waiting for space.
func (e *Engine) send(m *Message) {
	p := &e.peers[m.Peer]
	if p.backlog.length > 0 || !e.sendFirstFrame(p, m) {
		p.backlog.moveToBack(&m.queued, m)
		e.markBusy(p)
	}
}

// sendFirstFrame sends the first frame of m, and reports whether there was space.
func (e *Engine) sendFirstFrame(p *peer, m *Message) bool {
	n := m.Call.BlockBytes()
	kind, length := frameRTS, rendezvousHeaderBytes
	if !m.MatchOnly && (n == 0 || !m.Data.OnDevice() && p.isEager(n, &m.Data, m.IndexList)) {
		kind, length = frameEager, n
	}
	h, body := p.reserveFirst(length)
	if h == nil {
		return false
	}
	m.queued.remove()
	if kind == frameEager {
		m.read(p.writer, body, 0, n)
	} else {
		e.assignID(m)
		m.remainingBytes = n
		rts := m.makeRendezvousHeader(p)
		if rts.access == mapped && p.rank != e.config.Rank && n <= transport.CachedBytes && m.Data.Rewritten() && p.writer.Wanted() {
			rts = rendezvousHeader{id: m.id}
		}
		*(*rendezvousHeader)(body) = rts
	}
	h.setFirstFrame(kind, &m.Call, &m.Address, n)
	if e.commit(p); kind == frameEager {
		e.completeMessage(m)
	}
	return true
}

// assignID gives m the ID by which later frames refer to it.
func (e *Engine) assignID(m *Message) {
	e.lastID++
	m.id = e.lastID
	e.byID.add(&m.byID, key{Address{Tag: m.id}, m.Peer}, m)
}

// sendBacklog sends the first frames of p.backlog while there is credit and link space.
func (e *Engine) sendBacklog(p *peer) (moved bool) {
	for m := p.backlog.getFirst(); m != nil && e.sendFirstFrame(p, m); m = p.backlog.getFirst() {
		moved = true
	}
	return moved
}

func (e *Engine) receive(m *Message) {
	waiting := &e.unexpected.byPeer
	if m.Peer == transport.AnyRank {
		waiting = &e.unexpected.byAny
	}
	if a := waiting.findOldest(m.makeKey(m.Peer)); a != nil {
		e.match(m, a.rank, &a.header, a.body)
		e.unexpected.remove(a)
		return
	}
	e.countPosted(m, 1)
	e.order++
	m.order = e.order
	e.postedQueue.add(&m.posted, m.makeKey(m.Peer), m)
}

func (e *Engine) removePosted(m *Message) {
	if m.posted.next != nil {
		e.countPosted(m, -1)
	}
	e.postedQueue.remove(&m.posted)
}

func (e *Engine) countPosted(m *Message, delta int) {
	if m.Peer == transport.AnyRank {
		e.anyCount += delta
	} else {
		e.peers[m.Peer].postedCount += delta
	}
}

// handleFirstFrame gives a message's first frame to the oldest receive that fits, or keeps it for a later one.
func (e *Engine) handleFirstFrame(rank int, h *header, body []byte) {
	m := e.postedQueue.findOldest(h.makeKey(rank))
	if e.anyCount > 0 {
		if wildcard := e.postedQueue.findOldest(h.makeKey(transport.AnyRank)); wildcard != nil && (m == nil || wildcard.order < m.order) {
			m = wildcard
		}
	}
	if m != nil {
		e.removePosted(m)
		e.match(m, rank, h, body)
		return
	}
	if !e.isExpected(h.Context) {
		return
	}
	if e.unexpected.add(rank, h, body); e.unexpected.bytes > e.config.MaxUnmatched {
		e.handleOverflow()
	}
}

func (e *Engine) match(m *Message, rank int, h *header, body []byte) {
	m.Peer = rank
	if !h.matchesReceive(&m.Call, m.UpTo) || h.Tag != m.Tag {
		e.failMessage(m, &transport.Mismatch{Ranks: [2]int{rank, e.config.Rank}, Calls: [2]transport.Signature{h.getSignature(), m.Call}})
		return
	}
	if h.bytes != m.Call.BlockBytes() {
		m.Call.Count = h.bytes / int(h.elemSize)
		m.Data.Narrow(0, h.bytes)
	}
	switch {
	case h.kind == frameRTS:
		if err := e.handleRTS(m, parseRendezvousHeader(body)); err != nil {
			e.failMessage(m, fmt.Errorf("receiving from rank %d: %w", rank, err))
		}
		return
	case len(body) == 0:
	case !m.Data.OnDevice():
		m.write(body, 0)
	case m.Owner != nil:
		m.uploadBuffer = append(m.uploadBuffer[:0], body...)
		m.Owner.Upload(m.uploadBuffer)
	default:
		e.failMessage(m, fmt.Errorf("rank %d sent an eager frame to a receive into device memory", rank))
	}
	e.completeMessage(m)
}

func (e *Engine) isExpected(context uint64) bool {
	return e.config.Control == nil || e.config.Control.Expects(context)
}

// Forget drops the unmatched messages of communicators that are no longer expected.
func (e *Engine) Forget() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.overflowed = slices.DeleteFunc(e.overflowed, func(context uint64) bool { return !e.isExpected(context) })
	for _, a := range e.unexpected.byPeer.listItems() {
		if !e.isExpected(a.header.Context) {
			e.unexpected.remove(a)
		}
	}
}
