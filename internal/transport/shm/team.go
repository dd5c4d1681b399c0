package shm

import (
	"math"
	"sync/atomic"
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/cache"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/wait"
)

// Team is a [transport.Team] in shared memory.
//
// It works in epochs. Each member owns two slots, and uses them in turn: it fills one, stores the
// epoch's number in it, and waits until every other member's slot shows that number. The store and
// the loads are Go atomics, so whatever a member wrote before, in its slot or in anyone's buffer, is
// visible after. Two slots are enough, because a member fills its slot for epoch n+2 only after all
// have entered epoch n+1, which they do only when they have finished reading epoch n.
type Team struct {
	segment        *CommSegment
	events         *wait.EventCount
	sleepers       *wait.Multiplexer
	epoch          uint32
	slots          [2][]*slot
	wide           transport.Team // for elements that no slot holds
	isHeaderPosted bool           // PostHeader has begun the next call's first epoch
	mapError       error          // why the slots are not the shared ones

	// What ExchangeHeaders found out, for Run.
	isZeroCopy, isOversubscribed bool

	writer cache.Writer

	// Scratch.
	payloads []unsafe.Pointer
	awaited  []int
	packer   transport.Packer
	schedule transport.Schedule
	worker   transport.Worker
	combiner memory.Combiner
	call     *transport.Call
}

// slot starts with one cache line that holds a header and a small payload. A larger one follows it.
type slot struct {
	epoch     atomic.Uint32
	flags     transport.Flags
	content   content
	signature transport.Signature
	small     [32]byte
}

// vectorSummary comes first in the slot of a v-collective.
type vectorSummary struct {
	countChecksum uint64
	maxCount      int // in elements; the member's blocks are packed that far apart
}

// getCacheID is valid in a header with the flag OnDevice, which has no payload.
func (s *slot) getCacheID() *uint64 {
	return (*uint64)(unsafe.Pointer(&s.small[unsafe.Sizeof(vectorSummary{})]))
}

func (s *slot) getSummary() *vectorSummary { return (*vectorSummary)(unsafe.Pointer(&s.small)) }

// content says what a member has put in its slot with its header.
type content uint16

const (
	nothing        content = 1 << iota
	packed                 // its whole payload
	addresses              // where its blocks lie in its heap
	pointers               // where they lie in its own address space
	oversubscribed         // with any but packed: it shares its core, so each epoch costs a switch
)

// Slots are not a power of two apart, so that they do not compete for the same cache sets.
const slotStride = 3*cacheLinePair + transport.SlotBytes

// A team's memory holds its event count, on a cache line of its own, and then its slots.
func getTeamBytes(members int) int { return cacheLinePair + 2*members*slotStride }

func getTeamEventCount(mem []byte) *wait.EventCount {
	return (*wait.EventCount)(unsafe.Pointer(&mem[0]))
}

func (r *CommSegment) getTeamMemory(index int) []byte {
	return r.mem[getTeamsOffset(len(r.members))+index*getTeamBytes(len(r.members)):]
}

// NewTeam returns the segment's team at index 0 or 1. The team wide has the same ranks, and runs reductions
// on elements too large for a slot.
func (r *CommSegment) NewTeam(index int, wide transport.Team) *Team {
	return r.newTeam(r.getTeamMemory(index), wide)
}

func (r *CommSegment) newTeam(mem []byte, wide transport.Team) *Team {
	size := len(r.members)
	t := &Team{
		segment: r, events: getTeamEventCount(mem), sleepers: r.node.sleepers, wide: wide, payloads: make([]unsafe.Pointer, size),
		worker: transport.Worker{Index: r.me, Count: size, Serves: []int{r.me}},
	}
	for i := range 2 * size {
		t.slots[i%2] = append(t.slots[i%2], (*slot)(unsafe.Pointer(&mem[cacheLinePair+i*slotStride])))
	}
	return t
}

// getPayload returns where a payload of n bytes lies.
func (s *slot) getPayload(n int) unsafe.Pointer {
	if n <= len(s.small) {
		return unsafe.Pointer(&s.small)
	}
	return unsafe.Add(unsafe.Pointer(s), 64)
}

