// Package hier runs collectives with shared memory inside each node and one rank of each node on
// the network, for any placement of ranks.
package hier

import (
	"slices"

	"github.com/gpucomm/gpucomm/internal/coll/p2pcoll"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/reduceops"
)

// RankLocation is where a rank is: its node, and its rank there, both counted within the team in rank order.
type RankLocation struct{ Node, Local int }

// Config describes a team's ranks and the teams that it is built from.
type Config struct {
	Ranks  []int // in the job
	Places []RankLocation
	Rank   int
	// Node has the ranks of this node, and Flat has all.
	Node, Flat transport.Team
	// Across returns a team of the given job ranks. The hierarchical team changes the slice
	// between calls.
	Across  func(ranks []int) transport.Team
	Scratch *p2pcoll.Scratch
	// Reproducible keeps every reduction in rank order. It is a pointer because this team runs the
	// configuration exchange that sets it.
	Reproducible *bool
}

// maxInlineBytes is the block size below which network latency dominates, so the payload is inline.
const maxInlineBytes = 2 << 10

// Team is a [transport.Team].
type Team struct {
	Config
	location     RankLocation
	nodeSize     int
	ordered      bool  // each node's ranks are consecutive
	firstRanks   []int // the first job rank of each node
	leaders      []int // each node's leader in the current step
	leaderTeam   transport.Team
	inlineBuffer [maxInlineBytes / 8]uint64
	step         transport.Call
	wide         transport.Call
	combiner     memory.Combiner
}

// New returns the team that config describes.
func New(config Config) *Team {
	team := &Team{Config: config, location: config.Places[config.Rank]}
	for rank, location := range config.Places {
		if location.Local == 0 {
			team.firstRanks = append(team.firstRanks, config.Ranks[rank])
		}
		if location.Node == team.location.Node {
			team.nodeSize++
		}
	}
	team.ordered = slices.IsSortedFunc(config.Places, func(a, b RankLocation) int { return a.Node - b.Node })
	team.leaders = slices.Clone(team.firstRanks)
	team.leaderTeam = config.Across(team.leaders)
	return team
}

// canReduceByNode reports whether c may be reduced node by node. Unless nodes are ordered, that changes the
// order of operands, which a scan and a user's operator cannot allow.
func (team *Team) canReduceByNode(c *transport.Call) bool {
	switch {
	case c.Reduction == nil || *team.Reproducible:
		return false
	case c.Kind.Shape().Prefix:
		return team.ordered && p2pcoll.Associates(c)
	}
	return team.ordered || c.Operator != reduceops.OpUser
}

// setIntraNodeStep makes step a call among this node's ranks, on count elements of c.
func (team *Team) setIntraNodeStep(c *transport.Call, kind transport.Kind, count, root int, dst, src memory.Region) *transport.Call {
	return team.setStep(c, kind, count, team.location.Local, team.nodeSize, root, dst, src)
}

// setInterNodeStep makes step a call among the leaders.
func (team *Team) setInterNodeStep(c *transport.Call, kind transport.Kind, count, root int, dst, src memory.Region) *transport.Call {
	return team.setStep(c, kind, count, team.location.Node, len(team.leaders), root, dst, src)
}

func (team *Team) setStep(c *transport.Call, kind transport.Kind, count, rank, size, root int, dst, src memory.Region) *transport.Call {
	s := &team.step
	*s = transport.Call{Label: c.Header(), Rank: rank, Size: size}
	s.Kind, s.Count, s.Root, s.Type, s.ElemSize = kind, count, int32(root), c.Type, c.ElemSize
	if kind.Shape().Reduces {
		s.Reduction, s.Operator = c.Reduction, c.Operator
	}
	if count > 0 && s.Sends(rank) {
		s.Src = src
	}
	if count > 0 && s.Receives(rank) {
		s.Dst = dst
	}
	s.SetFlags()
	return s
}

// clearStepBuffers drops the last step's references, so that its memory can be collected.
func (team *Team) clearStepBuffers() { team.step.Src, team.step.Dst = memory.Region{}, memory.Region{} }

