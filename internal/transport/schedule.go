package transport

import (
	"fmt"

	"github.com/gpucomm/gpucomm/internal/memory"
)

// Locator finds the blocks of other ranks, where all memory is within reach.
type Locator interface {
	// Locate sets r to the given block, of n bytes, of rank's dst or src.
	Locate(r *memory.Region, rank int, dst bool, block, n int) error
}

// Worker is one of the processors that share the work of a collective: a rank's core, or a GPU.
type Worker struct {
	Index, Count int
	Serves       []int // the ranks whose memory is nearest to it
}

// Step copies one view to, or reduces several into, each of the first Dsts views.
type Step struct {
	Views []memory.Region
	Dsts  int
}

// Schedule is a worker's share of a collective that reads and writes every buffer where it lies.
// No two workers write the same byte, or read one that another writes, so they need no order.
type Schedule struct {
	Steps []Step

	call  *Call
	peers Locator
	views []memory.Region
	err   error
}

// Build replaces the steps with the worker's share of c.
func (p *Schedule) Build(c *Call, worker *Worker, peers Locator) error {
	p.Steps, p.views, p.call, p.peers, p.err = p.Steps[:0], p.views[:0], c, peers, nil
	shape, root := c.Kind.Shape(), int(c.Root)
	switch {
	case !shape.SrcSplit && !shape.DstSplit:
		p.slice(worker)
	case shape.Reduces:
		for _, to := range worker.Serves {
			start := len(p.views)
			p.add(to, true, 0, c.BlockBytes())
			for from := range c.Size {
				p.add(from, false, to, c.BlockBytes())
			}
			p.Steps = append(p.Steps, Step{p.views[start:], 1})
		}
	case shape.ToRoot: // the senders push, as the root alone would take Size times as long
		for _, from := range worker.Serves {
			p.edge(from, root)
		}
	default:
		for _, to := range worker.Serves {
			first, end := c.Senders(to)
			for i := range end - first {
				p.edge(first+(to+i)%(end-first), to) // staggered, so that all do not read one rank at once
			}
		}
	}
	return p.err
}

// slice gives each worker its own slice of all ranks' buffers.
func (p *Schedule) slice(worker *Worker) {
	c := p.call
	whole := c.BlockBytes()
	n := c.SliceBytes(whole, worker.Count)
	if worker.Index*n >= whole {
		return
	}
	shape := c.Kind.Shape()
	// A prefix has a result for each rank. Going downward, none overwrites an input that is still needed.
	for last := c.Size - 1; last >= 0; last-- {
		start, receiver := len(p.views), last
		for to := last; to >= 0 && (to == last || !shape.Prefix); to-- {
			if c.Receives(to) && (!shape.FromRoot || to != int(c.Root)) {
				p.add(to, true, 0, whole)
				receiver = to
			}
		}
		if dsts := len(p.views) - start; dsts > 0 {
			for from, end := c.Senders(receiver); from < end; from++ {
				p.add(from, false, 0, whole)
			}
			p.Steps = append(p.Steps, Step{p.views[start:], dsts})
		}
		if !shape.Prefix {
			break
		}
	}
	if p.err != nil {
		return
	}
	for _, step := range p.Steps {
		for i := range step.Views {
			step.Views[i].Narrow(worker.Index*n, n)
		}
	}
}

// edge copies one block. Where lengths vary, the locator knows those that this rank does not.
func (p *Schedule) edge(from, to int) {
	c, start := p.call, len(p.views)
	srcBlock, dstBlock := min(to, c.SrcBlocks()-1), min(from, c.DstBlocks()-1)
	n := c.BlockBytes()
	if c.Kind.Shape().IsVector {
		n = Unknown
	}
	p.add(to, true, dstBlock, n)
	p.add(from, false, srcBlock, n)
	switch dst, src := &p.views[start], &p.views[start+1]; {
	case p.err != nil || memory.Same(dst, src):
	case dst.Bytes != src.Bytes:
		p.err = ErrMismatch
	case src.Bytes > 0:
		p.Steps = append(p.Steps, Step{p.views[start:], 1})
	}
}

// Unknown is the length that a [Locator] is given for a block of a varying collective.
const Unknown = -1

func (p *Schedule) add(rank int, dst bool, block, n int) {
	p.views = append(p.views, memory.Region{})
	r := &p.views[len(p.views)-1]
	switch c := p.call; {
	case rank != c.Rank:
		if err := p.peers.Locate(r, rank, dst, block, n); err != nil {
			p.err = err
		}
	case dst:
		c.In(r, block)
	default:
		c.Out(r, block)
	}
}

// Forget drops the views, so that their memory can be collected.
func (p *Schedule) Forget() {
	clear(p.views)
	p.Steps, p.call = p.Steps[:0], nil
}

// CheckBlock checks what a peer says of a block against the length that Locate was given.
func (c *Call) CheckBlock(bytes, want int, layout memory.Layout) error {
	if want != Unknown && bytes != want || bytes < 0 || bytes > c.BlockBytes() {
		return fmt.Errorf("a block of %d bytes does not fit %v", bytes, c.Signature)
	}
	if size := int(c.ElemSize); layout.Width != 0 && (layout.Width%size != 0 || layout.Stride%size != 0 || layout.Skip%size != 0) {
		return fmt.Errorf("the layout %+v splits the elements of %v", layout, c.Signature)
	}
	return nil
}
