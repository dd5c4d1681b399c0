package core

import (
	"context"

	"github.com/gpucomm/gpucomm/internal/coll"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/p2p"
	"github.com/gpucomm/gpucomm/internal/wait"
)

// The bookkeeping that lets calls overlap costs as much as a small operation. The two commonest calls
// skip it when nothing else is going on, and leave every other case to a task.

// tryCollectiveFastPath runs one collective, unless its lane is busy or not resident. Whoever has such a
// lane has its fastPathTask. prepared is nil in a plain call.
func (c *Comm) tryCollectiveFastPath(ctx context.Context, op *Op, prepared *member) (done bool, err error) {
	l := c.lanes.findResident(c.lane)
	if l == nil || c.segment.Broken() || ctx.Err() != nil || !l.tasks.CompareAndSwap(0, 1) {
		return false, nil
	}
	t := l.fastPathTask
	o := t.operations[0]
	if op.kind.Collective() {
		o.position = c.prepared.takePosition(c.lane, prepared)
	}
	if c.job.trace == nil && (op.kind == transport.Pull && c.tryPull(op, c.lane, prepared, &o.begun) || l.shmTeam != nil && prepared == nil && c.tryInline(l.shmTeam, op)) {
		c.lanes.leave(t)
		return true, nil
	}
	o.member = prepared
	t.ctx = ctx
	if err = o.prepare(op); err == nil && !isTriviallyDisjoint(&o.call) {
		_, err = t.findOverlap()
	}
	if t.exposed = err == nil; t.exposed {
		c.job.status.Called(&o.call.Signature, o.peer, 0)
		err = o.run(l)
	}
	if err != nil {
		err = c.reportFailure(o, err, false)
	}
	o.retire(err)
	t.ctx = nil
	c.lanes.leave(t)
	return true, err
}

// maxFastPathMessages is the most messages of one call that are tried without a task: a halo in three dimensions.
const maxFastPathMessages = 12

// tryEagerFastPath moves those of a call's short messages that need no waiting beyond the policy's first
// phase. It returns the set of their indices.
func (c *Comm) tryEagerFastPath(ctx context.Context, ops []Op, policy *wait.Policy) (done uint) {
	if len(ops) > maxFastPathMessages || uint(c.lane) > MaxLane || c.job.trace != nil || !c.areAllEager(ops) || c.segment.Broken() || ctx.Err() != nil {
		return 0
	}
	// Sends go first, as the peers may be waiting for them. Within each kind the order is kept.
	for _, sends := range [...]bool{true, false} {
		for i := range ops {
			if op := &ops[i]; (op.kind == transport.Send) == sends {
				if !c.tryMessage(op, policy) {
					return done
				}
				done |= 1 << i
			}
		}
	}
	return done
}

func (op *Op) message() *memory.Region {
	if op.kind == transport.Send {
		return &op.src
	}
	return &op.dst
}

// areAllEager reports whether ops are valid messages, of host memory, that no other of them overlaps.
func (c *Comm) areAllEager(ops []Op) bool {
	for i := range ops {
		op := &ops[i]
		data := op.message()
		if !op.kind.Message() || op.elemSize == 0 || data.Bytes > transport.EagerBytes || data.OnDevice() ||
			data.Mem.Err() != nil || !op.validPeer(len(c.ranks)) || uint(op.tag) > MaxTag {
			return false
		}
		for j := range i {
			if other := &ops[j]; (op.kind != transport.Send || other.kind != transport.Send) && memory.Overlap(data, other.message()) {
				return false
			}
		}
	}
	return true
}

func (c *Comm) tryMessage(op *Op, policy *wait.Policy) (done bool) {
	status, _ := op.extra.(*Status)
	if op.rank == NoRank {
		status.set(NoRank, 0)
		return true
	}
	var m p2p.EagerMessage // field by field, as copying a literal would wait for its stores
	m.Context, m.Lane, m.Tag, m.Peer, m.Data = c.context, uint32(c.lane), uint32(op.tag), c.jobRank(op.rank), op.message()
	m.Call.ElemSize, m.Call.Kind, m.Call.Type = op.elemSize, op.kind, op.elemType
	if m.Data.Mem.Hold() != nil {
		return false
	}
	m.Call.Count = m.Call.Elements(m.Data.Bytes)
	row := &c.stats[op.kind][coll.Host]
	sampled := row.sample()
	if op.kind == transport.Send {
		done = c.job.engine.TrySend(&m, nil)
		c.job.status.Called(&m.Call, op.rank, op.tag)
	} else {
		c.job.status.Called(&m.Call, op.rank, op.tag) // where the wait hides it
		done = c.job.engine.TryReceive(&m, nil, policy)
	}
	if m.Data.Mem.Release(); done {
		status.set(c.rankOf(m.Peer), m.Call.Count)
		row.add(m.Call.BlockBytes(), 0, 0, sampled)
	}
	return done
}
