package core

import (
	"time"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/coll"
	"github.com/gpucomm/gpucomm/internal/coll/ipc"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/wait"
)

// ncclLaunch is an operation's run on NCCL. As a [transport.StreamOp], it watches a kernel that is on its stream.
type ncclLaunch struct {
	marker    ipc.Marker
	operation *operation
	awaited   []int
}

// Post implements [coll.Runner].
func (l *ncclLaunch) Post(r *coll.Run) (transport.StreamOp, error) {
	if r.GPU == nil || !l.marker.Begin(r.GPU.Registrations) {
		return nil, nil
	}
	r.Held = &l.marker
	err := r.Fence.JoinStreams()
	if err == nil {
		err = l.launch(r, r.Fence.Stream())
	}
	if err != nil {
		return nil, l.abortIfFailed(err)
	}
	return l, nil
}

// Run implements [coll.Runner].
func (l *ncclLaunch) Run(r *coll.Run) error { return l.abortIfFailed(l.runOnHost(r)) }

// Release implements [coll.Executable].
func (*ncclLaunch) Release() error { return nil }

func (l *ncclLaunch) abortIfFailed(err error) error {
	if o := l.operation; err != nil {
		o.task.fail(o, err) // the peers must hear of the failure before the abort lets their kernels end
		l.UnblockStream()
	}
	return err
}

func (l *ncclLaunch) runOnHost(r *coll.Run) (err error) {
	w, g := r.Waiter, l.operation.comm.job.nccl.gpu
	// Do and Start have no order with what is later put on the buffers' streams, so they keep off them.
	if err := r.Fence.Wait(w); err != nil {
		return err
	}
	s, err := g.Stream()
	if err != nil {
		return err
	}
	defer func() { g.Return(w, s, err) }()
	if err := l.launch(r, s); err != nil {
		return err
	}
	end, err := g.Mark(s.Driver())
	if err != nil {
		return err
	}
	defer g.Unmark(&end)
	return l.finish(end.Done)
}

// launch puts the call on s, behind the rank's previous launch, as on every other rank.
func (l *ncclLaunch) launch(r *coll.Run, s *device.Stream) error {
	comm := l.operation.comm
	if comm.nccl.Comm == nil {
		if err := l.operation.connectNCCL(r); err != nil {
			return err
		}
	}
	n := comm.job.nccl
	defer n.LaunchLock.Leave(comm.context)
	err := l.takeLaunchLocks(r)
	if err == nil && n.last != nil {
		err = s.Driver().Wait(n.last)
	}
	if err == nil {
		err = comm.nccl.Launch(r.Call, s.Handle())
	}
	if err == nil {
		err = l.await(comm.nccl.Ready)
	}
	if err == nil {
		n.gpu.Unmark(&n.last)
		n.last, err = n.gpu.Mark(s.Driver())
	}
	return err
}

// takeLaunchLocks returns once every rank of the call holds its [nccl.LaunchLock].
func (l *ncclLaunch) takeLaunchLocks(r *coll.Run) error {
	o := l.operation
	lock, number := &o.comm.job.nccl.LaunchLock, o.comm.context
	var mustYield bool
	try := func() (taken bool, _ error) {
		taken, mustYield = lock.Try(number)
		return taken || mustYield, nil
	}
	for {
		if err := o.waiter.WaitUntil(try, nil); err != nil {
			return err
		}
		var vote transport.Flags
		if mustYield {
			vote = transport.Blocking
		}
		if vote, err := r.AllReduceFlags(vote); vote == 0 || err != nil {
			return err
		}
		lock.Leave(number)
		if err := o.Check(nil); err != nil {
			return err
		}
		wait.Sleep(50 * time.Microsecond)
	}
}

// await polls done, and fails on an asynchronous error of NCCL too.
func (l *ncclLaunch) await(done func() (bool, error)) error {
	comm := l.operation.comm
	return l.operation.waiter.WaitUntil(func() (bool, error) {
		if ok, err := done(); ok || err != nil {
			return ok, err
		}
		return false, comm.nccl.Fault()
	}, l.peers)
}

// peers lists those whose death would stall NCCL. One that has closed had finished its part.
func (l *ncclLaunch) peers() []int {
	comm := l.operation.comm
	l.listen()
	l.awaited = l.awaited[:0]
	for _, rank := range comm.ranks {
		if rank != comm.job.Rank && !comm.hasLeft(rank) {
			l.awaited = append(l.awaited, rank)
		}
	}
	return l.awaited
}

// listen takes in word from other nodes, if there are any, and reports whether something has failed.
func (l *ncclLaunch) listen() (failed bool) {
	comm := l.operation.comm
	if len(comm.far) == 0 {
		return false
	}
	comm.job.engine.Poll()
	return comm.segment.Broken()
}

// finish waits for the kernel. An abort on any rank can end it too, and then the data has not arrived.
func (l *ncclLaunch) finish(passed func() (bool, error)) error {
	comm := l.operation.comm
	err := l.await(passed)
	if err == nil && (comm.segment.Forced() || l.listen()) {
		return ipc.ErrForced
	}
	return err
}

// Queue implements [transport.StreamOp].
func (l *ncclLaunch) Queue(s driver.Stream, phase int) error { return l.marker.Queue(s, phase) }

// Serve implements [transport.StreamOp].
func (l *ncclLaunch) Serve(*transport.Waiter) error { return l.finish(l.marker.Passed) }

// UnblockStream implements [transport.StreamOp]. The operation's memory is held until NCCL has let go of it.
func (l *ncclLaunch) UnblockStream() {
	if comm := l.operation.comm; comm.nccl.Comm != nil {
		comm.segment.Force()
		comm.endNCCL(false)
		l.operation.DeferRelease(func() { <-comm.nccl.ended })
	}
}
