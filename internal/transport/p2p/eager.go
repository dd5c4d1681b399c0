package p2p

import (
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/wait"
)

// EagerMessage is a message on the host that is tried at once, without being posted. Its fields are those of
// a [Message], and a receive updates them in the same way. Its index list is a separate argument, as the compiler would
// otherwise move Data to the heap.
type EagerMessage struct {
	Address
	Peer int
	Call transport.Signature
	Data *memory.Region
}

// eagerReceive is the receive that TryReceive is polling for.
type eagerReceive struct {
	Address
	peer    int
	call    transport.Signature
	data    memory.Region
	indexes *memory.IndexList
	active  bool
}

// TrySend sends m if it can go as one frame now, and reports whether it did.
func (e *Engine) TrySend(m *EagerMessage, indexes *memory.IndexList) (sent bool) {
	p, n := &e.peers[m.Peer], m.Call.BlockBytes()
	if !p.isEager(n, m.Data, indexes) {
		return false
	}
	e.mu.Lock()
	if e.err == nil && p.backlog.length == 0 {
		if h, body := p.reserveFirst(n); h != nil {
			copyToPeer(p.writer, body, m.Data, indexes, &m.Call, 0, n)
			h.setFirstFrame(frameEager, &m.Call, &m.Address, n)
			e.commit(p)
			sent = e.err == nil
		}
	}
	if e.config.Far != nil {
		e.flushLater()
	}
	e.mu.Unlock()
	return sent
}

// pollsPerLock lets TryReceive see a frame soon after it arrives, and other goroutines have the engine soon.
const pollsPerLock = 16

// TryReceive receives m if it is the next frame to arrive within a spin, and nothing else is pending.
func (e *Engine) TryReceive(m *EagerMessage, indexes *memory.IndexList, policy *wait.Policy) (received bool) {
	var backoff wait.Backoff
	for w := &e.eagerReceive; ; {
		e.mu.Lock()
		if e.live.length > 0 || e.asyncCount > 0 || e.unexpected.bytes > 0 || e.err != nil {
			e.mu.Unlock()
			return false
		}
		w.Context, w.Lane, w.peer, w.Tag, w.data, w.indexes, w.active = m.Context, m.Lane, m.Peer, m.Tag, *m.Data, indexes, true
		w.call.Set(&m.Call)
		isShm := m.Peer != transport.AnyRank && e.peers[m.Peer].heap != nil
		for polls := 1; ; polls++ {
			if !isShm {
				e.progress()
			} else if _, err := e.config.Near.PollPeer(m.Peer, e); err != nil { // the others' frames can wait in their rings
				e.failEngine(err)
			}
			if !w.active || !isShm || polls == pollsPerLock || e.unexpected.bytes > 0 || e.err != nil || !backoff.Spin(policy, wait.CheapPoll) {
				break
			}
		}
		received, m.Peer, m.Call.Count = !w.active, w.peer, w.call.Count
		w.active, w.data.Ptr, w.data.Mem, w.indexes = false, nil, nil, nil
		if e.mu.Unlock(); received || !backoff.Linger(policy, wait.CostlyPoll) {
			return received
		}
	}
}

// tryComplete ends the awaited receive with a frame, if that is all of a message that fits.
func (w *eagerReceive) tryComplete(rank int, h *header, body []byte) bool {
	if h.kind != frameEager || h.Address != w.Address || w.peer != rank && w.peer != transport.AnyRank || !h.matchesReceive(&w.call, w.call.Kind == transport.RecvUpTo) {
		return false
	}
	w.indexes.Scatter(unsafe.Pointer(unsafe.SliceData(body)), &w.data, int(w.call.ElemSize), 0, len(body))
	w.peer, w.call.Count, w.active = rank, w.call.Elements(len(body)), false
	return true
}
