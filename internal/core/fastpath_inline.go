package core

import (
	"github.com/gpucomm/gpucomm/internal/coll"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
)

// tryInline runs a plainly valid small collective on a lane's shared-memory team, if the peers are there too. If it
// does not finish, the operation is run as any other, and the team knows how far it has come.
func (c *communicator) tryInline(shmTeam *shm.Team, op *Op) (done bool) {
	shape, size := op.kind.Shape(), len(c.ranks)
	if op.extra != nil || uint(op.rank) >= uint(size) || op.elemSize == 0 && op.kind != transport.Barrier {
		return false
	}
	var r shm.InlineCall
	r.Kind, r.Type, r.ElemSize, r.Root = op.kind, op.elemType, op.elemSize, int32(op.rank)
	if r.Reduction = op.reduction; r.Reduction != nil {
		if r.Operator = r.Reduction.Operator; r.Operator == userOperator {
			return false
		}
	}
	r.First, r.End = shape.Senders(c.rank, op.rank, size)
	sends, receives := !shape.FromRoot || c.rank == op.rank, r.First < r.End
	var src, dst span
	if sends && !src.take(&r.Src, &op.src, shape.SrcSplit, shape.IsVector, size) ||
		receives && !dst.take(&r.Dst, &op.dst, shape.DstSplit, shape.IsVector, size) {
		return false
	}
	block, bytes := max(r.Src.Bytes, r.Dst.Bytes), max(src.bytes, dst.bytes)
	if sends && receives {
		from, out := r.Src.Block(c.rank)
		to, in := r.Dst.Block(c.rank)
		inPlace := from == to && in > 0 && (!shape.SrcSplit || !shape.DstSplit)
		if in != out || src.start < dst.end && dst.start < src.end && !inPlace {
			return false
		}
	}
	if r.Count = r.Elements(block); r.BlockBytes() != block || bytes >= timedBytes {
		return false
	}
	for peer := 0; shape.IsVector && peer < size; peer++ {
		if _, out := r.Src.Block(peer); peer != c.rank && (!shape.ToRoot || peer == op.rank) {
			r.CountChecksum += hashBlock(c.rank, peer, out)
		}
		if _, in := r.Dst.Block(peer); peer != c.rank && r.First <= peer && peer < r.End {
			r.CountChecksum -= hashBlock(peer, c.rank, in)
		}
	}
	r.Flags = src.flags() | dst.flags()
	if src.mem.Hold() != nil {
		return false
	}
	if dst.mem.Hold() == nil {
		if shmTeam.PostInline(&r) { // What follows is hidden by the wait for the peers.
			c.job.status.Called(&r.Signature, op.rank, 0)
			row := &c.stats[op.kind][coll.Host]
			sampled := row.sample()
			if done = shmTeam.TryCompleteInline(&r, &c.job.Node.Policy); done {
				row.add(bytes, 0, 0, sampled)
			}
		}
		dst.mem.Release()
	}
	src.mem.Release()
	return done
}

// span is where one side of a ride lies.
type span struct {
	start, end uintptr
	bytes      int
	mem        *memory.Allocation
}

// take describes an argument, if its views are contiguous host memory of one allocation, in ascending order.
func (s *span) take(side *shm.Side, arg *memory.Region, split, varying bool, size int) bool {
	if split && varying {
		return arg.Bytes == size && s.takeList(side, getViews(arg))
	}
	side.Ptr, side.Bytes = arg.Ptr, arg.Bytes
	s.start, s.end, s.bytes, s.mem = uintptr(arg.Ptr), uintptr(arg.Ptr)+uintptr(arg.Bytes), arg.Bytes, arg.Mem
	if split {
		side.Bytes /= size
		if side.Step = side.Bytes; side.Bytes*size != arg.Bytes {
			return false
		}
	}
	return !arg.Strided() && !arg.OnDevice()
}

func (s *span) takeList(side *shm.Side, views []memory.Region) bool {
	side.List, s.mem, s.start = views, views[0].Mem, uintptr(views[0].Ptr)
	for i := range views {
		view := &views[i]
		if view.Strided() || view.OnDevice() || view.Mem != s.mem || view.Bytes > 0 && uintptr(view.Ptr) < max(s.start, s.end) {
			return false
		}
		s.end, s.bytes, side.Bytes = max(s.end, uintptr(view.Ptr)+uintptr(view.Bytes)), s.bytes+view.Bytes, max(side.Bytes, view.Bytes)
	}
	return true
}

func (s *span) flags() transport.Flags {
	switch {
	case s.bytes == 0:
		return 0
	case s.mem == nil:
		return transport.OnHost | transport.Private
	}
	return transport.OnHost
}
