package core

import (
	"fmt"
	"strings"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

const worldName = "world"

// makeSplitName returns the name of a result of the parent's Split with the given number, from 1.
func makeSplitName(parent string, number uint32, color int) string {
	const maxLength = 100 // a chain of Splits may be of any length
	name := fmt.Sprintf("%s.split%d(color=%d)", parent, number, color)
	if len(name) > maxLength {
		return "..." + name[len(name)-maxLength:]
	}
	return name
}

// formatSelf names this rank and its communicator, as in "rank 0 (job rank 2) of world.split1(color=1)".
func (c *communicator) formatSelf() string {
	text := c.formatRank(c.job.Rank)
	if c.context != worldContext {
		text += " of " + c.name
	}
	return text
}

func (c *communicator) formatRank(jobRank int) string { return c.formatRanks([]int{jobRank}) }

// formatRanks names job ranks by their ranks in c, and adds the job ranks where they differ. If one
// is not a member, it has only the job ranks.
func (c *communicator) formatRanks(jobRanks []int) string {
	ranks := make([]int, len(jobRanks))
	for i, jobRank := range jobRanks {
		if ranks[i] = c.rankOf(jobRank); c.jobRank(ranks[i]) != jobRank {
			return transport.NameRanks(jobRanks, len(jobRanks)) + " of the job"
		}
	}
	return transport.FormatRanks(ranks, jobRanks)
}

// String describes the operation for errors and logs.
func (o *operation) String() string {
	c := &o.call
	signature, counts := c.Signature, ""
	switch {
	case o.task.sparse: // Count is that of one message
		signature.Count, counts = transport.UnknownCount, fmt.Sprintf(", message of %d for %s", c.Count, transport.NameRanks([]int{o.peer}, 1))
	case c.Kind.Shape().IsVector:
		signature.Count = transport.UnknownCount
		if c.Receives(c.Rank) {
			counts = formatCounts(&signature, "dst", getRegions(c.Dsts, &c.Dst), len(c.Dsts) > 0)
		}
		if c.Sends(c.Rank) {
			counts += formatCounts(&signature, "src", getRegions(c.Srcs, &c.Src), len(c.Srcs) > 0)
		}
	}
	return transport.Describe(signature, o.peer, o.tag) + counts + formatLane(o.task.lane)
}

// formatInvalidCall describes op from its arguments alone, as the descriptor of an invalid one is incomplete.
func (o *operation) formatInvalidCall(op *Op) string {
	signature, shape, counts := o.call.Signature, op.kind.Shape(), ""
	switch {
	case op.elemSize == 0:
	case shape.SrcSplit || shape.DstSplit:
		formatArgument := func(name string, r *memory.Region, isList bool) string {
			if isList {
				return formatCounts(&signature, name, getViews(r), true)
			}
			return formatCounts(&signature, name, []memory.Region{*r}, false)
		}
		counts = formatArgument("dst", &op.dst, shape.IsVector && shape.DstSplit) + formatArgument("src", &op.src, shape.IsVector && shape.SrcSplit)
		signature.Count = transport.UnknownCount
	case op.kind == transport.Recv || op.kind == transport.RecvUpTo || op.kind == transport.Pull:
		signature.Count = signature.Elements(op.dst.Bytes)
	default:
		signature.Count = signature.Elements(op.src.Bytes)
	}
	if signature.Root = transport.NoPlan; o.plan != nil {
		signature.Root = o.plan.number
	}
	return transport.Describe(signature, op.rank, op.tag) + counts
}

// formatCounts returns the element counts of an argument, as in ", src counts [1 2]".
func formatCounts(s *transport.Signature, name string, views []memory.Region, isList bool) string {
	const maxListed = 16
	if !isList {
		return fmt.Sprintf(", %s count %d", name, s.Elements(views[0].Bytes))
	}
	var counts []string
	for _, view := range views[:min(len(views), maxListed)] {
		counts = append(counts, fmt.Sprint(s.Elements(view.Bytes)))
	}
	if len(views) > maxListed {
		counts = append(counts, fmt.Sprintf("and %d more", len(views)-maxListed))
	}
	return fmt.Sprintf(", %s counts [%s]", name, strings.Join(counts, " "))
}

func formatLane(lane int) string {
	if lane == 0 {
		return ""
	}
	return fmt.Sprintf(" on lane %d", lane)
}
