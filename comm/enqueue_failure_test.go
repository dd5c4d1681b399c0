package comm_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/reduceops"
)

// enqueuedOperations make operations that set dst to 2 where src is 2 on both ranks.
var enqueuedOperations = map[string]func(r *simRank, dst, src deviceFloats) []comm.Op{
	"AllReduce": func(_ *simRank, dst, src deviceFloats) []comm.Op {
		return []comm.Op{comm.AllReduce(dst, src, reduceops.Max)}
	},
	"SendRecv": (*simRank).ring,
	"Pull": func(r *simRank, dst, src deviceFloats) []comm.Op {
		wanted := make([]comm.Remote, dst.Len())
		for i := range wanted {
			wanted[i] = comm.Remote{Rank: 1 - r.Rank(), Index: len(wanted) - 1 - i}
		}
		plan, err := r.Plan(r.ctx, src.Len(), wanted)
		r.NoError(err)
		return []comm.Op{comm.Pull(dst, src, plan)}
	},
}

// forEachEnqueuedOperation runs f on two ranks and each route, with warmed-up operations whose dst is 0.
func forEachEnqueuedOperation(t *testing.T, f func(r *simRank, dst deviceFloats, ops []comm.Op)) {
	for name, makeOps := range enqueuedOperations {
		t.Run(name, func(t *testing.T) {
			onEachDeviceRoute(t, func(t *testing.T, _, aware string) {
				simJob{ranks: 2, aware: aware}.run(t, func(r *simRank) {
					dst := r.filled(1000, 0)
					ops := makeOps(r, dst, r.filled(1000, 2))
					r.enqueue(ops...)
					r.flush()
					r.fill(dst, 0)
					f(r, dst, ops)
				})
			})
		})
	}
}

func TestCancelAfterEnqueueHasNoEffect(t *testing.T) {
	forEachEnqueuedOperation(t, func(r *simRank, dst deviceFloats, ops []comm.Op) {
		release := r.Hold(r.stream)
		defer release()
		for range 2 { // the second waits behind the first
			ctx, cancel := context.WithTimeout(r.ctx, time.Minute)
			r.NoError(r.Enqueue(ctx, ops...))
			cancel()
		}
		time.Sleep(60 * time.Millisecond) // several checks of the context
		release()
		r.holds(dst, 2)
		r.flush()
		r.barrier()
	})
}

// failEnqueued enqueues ops, and aborts while rank 1's stream has yet to reach them.
func (r *simRank) failEnqueued(ops []comm.Op, cause error) {
	barrier := r.newHostBarrier()
	if r.Rank() == 1 {
		defer r.Hold(r.stream)()
	}
	r.enqueue(ops...)
	if barrier(); r.Rank() == 0 {
		r.Abort(cause)
		r.ErrorIs(r.stream.Sync(), cause)
	}
	barrier()
	time.Sleep(time.Duration(r.Rank()) * 50 * time.Millisecond) // for rank 1 to notice before its stream runs
}

func TestWaitingForStreamReportsEnqueuedFailure(t *testing.T) {
	cause := errors.New("injected failure")
	for _, reporter := range []string{"Flush", "Close"} {
		t.Run(reporter, func(t *testing.T) {
			forEachEnqueuedOperation(t, func(r *simRank, dst deviceFloats, ops []comm.Op) {
				follower, unrelated, host := r.newStream(), r.newStream(), zeroed[float32](dst.Len())
				defer follower.Close()
				other, err := r.Split(r.ctx, r.Rank(), 0)
				r.NoError(err)
				r.failEnqueued(ops, cause)
				r.NoError(follower.WaitFor(r.stream))

				r.ErrorIs(r.stream.Sync(), cause)
				r.ErrorIs(buffer.Copy(host, dst), cause)
				r.ErrorIs(buffer.Copy(host, dst.On(follower)), comm.ErrBroken)
				r.ErrorIs(other.Do(r.ctx, comm.AllReduce(dst, dst, reduceops.Sum)), cause)
				r.NoError(unrelated.Sync())

				if reporter == "Flush" {
					r.ErrorIs(r.Flush(r.ctx), cause)
					r.NoError(r.Close())
				} else {
					r.ErrorIs(r.Close(), cause)
				}
				r.holds(r.filled(10, 5), 5)
				r.NoError(follower.Sync())
			})
		})
	}
}

func TestEnqueueBehindFailureOfAnotherCommunicatorFails(t *testing.T) {
	cause := errors.New("injected failure")
	forEachEnqueuedOperation(t, func(r *simRank, dst deviceFloats, ops []comm.Op) {
		other, err := r.Split(r.ctx, 0, 0)
		r.NoError(err)
		r.failEnqueued(ops, cause)
		r.ErrorIs(errors.Join(other.Enqueue(r.ctx, comm.AllReduce(dst, dst, reduceops.Sum)), other.Flush(r.ctx)), cause)
		r.ErrorIs(r.Flush(r.ctx), cause)
	})
}

func TestLaterFailureLeavesCompletedEnqueueValid(t *testing.T) {
	forEachEnqueuedOperation(t, func(r *simRank, dst deviceFloats, ops []comm.Op) {
		barrier := r.newHostBarrier()
		r.enqueue(ops...)
		r.NoError(r.stream.Sync())
		barrier()
		r.Abort(nil)
		r.holds(dst, 2)
		r.NoError(r.Close())
	})
}

func TestDeadlineBehindBusyStreamIsTheCause(t *testing.T) {
	for busyRank := range 2 {
		t.Run(fmt.Sprint("busy rank ", busyRank), func(t *testing.T) {
			forEachEnqueuedOperation(t, func(r *simRank, _ deviceFloats, ops []comm.Op) {
				barrier, timeout := r.newHostBarrier(), time.Minute
				if r.Rank() == busyRank {
					defer r.Hold(r.stream)()
				}
				if barrier(); r.Rank() == 0 {
					timeout = 50 * time.Millisecond
				}
				ctx, cancel := context.WithTimeout(r.ctx, timeout)
				err := r.Enqueue(ctx, ops...)
				cancel()
				r.ErrorIs(errors.Join(err, r.Flush(r.ctx)), context.DeadlineExceeded)
				barrier()
			})
		})
	}
}

func TestPanicInEnqueuedUserOperatorIsAnError(t *testing.T) {
	op := reduceops.Func(func(_, _ []float32) { panic("injected panic") })
	for name, makeOp := range map[string]func(dst, src deviceFloats) comm.Op{
		"AllReduce":     func(dst, src deviceFloats) comm.Op { return comm.AllReduce(dst, src, op) },
		"ReduceScatter": func(dst, src deviceFloats) comm.Op { return comm.ReduceScatter(dst.Slice(0, dst.Len()/2), src, op) },
	} {
		for _, n := range []int{2, 1 << 20} {
			t.Run(fmt.Sprint(name, " of ", n), func(t *testing.T) {
				simJob{ranks: 2}.run(t, func(r *simRank) {
					err := r.Enqueue(r.ctx, makeOp(r.filled(n, 0), r.filled(n, 1)))
					r.ErrorContains(errors.Join(err, r.Flush(r.ctx)), "panic: injected panic")
					r.NoError(r.stream.Sync())
				})
			})
		}
	}
}
