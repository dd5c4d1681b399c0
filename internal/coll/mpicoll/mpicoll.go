// Package mpicoll runs collectives as MPI's own, where that is the only way to keep them on the device.
//
// Host memory stays with package p2pcoll, whose kernels and schedules are faster than the libraries'
// non-blocking collectives. Their blocking ones cannot be used: no deadline could end them.
package mpicoll

import (
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/link"
	"github.com/gpucomm/gpucomm/reduceops"
)

// Engine is the part of MPI that a [Team] uses. Its collectives span the whole job.
type Engine interface {
	StartAllReduce(dst, src unsafe.Pointer, count int, t reduceops.Type, op reduceops.Operator) (link.Transfer, error)
	StartReduce(dst, src unsafe.Pointer, count int, t reduceops.Type, op reduceops.Operator, root int) (link.Transfer, error)
	Test(t link.Transfer) (done bool, err error)
}

// Team adds reductions of device memory to a team of all the job's ranks.
type Team struct {
	transport.Team
	Engine Engine
	// Poll progresses point-to-point messages during a wait. Abandon takes ownership of a transfer that
	// is incomplete when the wait fails.
	Poll    func()
	Abandon func(context uint64, t link.Transfer)
	// Context identifies the communicator to Abandon.
	Context uint64

	step transport.Call
}

// Runs reports whether a Team runs a kind of reduction on device memory.
func Runs(kind transport.Kind) bool { return kind == transport.AllReduce || kind == transport.Reduce }

// Run implements [transport.Team].
func (team *Team) Run(w *transport.Waiter, c *transport.Call) (err error) {
	var transfer link.Transfer
	switch {
	case c.All&transport.OnDevice == 0 || !Runs(c.Kind):
		return team.Team.Run(w, c)
	case c.Kind == transport.AllReduce:
		transfer, err = team.Engine.StartAllReduce(c.Dst.Ptr, c.Src.Ptr, c.Count, c.Type, c.Operator)
	default:
		transfer, err = team.Engine.StartReduce(c.Dst.Ptr, c.Src.Ptr, c.Count, c.Type, c.Operator, int(c.Root))
	}
	if err != nil {
		return err
	}
	ended := false
	err = w.WaitUntil(func() (bool, error) {
		team.Poll()
		done, err := team.Engine.Test(transfer)
		ended = done || err != nil
		return done, err
	}, nil)
	if !ended {
		team.Abandon(team.Context, transfer)
	}
	if err == nil { // A rank that has failed may have reused its src while MPI was still reading it.
		_, err = transport.AllReduceFlags(team.Team, w, c, &team.step, 0)
	}
	return err
}
