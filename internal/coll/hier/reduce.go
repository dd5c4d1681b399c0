package hier

import (
	"github.com/gpucomm/gpucomm/internal/coll/p2pcoll"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/reduceops"
)

// window is the part of a reduction that scratch memory holds at one time.
type window struct {
	team *Team
	w    *transport.Waiter
	c    *transport.Call
	wide *transport.Call // c, or what the nodes compute instead

	count              int
	src, dst           memory.Region
	partial, temporary memory.Region // scratch, each for count elements of wide
}

// runReduction has each node reduce its ranks' inputs, so that only the nodes' results cross the network.
func (team *Team) runReduction(w *transport.Waiter, c *transport.Call) (err error) {
	k := window{team: team, w: w, c: c, wide: team.getWidenedCall(c)}
	size, wideSize := int(c.ElemSize), int(k.wide.ElemSize)
	limit := max(k.wide.WindowBytes(transport.ScratchBytes)/wideSize, 1)
	scratch, err := team.Scratch.Get(2 * limit * wideSize)
	if err != nil {
		return err
	}
	defer func() { team.Scratch.Return(w, scratch, err) }()
	for block := range c.SrcBlocks() {
		root := int(c.Root)
		if c.Kind == transport.ReduceScatter {
			root = block
		}
		for first := 0; first < c.Count && err == nil; first += limit {
			k.count = min(limit, c.Count-first)
			c.Out(&k.src, block)
			k.src.Narrow(first*size, k.count*size)
			k.dst = c.Dst.Window(first*size, k.count*size)
			k.partial, k.temporary = scratch.Window(0, k.count*wideSize), scratch.Window(limit*wideSize, k.count*wideSize)
			if c.Kind.Shape().Prefix {
				err = k.runScan()
			} else {
				err = k.runReduction(root)
			}
		}
	}
	return err
}

func (k *window) runReduction(root int) error {
	team, c, wide := k.team, k.c, k.wide
	leader, interNodeKind := team.selectLeaders(root), transport.Reduce
	if c.Kind == transport.AllReduce {
		interNodeKind = transport.AllReduce
	}
	isLeader := team.location.Local == leader
	writesResult := isLeader && (interNodeKind == transport.AllReduce || c.Rank == root)
	// Scratch memory costs a copy, but the network moves it faster than Go's or strided memory.
	if writesResult && wide == c && k.dst.Mem != nil && !k.dst.Strided() {
		k.partial = k.dst
	}
	if wide.ElemSize != c.ElemSize {
		widenToFloat32(c.Type, &k.temporary, &k.src)
		k.src = k.temporary
	}
	if err := transport.Do(team.Node, k.w, team.setIntraNodeStep(wide, transport.Reduce, k.count, leader, k.partial, k.src)); err != nil {
		return err
	}
	if isLeader {
		if err := transport.Do(team.leaderTeam, k.w, team.setInterNodeStep(wide, interNodeKind, k.count, team.Places[root].Node, k.partial, k.partial)); err != nil {
			return err
		}
	}
	if writesResult {
		finalizeResult(c, &k.dst, &k.partial)
	}
	if interNodeKind == transport.Reduce {
		return nil
	}
	return transport.Do(team.Node, k.w, team.setIntraNodeStep(c, transport.Broadcast, k.count, leader, k.dst, k.dst))
}

// runScan gives each node's first rank the result of the nodes before it, as the left operand of its input.
func (k *window) runScan() error {
	team, c := k.team, k.c
	team.selectLeaders(0)
	if err := transport.Do(team.Node, k.w, team.setIntraNodeStep(c, transport.Reduce, k.count, 0, k.partial, k.src)); err != nil {
		return err
	}
	if team.location.Local == 0 {
		if err := transport.Do(team.leaderTeam, k.w, team.setInterNodeStep(c, transport.ExclusiveScan, k.count, 0, k.partial, k.partial)); err != nil {
			return err
		}
	}
	if team.location.Local == 0 && team.location.Node > 0 {
		views := [...]memory.Region{k.temporary, k.partial, k.src}
		team.combiner.Combine(c.Reduction, int(c.ElemSize), views[:], 1)
		team.combiner.Forget()
		if k.src = k.temporary; c.Kind == transport.ExclusiveScan {
			memory.CopyHost(&k.dst, &k.partial)
		}
	}
	return transport.Do(team.Node, k.w, team.setIntraNodeStep(c, c.Kind, k.count, 0, k.dst, k.src))
}

// getWidenedCall returns c if its partial results can be combined. Otherwise it returns the plain sum or
// product, in at least 32 bits, from which finalizeResult makes the result.
func (team *Team) getWidenedCall(c *transport.Call) *transport.Call {
	if p2pcoll.Associates(c) {
		return c
	}
	wide := &team.wide
	wide.Signature, wide.Label = c.Signature, c.Header()
	if c.ElemSize == 2 {
		wide.Type, wide.ElemSize = reduceops.TypeFloat32, 4
	}
	if c.Operator == reduceops.OpAvg {
		wide.Operator = reduceops.OpSum
	}
	wide.Reduction = reduceops.Builtin(wide.Type, wide.Operator)
	return wide
}
