package core

import (
	"errors"
	"fmt"
	"math/bits"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// vectorState is the scratch space in which ranks check the lengths of a vector collective against each other.
type vectorState struct {
	step transport.Call
	all  []countSummary
}

type countSummary struct {
	checksum uint64
	maxCount int
}

// hashBlock is zero for an empty block.
func hashBlock(from, to, bytes int) uint64 {
	high, low := bits.Mul64(uint64(from)<<32^uint64(to)^0x9e3779b97f4a7c15, uint64(bytes)*0xbf58476d1ce4e5b9)
	high, low = bits.Mul64(high^low, 0x94d049bb133111eb)
	return high ^ low
}

// summarize sets the call's Count to this rank's longest block. It adds a hash of each block that it
// sends to the CountChecksum, and subtracts that of each it expects.
func (o *operation) summarize() {
	c, maxCount := &o.call, 0
	o.label, c.Label, c.CountChecksum = c.Signature, &o.label, 0
	for peer := range c.Size {
		out, in := o.lengths(peer)
		c.CountChecksum += hashBlock(c.Rank, peer, out) - hashBlock(peer, c.Rank, in)
		maxCount = max(maxCount, out, in)
	}
	c.Count = c.Elements(maxCount)
}

// lengths returns the bytes that this rank sends to a peer, and those that it expects from it.
func (o *operation) lengths(peer int) (out, in int) {
	c := &o.call
	if out, in = c.Src.Bytes, c.Dst.Bytes; len(c.Srcs) > 0 {
		out = c.Srcs[peer].Bytes
	} else if !c.Feeds(c.Rank, peer) {
		out = 0
	}
	if len(c.Dsts) > 0 {
		in = c.Dsts[peer].Bytes
	} else if !c.Feeds(peer, c.Rank) {
		in = 0
	}
	return out, in
}

func (o *operation) runVector(l *lane) (err error) {
	if o.vectorState == nil {
		o.vectorState = new(vectorState)
	}
	if m := o.member; m != nil && m.runner != nil {
		o.call.Count = m.count
	} else if l.shmTeam == nil || o.task.preparing != nil { // a shared-memory team adds up the summaries along with the headers
		err = o.exchangeLengths(l.Team.Team)
	}
	if err == nil {
		err = o.collective(&o.call, &l.Team)
	}
	if errors.Is(err, transport.ErrUnbalanced) {
		return o.findUnequalBlock(l.Team.Team)
	}
	return err
}

// exchangeLengths sets the call's Count to the longest block of any rank.
func (o *operation) exchangeLengths(group transport.Team) error {
	c, v := &o.call, o.vectorState
	v.all = append(v.all[:0], make([]countSummary, c.Size)...)
	v.all[c.Rank] = countSummary{c.CountChecksum, c.Count}
	all := memory.Of(v.all)
	n := all.Bytes / c.Size
	v.step.SetBytes(c, transport.AllGather, n, all, all.Window(c.Rank*n, n))
	if err := transport.Do(group, &o.waiter, &v.step); err != nil {
		return err
	}
	c.CountChecksum = 0
	for _, s := range v.all {
		c.CountChecksum, c.Count = c.CountChecksum+s.checksum, max(c.Count, s.maxCount)
	}
	if c.CountChecksum != 0 {
		return transport.ErrUnbalanced
	}
	return nil
}

// findUnequalBlock names the two ranks that disagree. The others wait for the abort.
func (o *operation) findUnequalBlock(group transport.Team) error {
	c, v := &o.call, o.vectorState
	sent, received := make([]int, c.Size), make([]int, c.Size)
	for peer := range sent {
		sent[peer], _ = o.lengths(peer)
	}
	out := memory.Of(sent)
	v.step.SetBytes(c, transport.AllToAll, out.Bytes/c.Size, memory.Of(received), out)
	if err := transport.Do(group, &o.waiter, &v.step); err != nil {
		return err
	}
	for peer, bytes := range received {
		if _, expected := o.lengths(peer); expected != bytes {
			sender, receiver := o.comm.formatRank(o.comm.jobRank(peer)), o.comm.formatRank(o.comm.job.Rank)
			return fmt.Errorf("%w: %s called %v with %d elements for %s, but %s called it expecting %d",
				ErrMismatch, sender, o.label, c.Elements(bytes), receiver, receiver, c.Elements(expected))
		}
	}
	if _, err := transport.AllReduceFlags(group, &o.waiter, c, &v.step, 0); err != nil {
		return err
	}
	return transport.ErrUnbalanced
}