// ExchangeHeaders implements [transport.Team]. Headers are exchanged inside each node, among the
// leaders, and inside each node again. A small reduction or broadcast has the same steps, so it is inline.
func (team *Team) ExchangeHeaders(w *transport.Waiter, c *transport.Call) (done bool, err error) {
	defer team.clearStepBuffers()
	copy(team.leaders, team.firstRanks)
	block, count := c.BlockBytes(), 0
	reduces := (c.Kind == transport.AllReduce || c.Kind == transport.Reduce) && team.canReduceByNode(c) && p2pcoll.Associates(c)
	if (reduces || c.Kind == transport.Broadcast) && block < maxInlineBytes && c.Flags&transport.OnDevice == 0 {
		count = c.Count
	}
	partial := memory.Of(team.inlineBuffer[:])
	partial.Narrow(0, block)
	c.All = c.Flags

	var step *transport.Call
	root, interNodeKind := team.Places[c.Root], transport.Broadcast
	switch {
	case reduces:
		step, interNodeKind = team.setIntraNodeStep(c, transport.Reduce, count, 0, partial, c.Src), transport.AllReduce
	case root.Node == team.location.Node:
		c.Src.Read(partial.Ptr, 0, count*int(c.ElemSize))
		step = team.setIntraNodeStep(c, transport.Broadcast, count, root.Local, partial, partial)
	default:
		step = team.setIntraNodeStep(c, transport.Barrier, 0, 0, partial, partial)
	}
	if err := runHeaderStep(w, c, team.Node, step); err != nil {
		return false, err
	}
	if team.location.Local == 0 {
		if err := runHeaderStep(w, c, team.leaderTeam, team.setInterNodeStep(c, interNodeKind, count, root.Node, partial, partial)); err != nil {
			return false, err
		}
	}
	if err := runHeaderStep(w, c, team.Node, team.setIntraNodeStep(c, transport.Broadcast, count, 0, partial, partial)); err != nil {
		return false, err
	}
	if count == 0 || c.All&transport.OnDevice != 0 {
		return block == 0, nil
	}
	if reduces || c.Rank != int(c.Root) {
		c.Dst.Write(partial.Ptr, 0, block)
	}
	return true, nil
}

// runHeaderStep runs a step of ExchangeHeaders, and accumulates its flags in c.All. A rank with
// device memory sends no payload, so once OnDevice is set the step exchanges only headers.
func runHeaderStep(w *transport.Waiter, c *transport.Call, team transport.Team, step *transport.Call) error {
	step.Flags |= c.All
	done, err := team.ExchangeHeaders(w, step)
	if c.All = step.All; done || err != nil || c.All&transport.OnDevice != 0 {
		return err
	}
	return team.Run(w, step)
}

// Run implements [transport.Team].
func (team *Team) Run(w *transport.Waiter, c *transport.Call) error {
	defer team.clearStepBuffers()
	switch {
	case c.All&transport.OnDevice != 0:
		return team.Flat.Run(w, c)
	case c.Kind == transport.Broadcast:
		return team.runBroadcast(w, c)
	case team.canReduceByNode(c) && (c.Kind != transport.ReduceScatter || c.BlockBytes() >= maxInlineBytes):
		return team.runReduction(w, c)
	case p2pcoll.IsInline(c):
		return transport.Do(team.Flat, w, c)
	}
	return team.Flat.Run(w, c)
}

// selectLeaders makes root the leader of its node, and returns this node's leader.
func (team *Team) selectLeaders(root int) (local int) {
	copy(team.leaders, team.firstRanks)
	location := team.Places[root]
	if team.leaders[location.Node] = team.Ranks[root]; location.Node == team.location.Node {
		return location.Local
	}
	return 0
}

func (team *Team) runBroadcast(w *transport.Waiter, c *transport.Call) error {
	leader := team.selectLeaders(int(c.Root))
	if team.location.Local == leader {
		if err := transport.Do(team.leaderTeam, w, team.setInterNodeStep(c, transport.Broadcast, c.Count, team.Places[c.Root].Node, c.Dst, c.Dst)); err != nil {
			return err
		}
	}
	return transport.Do(team.Node, w, team.setIntraNodeStep(c, transport.Broadcast, c.Count, leader, c.Dst, c.Dst))
}
