package transport

import (
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/cache"
	"github.com/gpucomm/gpucomm/internal/memory"
)

// Packer runs a collective on host memory through payloads that every rank can read: each packs a
// window of its blocks, and unpacks what it needs from everybody's. It is only scratch space.
//
// A payload is that window of each of the sender's blocks for others, n bytes apart.
type Packer struct {
	ptrs     []unsafe.Pointer
	views    []memory.Region
	combiner memory.Combiner
}

// Pack fills this rank's payload with the n bytes from offset of each block that a peer needs.
func (c *Call) Pack(w *cache.Writer, payload unsafe.Pointer, offset, n int) {
	shape := c.Kind.Shape()
	if !shape.FeedsOthers(c.Rank, int(c.Root), c.Size) {
		return
	}
	if !shape.SrcSplit {
		c.Src.Share(w, payload, offset, n)
		return
	}
	for to := range c.Size {
		if to != c.Rank {
			out, start := c.out(to)
			out.Share(w, unsafe.Add(payload, shape.Place(c.Rank, to)*n), start+offset, min(n, c.BlockBytes()-offset))
		}
	}
}

// Unpack completes that window of dst from the peers' payloads, apart from what [Call.CopyLocalBlock] does.
// It overwrites the list.
func (p *Packer) Unpack(c *Call, payloads []unsafe.Pointer, offset, n int) {
	first, end := c.Senders(c.Rank)
	if first == end {
		return
	}
	_, own := c.out(c.Rank)
	for from := first; from < end; from++ {
		if from != c.Rank {
			payloads[from] = unsafe.Add(payloads[from], c.Kind.Shape().Place(from, c.Rank)*n)
			cache.PrefetchRead(payloads[from], n)
		}
	}
	if c.Reduction != nil && c.Flags&Strided == 0 && len(c.Srcs) == 0 {
		// The path of every small reduction, so it builds no views.
		p.ptrs = append(p.ptrs[:0], unsafe.Add(c.Dst.Ptr, offset))
		for from := first; from < end; from++ {
			if from == c.Rank {
				p.ptrs = append(p.ptrs, unsafe.Add(c.Src.Ptr, own+offset))
			} else {
				p.ptrs = append(p.ptrs, payloads[from])
			}
		}
		count := c.Count
		if n != c.BlockBytes() {
			count = min(n, c.Dst.Bytes-offset) / int(c.ElemSize)
		}
		c.Reduction.Combine(p.ptrs[:1], p.ptrs[1:], count)
		p.ptrs[0] = nil
		if c.Rank < end {
			p.ptrs[1+c.Rank] = nil
		}
		return
	}
	if c.Reduction != nil {
		p.Combine(c, c.Rank, payloads, 0, offset, c.Dst.Window(offset, n))
		return
	}
	n = min(n, c.BlockBytes()-offset)
	for from := first; from < end; from++ {
		if from != c.Rank {
			in, start := c.in(from)
			in.Write(payloads[from], start+offset, n)
		}
	}
}

// CopyLocalBlock copies a window of this rank's own block from its src to its dst, if c only moves data. It needs
// nothing of the peers, so once they have agreed it can fill a wait for them.
func (c *Call) CopyLocalBlock(offset, n int) {
	if c.Reduction != nil || !c.Feeds(c.Rank, c.Rank) {
		return
	}
	in, to := c.in(c.Rank)
	out, from := c.out(c.Rank)
	if n = min(n, c.BlockBytes()-offset, out.Bytes-from-offset); n <= 0 {
		return
	}
	if !out.Strided() {
		in.Write(unsafe.Add(out.Ptr, from+offset), to+offset, n)
		return
	}
	dst, src := in.Window(to+offset, n), out.Window(from+offset, n)
	memory.CopyHost(&dst, &src)
}

// Combine reduces into dsts, which have one length, what the senders of receiver hold: at place in
// the peers' payloads, and at offset in this rank's own block.
func (p *Packer) Combine(c *Call, receiver int, payloads []unsafe.Pointer, place, offset int, dsts ...memory.Region) {
	n := dsts[0].Bytes
	if n == 0 {
		return
	}
	p.views = append(p.views[:0], dsts...)
	first, end := c.Senders(receiver)
	for from := first; from < end; from++ {
		if from != c.Rank {
			p.views = append(p.views, memory.At(unsafe.Add(payloads[from], place), n))
			continue
		}
		p.views = append(p.views, memory.Region{})
		own := &p.views[len(p.views)-1]
		c.Out(own, c.Rank)
		own.Narrow(offset, n)
	}
	p.combiner.Combine(c.Reduction, int(c.ElemSize), p.views, len(dsts))
	p.combiner.Forget()
	clear(p.views)
}
