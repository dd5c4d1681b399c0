package p2p

import (
	"fmt"
	"math"
	"slices"

	"github.com/gpucomm/gpucomm/internal/transport/link"
)

// zeroCopyState is the engine's use of the zero-copy link.
type zeroCopyState struct {
	issued    int // IDs so far
	free      []int
	running   list[Message]
	abandoned []abandonedTransfer
}

// abandonedTransfer is a transfer that no operation waits for any more.
type abandonedTransfer struct {
	transfer  link.Transfer
	context   uint64 // of the communicator whose memory it uses, or noContext
	receiveID int    // to free when it ends, or noID
}

// maxReceivesPerPeer bounds the transfers that each poll tests and that MPI matches. A later receive
// delays its CTS. That cannot deadlock: a peer that polls answers every CTS.
const maxReceivesPerPeer = 32

const (
	noContext = math.MaxUint64
	noID      = -1
)

func (b *zeroCopyState) takeID() (id int, ok bool) {
	if last := len(b.free) - 1; last >= 0 {
		id, b.free = b.free[last], b.free[:last]
		return id, true
	}
	if b.issued == link.MaxTransferID {
		return 0, false
	}
	b.issued++
	return b.issued - 1, true
}

func (e *Engine) startTransfer(m *Message, id int) {
	var err error
	switch netLink := e.config.Far; {
	case netLink == nil || id < 0 || id >= link.MaxTransferID:
		err = fmt.Errorf("zero-copy transfer id=%d is out of range [0, %d), or there is no network link", id, link.MaxTransferID)
	case m.Send:
		if m.transfer, err = netLink.StartSend(m.Peer, id, m.Data.Ptr, m.Data.Bytes); err != nil {
			defer e.refuseTransfer(m.Peer, rendezvousHeader{access: zeroCopy, offset: id}, m.Data.Bytes)
		}
	default:
		m.transfer, err = netLink.StartRecv(m.Peer, id, m.Data.Ptr, m.Data.Bytes)
	}
	if err != nil {
		e.failMessage(m, err)
		return
	}
	// A sender that has failed may reuse its memory while MPI still reads it. So a receive needs both its
	// own transfer to end, which counts for one byte, and the sender's FIN that all bytes have moved.
	if m.isTransferring = true; !m.Send {
		m.remainingBytes++
		e.peers[m.Peer].receiveCount++
	}
	e.zeroCopy.running.moveToBack(&m.queued, m)
}

func (e *Engine) testTransfers() (moved bool) {
	running := &e.zeroCopy.running
	for turns := running.length; turns > 0 && running.length > 0; turns-- {
		m := running.getFirst()
		running.moveToBack(&m.queued, m)
		moved = e.testTransfer(m) || moved
	}
	return moved
}

func (e *Engine) endTransfer(m *Message) {
	m.isTransferring = false
	if m.queued.remove(); !m.Send {
		e.peers[m.Peer].receiveCount--
	}
}

func (e *Engine) testTransfer(m *Message) (ended bool) {
	done, err := e.config.Far.Test(m.transfer)
	if !done && err == nil {
		return false
	}
	e.endTransfer(m)
	if err != nil {
		e.failMessage(m, err)
		return true
	}
	if m.Send {
		m.unreportedBytes = m.remainingBytes
		e.activate(m)
	} else {
		e.zeroCopy.free = append(e.zeroCopy.free, m.replyHeader.offset)
		e.addMovedBytes(m, 1)
	}
	return true
}

func (e *Engine) abandonTransfer(m *Message) {
	if !m.isTransferring {
		return
	}
	e.endTransfer(m)
	abandoned := abandonedTransfer{m.transfer, m.Context, noID}
	if !m.Send {
		abandoned.receiveID = m.replyHeader.offset
	}
	e.zeroCopy.abandoned = append(e.zeroCopy.abandoned, abandoned)
}

// refuseTransfer answers a CTS for n bytes of a send that has failed. If rank has started a zero-copy
// receive, an empty send completes it; otherwise its memory and MPI's request would never be released.
func (e *Engine) refuseTransfer(rank int, cts rendezvousHeader, n int) {
	if cts.access != zeroCopy || e.config.Far == nil {
		return
	}
	transfer, err := e.config.Far.StartEmptySend(rank, cts.offset, n)
	if err != nil {
		e.failEngine(err)
		return
	}
	e.zeroCopy.abandoned = append(e.zeroCopy.abandoned, abandonedTransfer{transfer, noContext, noID})
}

func (e *Engine) reapAbandoned() (moved bool) {
	before := len(e.zeroCopy.abandoned)
	e.zeroCopy.abandoned = slices.DeleteFunc(e.zeroCopy.abandoned, func(a abandonedTransfer) bool {
		done, err := e.config.Far.Test(a.transfer)
		if done && a.receiveID != noID {
			e.zeroCopy.free = append(e.zeroCopy.free, a.receiveID)
		}
		return done || err != nil
	})
	return len(e.zeroCopy.abandoned) < before
}

// Abandon takes over a transfer that a failed operation of a communicator started elsewhere.
func (e *Engine) Abandon(context uint64, t link.Transfer) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.zeroCopy.abandoned = append(e.zeroCopy.abandoned, abandonedTransfer{t, context, noID})
}

// HasAbandoned reports whether any abandoned transfer is still pending.
func (e *Engine) HasAbandoned() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return len(e.zeroCopy.abandoned) > 0
}

// HoldsMemory reports whether an abandoned transfer may still access the memory of a communicator.
func (e *Engine) HoldsMemory(context uint64) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.ContainsFunc(e.zeroCopy.abandoned, func(a abandonedTransfer) bool { return a.context == context })
}
