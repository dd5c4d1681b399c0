package core

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"

	"github.com/gpucomm/gpucomm/internal/freelist"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/reduceops"
)

// MaxPlanElements is the most elements that a rank may own, want, or be asked for in one [Plan].
const MaxPlanElements = math.MaxUint32

// Remote names an element of the array that some rank owns.
type Remote struct{ Rank, Index int }

// Plan is a pattern of sparse exchange, for [Pull] and [Push] on any element type and memory.
// It is safe for concurrent use, on any lane of the communicator that made it.
type Plan struct {
	comm   *communicator
	number int32 // the same on all ranks
	// asked has the owned elements that others want, and wanted has the copies that others own.
	asked, wanted side

	groupOnce sync.Once
	groups    groups

	mu        sync.Mutex
	tables    *deviceTables
	scratches freelist.List[*deviceScratch]
}

// side is the elements of one of a rank's two arrays that move, by neighbour in rank order.
type side struct {
	length     int // of the array
	index      []uint32
	neighbours []neighbour
	own        *neighbour // this rank, if it is among them
	scattered  bool       // some neighbour's elements are not one run
}

type neighbour struct {
	rank, first int // first counts in the side's index
	picks       *memory.IndexList
}

// newSide includes the ranks for which only reverseCounts has elements. The empty message to each bounds
// the run-ahead of a rank that only sends, and lets both ends of a one-way plan compare their calls.
func newSide(self, length int, index []uint32, counts, reverseCounts []int) side {
	s, first := side{length: length, index: index}, 0
	for rank, n := range counts {
		if n > 0 || reverseCounts[rank] > 0 {
			s.neighbours = append(s.neighbours, neighbour{rank, first, memory.NewIndexList(index[first : first+n])})
			first += n
		}
	}
	for i, n := range s.neighbours {
		if s.scattered = s.scattered || len(n.picks.Index) > 0 && !n.picks.Run(); n.rank == self {
			s.own = &s.neighbours[i]
		}
	}
	return s
}

// Plan is comm.Comm.Plan.
func (c *Comm) Plan(ctx context.Context, owned int, wanted []Remote) (*Plan, error) {
	p := &Plan{comm: c.communicator}
	var refusal error
	err := c.compound(ctx, transport.Plan, func(o *operation) error {
		type holding struct {
			owned int
			plan  uint32
		}
		all := make([]holding, c.Size())
		all[c.rank] = holding{owned, c.lastPlan.Add(1)}
		if err := o.step(newAllGather(all, c.rank)); err != nil {
			return err
		}
		p.number = int32(all[0].plan % (1 << 30))
		wants, asks := make([]int, c.Size()), make([]int, c.Size())
		problem := countWanted(wants, c.rank, owned, wanted, func(rank int) int { return all[rank].owned })
		if err := o.step(newSliceOp(transport.AllToAll, 0, asks, wants)); err != nil {
			return err
		}
		asked := 0
		for _, n := range asks {
			asked += min(max(n, 0), MaxPlanElements)
		}
		if asked > MaxPlanElements && problem == nil {
			problem = fmt.Errorf("rank %d is asked for %d elements, above the limit of %d", c.rank, asked, MaxPlanElements)
		}
		var err error
		if refusal, err = o.agreeOnFirstError(problem); err != nil || refusal != nil {
			return err
		}
		return p.sendIndices(o, owned, wanted, wants, asks, asked)
	})
	if err == nil && refusal != nil {
		err = fmt.Errorf("gpucomm: Plan: %w", refusal)
	}
	if err != nil {
		return nil, err
	}
	return p, nil
}

func countWanted(counts []int, rank, owned int, wanted []Remote, ownedBy func(int) int) error {
	if owned < 0 || owned > MaxPlanElements || len(wanted) > MaxPlanElements {
		return fmt.Errorf("rank %d owns %d elements and wants %d, but each must be from 0 to %d", rank, owned, len(wanted), MaxPlanElements)
	}
	for i, r := range wanted {
		switch {
		case r.Rank < 0 || r.Rank >= len(counts):
			return fmt.Errorf("rank %d asked in wanted[%d] for index %d of rank %d, but ranks run from 0 to %d", rank, i, r.Index, r.Rank, len(counts)-1)
		case r.Index < 0 || r.Index >= ownedBy(r.Rank):
			return fmt.Errorf("rank %d asked in wanted[%d] for index %d of rank %d, which owns %d elements", rank, i, r.Index, r.Rank, ownedBy(r.Rank))
		}
		counts[r.Rank]++
	}
	return nil
}

