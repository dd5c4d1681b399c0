package p2pcoll

import (
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// runPairwiseExchange sends every block directly to its destination rank.
func (team *Team) runPairwiseExchange(w *transport.Waiter, c *transport.Call) error {
	var in, out memory.Region
	for peer := range iteratePeers(c) {
		if c.Feeds(peer, c.Rank) {
			c.In(&in, peer)
			team.addPart(peer, false, in)
		}
		if c.Feeds(c.Rank, peer) {
			c.Out(&out, peer)
			team.addPart(peer, true, out)
		}
	}
	if c.Feeds(c.Rank, c.Rank) && c.Flags&transport.OnDevice == 0 {
		c.In(&in, c.Rank)
		c.Out(&out, c.Rank)
		memory.CopyHost(&in, &out)
	}
	return team.exchangeParts(w)
}

// runScatterAllGatherBroadcast scatters slices from the root, and the other ranks all-gather them.
func (team *Team) runScatterAllGatherBroadcast(w *transport.Waiter, c *transport.Call) error {
	root, n := int(c.Root), getSliceBytes(c, c.Size-1)
	slice := func(owner int) memory.Region { return c.Dst.Window((owner-root-1+c.Size)%c.Size*n, n) }
	if c.Rank == root {
		for peer := range iteratePeers(c) {
			team.addPart(peer, true, slice(peer))
		}
		return team.exchangeParts(w)
	}
	team.addPart(root, false, slice(c.Rank))
	if err := team.exchangeParts(w); err != nil {
		return err
	}
	for peer := range iteratePeers(c) {
		if peer != root {
			team.addPart(peer, false, slice(peer))
			team.addPart(peer, true, slice(c.Rank))
		}
	}
	return team.exchangeParts(w)
}

// runBinomialBroadcast sends the whole buffer along a binomial tree.
func (team *Team) runBinomialBroadcast(w *transport.Waiter, c *transport.Call) error {
	root := int(c.Root)
	relativeRank := (c.Rank - root + c.Size) % c.Size
	for distance := 1; distance < c.Size; distance *= 2 {
		switch {
		case relativeRank < distance && relativeRank+distance < c.Size:
			team.addPart((c.Rank+distance)%c.Size, true, c.Dst)
		case distance <= relativeRank && relativeRank < 2*distance:
			team.addPart((c.Rank-distance+c.Size)%c.Size, false, c.Dst)
		default:
			continue
		}
		if err := team.exchangeParts(w); err != nil {
			return err
		}
	}
	return nil
}

// getSliceBytes returns each worker's share of a block. From EagerBytes/2 it is whole cache lines;
// below that, rounding would unbalance the slices.
func getSliceBytes(c *transport.Call, workers int) int {
	if even := (c.Count + workers - 1) / workers * int(c.ElemSize); even < transport.EagerBytes/2 {
		return even
	}
	return c.SliceBytes(c.BlockBytes(), workers)
}
