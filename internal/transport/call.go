package transport

import (
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/reduceops"
)

// Call is one rank's part in a collective.
type Call struct {
	Signature
	// Label, if set, is compared with the peers' in place of Signature. It names the user's
	// operation where this call is only a step of it.
	Label      *Signature
	Reduction  *reduceops.Reduction
	Rank, Size int
	// Flags are this rank's, and ExchangeHeaders sets All to the union of everybody's.
	Flags, All Flags
	// Src and Dst hold their blocks back to back, unless Srcs or Dsts lists them. A side that this
	// rank does not use is empty.
	Src, Dst   memory.Region
	Srcs, Dsts []memory.Region
	// CountChecksum, in a varying call, stands for this rank's lengths. Those of all ranks add up to zero
	// if the lengths agree.
	CountChecksum uint64
	// CacheID names the cached executable that this rank has for a call on device memory, or is 0.
	// ExchangeHeaders sets it to 0 unless all ranks have the same.
	CacheID uint64
}

// Header returns the signature that peers compare.
func (c *Call) Header() *Signature {
	if c.Label != nil {
		return c.Label
	}
	return &c.Signature
}

// Sends reports whether rank has a src.
func (c *Call) Sends(rank int) bool { return !c.Kind.Shape().FromRoot || rank == int(c.Root) }

// Senders returns the range of ranks that rank gets blocks from, which is empty if it has no dst.
func (c *Call) Senders(rank int) (first, end int) {
	return c.Kind.Shape().Senders(rank, int(c.Root), c.Size)
}

// Receives reports whether rank has a dst.
func (c *Call) Receives(rank int) bool {
	first, end := c.Senders(rank)
	return first < end
}

// Feeds reports whether a block goes from one rank to the other.
func (c *Call) Feeds(from, to int) bool {
	first, end := c.Senders(to)
	return first <= from && from < end
}

// SrcBlocks returns how many blocks a sender's src has.
func (c *Call) SrcBlocks() int {
	if c.Kind.Shape().SrcSplit {
		return c.Size
	}
	return 1
}

// PackedBlocks returns how many of them a payload holds.
func (c *Call) PackedBlocks() int { return c.Kind.Shape().Packed(c.Size) }

// DstBlocks returns how many blocks a receiver's dst has.
func (c *Call) DstBlocks() int {
	if c.Kind.Shape().DstSplit {
		return c.Size
	}
	return 1
}

// out returns where this rank's block for the rank to begins, without making a view of it.
func (c *Call) out(to int) (r *memory.Region, start int) {
	switch {
	case len(c.Srcs) != 0:
		return &c.Srcs[to], 0
	case c.Kind.Shape().SrcSplit:
		return &c.Src, to * c.BlockBytes()
	}
	return &c.Src, 0
}

// in is the same for the block that comes from a rank.
func (c *Call) in(from int) (r *memory.Region, start int) {
	switch {
	case len(c.Dsts) != 0:
		return &c.Dsts[from], 0
	case c.Kind.Shape().DstSplit:
		return &c.Dst, from * c.BlockBytes()
	}
	return &c.Dst, 0
}

// Out sets r to this rank's block for the rank to.
func (c *Call) Out(r *memory.Region, to int) {
	whole, start := c.out(to)
	if *r = *whole; len(c.Srcs) == 0 && c.Kind.Shape().SrcSplit {
		r.Narrow(start, c.BlockBytes())
	}
}

// In sets r to this rank's block for what comes from the rank from.
func (c *Call) In(r *memory.Region, from int) {
	whole, start := c.in(from)
	if *r = *whole; len(c.Dsts) == 0 && c.Kind.Shape().DstSplit {
		r.Narrow(start, c.BlockBytes())
	}
}

// Regions yields every region of the call. It is an iterator.
func (c *Call) Regions(yield func(*memory.Region) bool) {
	if !yield(&c.Src) || !yield(&c.Dst) {
		return
	}
	for _, list := range [...][]memory.Region{c.Srcs, c.Dsts} {
		for i := range list {
			if !yield(&list[i]) {
				return
			}
		}
	}
}

// SetFlags works out Flags from the regions.
func (c *Call) SetFlags() {
	c.Flags = FlagsOf(&c.Src) | FlagsOf(&c.Dst)
	for i := range c.Srcs {
		c.Flags |= FlagsOf(&c.Srcs[i])
	}
	for i := range c.Dsts {
		c.Flags |= FlagsOf(&c.Dsts[i])
	}
}

// SetBytes makes c a step that moves the bytes of host regions between the ranks of parent.
func (c *Call) SetBytes(parent *Call, kind Kind, blockBytes int, dst, src memory.Region) {
	*c = Call{
		Signature: Signature{Kind: kind, Type: reduceops.TypeUint8, ElemSize: 1, Count: blockBytes},
		Label:     parent.Header(), Rank: parent.Rank, Size: parent.Size, Src: src, Dst: dst,
	}
	c.SetFlags()
}

// SliceBytes returns the size of the slices into which n bytes are cut for the given number of
// workers: whole elements, and whole cache lines. The last slices may be short or empty.
func (c *Call) SliceBytes(n, workers int) int {
	unit := int(c.ElemSize)
	for unit%64 != 0 && unit < 512 {
		unit *= 2
	}
	return (n + workers*unit - 1) / (workers * unit) * unit
}

// WindowBytes returns the most of a block, up to n bytes, that can be handled alone. It is zero
// if that is less than an element of a reduction.
func (c *Call) WindowBytes(n int) int {
	if n >= 128 {
		n &^= 63
	}
	if c.Reduction != nil {
		n -= n % int(c.ElemSize)
	}
	return n
}
