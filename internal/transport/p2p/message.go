package p2p

import (
	"time"
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/cache"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/link"
)

// Message is a send or a receive. Its owner sets the first fields, and may post it again once its
// batch has been waited for.
type Message struct {
	Address
	// Peer is a rank of the job. A receive may have [transport.AnyRank], which the match replaces.
	Peer int
	Send bool
	// UpTo lets a receive match a shorter message. The match then updates Call.Count.
	UpTo bool
	// Call is compared with the other end's. Its kind is [transport.Send] on a send and a receive's
	// on a receive, or else the same on both.
	Call transport.Signature
	Data memory.Region
	// IndexList, if set, selects the elements of host Data that move.
	IndexList *memory.IndexList
	// AbortChecker ends the wait for this message.
	AbortChecker transport.AbortChecker
	// Owner takes over after the match if either end has device memory. Without one, device memory
	// goes to the zero-copy link.
	Owner DeviceHandler
	// MatchOnly passes the message to Owner whatever its memory and length. Both ends must set it.
	MatchOnly bool

	state
	uploadBuffer []byte
}

// DeviceHandler finishes messages that the engine only matches. It is called with the engine locked.
type DeviceHandler interface {
	// StartDeviceTransfer passes on a matched message, with a number that the sender has given no other.
	StartDeviceTransfer(token uint32)
	// Upload passes on the bytes for a receive into device memory. They stay valid until the next Post.
	Upload(payload []byte)
}

// state is the engine's part of a message.
type state struct {
	batch           *Batch // nil unless pending
	sibling         *Message
	posted          node[Message] // while an unmatched receive
	order           uint64
	byID            node[Message]    // from the RTS or the match, under id
	queued          element[Message] // in a queue of its peer, or among the running transfers
	id              uint32
	remoteID        uint32
	sweptAt         time.Duration // when a sweep first saw it
	failedLastCheck bool          // in the last sweep
	remainingBytes  int           // bytes not yet known to have moved
	at, end         int           // the bytes that this end has still to move, or to get as a stream
	unreportedBytes int           // bytes moved but not yet reported
	reply           frameKind
	replyHeader     rendezvousHeader
	remote          memory.Region // the other end's memory, if mapped
	isStreamed      bool
	transfer        link.Transfer
	isTransferring  bool
}

// Batch is a set of messages that progress, end and fail together. The zero value is ready.
type Batch struct {
	pending     int
	messages    *Message
	err         error
	matched     bool
	firstFailed *Message

	live, parked element[Batch]
	wake         chan struct{}
	onComplete   func() // set by RegisterAsync
}

// Harmless reports whether all messages of the failed batch were receives that had not matched.
func (b *Batch) Harmless() bool { return !b.matched }

// Culprit returns the message that the last failure began with.
func (b *Batch) Culprit() *Message { return b.firstFailed }

func (m *Message) read(w *cache.Writer, to unsafe.Pointer, offset, n int) {
	copyToPeer(w, to, &m.Data, m.IndexList, &m.Call, offset, n)
}

// copyToPeer copies n bytes of a message, from offset on, to where a peer will read them.
func copyToPeer(w *cache.Writer, to unsafe.Pointer, data *memory.Region, indexes *memory.IndexList, call *transport.Signature, offset, n int) {
	if indexes == nil {
		data.Share(w, to, offset, n)
	} else {
		w.Fill(to, n, func(flat unsafe.Pointer) { indexes.Gather(flat, data, int(call.ElemSize), offset, n) })
	}
}

func (m *Message) write(from []byte, offset int) {
	if ptr := unsafe.Pointer(unsafe.SliceData(from)); m.IndexList != nil {
		m.IndexList.Scatter(ptr, &m.Data, int(m.Call.ElemSize), offset, len(from))
	} else {
		m.Data.Write(ptr, offset, len(from))
	}
}

// getAccess says how a peer could reach the message's memory.
func (m *Message) getAccess(p *peer) access {
	switch {
	case m.MatchOnly || m.Data.OnDevice() && m.Owner != nil:
		return deviceOnly
	case m.IndexList != nil || m.Data.Mem == nil:
		return 0
	case p.heap != nil && m.Data.Shared():
		return mapped
	case (p.heap == nil || m.Data.OnDevice()) && !m.Data.Strided():
		return zeroCopy
	}
	return 0
}

func (m *Message) makeRendezvousHeader(p *peer) rendezvousHeader {
	t := rendezvousHeader{id: m.id, access: m.getAccess(p)}
	if t.access == mapped {
		t.offset, t.layout = m.Data.Offset(), m.Data.Layout
	}
	return t
}
