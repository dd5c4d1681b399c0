package shm

import (
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// runBounceBuffered passes memory that peers cannot map through the slots, a window of each block an epoch.
func (t *Team) runBounceBuffered(w *transport.Waiter, c *transport.Call) error {
	defer w.Track.Span(c.Work(), w.Track.Now())
	n := c.WindowBytes(transport.SlotBytes / c.PackedBlocks())
	if piece := c.WindowBytes(transport.PieceBytes(c.BlockBytes(), n)); t.isPipelined(c) && piece > 0 {
		n = piece
	}
	for offset := 0; offset < c.BlockBytes(); offset += n {
		c.Pack(&t.writer, t.getNextSlot().getPayload(transport.SlotBytes), offset, n)
		t.postEpoch()
		c.CopyLocalBlock(offset, n)
		if err := t.waitForEpoch(w, transport.SlotBytes); err != nil {
			return err
		}
		t.packer.Unpack(c, t.payloads, offset, n)
	}
	return nil
}

// prefersSlots reports whether shared memory should go through the slots like any other. That takes a
// epoch for each window, so it needs few members, with a core each.
func (t *Team) prefersSlots(c *transport.Call) bool {
	src := &c.Src
	if len(c.Srcs) > 0 {
		src = &c.Srcs[(c.Rank+1)%c.Size]
	}
	return src.Bytes > 0 && c.Size > 1 && c.Size <= transport.SlotBytes/transport.CopyBelow && t.segment.node.Policy.Spins() &&
		c.BlockBytes()*c.SrcBlocks() <= transport.CachedBytes && src.Rewritten() && t.writer.Wanted()
}

// isPipelined reports whether some ranks only pack and others only unpack, which they can do at the same time.
func (t *Team) isPipelined(c *transport.Call) bool {
	return (c.Kind.Shape().Rooted() || c.Kind.Shape().Prefix && c.Size == 2) && !t.isOversubscribed
}

// usesReduceScatter reports whether reading all the others' input would cost a receiver more than sharing the work.
func (t *Team) usesReduceScatter(kind transport.Kind, block int) bool {
	size := len(t.payloads)
	return size > 2 && (kind == transport.AllReduce || kind == transport.Reduce) && block*size > transport.WholeBelow
}

// runReduceScatterGather has each member reduce one slice of each window. A slot holds the member's input for the
// others' slices and, in the place of its own, its result for the window before.
func (t *Team) runReduceScatterGather(w *transport.Waiter, c *transport.Call) error {
	defer w.Track.Span(c.Work(), w.Track.Now())
	total, receives := c.BlockBytes(), c.Receives(c.Rank)
	n := min(c.WindowBytes(transport.SlotBytes/c.Size), c.SliceBytes(total, c.Size))
	window, own := n*c.Size, n*c.Rank
	for offset := 0; offset < total+window; offset += window {
		mine := t.getNextSlot().getPayload(transport.SlotBytes)
		c.Src.Share(&t.writer, mine, offset, own)
		c.Src.Share(&t.writer, unsafe.Add(mine, own+n), offset+own+n, window-own-n)
		if err := t.runBarrier(w, transport.SlotBytes); err != nil {
			return err
		}
		for i, payload := range t.payloads {
			if i != c.Rank && receives && offset > 0 {
				c.Dst.Write(unsafe.Add(payload, i*n), offset-window+i*n, n)
			}
		}
		result := memory.At(unsafe.Add(t.getNextSlot().getPayload(transport.SlotBytes), own), max(min(n, total-offset-own), 0))
		if receives {
			t.packer.Combine(c, c.Rank, t.payloads, own, offset+own, result, c.Dst.Window(offset+own, n))
		} else {
			t.packer.Combine(c, int(c.Root), t.payloads, own, offset+own, result)
		}
	}
	return nil
}
