package core

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/p2p"
	"github.com/gpucomm/gpucomm/internal/wait"
)

// Request is a call that has been started.
type Request struct {
	task      atomic.Pointer[task] // until someone takes on its waiting
	batch     *p2p.Batch           // the task's, if it has only messages
	cancelled <-chan struct{}
	finished  atomic.Bool
	err       error

	mu   sync.Mutex
	done chan struct{} // made on demand
}

// Start is comm.Comm.Start.
func (c *Comm) Start(ctx context.Context, ops ...Op) *Request {
	if err := c.enter(); err != nil {
		return ended(err)
	}
	var done uint
	if ctx != nil && len(ops) > 0 && ops[0].kind.Message() {
		if done = c.tryEagerFastPath(ctx, ops, &wait.Policy{}); done == 1<<len(ops)-1 {
			c.exit()
			return succeeded
		}
	}
	t, err := c.begin(ctx, ops, done, false)
	if t == nil {
		return ended(err)
	}
	r := new(Request)
	brief := true
	for _, o := range t.operations {
		brief = brief && o.began == 0 && o.body == nil
	}
	if brief && t.inLane > 0 && !t.waiting {
		t.announce()
	}
	if t.inLane+len(t.polled) == 0 {
		r.batch, r.cancelled = &t.batch, ctx.Done()
	}
	if r.task.Store(t); brief {
		c.job.progressTimer.add(r)
	} else {
		go r.run()
	}
	return r
}

// succeeded stands for every call that was over before Start returned.
var succeeded = ended(nil)

func ended(err error) *Request {
	r := new(Request)
	r.end(err)
	return r
}

// announce gives the peers this rank's part of a small collective, so that they need not wait for it.
func (t *task) announce() {
	o := t.operations[0]
	if shmTeam := t.turn.shmTeam; shmTeam != nil && o.call.Kind.Collective() && o.member == nil {
		o.call.Flags |= transport.Blocking
		shmTeam.PostHeader(&o.call)
	}
}

// run does the request's waiting, unless someone else has taken that on.
func (r *Request) run() {
	if t := r.task.Swap(nil); t != nil {
		r.end(t.finish())
	}
}

func (r *Request) end(err error) {
	r.mu.Lock()
	r.err = err
	if r.finished.Store(true); r.done != nil {
		close(r.done)
	}
	r.mu.Unlock()
}

// Wait is comm.Request.Wait.
func (r *Request) Wait() error {
	if r.run(); !r.finished.Load() {
		<-r.Done()
	}
	return r.err
}

// Done is comm.Request.Done.
func (r *Request) Done() <-chan struct{} {
	r.detach()
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.done == nil {
		if r.done = make(chan struct{}); r.finished.Load() {
			close(r.done)
		}
	}
	return r.done
}

func (r *Request) detach() {
	if r.task.Load() != nil {
		go r.run()
	}
}
