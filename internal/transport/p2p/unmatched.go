package p2p

import "github.com/gpucomm/gpucomm/internal/transport"

// UnmatchedMessage describes a message in the unexpected queue.
type UnmatchedMessage struct {
	Address
	Peer int // in the job
	Call transport.Signature
}

// VisitUnmatched takes in the frames that have arrived, and calls visit, with the engine locked, for
// each message of context in the unexpected queue. payload is nil unless the message is eager.
func (e *Engine) VisitUnmatched(context uint64, visit func(m UnmatchedMessage, payload []byte)) {
	const maxPolls = 64 // a peer may keep sending
	e.mu.Lock()
	defer e.mu.Unlock()
	for i := 0; i < maxPolls && e.progress(); i++ {
	}
	for _, a := range e.unexpected.byPeer.listItems() {
		if a.header.Context != context {
			continue
		}
		var payload []byte
		if a.header.kind == frameEager {
			payload = a.body
		}
		visit(UnmatchedMessage{a.header.Address, a.rank, a.header.getSignature()}, payload)
	}
}

// getSignature returns the sender's call, from the first frame of a message.
func (h *header) getSignature() transport.Signature {
	return transport.Signature{
		Count: h.bytes / int(h.elemSize), ElemSize: h.elemSize, Kind: h.call, Type: h.elemType, Operator: h.operator,
		Root: int32(max(h.Tag, FirstPlanTag) - FirstPlanTag),
	}
}
