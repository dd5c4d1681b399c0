package core

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/gpucomm/gpucomm/internal/coll"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/p2p"
	"github.com/gpucomm/gpucomm/internal/wait"
)

// operation is one run of an [Op]. It is reused with its task, so running allocates nothing.
type operation struct {
	task   *task
	comm   *communicator
	call   transport.Call
	label  transport.Signature // of a varying call, whose count differs between ranks
	waiter transport.Waiter

	// Arguments that the descriptor has no place for.
	peer, tag  int
	status     *Status
	plan       *Plan
	begun      progress               // of a Pull that tryPull could not finish
	body       func(*operation) error // of an operation made of others, such as Split
	edgeIndex  int                    // of a sparse exchange's message, among the neighbours of its side
	member     *member                // in a run of a prepared operation, and once Prepare has made it
	position   position               // of such a run, if it is a collective
	announceAt time.Duration          // how long a wait takes before the position is sent next

	stepped                bool          // a compound operation has made its first step
	counted                bool          // in Stats
	blocked                bool          // a message of this Pull or Push was not left to the stream
	held                   int           // how many of the call's regions
	choice                 coll.Choice   // its Entry is nil while the operation is on the host, or had an inline payload
	began                  time.Duration // zero for small operations, which reading the clock would slow
	sampled                time.Duration // began, for the small operations that are timed all the same
	since                  time.Duration // the first Check
	postTraceTime          int64         // of a message whose wait for its peer has not been traced
	warned                 bool
	awaited                []int
	mayProbe               atomic.Bool // it is on its stream, and no probe is running
	serveAsync, probeAsync func()

	message p2p.Message
	// The rest is made on first use.
	execution   *execution
	pair        *pair
	vectorState *vectorState
}

// timedBytes is the size from which an operation is long enough to be timed without cost.
const timedBytes = 16 << 10

// prepare checks op and takes hold of its memory. It does nothing that a peer could see.
func (o *operation) prepare(op *Op) error {
	if err := o.describe(op); err != nil {
		return err
	}
	c := &o.call
	if o.member != nil || o.task.preparing != nil {
		if err := o.describePrepared(); err != nil {
			return err
		}
	}
	if c.Src.Mem != nil || c.Dst.Mem != nil || len(c.Srcs)+len(c.Dsts) > 0 {
		if err := o.hold(); err != nil {
			return err
		}
	}
	if c.Flags&transport.OnDevice != 0 || c.Src.Bytes+c.Dst.Bytes+c.BlockBytes()*(len(c.Srcs)+len(c.Dsts)) >= timedBytes {
		o.began = wait.Now()
	}
	o.observe()
	if c.Flags&transport.OnDevice != 0 {
		return o.fence()
	}
	return nil
}

func (o *operation) hold() error {
	for r := range o.call.Regions {
		if o.member != nil && (r.Stream == nil || r.Stream.Err() == nil) { // Prepare holds it, even after Free
			r.Mem.Retain()
		} else if err := r.Hold(); err != nil {
			return fmt.Errorf("%s: %w", o.getArgumentName(r), err)
		}
		o.held++
	}
	return nil
}

// inLane reports whether o takes a place in its lane's order, as all but messages do.
func (o *operation) inLane() bool {
	kind := o.call.Kind
	if !kind.Collective() && (kind <= transport.RecvUpTo || o.task.sparse) {
		return false // in Prepare, a message's goroutine may be setting o.member
	}
	return o.member == nil || o.member.poller == nil
}

// run does an operation whose turn in its lane has come.
func (o *operation) run(l *lane) error {
	switch c := &o.call; {
	case o.body != nil:
		return o.body(o)
	case o.plan != nil:
		return o.runSparse()
	case c.Reduction != nil && c.Reduction.Operator == userOperator:
		return o.recoverPanic(func() error { return o.collective(c, &l.Team) })
	case c.Kind.Shape().IsVector:
		return o.runVector(l)
	}
	return o.collective(&o.call, &l.Team)
}

// recoverPanic turns a panic of the user's code into a failure, which the other ranks then hear of.
func (o *operation) recoverPanic(f func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = newPanicError(value)
		}
	}()
	return f()
}

// retire records o and lets go of all that it holds, after it has ended with err.
func (o *operation) retire(err error) {
	c := &o.call
	if err == nil {
		o.count()
		if o.since != 0 {
			o.comm.job.status.Resumed()
		}
	}
	if o.waiter.Track != nil {
		o.record(err)
		o.postTraceTime = 0
	}
	if o.pair != nil && o.pair.isDescribed {
		o.pair.call.Src, o.pair.call.Dst, o.pair.isDescribed = memory.Region{}, memory.Region{}, false
	}
	if x := o.execution; x != nil && (x.Call != nil || x.GPU != nil) {
		o.mayProbe.Store(false)
		o.retireExecution(err)
	}
	if o.held > 0 {
		o.releaseMemory(err != nil && o.task.exposed && o.comm.segment.Broken())
	}
	if len(c.Srcs)+len(c.Dsts) > 0 {
		clear(c.Srcs)
		clear(c.Dsts)
		c.Srcs, c.Dsts = c.Srcs[:0], c.Dsts[:0]
	}
	c.Src = memory.Region{}
	c.Dst = memory.Region{}
	c.Reduction = nil
	if o.message.AbortChecker != nil {
		o.message.AbortChecker, o.message.Data, o.message.IndexList = nil, memory.Region{}, nil
	}
	o.waiter.Track, o.waiter.Waited, o.waiter.Depth = nil, 0, 0
	o.status, o.plan, o.body, o.stepped, o.counted, o.blocked = nil, nil, nil, false, false, false
	o.choice, o.member, o.began, o.since, o.announceAt, o.warned = coll.Choice{}, nil, 0, 0, 0, false
}

func (o *operation) releaseMemory(exposed bool) {
	for r := range o.call.Regions {
		if o.held == 0 {
			break
		}
		if o.held--; exposed && r.Mem != nil {
			o.DeferRelease(r.Mem.Release)
		} else {
			r.Mem.Release()
		}
	}
}
