package coll

import (
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/coll/ipc"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// ipcAlgorithm runs the library's own kernels on device memory that the ranks of a node map.
type ipcAlgorithm struct{}

func (ipcAlgorithm) Check(q Query) string {
	switch why := checkDevicePointers(q, q.Caps); {
	case !q.Caps.Maps:
		return notApplicable
	case why != "":
		return why
	case q.Flags&transport.Unexportable != 0:
		return "some device memory cannot be mapped by the other ranks"
	case q.isReduction() && q.Size > driver.MaxOperands:
		return "one kernel takes too few inputs for so many ranks"
	}
	return ""
}

func (ipcAlgorithm) Init(r *Run) (_ Executable, err error) {
	if e := r.cached; e != nil && r.Call.CacheID != 0 {
		r.cached = nil
		return e, nil
	}
	r.releaseCached()
	g := r.GPU
	if g == nil { // all its blocks are empty, but it may have to launch for the others on its GPU
		if g, err = r.Team.Owner.GetGPU(); err != nil {
			return nil, err
		}
	}
	e := g.Registrations.NewExecutable()
	if mapped, err := e.Init(r.Waiter, r.Team.Team, r.Team.Ranks, r.Call); !mapped {
		e.Unacquire()
		return nil, err
	}
	if len(r.cacheKey) > 0 && r.GPU != nil {
		g.executables.insert(r, e)
	}
	return (*ipcExecutable)(e), nil
}

type ipcExecutable ipc.Executable

func (e *ipcExecutable) begin(r *Run) *ipc.Transfer {
	r.Held = &r.transfer
	r.transfer.Begin((*ipc.Executable)(e), r.Team.Segment, r.Call)
	return &r.transfer
}

func (e *ipcExecutable) Post(r *Run) (transport.StreamOp, error) {
	if !(*ipc.Executable)(e).HasSignals() || r.GPU == nil {
		return nil, nil
	}
	return e.begin(r), nil
}

func (e *ipcExecutable) Run(r *Run) error {
	transfer := e.begin(r)
	if err := r.Fence.Wait(r.Waiter); err != nil {
		return err
	}
	if (*ipc.Executable)(e).HasSignals() {
		return transfer.RunOnHost(r.Waiter)
	}
	return transfer.RunWithBarriers(r.Waiter, r.Team.Team)
}

func (e *ipcExecutable) Release() error {
	(*ipc.Executable)(e).Unacquire()
	return nil
}
