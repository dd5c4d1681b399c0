package mpi

import (
	"context"
	"slices"
	"unsafe"
)

// A frame is one MPI message from a send slot to a receive slot.
//
// Order. Receives are for any source. MPI matches them in order, but a short frame may complete
// before a long one, so frames are numbered per peer and an early one waits in its slot.
//
// Back-pressure. After each window of frames to a peer comes a marker, sent synchronously: it
// completes when a receive has matched it, and so all frames before it. The next marker, and the
// frames behind that, wait for it. A peer's MPI thus holds at most two windows from this rank.
const (
	frameTag = 32767 // the largest that every MPI has
	slotSize = 64 << 10
	maxFrame = slotSize - 128 // with MPI's header, still one eager message over Open MPI's TCP

	window    = 512 << 10
	frameCost = 8 << 10 // added to a frame's length, so that a window has at most 64

	postedReceives = 8
	receiveSlots   = 2*window/frameCost + 2*postedReceives // more than one peer's early frames can take

	sendSlots    = 128
	sendsPerPeer = 8
	maxRequests  = receiveSlots + sendSlots
)

// header spares the calls that would read the source and the length from a status.
type header struct {
	source int32 // or marker
	number uint16
	length uint16
}

const (
	headerSize = unsafe.Sizeof(header{})
	marker     = -1
)

type slot struct {
	header
	frame [slotSize - headerSize]byte
}

// frameMemory is all that MPI sees. Free slots are reused last in, first out, so few are ever touched.
type frameMemory struct {
	slots    [receiveSlots + sendSlots]slot
	requests [maxRequests]uint64 // packed by the ABI's size, as are the statuses
	statuses [maxRequests]status
	indices  [maxRequests]int32
	count    int32
	marker   header
}

// peer is the few bytes of state that there are for each rank.
type peer struct {
	marker           uintptr // the request of the marker in flight, or 0
	unmarked         int32   // the cost of the frames since the last marker
	sending          int32   // send slots in use
	sent, deliveries uint16  // frame numbers
}

// pending says what the request at the same index is for.
type pending struct {
	slot *slot
	to   int // a peer, or receiving
}

const receiving = -1

type frames struct {
	lib    *library
	comm   uintptr
	rank   int32
	memory *frameMemory
	peers  []peer
	// probes is set for all but Open MPI. MPICH posts a receive for any source twice, in shared memory
	// and in the network, and 5.0 never completes some when both paths are busy.
	probes bool

	pending                 []pending
	posted                  int // how many of them are receives
	freeReceives, freeSends []*slot
	arrived                 []*slot
	reserved                *slot
	err                     error // the first failure, which ends the link
}

func (f *frames) open(l *library, comm uintptr, rank, size int) error {
	memory, err := mapValue[frameMemory]()
	if err != nil {
		return err
	}
	*f = frames{lib: l, comm: comm, rank: int32(rank), memory: memory, peers: make([]peer, size), probes: l.name != nameOpenMPI}
	memory.marker.source = marker
	f.pending, f.arrived = make([]pending, 0, maxRequests), make([]*slot, 0, receiveSlots)
	for i := range receiveSlots {
		f.freeReceives = append(f.freeReceives, &memory.slots[i])
	}
	for i := range sendSlots {
		f.freeSends = append(f.freeSends, &memory.slots[receiveSlots+i])
	}
	f.postReceives()
	return f.err
}

// checkLink records a call's failure, and reports whether the link still works.
func (f *frames) checkLink(err error) bool {
	if f.err == nil {
		f.err = err
	}
	return f.err == nil
}

func (f *frames) request(i int) unsafe.Pointer {
	return unsafe.Add(unsafe.Pointer(&f.memory.requests), uintptr(i)*f.lib.constant[handleSize])
}

// postReceives keeps receives posted ahead, or where the library must be probed, starts one for a
// message that is there. It reports whether it found such a message.
func (f *frames) postReceives() (found bool) {
	l := f.lib
	bytes, anyRank := l.constant[typeByte], l.constant[anySource]
	for !found && (f.probes || f.posted < postedReceives) && len(f.freeReceives) > 0 {
		s, request := f.freeReceives[len(f.freeReceives)-1], uintptr(f.request(len(f.pending)))
		if f.probes {
			flag := &l.out.ints[0]
			if !f.checkLink(l.check("MPI_Improbe", l.improbe.Int(anyRank, frameTag, f.comm, address(flag), l.handleOut(), address(&l.out.status)))) || *flag == 0 {
				return false
			}
			found = f.checkLink(l.check("MPI_Imrecv", l.imrecv.Int(address(s), slotSize, bytes, l.handleOut(), request)))
		} else {
			f.checkLink(l.check("MPI_Irecv", l.irecv.Int(address(s), slotSize, bytes, anyRank, frameTag, f.comm, request)))
		}
		if f.err != nil {
			return false
		}
		f.freeReceives, f.pending = pop(f.freeReceives), append(f.pending, pending{s, receiving})
		f.posted++
	}
	return found
}

