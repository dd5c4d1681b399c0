package core

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpucomm/gpucomm/internal/transport"
)

// Do is comm.Comm.Do.
func (c *Comm) Do(ctx context.Context, ops ...Op) error {
	if err := c.enter(); err != nil {
		return err
	}
	var done uint
	switch {
	case ctx == nil || len(ops) == 0:
	case ops[0].kind.Message():
		if done = c.tryEagerFastPath(ctx, ops, &c.job.Node.Policy); done == 1<<len(ops)-1 {
			c.exit()
			return nil
		}
	case len(ops) > 1:
	case ops[0].kind.Collective() || ops[0].kind == transport.Pull || ops[0].kind == transport.Push:
		if done, err := c.tryCollectiveFastPath(ctx, &ops[0], nil); done {
			c.exit()
			return err
		}
	case ops[0].kind == 0:
		if done, err := c.tryPreparedFastPath(ctx, &ops[0]); done {
			return err
		}
	}
	t, err := c.begin(ctx, ops, done, false)
	if t == nil {
		return err
	}
	return t.finish()
}

// begin checks a call that has entered, and has finished the set of operations in done, and gives it
// its place. It returns no task if the call is over already.
func (c *Comm) begin(ctx context.Context, ops []Op, done uint, enqueue bool) (*task, error) {
	return c.newTask(ctx, c.lane).begin(ops, done, enqueue)
}

func (t *task) begin(ops []Op, done uint, enqueue bool) (*task, error) {
	t.isEnqueue = enqueue
	if o, err := t.prepare(ops, done); err != nil {
		t.fail(o, err)
		return nil, t.end()
	}
	if t.onlyReceives = areOnlyPendingReceives(ops, done); len(t.operations) == 0 || !t.launch(enqueue) {
		return nil, t.end()
	}
	return t, nil
}

// areOnlyPendingReceives reports whether all of ops that have a peer are receives outside the set done.
func areOnlyPendingReceives(ops []Op, done uint) bool {
	for i := range ops {
		op := &ops[i]
		if !op.kind.Message() || op.rank != NoRank && (op.kind == transport.Send || done>>i&1 != 0) {
			return false
		}
	}
	return true
}

func (t *task) prepare(ops []Op, done uint) (*operation, error) {
	for i := range ops {
		if done>>i&1 != 0 {
			continue
		}
		if p, ok := ops[i].extra.(*Prepared); ok {
			if o, err := t.addPrepared(p); err != nil {
				return o, err
			}
			continue
		}
		o := t.add()
		if err := o.prepare(&ops[i]); err != nil {
			return o, err
		}
	}
	if len(t.operations) == 0 {
		return nil, nil
	}
	if uint(t.lane) > MaxLane {
		return t.operations[0], fmt.Errorf("the lane is %d, but lanes run from 0 to %d", t.lane, MaxLane)
	}
	if t.ctx == nil {
		return t.operations[0], errors.New("the context is nil")
	}
	return t.checkOverlap()
}

// launch posts the messages and joins the lane, unless the call cannot go ahead.
func (t *task) launch(enqueue bool) bool {
	c, first := t.comm, t.operations[0]
	if c.segment.Broken() {
		t.fail(first, c.getBrokenError())
		return false
	}
	var flags transport.Flags
	for _, o := range t.operations {
		if flags |= o.call.Flags; o.inLane() {
			t.inLane++
		}
	}
	if err := t.ctx.Err(); err != nil {
		t.report(first, contextError(t.ctx), t.onlyReceives)
		return false
	}
	t.mayQueue = enqueue && flags&(transport.OnHost|transport.OnDevice) == transport.OnDevice &&
		(t.inLane == 0 || t.inLane == len(t.operations) || t.areAllPersistent()) && (c.job.mayStall.Load() || t.allOnNCCL()) &&
		!c.job.gpu.Load().Device.Info().NoStreamMemOps
	t.exposed = true
	c.job.status.Called(&first.call.Signature, first.peer, first.tag)
	t.assignPositions()
	if t.mayQueue && 0 < t.inLane && t.inLane < len(t.operations) {
		t.groupMessages()
	}
	if t.inLane > 0 {
		c.lanes.join(t)
	}
	for _, o := range t.operations {
		if o.member != nil && o.member.poller != nil {
			o.member.poller.Start()
			t.polled = append(t.polled, o)
		} else if !o.inLane() {
			o.post()
		}
	}
	t.pollOnce()
	return true
}

// finish does all the waiting of a call.
func (t *task) finish() error {
	t.await()
	return t.end()
}

// await runs the task's three parts: the lane's operations, the messages, and the pollers. The caller
// takes one, and each other gets a goroutine.
func (t *task) await() {
	if len(t.polled) > 0 && t.messages+t.inLane > 0 {
		t.workers.Add(1)
		go t.awaitPollersAsync()
	}
	switch {
	case t.messages+t.inLane == 0:
		t.awaitPollers()
	case t.messages == 0:
		t.runLane()
		t.workers.Wait()
	case t.inLane == 0:
		t.awaitMessages(t.operations)
	case t.mayQueue: // and so all are prepared, and wait for no peer
		t.enqueueMixed()
	default:
		t.workers.Add(1)
		go t.runLaneAsync()
		t.awaitMessages(t.operations)
	}
}

func (t *task) runLane() {
	if t.waiting {
		t.awaitTurn()
	}
	for i, o := range t.operations {
		if !o.inLane() || t.failure.Load() != nil {
			continue
		}
		if t.waiting && t.comm.segment.Broken() {
			t.fail(o, t.comm.getBrokenError())
		} else if err := o.run(t.turn); err != nil {
			t.fail(o, err)
		} else if o.isQueued() {
			t.issue(t.operations[i : i+1])
		}
	}
	t.comm.lanes.leave(t)
}