// getBody returns where the payload or the addresses that go with a header lie, if they take n bytes.
func (s *slot) getBody(shape *transport.Shape, n int) unsafe.Pointer {
	if shape.IsVector {
		return unsafe.Add(unsafe.Pointer(&s.small), unsafe.Sizeof(vectorSummary{}))
	}
	return s.getPayload(n)
}

// getNextSlot returns this member's slot for the coming epoch.
func (t *Team) getNextSlot() *slot { return t.slots[(t.epoch+1)%2][t.segment.me] }

// getCurrentSlots returns all members' slots of the latest epoch.
func (t *Team) getCurrentSlots() []*slot { return t.slots[t.epoch%2] }

func (t *Team) postEpoch() {
	mine := t.getNextSlot()
	t.epoch++
	mine.epoch.Store(t.epoch)
	t.sleepers.NotifyAll(t.events)
}

// waitForEpoch waits until all members have entered the epoch, and points payloads at theirs, of n bytes.
func (t *Team) waitForEpoch(w *transport.Waiter, n int) error {
	start := w.Track.Now()
	var backoff wait.Backoff
	for i, s := range t.getCurrentSlots() {
		for s.epoch.Load() != t.epoch {
			if backoff.Pause(w.Policy, wait.CheapPoll) {
				if err := t.sleep(w, s); err != nil {
					return err
				}
			}
		}
		t.payloads[i] = s.getPayload(n)
	}
	cache.PrefetchWrite(unsafe.Pointer(t.getNextSlot()), 64)
	if waited := backoff.Waited(); waited != 0 {
		w.Waited += waited
		w.Track.Span("waiting for peers", start)
	}
	return nil
}

func (t *Team) sleep(w *transport.Waiter, on *slot) error {
	if t.mapError != nil {
		return t.mapError
	}
	w.CaptureStack()
	key := t.events.Arm()
	if t.findAwaited(); on.epoch.Load() == t.epoch {
		return nil
	}
	if err := w.AbortChecker.Check(t.awaited); err != nil {
		before := len(t.awaited)
		if t.findAwaited(); len(t.awaited) < before {
			return nil // the rank that has gone may be one that did its part first
		}
		return err
	}
	t.sleepers.Sleep(t.events, key)
	return nil
}

func (t *Team) findAwaited() {
	t.awaited = t.awaited[:0]
	for i, s := range t.getCurrentSlots() {
		if s.epoch.Load() != t.epoch {
			t.awaited = append(t.awaited, t.segment.members[i])
		}
	}
}

// runBarrier runs an epoch, with payloads of n bytes.
func (t *Team) runBarrier(w *transport.Waiter, n int) error {
	t.postEpoch()
	return t.waitForEpoch(w, n)
}

// PostHeader does the part of ExchangeHeaders that waits for nobody, so that peers can go ahead.
func (t *Team) PostHeader(c *transport.Call) {
	mine, block := t.getNextSlot(), c.BlockBytes()
	payload, flags := block*c.PackedBlocks(), c.Flags
	content := t.chooseContent(c.Kind, flags, block, payload)
	if content == addresses && t.prefersSlots(c) {
		flags |= transport.Private
		content = t.chooseContent(c.Kind, flags, block, payload)
	}
	if content == nothing && t.prefersCMA(c) {
		content = pointers
	}
	switch content {
	case addresses, pointers:
		publishBlocks(mine, c, content)
	case packed:
		c.Pack(&t.writer, mine.getBody(c.Kind.Shape(), payload), 0, block)
	}
	if c.Kind.Shape().IsVector {
		*mine.getSummary() = vectorSummary{c.CountChecksum, c.Count}
	}
	if !t.segment.node.Policy.Spins() && content != packed {
		content |= oversubscribed
	}
	if flags&transport.OnDevice != 0 {
		*mine.getCacheID() = c.CacheID
	}
	mine.flags, mine.content = flags, content
	mine.signature.Set(c.Header())
	t.postEpoch()
	t.isHeaderPosted = true
}

// chooseContent decides what goes with a header.
func (t *Team) chooseContent(kind transport.Kind, flags transport.Flags, block, payload int) content {
	switch {
	case flags&transport.OnDevice != 0:
	case flags&transport.Private == 0 && block >= transport.CopyBelow:
		return addresses
	case payload <= transport.SlotBytes && !t.usesReduceScatter(kind, block) && (block < transport.CopyBelow || !kind.Shape().Rooted() || !t.segment.node.Policy.Spins()):
		return packed
	}
	return nothing
}

