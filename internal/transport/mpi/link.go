package mpi

import (
	"errors"
	"fmt"

	"github.com/gpucomm/gpucomm/internal/transport/link"
)

// MaxFrame implements [link.Link].
func (w *World) MaxFrame() int { return maxFrame }

// Reserve implements [link.Link]. After a failure it returns nil, and Poll gives the error.
func (w *World) Reserve(peer, n int) []byte {
	f := &w.frames
	if peer < 0 || peer >= w.size || n < 0 || n > maxFrame {
		f.checkLink(fmt.Errorf("mpi: a frame of %d bytes to rank %d is out of range: %d bytes at most, to %d ranks", n, peer, maxFrame, w.size))
	}
	if f.err != nil {
		return nil
	}
	if p := &f.peers[peer]; p.unmarked >= window || !f.hasSlot(p) {
		if !f.checkLink(w.enter()) {
			return nil
		}
		f.advance()
		hasSpace := (p.unmarked < window || f.sendMarker(peer)) && f.hasSlot(p)
		w.leave()
		if !hasSpace {
			return nil
		}
	}
	if f.reserved == nil {
		f.reserved, f.freeSends = f.freeSends[len(f.freeSends)-1], pop(f.freeSends)
	}
	f.reserved.length = uint16(n)
	return f.reserved.frame[:n:n]
}

// Commit implements [link.Link].
func (w *World) Commit(peer int) error {
	f, l := &w.frames, w.lib
	if f.err != nil {
		return f.err
	}
	s := f.reserved
	if s == nil {
		return errors.New("mpi: Commit without Reserve")
	}
	if err := w.enter(); !f.checkLink(err) {
		return err
	}
	defer w.leave()
	p := &f.peers[peer]
	s.source, s.number = f.rank, p.sent
	code := l.isend.Int(address(s), headerSize+uintptr(s.length), l.constant[typeByte], uintptr(peer), frameTag, f.comm, uintptr(f.request(len(f.pending))))
	if f.checkLink(l.check("MPI_Isend", code)) {
		f.reserved, f.pending = nil, append(f.pending, pending{s, peer})
		p.sent++
		p.sending++
		p.unmarked += int32(s.length) + frameCost
	}
	return f.err
}

// Poll implements [link.Link]. No lock is held while r runs, so it may start transfers too.
func (w *World) Poll(r link.Receiver) (moved bool, err error) {
	f := &w.frames
	if f.err != nil || !f.checkLink(w.enter()) {
		return false, f.err
	}
	// Receives are replaced here, not as they complete, so that a reply goes out first.
	// A send that ends is not movement, or a waiter would start to spin anew after each of its probes.
	moved = f.postReceives()
	f.advance()
	w.leave()
	for range len(f.arrived) {
		s := f.nextArrived()
		if s == nil {
			break
		}
		moved = true
		more := r.Deliver(int(s.source), s.frame[:s.length:s.length])
		f.freeReceives = append(f.freeReceives, s)
		if !more {
			break
		}
	}
	return moved, f.err
}

// Flushed implements [link.Link].
func (w *World) Flushed() bool { return len(w.frames.pending) == w.frames.posted }
