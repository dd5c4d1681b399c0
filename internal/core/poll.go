package core

import (
	"context"
	"slices"

	"github.com/gpucomm/gpucomm/internal/coll"
	"github.com/gpucomm/gpucomm/internal/wait"
)

// pollOnce advances the task's pollers, and reports whether any moved.
func (t *task) pollOnce() (advanced bool) {
	for i := 0; i < len(t.polled); i++ {
		o := t.polled[i]
		var done, moved bool
		if o.call.Operator != userOperator {
			done, moved = o.member.poller.Progress()
		} else if err := o.recoverPanic(func() error { done, moved = o.member.poller.Progress(); return nil }); err != nil {
			t.fail(o, err)
			t.polled = t.polled[:0]
		}
		if advanced = advanced || moved; done {
			t.polled = slices.Delete(t.polled, i, i+1)
			i--
		}
	}
	return advanced
}

func (t *task) awaitPollers() {
	for len(t.polled) > 0 {
		first := t.polled[0]
		err := first.waiter.WaitUntil(func() (bool, error) { return t.pollOnce() || len(t.polled) == 0, nil }, func() []int {
			t.awaited = t.awaited[:0]
			for _, o := range t.polled {
				t.awaited = o.member.poller.AppendAwaited(t.awaited)
			}
			return t.awaited
		})
		if err != nil {
			t.fail(first, err)
			return
		}
	}
}

// maxFastPathMembers lets a word hold the set of a Prepared's members.
const maxFastPathMembers = 64

// tryPreparedFastPath runs one Prepared without a task where it can. If it reports true, the call has exited.
func (c *Comm) tryPreparedFastPath(ctx context.Context, op *Op) (done bool, err error) {
	p, _ := op.extra.(*Prepared)
	if p == nil || len(p.members) == 0 || c.job.trace != nil || c.segment.Broken() || ctx.Err() != nil {
		return false, nil
	}
	isPolled := p.pollerCount == len(p.members) && p.pollerCount <= maxFastPathMembers
	isInLane := len(p.members) == 1 && p.members[0].poller == nil && !p.members[0].op.kind.Message()
	if !isPolled && !isInLane || p.beginRun(c.communicator, c.lane) != nil {
		return false, nil
	}
	if isPolled {
		return true, c.runPolled(ctx, p)
	}
	done, err = c.tryCollectiveFastPath(ctx, &p.members[0].op, p.members[0])
	if p.endRun(); done {
		c.exit()
	}
	return done, err
}

// runPolled polls for as long as that needs no more than a spin, and leaves the rest to a task.
func (c *Comm) runPolled(ctx context.Context, p *Prepared) error {
	for _, m := range p.members {
		m.poller.Start()
	}
	var backoff wait.Backoff
	pending := uint64(1)<<len(p.members) - 1
	for isFirst := true; ; isFirst = false {
		advanced := false
		for i, m := range p.members {
			if pending>>i&1 == 0 {
				continue
			}
			done, moved := m.poller.Progress()
			row := &c.stats[m.op.kind][coll.Host]
			if isFirst { // after the first send, so that the wait hides it
				m.position, m.sampled = position{}, row.sample()
				if m.counter != nil {
					m.position = m.counter.sequence.takePosition(m.counter)
				}
			}
			if advanced = advanced || moved; done {
				pending &^= 1 << i
				row.add(m.bytes, 0, 0, m.sampled)
			}
		}
		switch {
		case pending == 0:
			c.job.status.Called(&p.signature, p.members[0].op.rank, p.members[0].op.tag)
			p.endRun()
			c.exit()
			return nil
		case advanced:
			backoff = wait.Backoff{}
		case !backoff.Linger(&c.job.Node.Policy, wait.CheapPoll):
			return c.finishPolled(ctx, p, pending)
		}
	}
}

func (c *Comm) finishPolled(ctx context.Context, p *Prepared, pending uint64) error {
	t := c.newTask(ctx, c.lane)
	t.running = append(t.running, p)
	for i, m := range p.members {
		if pending>>i&1 != 0 {
			o := t.add()
			o.member, o.position = m, m.position
			_ = o.prepare(&m.op) // host memory that Prepare has checked and holds
			t.polled = append(t.polled, o)
		}
	}
	first := t.operations[0]
	c.job.status.Called(&first.call.Signature, first.peer, first.tag)
	return t.finish()
}