// prefetchNextSlot fetches the lines that the next epoch is likeliest to write, which all peers have done with.
func (t *Team) prefetchNextSlot(shape *transport.Shape, payload int) {
	next := unsafe.Pointer(t.getNextSlot())
	cache.PrefetchWrite(next, 64)
	if payload > getInlineBytes(shape) {
		cache.PrefetchWrite(unsafe.Add(next, 64), payload)
	}
}

// getInlineBytes returns the longest payload that shares the header's line.
func getInlineBytes(shape *transport.Shape) int {
	if shape.IsVector {
		return len(slot{}.small) - int(unsafe.Sizeof(vectorSummary{}))
	}
	return len(slot{}.small)
}

// ExchangeHeaders implements [transport.Team].
func (t *Team) ExchangeHeaders(w *transport.Waiter, c *transport.Call) (done bool, err error) {
	if !t.isHeaderPosted {
		t.PostHeader(c)
	}
	t.isHeaderPosted = false
	block := c.BlockBytes()
	if err := t.waitForEpoch(w, block*c.PackedBlocks()); err != nil {
		return false, err
	}
	header, all, contents := c.Header(), transport.Flags(0), content(0)
	for i, s := range t.getCurrentSlots() {
		if s.signature != *header {
			return false, &transport.Mismatch{
				Ranks: [2]int{t.segment.members[t.segment.me], t.segment.members[i]},
				Calls: [2]transport.Signature{*header, s.signature},
			}
		}
		all, contents = all|s.flags, contents|s.content
		if c.CacheID != 0 && (s.flags&transport.OnDevice == 0 || *s.getCacheID() != c.CacheID) {
			c.CacheID = 0
		}
	}
	t.isOversubscribed, contents = contents&oversubscribed != 0, contents&^oversubscribed
	c.All, t.isZeroCopy = all, contents == addresses
	if c.Kind.Shape().IsVector {
		if again, err := t.addSummaries(c, contents); err != nil {
			return false, err
		} else if again {
			return t.ExchangeHeaders(w, c)
		}
		block = c.BlockBytes()
	}
	if block == 0 {
		return true, nil
	}
	if contents != packed || all&transport.OnDevice != 0 {
		return false, nil
	}
	start := w.Track.Now()
	c.CopyLocalBlock(0, block)
	t.packer.Unpack(c, t.payloads, 0, block)
	w.Track.Span(c.Work(), start)
	return true, nil
}

// addSummaries checks the lengths of a v-collective, and sets its Count to the longest of all. It
// reports whether ranks that chose by their own lengths should now post addresses after all.
func (t *Team) addSummaries(c *transport.Call, contents content) (again bool, err error) {
	c.CountChecksum = 0
	for _, s := range t.getCurrentSlots() {
		c.CountChecksum, c.Count = c.CountChecksum+s.getSummary().countChecksum, max(c.Count, s.getSummary().maxCount)
	}
	if c.CountChecksum != 0 || c.Count > math.MaxInt/int(c.ElemSize)/c.Size || contents == packed && c.BlockBytes()*c.PackedBlocks() > transport.SlotBytes {
		return false, transport.ErrUnbalanced
	}
	for i, s := range t.getCurrentSlots() { // Unpack takes all blocks to be Count apart
		offsetPerElement := c.Kind.Shape().Place(i, c.Rank) * int(c.ElemSize)
		t.payloads[i] = unsafe.Add(s.getBody(c.Kind.Shape(), 0), offsetPerElement*(min(max(s.getSummary().maxCount, 0), c.Count)-c.Count))
	}
	return contents&addresses != 0 && contents != addresses && c.All&(transport.Private|transport.OnDevice) == 0, nil
}

// Run implements [transport.Team], for host memory.
func (t *Team) Run(w *transport.Waiter, c *transport.Call) error {
	switch {
	case t.isZeroCopy:
		return t.runZeroCopy(w, c)
	case t.canUseCMA(c):
		return t.runCMA(w, c)
	case c.WindowBytes(transport.SlotBytes/c.Size) == 0:
		return transport.Do(t.wide, w, c)
	case t.usesReduceScatter(c.Kind, c.BlockBytes()):
		return t.runReduceScatterGather(w, c)
	}
	return t.runBounceBuffered(w, c)
}
