// Package ring runs a prepared operation on host memory through shared memory of its own.
//
// Each rank has a ring of slots. It packs a window of its blocks into the next slot, and then stores the
// window's epoch there. A rank waits only for the epochs of its senders, unpacks, and stores the epoch
// as its count of consumed windows. A sender reads those counts only when its ring seems full, so it
// runs ahead by at most the ring's depth. The stores and loads are Go atomics, which release and acquire.
package ring

import (
	"math"
	"math/bits"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/cache"
	"github.com/gpucomm/gpucomm/internal/heap"
	"github.com/gpucomm/gpucomm/internal/transport"
)

const (
	line = 64
	// countBytes keeps a rank's count off the pair of lines that holds any other word.
	countBytes = 2 * line
	epochBytes = 8

	minDepth, maxDepth = 4, 128
	// ringBytes keeps the ring of a short payload in the first-level cache.
	ringBytes = 16 << 10
)

// CanRun reports whether rings suit an operation among size ranks.
func CanRun(s *transport.Signature, size int) bool {
	shape := s.Kind.Shape()
	if !s.Kind.Collective() {
		return s.Kind.Message()
	}
	// Each rank would read every input, where a reduce-scatter shares the work.
	isSliced := size > 2 && (s.Kind == transport.AllReduce || s.Kind == transport.Reduce) && s.BlockBytes()*size > transport.WholeBelow
	return !isSliced && (!shape.Reduces || int(s.ElemSize) <= transport.SlotBytes/size/2)
}

// Layout is the shape of an operation's rings, which is the same on all its ranks.
type Layout struct {
	rankCount                int
	windowBytes, windowCount int // of each block
	payloadOffset, slotBytes int
	depth                    int // a power of two
}

// NewLayout returns the layout for c.
func NewLayout(c *transport.Call) Layout {
	block, shape := c.BlockBytes(), c.Kind.Shape()
	l := Layout{rankCount: c.Size, windowBytes: min(block, c.WindowBytes(transport.SlotBytes/c.PackedBlocks())), windowCount: 1}
	if piece := c.WindowBytes(transport.PieceBytes(block, l.windowBytes)); (shape.Rooted() || shape.Prefix) && piece > 0 && block >= transport.CopyBelow {
		l.windowBytes = piece
	}
	if block > 0 {
		l.windowCount = (block + l.windowBytes - 1) / l.windowBytes
	}
	payload := l.windowBytes * c.PackedBlocks()
	if l.payloadOffset = epochBytes; payload > transport.CopyBelow/16 { // long enough for aligned copies to pay
		l.payloadOffset = line
	}
	l.slotBytes = heap.RoundUp(l.payloadOffset+payload, line)
	l.depth = min(max(1<<bits.Len(uint(ringBytes/l.slotBytes))>>1, minDepth), maxDepth)
	return l
}

func (l Layout) getRankBytes() int { return countBytes + heap.RoundUp(l.depth*l.slotBytes, countBytes) }

// Bytes returns the size of all the rings.
func (l Layout) Bytes() int { return l.rankCount * l.getRankBytes() }

// Rings is one rank's end of an operation's rings.
type Rings struct {
	layout Layout
	call   transport.Call
	ranks  []int            // in the job
	bases  []unsafe.Pointer // of each rank's count, which its slots follow
	own    unsafe.Pointer   // this rank's base

	senders, readers []int // other ranks
	// Windows are counted over all runs.
	start, sent, received, end uint64
	sendLimit                  uint64 // windows that may be sent before the readers' counts are read again
	arrivedCount               int    // senders whose next window has been seen

	writer   cache.Writer
	packer   transport.Packer
	payloads []unsafe.Pointer
}

