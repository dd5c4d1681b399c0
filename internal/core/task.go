package core

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/p2p"
)

// MaxPending is the most calls that a rank may have under way on one communicator.
const MaxPending = 1 << 18

// task is one call of a verb: operations that progress together.
type task struct {
	comm        *communicator
	ctx         context.Context
	lane        int
	operations  []*operation
	spare       []*operation // all that the task has ever had
	accesses    []access
	wrapChecker memory.WrapChecker

	isEnqueue bool
	mayQueue  bool // it is an Enqueue, and nothing on this rank stands in the way
	sparse    bool // its operations are the messages of a Pull or a Push
	exposed   bool // peers may know of its memory
	// onlyReceives is true if a cancellation before any match leaves the communicator as it was.
	onlyReceives bool
	inLane       int // how many operations take a place in the lane
	messages     int
	isLaneFirst  bool // in an Enqueue of both messages and the lane's operations

	preparing *Prepared    // if the call is Prepare
	running   []*Prepared  // those that the call runs
	polled    []*operation // whose pollers have not ended
	awaited   []int        // by those

	turn    *lane
	waiting bool  // for its turn
	behind  *task // the next in the lane's queue
	wake    chan struct{}

	batch                           p2p.Batch
	waiter                          transport.Waiter // for the batch, as its messages' own may be in use by workers
	workers                         sync.WaitGroup
	servers                         sync.WaitGroup
	runLaneAsync, awaitPollersAsync func()
	failure                         atomic.Pointer[error]
	// others counts who besides the caller still needs the task: its enqueued parts, and probes.
	others atomic.Int32
	// detached is set when Enqueue returns, from when only the deadline of ctx applies.
	detached atomic.Bool
	ticket   int64 // of its latest enqueued part
}

func (c *communicator) newTask(ctx context.Context, lane int) *task {
	t := c.idleTask.Swap(nil)
	if t == nil {
		if t, _ = c.idleTasks.Get(); t == nil {
			t = &task{comm: c, wake: make(chan struct{}, 1), waiter: transport.Waiter{Policy: &c.job.Node.Policy}}
			t.runLaneAsync = func() {
				t.runLane()
				t.workers.Done()
			}
			t.awaitPollersAsync = func() {
				t.awaitPollers()
				t.workers.Done()
			}
		}
	}
	t.ctx, t.lane, t.isEnqueue = ctx, lane, false
	return t
}

func (t *task) add() *operation {
	n := len(t.operations)
	if n == len(t.spare) {
		o := &operation{task: t, comm: t.comm}
		o.waiter = transport.Waiter{AbortChecker: o, Policy: &t.comm.job.Node.Policy}
		t.spare = append(t.spare, o)
	}
	t.operations = t.spare[:n+1]
	return t.spare[n]
}

// fail notes the failure of o, and breaks the communicator.
func (t *task) fail(o *operation, err error) { t.report(o, err, false) }

func (t *task) report(o *operation, err error, harmless bool) {
	err = t.comm.reportFailure(o, err, harmless)
	t.failure.CompareAndSwap(nil, &err)
}

func (t *task) err() error {
	if failure := t.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

// end is the caller's last use of the task.
func (t *task) end() error {
	err := t.err()
	for _, p := range t.running {
		p.endRun()
	}
	clear(t.running)
	t.running, t.polled = t.running[:0], t.polled[:0]
	if t.mayQueue {
		t.detach(err)
		t.drop()
	} else {
		t.recycle(err)
	}
	return err
}

// drop lets go of an enqueued task, which the last to do so recycles.
func (t *task) drop() {
	if t.others.Add(-1) < 0 {
		t.others.Store(0)
		t.recycle(t.err())
	}
}

func (t *task) recycle(err error) {
	const maxIdle = 1024
	for _, o := range t.operations {
		o.retire(err)
	}
	if err != nil {
		t.failure.Store(nil)
	}
	c := t.comm
	t.ctx, t.operations, t.inLane, t.messages, t.mayQueue, t.exposed, t.waiting, t.sparse = nil, nil, 0, 0, false, false, false, false
	t.onlyReceives, t.ticket, t.preparing = false, 0, nil
	t.detached.Store(false)
	if !c.idleTask.CompareAndSwap(nil, t) {
		c.idleTasks.Put(t, maxIdle)
	}
	c.exit()
}
