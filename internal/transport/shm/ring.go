package shm

import (
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/cache"
	"github.com/gpucomm/gpucomm/internal/transport/link"
	"github.com/gpucomm/gpucomm/internal/wait"
)

// A ring carries frames from one rank to another. Each frame takes the next cell. A short one lies in
// the cell, so that it costs one cache line; a longer one lies in the data area, at a position that
// both ends work out from the lengths so far.
//
// The writer fills the frame, then stores the cell's number. The reader loads that number, uses the
// frame, then stores how much it has consumed, which the writer loads before it reuses anything.
// All four are Go atomics, so they release and acquire on every architecture.
type ring struct {
	consumed *atomic.Uint64 // cells in the high half, data bytes in the low half
	cells    *[ringCells]cell
	data     []byte
	events   *wait.EventCount // of the other end

	// This end's position. Both counts wrap.
	cell, byte uint32
	// The writer's last sight of consumed.
	freeCell, freeByte uint32
	// The length of the frame that was reserved or read last, and the position after the reserved one.
	length, nextByte uint32

	_ [cacheLinePair - 72]byte // goroutine ranks have their ends side by side
}

type cell struct {
	number atomic.Uint32 // of the frame, from 1
	length uint32
	frame  [56]byte
}

const (
	ringCells      = 256
	ringFixedBytes = cacheLinePair + ringCells*int(unsafe.Sizeof(cell{}))
	// A ring holds this many of its longest frames, so that copying in and out overlap.
	ringFrames = 8
)

func (s *segment) getRing(from, to, otherEnd int) ring {
	mem := s.mem[s.ringsAt+(to*s.size+from)*(ringFixedBytes+s.ringData):]
	return ring{
		consumed: (*atomic.Uint64)(unsafe.Pointer(&mem[0])),
		cells:    (*[ringCells]cell)(unsafe.Pointer(&mem[cacheLinePair])),
		data:     mem[ringFixedBytes:][:s.ringData],
		events:   &s.getRecord(otherEnd).events,
	}
}

// locateFrame returns where a frame of n bytes lies in the data area, and the position after it.
func (r *ring) locateFrame(n int) (frame []byte, next uint32) {
	size, at := uint32(len(r.data)), r.byte
	if offset := at & (size - 1); offset+uint32(n) > size {
		at += size - offset
	}
	return r.data[at&(size-1):][:n], at + (uint32(n)+63)&^63
}

func (r *ring) hasSpace() bool {
	return r.cell-r.freeCell < ringCells && r.nextByte-r.freeByte <= uint32(len(r.data))
}

// MaxFrame implements [link.Link].
func (n *Node) MaxFrame() int { return n.segment.ringData / ringFrames }

// Reserve implements [link.Link].
func (n *Node) Reserve(peer, length int) []byte {
	r := &n.out[n.local[peer]]
	c := &r.cells[r.cell%ringCells]
	var frame []byte
	if length <= len(c.frame) {
		frame, r.nextByte = c.frame[:length], r.byte
	} else {
		frame, r.nextByte = r.locateFrame(length)
	}
	if !r.hasSpace() {
		consumed := r.consumed.Load()
		if r.freeCell, r.freeByte = uint32(consumed>>32), uint32(consumed); !r.hasSpace() {
			return nil
		}
	}
	r.length = uint32(length)
	return frame
}

// Commit implements [link.Link].
func (n *Node) Commit(peer int) error {
	r := &n.out[n.local[peer]]
	c := &r.cells[r.cell%ringCells]
	r.cell, r.byte, c.length = r.cell+1, r.nextByte, r.length
	c.number.Store(r.cell)
	r.events.NotifyAll()
	if n := int(r.length); n > len(c.frame) { // the next frame is likeliest to be as long
		next, _ := r.locateFrame(n)
		cache.PrefetchWrite(unsafe.Pointer(&next[0]), n)
	}
	return nil
}

// Poll implements [link.Link].
func (n *Node) Poll(to link.Receiver) (moved bool, err error) {
	for range n.in {
		peer := n.nextPoll
		if n.nextPoll++; n.nextPoll == len(n.in) {
			n.nextPoll = 0
		}
		if r := &n.in[peer]; r.cells[r.cell%ringCells].number.Load() != r.cell+1 {
			continue
		}
		moved = true
		if more, err := n.PollPeer(n.ranks[peer], to); !more {
			return true, err
		}
	}
	return moved, nil
}

// PollPeer is Poll for one rank's frames. It reports whether the receiver wants more.
func (n *Node) PollPeer(rank int, to link.Receiver) (bool, error) {
	r := &n.in[n.local[rank]]
	if last := int(r.length); last > len(cell{}.frame) { // the next frame is likeliest to be as long
		next, _ := r.locateFrame(last)
		cache.Expect(unsafe.Pointer(&next[0]), last)
	}
	for range ringCells {
		c := &r.cells[r.cell%ringCells]
		if c.number.Load() != r.cell+1 {
			break
		}
		var frame []byte
		switch length := int(c.length); {
		case length <= len(c.frame):
			frame = c.frame[:length]
		case length <= n.MaxFrame():
			frame, r.byte = r.locateFrame(length)
			cache.PrefetchRead(unsafe.Pointer(&frame[0]), length)
		default:
			return false, fmt.Errorf("rank %d sent a frame of length=%d, which exceeds the limit of %d bytes", rank, length, n.MaxFrame())
		}
		r.length = uint32(len(frame))
		more := to.Deliver(rank, frame)
		r.cell++
		r.consumed.Store(uint64(r.cell)<<32 | uint64(r.byte))
		r.events.NotifyAll()
		if !more {
			return false, nil
		}
	}
	return true, nil
}

// Flushed implements [link.Link].
func (n *Node) Flushed() bool { return true }