// New returns the rings in zeroed shared memory for a copy of c.
func New(l Layout, memory []byte, c *transport.Call, jobRanks []int) *Rings {
	r := &Rings{layout: l, call: *c, ranks: jobRanks, payloads: make([]unsafe.Pointer, c.Size)}
	r.call.Srcs, r.call.Dsts, r.call.Label = slices.Clone(c.Srcs), slices.Clone(c.Dsts), nil
	for rank := range c.Size {
		r.bases = append(r.bases, unsafe.Pointer(&memory[rank*l.getRankBytes()]))
		if rank != c.Rank && c.Feeds(rank, c.Rank) {
			r.senders = append(r.senders, rank)
		}
		if rank != c.Rank && c.Feeds(c.Rank, rank) {
			r.readers = append(r.readers, rank)
		}
	}
	r.own = r.bases[c.Rank]
	return r
}

func (r *Rings) getSlot(base unsafe.Pointer, window uint64) unsafe.Pointer {
	return unsafe.Add(base, countBytes+int(window)&(r.layout.depth-1)*r.layout.slotBytes)
}

func load(word unsafe.Pointer) uint64 { return (*atomic.Uint64)(word).Load() }

// Start begins a run.
func (r *Rings) Start() { r.start, r.end = r.end, r.end+uint64(r.layout.windowCount) }

// Progress does what needs no waiting, and reports whether the run has ended and whether it advanced.
// It moves at most one window each way, so that operations which progress together take turns.
func (r *Rings) Progress() (done, advanced bool) {
	if r.sent < r.end && (r.sent < r.sendLimit || r.updateSendLimit()) {
		r.send()
		advanced = true
	}
	// A window is unpacked only after it was packed, as dst may be src.
	if r.received < r.sent && r.hasArrived() {
		r.receive()
		advanced = true
	}
	return r.received == r.end, advanced
}

func (r *Rings) updateSendLimit() (canSend bool) {
	r.sendLimit = math.MaxUint64
	for _, reader := range r.readers {
		r.sendLimit = min(r.sendLimit, load(r.bases[reader])+uint64(r.layout.depth))
	}
	return r.sent < r.sendLimit
}

func (r *Rings) send() {
	c, n := &r.call, r.layout.windowBytes
	offset, slot := int(r.sent-r.start)*n, r.getSlot(r.own, r.sent)
	if r.sent++; len(r.readers) > 0 {
		c.Pack(&r.writer, unsafe.Add(slot, r.layout.payloadOffset), offset, n)
		(*atomic.Uint64)(slot).Store(r.sent)
		if r.sent < r.sendLimit {
			cache.PrefetchWrite(r.getSlot(r.own, r.sent), r.layout.slotBytes)
		}
	}
	c.CopyLocalBlock(offset, n)
}

func (r *Rings) hasArrived() bool {
	for ; r.arrivedCount < len(r.senders); r.arrivedCount++ {
		sender := r.senders[r.arrivedCount]
		slot := r.getSlot(r.bases[sender], r.received)
		if r.layout.slotBytes > line {
			cache.Expect(slot, r.layout.slotBytes)
		}
		if load(slot) != r.received+1 {
			return false
		}
		r.payloads[sender] = unsafe.Add(slot, r.layout.payloadOffset)
	}
	return true
}

func (r *Rings) receive() {
	if n := r.layout.windowBytes; n > 0 {
		r.packer.Unpack(&r.call, r.payloads, int(r.received-r.start)*n, n)
	}
	if r.received, r.arrivedCount = r.received+1, 0; len(r.senders) > 0 {
		(*atomic.Uint64)(r.own).Store(r.received)
	}
}

// AppendAwaited appends the job ranks that the run waits for.
func (r *Rings) AppendAwaited(ranks []int) []int {
	for _, sender := range r.senders {
		if r.received < r.sent && load(r.getSlot(r.bases[sender], r.received)) != r.received+1 {
			ranks = append(ranks, r.ranks[sender])
		}
	}
	for _, reader := range r.readers {
		if r.sent < r.end && load(r.bases[reader])+uint64(r.layout.depth) <= r.sent && !slices.Contains(ranks, r.ranks[reader]) {
			ranks = append(ranks, r.ranks[reader])
		}
	}
	return ranks
}
