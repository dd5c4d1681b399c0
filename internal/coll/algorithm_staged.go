package coll

import (
	"github.com/gpucomm/gpucomm/internal/gpu"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// stagedAlgorithm runs the operation on the host, in windows of pinned memory.
type stagedAlgorithm struct{ stateless }

func (stagedAlgorithm) Check(Query) string              { return "" }
func (a stagedAlgorithm) Init(*Run) (Executable, error) { return a, nil }

func (r *Run) beginPipeline() {
	if r.Held == &r.pipeline {
		return
	}
	var own *gpu.GPU
	if r.GPU != nil {
		own = &r.GPU.GPU
	}
	r.Held = &r.pipeline
	r.pipeline.Begin(r.Team.Owner.GetPool(), own, r.Call)
}

func (stagedAlgorithm) Post(r *Run) (transport.StreamOp, error) {
	if r.Call.All&(transport.OnHost|transport.Lengthy) != 0 {
		return nil, nil
	}
	r.beginPipeline()
	var vote transport.Flags
	canQueue, err := r.pipeline.CanQueue()
	if !canQueue {
		vote = transport.Blocking
	}
	// Where posted windows have a team of their own, all ranks have to choose the same.
	if err == nil && r.Team.Proxy != r.Team.Team {
		vote, err = r.AllReduceFlags(vote)
	}
	if err != nil || vote != 0 {
		return nil, err
	}
	r.pipeline.Arm(r.Team.Proxy)
	return &r.pipeline, nil
}

func (stagedAlgorithm) Run(r *Run) error {
	r.beginPipeline()
	if err := r.Fence.Wait(r.Waiter); err != nil {
		return err
	}
	return r.pipeline.Run(r.Waiter, r.Team.Team)
}
