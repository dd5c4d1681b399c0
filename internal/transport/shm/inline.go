package shm

import (
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/cache"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/wait"
	"github.com/gpucomm/gpucomm/reduceops"
)

// InlineCall is a collective on contiguous host memory whose payload goes with its header, cut down to bare
// addresses: at that size, handling views costs more than the trip between cores. It fills a slot just
// as PostHeader does, so each member may go either way.
type InlineCall struct {
	transport.Signature
	Flags         transport.Flags
	Reduction     *reduceops.Reduction
	Src, Dst      Side
	First, End    int // the ranks that this one gets blocks from
	CountChecksum uint64
}

// Side is the src or the dst of an [InlineCall].
type Side struct {
	Ptr         unsafe.Pointer
	Bytes, Step int             // of a block, and from one to the next
	List        []memory.Region // in place of the others
}

// Block returns a rank's block.
func (s *Side) Block(rank int) (unsafe.Pointer, int) {
	if s.List != nil {
		return s.List[rank].Ptr, s.List[rank].Bytes
	}
	return unsafe.Add(s.Ptr, rank*s.Step), s.Bytes
}

// PostInline posts r, unless PostHeader would not have packed it. If it reports true, either TryCompleteInline
// or ExchangeHeaders must follow.
func (t *Team) PostInline(r *InlineCall) bool {
	shape, block, me := r.Kind.Shape(), r.BlockBytes(), t.segment.me
	payload := block * shape.Packed(len(t.payloads))
	if t.chooseContent(r.Kind, r.Flags, block, payload) != packed {
		return false
	}
	mine := t.getNextSlot()
	body := mine.getBody(shape, payload)
	switch {
	case !shape.FeedsOthers(me, int(r.Root), len(t.payloads)):
	case shape.SrcSplit:
		for to := range t.payloads {
			if from, n := r.Src.Block(to); to != me {
				t.writer.Move(unsafe.Add(body, shape.Place(me, to)*block), from, n)
			}
		}
	default:
		t.writer.Move(body, r.Src.Ptr, r.Src.Bytes)
	}
	mine.flags, mine.content, mine.signature = r.Flags, packed, r.Signature
	if shape.IsVector {
		mine.signature.Count, *mine.getSummary() = 0, vectorSummary{r.CountChecksum, r.Count}
	}
	t.postEpoch()
	t.isHeaderPosted = true
	return true
}

// TryCompleteInline finishes r if all members come within a spin with the same call, and have packed it too.
func (t *Team) TryCompleteInline(r *InlineCall, policy *wait.Policy) bool {
	slots, me, shape := t.getCurrentSlots(), t.segment.me, r.Kind.Shape()
	header, countChecksum, longest := &slots[me].signature, uint64(0), r.Count
	var backoff wait.Backoff
	block, blocks := r.BlockBytes(), shape.Packed(len(slots))
	for from, s := range slots {
		var incoming unsafe.Pointer
		if from != me && r.First <= from && from < r.End && block*blocks > getInlineBytes(shape) {
			incoming = unsafe.Add(s.getBody(shape, block*blocks), shape.Place(from, me)*block)
		}
		for cache.Expect(incoming, block); s.epoch.Load() != t.epoch; cache.Expect(incoming, block) {
			if !backoff.Linger(policy, wait.CheapPoll) {
				return false
			}
		}
		if s.content != packed || s.signature != *header {
			return false
		}
		if shape.IsVector {
			countChecksum, longest = countChecksum+s.getSummary().countChecksum, max(longest, s.getSummary().maxCount)
		}
	}
	if countChecksum != 0 || longest > transport.SlotBytes || longest*int(r.ElemSize)*blocks > transport.SlotBytes {
		return false
	}
	t.isHeaderPosted = false
	t.prefetchNextSlot(shape, block*blocks)
	for from := r.First; from < r.End; from++ {
		s := slots[from]
		source, _ := r.Src.Block(me)
		if from != me {
			if shape.IsVector {
				block = min(max(s.getSummary().maxCount, 0), longest) * int(r.ElemSize)
			}
			source = unsafe.Add(s.getBody(shape, block*blocks), shape.Place(from, me)*block)
			cache.PrefetchRead(source, block)
		}
		if t.payloads[from] = source; r.Reduction == nil {
			to, n := r.Dst.Block(from)
			cache.Move(to, source, n)
		}
	}
	if r.Reduction != nil && r.First < r.End {
		r.Reduction.Combine([]unsafe.Pointer{r.Dst.Ptr}, t.payloads[r.First:r.End], r.Count)
	}
	t.payloads[me] = nil
	return true
}