// advance makes one call that ends whatever sends and receives it can.
func (f *frames) advance() {
	l, m := f.lib, f.memory
	if f.err != nil || len(f.pending) == 0 {
		return
	}
	code := l.testsome.Int(uintptr(len(f.pending)), address(&m.requests), address(&m.count), address(&m.indices), address(&m.statuses))
	if code != 0 {
		f.checkLink(l.check("MPI_Testsome", f.findErrorCode(code)))
		return
	}
	if m.count <= 0 {
		return
	}
	for _, i := range m.indices[:m.count] {
		switch p := f.pending[i]; {
		case p.to != receiving:
			f.peers[p.to].sending--
			f.freeSends = append(f.freeSends, p.slot)
		case p.slot.source == marker:
			f.posted--
			f.freeReceives = append(f.freeReceives, p.slot)
		default:
			f.posted--
			f.arrived = append(f.arrived, p.slot)
		}
		f.pending[i].slot = nil
	}
	kept := 0
	for i, p := range f.pending {
		if p.slot != nil {
			f.pending[kept] = p
			l.setHandleAt(f.request(kept), l.handleAt(f.request(i)))
			kept++
		}
	}
	f.pending = f.pending[:kept]
}

// findErrorCode looks behind MPI_ERR_IN_STATUS.
func (f *frames) findErrorCode(code int32) int32 {
	c := &f.lib.constant
	if code == int32(c[errInStatus]) {
		for i := range uintptr(max(f.memory.count, 0)) {
			if inner := *at[int32](address(&f.memory.statuses) + i*c[statusSize] + c[statusErrorOffset]); inner != 0 {
				return inner
			}
		}
	}
	return code
}

// sendMarker sends a marker once the one before has completed, and reports whether it did.
func (f *frames) sendMarker(to int) bool {
	if !f.testMarker(to) {
		return false
	}
	l, p := f.lib, &f.peers[to]
	request, err := l.getHandleResult("MPI_Issend", l.issend.Int(address(&f.memory.marker), headerSize, l.constant[typeByte], uintptr(to), frameTag, f.comm, l.handleOut()))
	if f.checkLink(err) {
		p.marker, p.unmarked = request, 0
	}
	return f.err == nil
}

func (f *frames) testMarker(to int) bool {
	p := &f.peers[to]
	if p.marker != 0 && f.err == nil {
		if done, err := f.lib.testRequest(p.marker); f.checkLink(err) && done {
			p.marker = 0
		}
	}
	return p.marker == 0
}

// hasSlot keeps half of the send slots for peers that hold none, so that peers which are not
// receiving cannot take them all.
func (f *frames) hasSlot(p *peer) bool {
	if p.sending == 0 {
		return len(f.freeSends) > 0
	}
	return p.sending < sendsPerPeer && len(f.freeSends) > sendSlots/2
}

// nextArrived takes a frame whose turn has come, or returns nil.
func (f *frames) nextArrived() *slot {
	for i, s := range f.arrived {
		if p := &f.peers[s.source]; s.number == p.deliveries {
			p.deliveries++
			f.arrived = slices.Delete(f.arrived, i, i+1)
			return s
		}
	}
	return nil
}

// markAll makes drain send a marker to every rank.
func (f *frames) markAll() {
	for i := range f.peers {
		f.peers[i].unmarked++
	}
}

// drain leaves no message in flight, which MPI_Finalize requires. A rank enters a barrier when all
// it has sent is matched, and drops what arrives until all ranks have.
func (f *frames) drain() error {
	l := f.lib
	dropUntil := func(done func() bool) {
		_ = pollUntil(context.Background(), func() (bool, error) {
			f.postReceives()
			f.advance()
			f.freeReceives, f.arrived = append(f.freeReceives, f.arrived...), f.arrived[:0]
			return f.err != nil || done(), nil
		})
	}
	dropUntil(func() bool {
		matched := len(f.pending) == f.posted
		for to := range f.peers {
			if f.peers[to].unmarked > 0 {
				f.sendMarker(to)
			}
			matched = f.testMarker(to) && f.peers[to].unmarked == 0 && matched
		}
		return matched
	})
	if f.err != nil {
		return f.err
	}
	barrier, err := l.getHandleResult("MPI_Ibarrier", l.ibarrier.Int(f.comm, l.handleOut()))
	f.checkLink(err)
	dropUntil(func() bool {
		done, err := l.testRequest(barrier)
		return f.checkLink(err) && done
	})
	f.cancelReceives()
	return pollUntil(context.Background(), func() (bool, error) {
		f.advance()
		return len(f.pending) == 0, f.err
	})
}

func (f *frames) cancelReceives() {
	for i, p := range f.pending {
		if p.to == receiving && !f.probes && f.err == nil {
			f.checkLink(f.lib.check("MPI_Cancel", f.lib.cancel.Int(uintptr(f.request(i)))))
		}
	}
}
