package coll

import (
	"github.com/gpucomm/gpucomm/internal/coll/ring"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// ringAlgorithm copies a prepared operation's host memory through rings of its own in shared memory.
type ringAlgorithm struct{}

func (ringAlgorithm) Check(q Query) string {
	// A long block that peers can map is faster with no copy, and a sparse exchange gathers as it sends.
	isZeroCopy := q.BlockBytes() >= transport.CopyBelow && q.Flags&transport.Private == 0
	if q.PreparedID == 0 || !q.isOnHost() || !q.Caps.Maps || isZeroCopy || !ring.CanRun(&q.Signature, q.Size) {
		return notApplicable
	}
	return ""
}

func (ringAlgorithm) Init(r *Run) (_ Executable, err error) {
	layout, offset := ring.NewLayout(r.Call), []int{0}
	if r.Call.Rank == 0 {
		if offset[0], err = r.Team.Node.AllocBlock(layout.Bytes()); err != nil {
			return nil, err
		}
	}
	if err := r.Broadcast(memory.Of(offset)); err != nil {
		return nil, err
	}
	block, err := r.Team.Node.OpenBlock(offset[0], layout.Bytes(), r.Call.Size)
	if err != nil {
		return nil, err
	}
	return &ringExecutable{Rings: ring.New(layout, block.Bytes(), r.Call, r.Team.Ranks), close: block.Close}, nil
}

type ringExecutable struct {
	*ring.Rings
	close func() error
}

func (e *ringExecutable) Release() error { return e.close() }
