package core

import (
	"fmt"
	"sync"
)

// proxy does the host's share of a communicator's enqueued operations, in order. It runs only while
// there are any.
type proxy struct {
	mu      sync.Mutex
	queue   [][]*operation // each progresses together
	head    int
	running bool
	run     func()
	idle    proxyIdle
}

// countHostOps returns how many of ops the proxy has a part in.
func countHostOps(ops []*operation) (n int) {
	for _, o := range ops {
		if o.isQueued() && o.getPollableOp() == nil {
			n++
		}
	}
	return n
}

// add returns the ticket of ops.
func (s *proxy) add(ops []*operation) int64 {
	s.idle.addActiveCount(countHostOps(ops))
	s.mu.Lock()
	defer s.mu.Unlock()
	ticket := ops[0].comm.enqueued.last.Add(1)
	if s.queue = append(s.queue, ops); s.running {
		return ticket
	}
	if s.running = true; s.run == nil {
		s.run = s.drain
	}
	go s.run()
	return ticket
}

func (s *proxy) next() []*operation {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.head > len(s.queue)/2 {
		n := copy(s.queue, s.queue[s.head:])
		clear(s.queue[n:])
		s.queue, s.head = s.queue[:n], 0
	}
	if s.running = s.head < len(s.queue); !s.running {
		return nil
	}
	s.head++
	return s.queue[s.head-1]
}

func (s *proxy) drain() {
	for ops := s.next(); ops != nil; ops = s.next() {
		t, c := ops[0].task, ops[0].comm
		for _, o := range ops[1:] {
			if o.isQueued() {
				t.servers.Add(1)
				if o.serveAsync == nil {
					o.serveAsync = func() { o.serve(); t.servers.Done() }
				}
				go o.serveAsync()
			}
		}
		if ops[0].isQueued() {
			ops[0].serve()
		}
		t.servers.Wait()
		s.idle.addActiveCount(-countHostOps(ops))
		if t.failure.Load() != nil {
			c.enqueued.markServingFailed()
		} else {
			for _, o := range ops { // A probe may keep the task beyond Flush, which Stats must not lag.
				o.count()
			}
		}
		t.drop()
		c.enqueued.served.Add(1)
	}
}

// inspectOverdue has the operations in the queue looked at whose context has ended, as they have no
// wait of their own yet.
func (s *proxy) inspectOverdue() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, ops := range s.queue[s.head:] {
		if err := ops[0].task.getContextError(); err != nil {
			for _, o := range ops {
				o.inspect(err)
			}
		}
	}
}

func (o *operation) serve() {
	// After a failure the second group may be in mid-round, and must not be used.
	var err error
	if o.comm.enqueued.hasFailed() {
		err = o.comm.getBrokenError()
	} else {
		o.waiter.Depth = -1 // this goroutine's stack says nothing of the call
		if route := o.getPollableOp(); route != nil {
			o.waitIdle(route)
		}
		err = o.recoverPanic(func() error { return o.execution.queued.Serve(&o.waiter) })
	}
	if err == nil {
		err = o.execution.Fence.GetFailure()
	}
	if err != nil {
		o.task.fail(o, err)
		o.comm.enqueued.markServingFailed()
		o.execution.queued.UnblockStream()
	}
}

// probe is called every few milliseconds of a wait. It looks for what would leave enqueued operations
// waiting for ever.
func (o *operation) probe() {
	if o.task.mayQueue && o.task.messages > 0 {
		o.task.runOverdueOnHost()
	}
	if o.mayProbe.Load() {
		o.inspect(nil)
		o.comm.proxy.inspectOverdue()
	}
}

// inspect fails an operation whose stream has failed, or has yet to pass it when it is overdue. That
// takes a goroutine, since any driver call can block until the proxy has done its share.
func (o *operation) inspect(overdue error) {
	if !o.mayProbe.CompareAndSwap(true, false) {
		return
	}
	if o.execution.overdue = overdue; o.probeAsync == nil {
		o.probeAsync = func() {
			if passed, err := o.execution.Fence.Passed(); err != nil {
				o.task.fail(o, fmt.Errorf("the stream failed: %w", err))
			} else if !passed && o.execution.overdue != nil {
				o.task.fail(o, fmt.Errorf("%w behind an earlier enqueued operation", o.execution.overdue))
			}
			o.mayProbe.Store(true)
			o.task.drop()
		}
	}
	o.task.others.Add(1)
	go o.probeAsync()
}
