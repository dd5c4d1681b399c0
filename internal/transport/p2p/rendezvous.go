package p2p

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// handleRTS decides how the bytes of an RTS reach the receive m.
func (e *Engine) handleRTS(m *Message, remote rendezvousHeader) error {
	p, n := &e.peers[m.Peer], m.Call.BlockBytes()
	e.assignID(m)
	m.remoteID, m.remainingBytes = remote.id, n
	local := m.makeRendezvousHeader(p)
	switch {
	case n == 0 && !m.MatchOnly:
		return errors.New("the RTS is for 0 bytes")
	case remote.access&deviceOnly != 0 && m.Owner == nil:
		return errors.New("the RTS is for device memory, expected host memory")
	case (local.access|remote.access)&deviceOnly != 0:
		m.reply = frameDevice
	case remote.access == mapped && (m.IndexList == nil || remote.layout.Width == 0):
		if err := m.mapRemote(p, remote); err != nil {
			return err
		}
		// Where both ends can copy, two cores take half the time of one.
		if m.end = n; local.access == mapped && n >= transport.WholeBelow && m.Peer != e.config.Rank {
			m.end = n / 2 &^ 63
			m.reply, local.from = frameCTS, m.end
		}
	case local.access == zeroCopy && remote.access == zeroCopy:
		m.reply, m.replyHeader = frameCTS, local
		p.deferred.moveToBack(&m.queued, m)
		e.markBusy(p)
		return nil
	case m.Data.OnDevice():
		return errors.New("the RTS is for host memory, expected device memory")
	default:
		m.reply, m.end, m.isStreamed = frameCTS, n, true
		if local.access &= mapped; m.Data.Strided() { // the sender could not stream to it
			local.access = 0
		}
	}
	m.replyHeader = local
	e.activate(m)
	return nil
}

func (m *Message) mapRemote(p *peer, t rendezvousHeader) error {
	if p.heap == nil || m.Data.OnDevice() {
		return errors.New("the peer's memory cannot be mapped: it is on another node, or the local buffer is on a device")
	}
	return m.remote.Resolve(p.heap, t.offset, m.Call.BlockBytes(), t.layout)
}

// handleMatchedFrame handles a frame about a matched message. One that has failed here is simply unknown.
func (e *Engine) handleMatchedFrame(rank int, h *header, body []byte) error {
	m := e.byID.findOldest(key{Address{Tag: h.Tag}, rank})
	switch {
	case m == nil && h.kind == frameCTS:
		e.refuseTransfer(rank, parseRendezvousHeader(body), h.bytes)
	case m == nil:
		return nil
	case h.kind == frameDevice && m.Send && m.Owner != nil:
		m.Owner.StartDeviceTransfer(m.id)
		e.completeMessage(m)
	case h.kind == frameCTS && m.Send && m.end == 0:
		return e.handleCTS(m, parseRendezvousHeader(body))
	case h.kind == frameData && !m.Send && m.isStreamed && len(body) <= m.end-m.at:
		m.write(body, m.at)
		m.at += len(body)
		if e.peers[rank].heap != nil {
			e.addMovedBytes(m, len(body))
		} else if m.at == m.end { // a remote sender must keep polling until its frames have arrived
			m.unreportedBytes = m.end
			e.activate(m)
		}
	case h.kind == frameFIN && (h.bytes < m.remainingBytes || h.bytes == m.remainingBytes && !m.isTransferring):
		e.addMovedBytes(m, h.bytes)
	default:
		return fmt.Errorf("frame %+v is invalid for the state of %v", *h, m.Call)
	}
	return nil
}

// handleCTS starts to send the bytes of m that cts requests.
func (e *Engine) handleCTS(m *Message, cts rendezvousHeader) error {
	p, n := &e.peers[m.Peer], m.Call.BlockBytes()
	if cts.from < 0 || cts.from >= n {
		return fmt.Errorf("CTS offset=%d is out of range [0, %d)", cts.from, n)
	}
	m.remoteID, m.at, m.end = cts.id, cts.from, n
	switch {
	case cts.access == zeroCopy && m.getAccess(p) == zeroCopy:
		m.at = n
		e.startTransfer(m, cts.offset)
	case m.Data.OnDevice():
		return errors.New("the CTS requests data frames from device memory")
	case cts.access == mapped && (m.IndexList == nil || cts.layout.Width == 0):
		if err := m.mapRemote(p, cts); err != nil {
			return err
		}
	default:
		m.isStreamed = true
	}
	e.activate(m)
	return nil
}

func (e *Engine) addMovedBytes(m *Message, n int) {
	if m.remainingBytes -= n; m.remainingBytes <= 0 {
		e.completeMessage(m)
	}
}

// activate queues m for a turn, unless it is queued already.
func (e *Engine) activate(m *Message) {
	if p := &e.peers[m.Peer]; m.queued.list == nil && m.batch != nil {
		p.active.moveToBack(&m.queued, m)
		e.markBusy(p)
	}
}

