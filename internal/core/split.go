package core

import (
	"cmp"
	"context"
	"slices"

	"github.com/gpucomm/gpucomm/internal/transport"
)

// compound runs body in the lane's order, as one collective of the given kind.
func (c *Comm) compound(ctx context.Context, kind transport.Kind, body func(*operation) error) error {
	return c.Do(ctx, Op{kind: kind, extra: body})
}

// step runs a collective on host memory as a part of a compound operation.
func (o *operation) step(op Op) error {
	part := operation{task: o.task, comm: o.comm, waiter: o.waiter}
	part.waiter.Track = nil
	if err := part.describe(&op); err != nil {
		return err
	}
	// The first step names the compound operation, which sets it apart from any that a user makes.
	if !o.stepped {
		o.stepped, part.call.Label = true, &o.call.Signature
	}
	return part.run(o.task.turn)
}

// Split is comm.Comm.Split.
func (c *Comm) Split(ctx context.Context, color, key int) (split *Comm, err error) {
	j := c.job
	j.mu.Lock()
	j.splitting++
	j.splits++
	context := uint64(j.Rank+1)<<32 | uint64(j.splits)
	j.mu.Unlock()
	defer j.engine.Forget() // what came for closed communicators meanwhile
	defer func() {
		j.mu.Lock()
		defer j.mu.Unlock()
		if j.splitting--; j.splitting == 0 {
			clear(j.early)
		}
	}()

	// Every rank offers a context and a segment, and each new communicator takes those of its first.
	type offer struct {
		color, key, rank, offset int
		context                  uint64
		number                   uint32 // of this Split on c
	}
	err = c.compound(ctx, transport.Split, func(o *operation) error {
		offset, err := j.Node.ReserveCommSegment(len(c.near))
		if err != nil {
			return err
		}
		offers := make([]offer, c.Size())
		offers[c.rank] = offer{color, key, j.Rank, offset, context, c.splitCount.Add(1)}
		if err := o.step(newAllGather(offers, c.rank)); err != nil {
			return err // a peer may have received offset and opened it, so it stays allocated
		}
		if color < 0 {
			return j.Node.FreeBlock(offset)
		}
		for i := range offers {
			offers[i].rank = c.ranks[i] // not taken on a peer's word
		}
		offers = slices.DeleteFunc(offers, func(other offer) bool { return other.color != color })
		slices.SortStableFunc(offers, func(a, b offer) int { return cmp.Compare(a.key, b.key) })
		ranks := make([]int, len(offers))
		for i, member := range offers {
			ranks[i] = member.rank
		}
		owner := offers[slices.IndexFunc(ranks, j.Node.Has)]
		if owner.rank != j.Rank {
			if err := j.Node.FreeBlock(offset); err != nil {
				return err
			}
		}
		split, err = j.newCommunicator(makeSplitName(c.name, offers[0].number, color), offers[0].context, ranks, owner.offset)
		return err
	})
	return split, err
}
