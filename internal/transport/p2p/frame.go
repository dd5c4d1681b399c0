package p2p

import (
	"fmt"
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/reduceops"
)

// A short message on the host is one eager frame. Any other is a rendezvous: it begins with an RTS
// (ready to send), and no data moves until that has matched. The receiver copies the bytes that it
// can map in the sender's heap, and sends a CTS (clear to send) for the rest, which the sender writes
// into the receiver's heap, streams as data frames, or passes to the zero-copy link. Each end reports
// the bytes that it has moved in a FIN, and completes when all bytes are accounted for.
type frameKind uint8

const (
	frameEager      frameKind = iota + 1
	frameRTS                  // with a rendezvousHeader
	frameCTS                  // with a rendezvousHeader
	frameData                 // the next bytes of a stream
	frameFIN                  // the other end has moved this many bytes
	frameDevice               // device memory is involved: the DeviceHandlers of both ends take over
	frameAbort                // a communicator has broken, and why
	frameStateQuery           // has the communicator been closed or broken?
	frameClosed               // it has been closed
	framePosition             // the sender has long been waiting at this position of a lane
	frameCredit               // the sender may send this many more bytes
)

// header starts every frame.
type header struct {
	kind     frameKind
	call     transport.Kind
	elemType reduceops.Type
	operator reduceops.Operator
	elemSize uint32
	Address  // after the match, Tag is the ID of the message that the frame is for
	bytes    int
}

func (h *header) setFirstFrame(kind frameKind, call *transport.Signature, to *Address, bytes int) {
	h.kind, h.call, h.elemType, h.operator, h.elemSize = kind, call.Kind, call.Type, call.Operator, call.ElemSize
	h.Context, h.Lane, h.bytes, h.Tag = to.Context, to.Lane, bytes, to.Tag
}

// matchesReceive reports whether the message that h begins suits a receive.
func (h *header) matchesReceive(call *transport.Signature, upTo bool) bool {
	capacity, expectedKind := call.BlockBytes(), call.Kind
	if expectedKind.Message() {
		expectedKind = transport.Send
	}
	return h.call == expectedKind && h.elemType == call.Type && h.elemSize == call.ElemSize && h.operator == call.Operator &&
		(h.bytes == capacity || upTo && h.bytes < capacity && h.bytes%int(h.elemSize) == 0)
}

// isEager reports whether a message of n bytes on the host goes as one frame.
func (p *peer) isEager(n int, data *memory.Region, indexes *memory.IndexList) bool {
	switch shared := data.Shared() && indexes == nil; {
	case n > p.frame:
		return false
	case n <= transport.CopyBelow, !shared && p.heap == nil: // the latter would go as frames anyway
		return true
	case n > transport.EagerBytes:
		return false
	default: // One copy in place of two costs two more frames, and a sender that rewrites it its cache lines.
		return !shared || p.heap == nil || data.Rewritten()
	}
}

// rendezvousHeader says how one end's memory can be reached.
type rendezvousHeader struct {
	id     uint32 // of the message at this end
	access access
	from   int // in a CTS, the first requested byte
	offset int // in the heap if mapped, or the transfer's ID if zeroCopy
	layout memory.Layout
}

type access uint32

const (
	mapped access = 1 << iota
	zeroCopy
	deviceOnly // device memory that the engine must leave alone
)

const (
	headerBytes           = int(unsafe.Sizeof(header{}))
	rendezvousHeaderBytes = int(unsafe.Sizeof(rendezvousHeader{}))
)

// parseFrame copies the header out of a frame, which a peer might still be changing, and checks it.
func parseFrame(frame []byte, h *header) (body []byte, err error) {
	if len(frame) < headerBytes {
		return nil, fmt.Errorf("frame length=%d is less than the header length of %d", len(frame), headerBytes)
	}
	*h, body = *(*header)(unsafe.Pointer(&frame[0])), frame[headerBytes:]
	ok := h.bytes >= 0
	switch h.kind {
	case frameEager, frameData, frameAbort, framePosition:
		ok = len(body) == h.bytes
	case frameRTS, frameCTS:
		ok = ok && len(body) == rendezvousHeaderBytes
	case frameFIN, frameDevice, frameStateQuery, frameClosed, frameCredit:
	default:
		ok = false
	}
	if !ok || (h.kind == frameEager || h.kind == frameRTS) && h.elemSize == 0 {
		return nil, fmt.Errorf("a frame of %d bytes has the invalid header %+v", len(frame), *h)
	}
	return body, nil
}

func parseRendezvousHeader(body []byte) rendezvousHeader {
	return *(*rendezvousHeader)(unsafe.Pointer(&body[0]))
}

// reserve starts a frame with a body of n bytes, and returns a nil header if the link has no space.
func (p *peer) reserve(n int) (h *header, body unsafe.Pointer) {
	frame := p.link.Reserve(p.rank, headerBytes+n)
	if frame == nil {
		return nil, nil
	}
	if n > 0 {
		body = unsafe.Pointer(&frame[headerBytes])
	}
	return (*header)(unsafe.Pointer(&frame[0])), body
}
