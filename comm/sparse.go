package comm

import (
	"context"
	"unsafe"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/internal/core"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/reduceops"
)

// MaxPlanElements is the most elements that a rank may own, want, or be asked for in one [Plan].
const MaxPlanElements = core.MaxPlanElements

// Remote names an element of the array that some rank owns.
type Remote struct{ Rank, Index int }

var _ = core.Remote(Remote{}) // Plan converts slices of them

// Plan is a pattern of sparse exchange, for [Pull] and [Push] on any element type and memory.
// It is safe for concurrent use, on any lane of the communicator that made it.
type Plan core.Plan

// Plan is a collective that sets up a sparse exchange. This rank owns an array of owned elements and
// needs copies of wanted, in any order, with repeats and with its own. Owners need not know who asks.
//
// A rank or an index out of range is an error on every rank, which leaves the communicator whole.
func (c *Comm) Plan(ctx context.Context, owned int, wanted []Remote) (*Plan, error) {
	if c == nil {
		return nil, core.ErrNilComm
	}
	plan, err := c.toCore().Plan(ctx, owned, *(*[]core.Remote)(unsafe.Pointer(&wanted)))
	return (*Plan)(plan), err
}

// Close releases the device memory that the plan has come to hold. Closing the communicator does so
// too, and a plan that is used again allocates it again. A running operation keeps its part until it ends.
func (p *Plan) Close() error { return (*core.Plan)(p).Close() }

// Pull sets copies[i] to the element that wanted[i] named in the plan. It sends one message to each
// neighbour, with only the wanted elements, and waits only for its neighbours. Like a collective, it
// runs in the lane's order, so neighbours must run their plans in one order.
func Pull[T any](copies, owned buffer.Buffer[T], p *Plan) (o Op) {
	o.inner.Init[T](transport.Pull, 0, toRegion(&copies), toRegion(&owned))
	o.inner.SetPlan((*core.Plan)(p))
	return o
}

// Push is the reverse of [Pull]: it combines each copy into the element that it is a copy of. An
// element's own value comes first, then its copies by rank, and those of one rank in the order of wanted.
func Push[T any](owned, copies buffer.Buffer[T], op reduceops.Op[T], p *Plan) (o Op) {
	o.inner.InitReduction(transport.Push, 0, toRegion(&owned), toRegion(&copies), op)
	o.inner.SetPlan((*core.Plan)(p))
	return o
}