// agreeOnFirstError gives every rank the problem of the lowest rank that has one.
func (o *operation) agreeOnFirstError(problem error) (first, err error) {
	size := len(o.comm.ranks)
	lowest, text := []int{size}, make([]byte, 256)
	if problem != nil {
		lowest[0] = o.comm.rank
	}
	var minimum Op
	minimum.InitReduction(transport.AllReduce, 0, new(memory.Of(lowest)), new(memory.Of(lowest)), reduceops.Min[int])
	if err := o.step(minimum); err != nil || lowest[0] == size {
		return nil, err
	}
	if problem != nil {
		text[0] = byte(copy(text[1:], problem.Error()))
	}
	err = o.step(newBroadcast(text, lowest[0]))
	return errors.New(string(text[1:][:text[0]])), err
}

// sendIndices sends each owner the indices wanted of it, and builds both sides.
func (p *Plan) sendIndices(o *operation, owned int, wanted []Remote, wants, asks []int, asked int) error {
	indices, positions, requests := make([]uint32, len(wanted)), make([]uint32, len(wanted)), make([]uint32, asked)
	next := make([]int, len(wants))
	var out, in []memory.Region
	for rank, sent, got := 0, 0, 0; rank < len(wants); rank++ {
		n := max(asks[rank], 0)
		out, in = append(out, memory.Of(indices[sent:sent+wants[rank]])), append(in, memory.Of(requests[got:got+n]))
		next[rank], sent, got = sent, sent+wants[rank], got+n
	}
	for i, r := range wanted {
		indices[next[r.Rank]], positions[next[r.Rank]] = uint32(r.Index), uint32(i)
		next[r.Rank]++
	}
	var exchange Op
	exchange.Init[uint32](transport.AllToAllV, 0, new(NewViewList(in)), new(NewViewList(out)))
	if err := o.step(exchange); err != nil {
		return err
	}
	for _, index := range requests { // gathering checks nothing, so a peer's word is not enough
		if int(index) >= owned {
			return fmt.Errorf("a peer asked for index %d of %d", index, owned)
		}
	}
	p.asked, p.wanted = newSide(o.comm.rank, owned, requests, asks, wants), newSide(o.comm.rank, len(wanted), positions, wants, asks)
	return nil
}

// groups says which of the elements that a Push delivers go into each owned element, in the order of
// their ranks and then of their places in wanted. It is the form that CombineGroups takes.
type groups struct{ targets, starts, members []uint32 }

func (p *Plan) pushGroups() *groups {
	p.groupOnce.Do(func() {
		g, index := &p.groups, p.asked.index
		g.members = sortedPositions(index)
		for i, member := range g.members {
			if i == 0 || index[member] != g.targets[len(g.targets)-1] {
				g.targets, g.starts = append(g.targets, index[member]), append(g.starts, uint32(i))
			}
		}
		g.starts = append(g.starts, uint32(len(index)))
	})
	return &p.groups
}

// sortedPositions is a stable radix sort of the positions in keys, by key.
func sortedPositions(keys []uint32) []uint32 {
	order, spare := make([]uint32, len(keys)), make([]uint32, len(keys))
	for i := range order {
		order[i] = uint32(i)
	}
	for shift := 0; shift < 32; shift += 11 {
		var starts [1<<11 + 1]int
		for _, key := range keys {
			starts[key>>shift%(1<<11)+1]++
		}
		for digit := 1; digit < len(starts); digit++ {
			starts[digit] += starts[digit-1]
		}
		for _, position := range order {
			digit := keys[position] >> shift % (1 << 11)
			spare[starts[digit]] = position
			starts[digit]++
		}
		order, spare = spare, order
	}
	return order
}