func (e *Engine) markBusy(p *peer) {
	if !p.isBusy {
		p.isBusy, e.busyPeers = true, append(e.busyPeers, p)
	}
}

// serveQueues serves the queues of all peers. A queue is left at the first message that finds the link
// full, so a poll that moves nothing takes the same time however long the queues are.
func (e *Engine) serveQueues() (moved bool) {
	for _, p := range e.busyPeers {
		moved = e.sendBacklog(p) || moved
		for p.deferred.length > 0 && p.receiveCount < maxReceivesPerPeer && e.sendReply(p, p.deferred.getFirst()) {
			moved = true
		}
		for turns := p.active.length; turns > 0 && p.active.length > 0; turns-- {
			m := p.active.getFirst()
			progressed, more := e.advanceMessage(p, m)
			if !progressed && more {
				break
			}
			if moved = moved || progressed; m.queued.list != &p.active {
				continue
			}
			if m.queued.remove(); more {
				e.activate(m)
			}
		}
	}
	e.busyPeers = slices.DeleteFunc(e.busyPeers, func(p *peer) bool {
		p.isBusy = p.backlog.length+p.active.length+p.deferred.length > 0
		return !p.isBusy
	})
	return moved
}

// advanceMessage does a bounded amount of this end's work on m, and says whether there is more.
func (e *Engine) advanceMessage(p *peer, m *Message) (progressed, more bool) {
	if m.reply != 0 {
		if !e.sendReply(p, m) {
			return false, true
		}
		progressed = true
	}
	switch {
	case m.batch == nil:
		return true, false
	case m.isStreamed && m.Send:
		return e.sendDataFrames(p, m), m.at < m.end
	case m.remote.Bytes > 0 && m.at < m.end:
		m.copyStep(p)
		progressed = true
	}
	if m.at < m.end && !m.isStreamed {
		return progressed, true
	}
	if n := m.unreportedBytes; n > 0 {
		if !m.Send && m.remote.Bytes > 0 {
			if err := e.config.Control.CheckNotAborted(m.Context); err != nil {
				e.failMessage(m, err)
				return true, false
			}
		}
		h, _ := p.reserve(0)
		if h == nil {
			return progressed, true
		}
		*h, m.unreportedBytes = header{kind: frameFIN, Address: Address{Tag: m.remoteID}, bytes: n}, 0
		e.commit(p)
		e.addMovedBytes(m, n)
		return true, false
	}
	return progressed, false
}

// sendReply sends a receive's reply to the RTS, and reports whether it could.
func (e *Engine) sendReply(p *peer, m *Message) bool {
	h, body := p.reserve(rendezvousHeaderBytes) // first, since a zero-copy receive ends only if the sender gets the CTS
	if h == nil {
		return false
	}
	if m.reply == frameCTS && m.replyHeader.access == zeroCopy {
		id, ok := e.zeroCopy.takeID()
		if !ok {
			return false
		}
		m.replyHeader.offset = id
		if e.startTransfer(m, id); m.batch == nil {
			return true
		}
	}
	*h, *(*rendezvousHeader)(body) = header{kind: m.reply, Address: Address{Tag: m.remoteID}, bytes: m.Data.Bytes}, m.replyHeader
	e.commit(p)
	if m.reply == frameDevice && m.batch != nil {
		m.Owner.StartDeviceTransfer(m.remoteID)
		e.completeMessage(m)
	}
	m.reply = 0
	return true
}

// copyStep copies the next piece between m's memory and the mapped memory of the other end.
func (m *Message) copyStep(p *peer) {
	n := min(m.end-m.at, transport.StepBytes)
	local, remote := m.Data.Window(m.at, n), m.remote.Window(m.at, n)
	switch {
	case m.Send && m.unreportedBytes == m.at && !remote.Strided(): // this end writes it all
		m.read(p.writer, remote.Ptr, m.at, n)
	case m.Send && m.IndexList != nil:
		m.read(nil, remote.Ptr, m.at, n)
	case !m.Send && !remote.Strided():
		m.write(remote.Host(), m.at)
	case m.Send && !local.Strided():
		m.remote.Write(local.Ptr, m.at, n)
	case m.Send:
		memory.CopyHost(&remote, &local)
	default:
		memory.CopyHost(&local, &remote)
	}
	m.at, m.unreportedBytes = m.at+n, m.unreportedBytes+n
}

// sendDataFrames sends data frames while the link has space.
func (e *Engine) sendDataFrames(p *peer, m *Message) (progressed bool) {
	for start := m.at; m.batch != nil && m.at < min(m.end, start+transport.StepBytes); {
		n := min(m.end-m.at, p.frame)
		if p.heap != nil && !p.writer.Streaming() {
			n = transport.PieceBytes(m.end, n)
		}
		h, body := p.reserve(n)
		if h == nil {
			break
		}
		m.read(p.writer, body, m.at, n)
		*h = header{kind: frameData, Address: Address{Tag: m.remoteID}, bytes: n}
		m.at += n
		if e.commit(p); p.heap != nil {
			e.addMovedBytes(m, n)
		}
		progressed = true
	}
	return progressed
}
