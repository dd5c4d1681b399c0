// Package p2pcoll has every collective once, over point-to-point, for any number of ranks.
//
// Headers are exchanged by the Bruck algorithm, in ⌈log₂ p⌉ rounds of one message per rank. A small
// payload is inline, and a medium reduction takes twice the rounds. Large payloads are sent pairwise, so
// no rank sends more than twice its buffer. Every reduction is computed in rank order from all
// inputs at once, which gives the bits of shared memory on any transport.
package p2pcoll

import (
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/reduceops"
)

// Team is a [transport.Team]. Its first fields are set before use.
type Team struct {
	Exchanger transport.Exchanger
	Ranks     []int // in the job, for naming a mismatch
	Scratch   *Scratch

	parts    []transport.Part
	payloads []unsafe.Pointer // by rank
	packer   transport.Packer
}

// Run implements [transport.Team]. It takes device memory for collectives that only move data,
// and leaves a rank's own block of those to the caller.
func (team *Team) Run(w *transport.Waiter, c *transport.Call) error {
	switch {
	case c.Reduction != nil:
		return team.runReduction(w, c)
	case c.Kind != transport.Broadcast:
		return team.runPairwiseExchange(w, c)
	case c.Size <= 2 || IsInline(c):
		return team.runBinomialBroadcast(w, c)
	}
	return team.runScatterAllGatherBroadcast(w, c)
}

func (team *Team) addPart(peer int, send bool, data memory.Region) {
	if data.Bytes > 0 {
		team.parts = append(team.parts, transport.Part{Peer: peer, Send: send, Data: data})
	}
}

func (team *Team) exchangeParts(w *transport.Waiter) error {
	parts := team.parts
	team.parts = parts[:0]
	err := team.Exchanger.Exchange(w, parts)
	clear(parts)
	return err
}

// iteratePeers yields every other rank from c.Rank+1, so that no two ranks start with the same peer.
func iteratePeers(c *transport.Call) func(func(int) bool) {
	return func(yield func(int) bool) {
		for i := 1; i < c.Size && yield((c.Rank+i)%c.Size); i++ {
		}
	}
}

// computePrefixes replaces the n bytes of each rank's input to a scan by that rank's result.
func computePrefixes(c *transport.Call, inputs []unsafe.Pointer, n int) {
	count, last := c.Elements(n), len(inputs)-1
	if c.Kind.Shape().NotSelf {
		last--
	}
	if Associates(c) {
		for to := 1; to <= last; to++ {
			c.Reduction.Combine(inputs[to:to+1], inputs[to-1:to+1], count)
		}
	} else {
		for to := last; to >= 0; to-- {
			c.Reduction.Combine(inputs[to:to+1], inputs[:to+1], count)
		}
	}
	for to := last + 1; c.Kind.Shape().NotSelf && to > 0; to-- {
		copy(unsafe.Slice((*byte)(inputs[to]), n), unsafe.Slice((*byte)(inputs[to-1]), n))
	}
}

// Associates reports whether the result of some ranks can stand for their inputs in the reduction c.
// A mean cannot, nor a sum of 16-bit floats, which is rounded only once.
func Associates(c *transport.Call) bool {
	narrow := c.Type == reduceops.TypeFloat16 || c.Type == reduceops.TypeBFloat16
	return c.Operator != reduceops.OpAvg && (!narrow || c.Operator != reduceops.OpSum && c.Operator != reduceops.OpProd)
}
