package core

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/gpucomm/gpucomm/internal/coll/ipc"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/outcome"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/wait"
	"github.com/gpucomm/gpucomm/staging"
)

// Enqueue is comm.Comm.Enqueue.
func (c *Comm) Enqueue(ctx context.Context, ops ...Op) error {
	if !hasDeviceMemory(ops) {
		return c.enqueueOnHost(ctx, ops)
	}
	if err := c.enter(); err != nil {
		return err
	}
	t, err := c.begin(ctx, ops, 0, true)
	if t == nil {
		return err
	}
	return t.finish()
}

// hasDeviceMemory reports whether any buffer of ops is device memory.
func hasDeviceMemory(ops []Op) bool {
	for i := range ops {
		op := &ops[i]
		shape := op.kind.Shape()
		if p, ok := op.extra.(*Prepared); ok && p != nil && p.onDevice {
			return true
		}
		if anyOnDevice(&op.src, shape.IsVector && shape.SrcSplit) || anyOnDevice(&op.dst, shape.IsVector && shape.DstSplit) {
			return true
		}
	}
	return false
}

func anyOnDevice(arg *memory.Region, isList bool) bool {
	if isList {
		return slices.ContainsFunc(getViews(arg), func(view memory.Region) bool { return view.OnDevice() })
	}
	return arg.OnDevice()
}

// Flush is comm.Comm.Flush.
func (c *Comm) Flush(ctx context.Context) error {
	if ctx == nil {
		return errors.New("gpucomm: Flush: the context is nil")
	}
	if err := c.enter(); err != nil {
		return err
	}
	c.proxy.idle.addActiveCount(1)
	defer c.proxy.idle.addActiveCount(-1)
	t, target := c.newTask(ctx, 0), c.enqueued.last.Load()
	o := t.add()
	o.call.Signature = transport.Signature{Kind: transport.Flush}
	o.observe()
	if err := o.waiter.WaitUntil(func() (bool, error) { return c.enqueued.served.Load() >= target, nil }, nil); err != nil {
		// The proxy gives up within a tick. Until then peers could take what the caller writes for data.
		for t.fail(o, err); c.enqueued.served.Load() < target; {
			time.Sleep(time.Millisecond)
		}
	} else if c.enqueued.hasFailed() || c.prepared.hasForcedWrite() {
		t.fail(o, c.getBrokenError())
	}
	if t.err() != nil {
		c.enqueued.markReported(target)
		c.prepared.reported.Store(true)
	}
	return t.end()
}

// groupMessages moves the messages to the front. It comes before they are posted, as their goroutines
// read t.operations.
func (t *task) groupMessages() {
	t.isLaneFirst = t.operations[0].inLane()
	getKey := func(o *operation) int {
		if o.inLane() {
			return 1
		}
		return 0
	}
	slices.SortStableFunc(t.operations, func(a, b *operation) int { return getKey(a) - getKey(b) })
}

// enqueueMixed puts the messages on their streams together: before the lane's operations, or after them
// if one of those is the call's first.
func (t *task) enqueueMixed() {
	if t.isLaneFirst {
		t.runLane()
	}
	if t.awaitMessages(t.operations[:len(t.operations)-t.inLane]); !t.isLaneFirst {
		t.runLane()
	}
}

// issue puts on their streams those of ops that were left to them.
func (t *task) issue(ops []*operation) {
	queued := func(yield func(*operation, *execution) bool) {
		for _, o := range ops {
			if o.isQueued() && !yield(o, o.execution) {
				return
			}
		}
	}
	if !slices.ContainsFunc(ops, (*operation).isQueued) {
		return
	}
	for _, d := range queued {
		d.issued = true
		d.postedAt.Store(0)
	}
	// The proxy goes first: queueing can block until the stream has got past what it serves.
	t.others.Add(1)
	t.ticket = t.comm.proxy.add(ops)
	step := func(f func(*execution) error) {
		for o, d := range queued {
			if t.failure.Load() != nil {
				return
			}
			if err := f(d); err != nil {
				t.fail(o, err)
			}
		}
	}
	step(func(d *execution) error { return d.Fence.JoinStreams() })
	for phase := range transport.Phases {
		step(func(d *execution) error { return d.queued.Queue(d.Fence.Stream().Driver(), phase) })
	}
	step(func(d *execution) error {
		return d.Fence.ForkStreams(outcome.Mark{Log: &t.comm.enqueued, Ticket: t.ticket})
	})
	failed := t.failure.Load() != nil
	if failed {
		t.comm.enqueued.markFailed(t.ticket)
	}
	for o, d := range queued {
		if o.mayProbe.Store(!failed); failed {
			d.queued.UnblockStream()
		}
	}
}

// detach ends the caller's part in an Enqueue that returns err.
func (t *task) detach(err error) {
	if t.detached.Store(true); err != nil || t.ticket == 0 {
		return
	}
	t.comm.enqueued.markAccepted(t.ticket)
}

// getContextError returns why the context no longer lets t wait, or nil.
func (t *task) getContextError() error {
	err := t.ctx.Err() // before detached, so that a cancellation after Enqueue has returned is never seen
	if err == nil {
		return nil
	}
	if !t.detached.Load() || errors.Is(err, context.DeadlineExceeded) {
		return contextError(t.ctx)
	}
	if deadline, ok := t.ctx.Deadline(); ok && time.Now().After(deadline) {
		return context.DeadlineExceeded
	}
	return nil
}

func (o *operation) isQueued() bool { return o.execution != nil && o.execution.queued != nil }

// hostRunner is a queued route whose part the host can play instead of the stream.
type hostRunner interface {
	transport.StreamOp
	MarkReady() (areAllReady bool)
	RunOnHost(*transport.Waiter) error
}

// These are all that a message can leave to a stream.
var _, _ hostRunner = (*ipc.Transfer)(nil), (*staging.Pipeline)(nil)

// runOverdueOnHost runs the agreed messages of a call that has long been waiting for its others.
// They would go on their streams together, but the peer of one may need it before it posts the next.
func (t *task) runOverdueOnHost() {
	due := int64(wait.Now() - wait.Tick)
	for _, o := range t.operations {
		d := o.execution
		if d == nil {
			continue
		}
		if at := d.postedAt.Load(); at != 0 && at < due && d.postedAt.CompareAndSwap(at, 0) {
			if d.hostRunAsync == nil {
				d.hostRunAsync = func() { o.runOnHostIfIdle(); t.workers.Done() }
			}
			t.workers.Add(1)
			go d.hostRunAsync()
		}
	}
}

// runOnHostIfIdle retries later if this rank's stream or the peer's is busy, as Enqueue must not wait for one.
func (o *operation) runOnHostIfIdle() {
	d := o.execution
	idle, err := d.Fence.Reached()
	if err == nil && (!idle || !d.queued.(hostRunner).MarkReady()) {
		d.postedAt.Store(1) // long ago
		return
	}
	if err == nil {
		d.hostRunWaiter = transport.Waiter{AbortChecker: o, Policy: &yieldingPolicy, Track: o.waiter.Track}
		err = d.queued.(hostRunner).RunOnHost(&d.hostRunWaiter)
	}
	if err != nil {
		o.task.fail(o, err)
		d.queued.UnblockStream()
	}
	d.queued = nil
}
