package shm

import (
	"fmt"
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// A member publishes the heap offsets of its src blocks and then of its dst blocks, which for most
// calls fit beside the header. If it has strided or variable-length blocks, an extent for each follows them.
type extent struct {
	bytes  int
	layout memory.Layout
}

func getBlockTables(s *slot, c *transport.Call, flags transport.Flags) (offsets []int, extents []extent) {
	n := c.SrcBlocks() + c.DstBlocks()
	start := s.getBody(c.Kind.Shape(), 0)
	offsets = unsafe.Slice((*int)(start), n)
	if flags&transport.Strided != 0 || c.Kind.Shape().IsVector {
		extents = unsafe.Slice((*extent)(unsafe.Add(start, 8*n)), n)
	}
	return offsets, extents
}

func publishBlocks(s *slot, c *transport.Call, what content) {
	offsets, extents := getBlockTables(s, c, c.Flags)
	var block memory.Region
	for i := range offsets {
		if srcs := c.SrcBlocks(); i < srcs {
			c.Out(&block, i)
		} else {
			c.In(&block, i-srcs)
		}
		if offsets[i] = 0; what == pointers {
			offsets[i] = int(uintptr(block.Ptr))
		} else if block.Bytes > 0 {
			offsets[i] = block.Offset()
		}
		if extents != nil {
			extents[i] = extent{block.Bytes, block.Layout}
		}
	}
}

// Locate implements [transport.Locator], from what the members published with their headers.
func (t *Team) Locate(r *memory.Region, rank int, dst bool, block, n int) error {
	s := t.getCurrentSlots()[rank]
	offsets, extents := getBlockTables(s, t.call, s.flags)
	if dst {
		block += t.call.SrcBlocks()
	}
	found := extent{bytes: n}
	if extents != nil {
		found = extents[block]
	}
	peer := t.segment.members[rank]
	if err := t.call.CheckBlock(found.bytes, n, found.layout); err != nil {
		return fmt.Errorf("rank %d: %w", peer, err)
	}
	if err := r.Resolve(t.segment.node.Heap(peer), offsets[block], found.bytes, found.layout); err != nil {
		return fmt.Errorf("mapping the memory of rank %d: %w", peer, err)
	}
	return nil
}

// runZeroCopy reads and writes all members' buffers where they lie.
func (t *Team) runZeroCopy(w *transport.Waiter, c *transport.Call) error {
	start := w.Track.Now()
	t.call = c
	err := t.schedule.Build(c, &t.worker, t)
	if t.call = nil; err != nil {
		return err
	}
	for _, step := range t.schedule.Steps {
		if c.Reduction != nil {
			t.combiner.Combine(c.Reduction, int(c.ElemSize), step.Views, step.Dsts)
		} else {
			memory.CopyToAll(step.Views[:step.Dsts], &step.Views[step.Dsts])
		}
	}
	w.Track.Span(c.Work(), start)
	if err := t.segment.CheckNotAborted(); err != nil {
		return err
	}
	return t.runBarrier(w, 0)
}
