package core

import (
	"cmp"
	"sync/atomic"

	"github.com/gpucomm/gpucomm/internal/coll"
	"github.com/gpucomm/gpucomm/internal/coll/ipc"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/wait"
)

// execution is an operation's run of an executable.
type execution struct {
	coll.Run
	marker ipc.Marker
	nccl   ncclLaunch
	tables *memory.Allocation // of a plan, held while kernels may read them

	queued  transport.StreamOp // nil unless the run is left to the stream
	issued  bool
	overdue error // why its context had ended when the running probe began
	// postedAt is when a message was left to the stream, while it waits for the call's others.
	postedAt      atomic.Int64
	hostRunAsync  func()
	hostRunWaiter transport.Waiter // the message's own goroutine may not be done with the operation's
}

func (o *operation) getExecution() *execution {
	if o.execution == nil {
		x := new(execution)
		x.Waiter, x.NCCL, x.nccl.operation = &o.waiter, &x.nccl, o
		o.execution = x
	}
	return o.execution
}

// fence marks the work that is on the buffers' streams now.
func (o *operation) fence() (err error) {
	d := o.getExecution()
	for r := range o.call.Regions {
		if r.Bytes == 0 || !r.OnDevice() {
			continue
		}
		if d.GPU, err = o.comm.job.gpuFor(r.Stream.Device()); err != nil {
			return err
		}
		if !d.GPU.Exclusive() { // a stalled stream could hold up the very rank that it waits for
			o.comm.job.mayStall.Store(false)
		}
		if err := d.Fence.Add(&d.GPU.GPU, r.Stream); err != nil {
			return err
		}
	}
	return nil
}

// collective runs c among the ranks of team. It is the one path from a call to an executable.
func (o *operation) collective(c *transport.Call, team *coll.Team) error {
	x := o.getExecution()
	if o.task.preparing != nil {
		x.Call, x.Team = c, team
		return o.initMember()
	}
	if !o.task.mayQueue {
		c.Flags |= transport.Blocking
	}
	if m := o.member; m != nil && m.runner != nil {
		x.Call, x.Team, o.choice, c.All = c, &m.team, m.choice, m.flags|c.Flags
		return o.execute(m.runner)
	}
	if done, err := x.ExchangeHeaders(team, c); done || err != nil {
		return err
	}
	choice, executable, err := coll.Init(&x.Run, false)
	if err != nil {
		return err
	}
	o.choice = choice
	if team.Caps.NCCL != nil && choice.Route != coll.NCCL && !o.comm.job.mayStall.Load() {
		c.All |= transport.Blocking // every rank may have expected NCCL, and so not have said this
	}
	return cmp.Or(o.execute(executable.(coll.Runner)), executable.Release())
}

// execute leaves the run to the stream where it can, and otherwise does it.
func (o *operation) execute(runner coll.Runner) error {
	if posted, err := o.tryPost(runner); posted || err != nil {
		return err
	}
	return runner.Run(&o.execution.Run)
}

func (o *operation) tryPost(runner coll.Runner) (posted bool, err error) {
	x := o.execution
	if x.Call.All&transport.Blocking != 0 {
		return false, nil
	}
	x.queued, err = runner.Post(&x.Run)
	if posted = x.queued != nil; posted && o.message.AbortChecker != nil {
		x.postedAt.Store(int64(wait.Now())) // from here on runOverdueOnHost may take x.queued
	}
	return posted, err
}

func (o *operation) retireExecution(err error) {
	x := o.execution
	if err == nil || x.Held == nil && x.tables == nil {
		x.reset()
		return
	}
	// Streams and peers may still be at work on what it holds, so the next run gets a new one.
	o.execution = nil
	if !x.issued {
		x.queued = nil
	}
	segment, drained := o.comm.segment, make(chan struct{})
	segment.AddInFlight(1)
	go func() {
		defer segment.AddInFlight(-1)
		defer close(drained)
		x.Drain(x.queued)
	}()
	o.DeferRelease(func() {
		<-drained
		x.reset()
	})
}

func (x *execution) reset() {
	if x.GPU != nil {
		x.tables.Release()
		x.queued, x.tables, x.issued = nil, nil, false
		x.postedAt.Store(0)
	}
	x.Reset()
}
