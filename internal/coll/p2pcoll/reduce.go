package p2pcoll

import (
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// reduction works through windows. In each, a rank receives one slice of every input, reduces it,
// and sends the result to its destinations. Scratch memory has a slot for each rank's slice.
type reduction struct {
	team      *Team
	c         *transport.Call
	scratch   memory.Region
	n, offset int
	// direct is true where each receiver reduces all that it gets: in a ReduceScatter, and
	// between two ranks, where slices would cost another round and save no bytes.
	direct bool
}

func (team *Team) runReduction(w *transport.Waiter, c *transport.Call) (err error) {
	r := reduction{team: team, c: c, n: c.BlockBytes(), direct: c.Kind.Shape().SrcSplit || c.Size == 2 && !c.Kind.Shape().Prefix}
	slices := 1
	if !r.direct {
		r.n, slices = getSliceBytes(c, c.Size), c.Size
	}
	r.n = min(r.n, max(c.WindowBytes(max(transport.ScratchBytes/c.Size, transport.EagerBytes)), int(c.ElemSize)))
	if r.scratch, err = team.Scratch.Get(r.n * c.Size); err != nil {
		return err
	}
	defer func() { team.Scratch.Return(w, r.scratch, err) }()
	team.payloads = team.payloads[:0]
	for rank := range c.Size {
		team.payloads = append(team.payloads, unsafe.Add(r.scratch.Ptr, rank*r.n))
	}
	for ; r.offset < c.BlockBytes() && err == nil; r.offset += r.n * slices {
		if err = r.receiveOperands(w); err == nil {
			r.combineOperands(w)
			err = r.distributeResults(w)
		}
	}
	return err
}

// getSliceOffset returns the offset in a block of the slice that owner reduces.
func (r *reduction) getSliceOffset(owner int) int {
	switch {
	case !r.direct:
		return r.offset + owner*r.n
	case r.c.Receives(owner):
		return r.offset
	}
	return r.c.BlockBytes()
}

// relativeRank returns the scratch memory for rank's part in this rank's slice.
func (r *reduction) getScratchSlot(rank int) memory.Region {
	return r.scratch.Window(rank*r.n, min(r.n, r.c.BlockBytes()-r.getSliceOffset(r.c.Rank)))
}

func (r *reduction) receiveOperands(w *transport.Waiter) error {
	var out memory.Region
	for peer := range iteratePeers(r.c) {
		r.team.addPart(peer, false, r.getScratchSlot(peer))
		r.c.Out(&out, peer)
		r.team.addPart(peer, true, out.Window(r.getSliceOffset(peer), r.n))
	}
	return r.team.exchangeParts(w)
}

// combineOperands leaves this rank's result in dst, and the others' in scratch memory.
func (r *reduction) combineOperands(w *transport.Waiter) {
	defer w.Track.Span("reduction", w.Track.Now())
	c, start := r.c, r.getSliceOffset(r.c.Rank)
	switch own := r.getScratchSlot(c.Rank); {
	case c.Kind.Shape().Prefix:
		c.Src.Read(own.Ptr, start, own.Bytes)
		computePrefixes(c, r.team.payloads, own.Bytes)
		c.Dst.Write(own.Ptr, start, own.Bytes)
	case c.Receives(c.Rank):
		r.team.packer.Combine(c, c.Rank, r.team.payloads, 0, start, c.Dst.Window(start, r.n))
	default:
		r.team.packer.Combine(c, int(c.Root), r.team.payloads, 0, start, r.getScratchSlot(int(c.Root)))
	}
}

func (r *reduction) distributeResults(w *transport.Waiter) error {
	c := r.c
	if r.direct {
		return nil
	}
	for peer := range iteratePeers(c) {
		r.team.addPart(peer, false, c.Dst.Window(r.getSliceOffset(peer), r.n))
		if c.Kind == transport.AllReduce {
			r.team.addPart(peer, true, c.Dst.Window(r.getSliceOffset(c.Rank), r.n))
		} else if c.Receives(peer) {
			r.team.addPart(peer, true, r.getScratchSlot(peer))
		}
	}
	return r.team.exchangeParts(w)
}
