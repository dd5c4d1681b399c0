package comm_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/reduceops"
)

// allocate returns n elements of the given memory that hold value.
func (r *simRank) allocate(memory conformance.Memory, n int, value float32) deviceFloats {
	if memory == conformance.Device {
		return r.filled(n, value)
	}
	b := buffer.Of(slices.Repeat([]float32{value}, n))
	if memory == conformance.Slice {
		return b
	}
	shared, err := buffer.AllocHost[float32](n)
	r.NoError(errors.Join(err, buffer.Copy(shared, b)))
	return shared
}

// newOneWayPlan returns a plan in which rank 0 copies all n elements of rank 1.
func (r *simRank) newOneWayPlan(n int) *comm.Plan {
	wanted := make([]comm.Remote, n*(1-r.Rank()))
	for i := range wanted {
		wanted[i] = comm.Remote{Rank: 1, Index: n - 1 - i}
	}
	plan, err := r.Plan(r.ctx, n, wanted)
	r.NoError(err)
	return plan
}

// runWithTimeout runs ops under a timeout that is expected to expire.
func (r *simRank) runWithTimeout(verb conformance.Verb, ops ...comm.Op) error {
	ctx, cancel := context.WithTimeout(r.ctx, 15*time.Millisecond)
	defer cancel()
	return verb.Run(ctx, r.Comm, ops...)
}

// forEachVariant runs f on two ranks for each verb and memory, with an eager and a rendezvous length.
func forEachVariant(t *testing.T, f func(r *simRank, verb conformance.Verb, memory conformance.Memory, n int)) {
	for _, verb := range everyDeviceVerb {
		for _, memory := range []conformance.Memory{conformance.Slice, conformance.AllocHost, conformance.Device} {
			for _, n := range []int{1, 20_000} {
				t.Run(fmt.Sprintf("%v/%v/%d", verb, memory, n), func(t *testing.T) {
					simJob{ranks: 2}.run(t, func(r *simRank) { f(r, verb, memory, n) })
				})
			}
		}
	}
}

// newHostBarrier returns a barrier that still works after r's communicator has broken.
func (r *simRank) newHostBarrier() func() {
	other, err := r.Split(r.ctx, 0, 0)
	r.NoError(err)
	return func() { r.NoError(other.Do(r.ctx, comm.Barrier())) }
}

func TestTimedOutSparseExchangeBreaksTheCommunicator(t *testing.T) {
	for _, direction := range []string{"Pull", "Push"} {
		t.Run(direction, func(t *testing.T) {
			forEachVariant(t, func(r *simRank, verb conformance.Verb, memory conformance.Memory, n int) {
				plan, barrier := r.newOneWayPlan(n), r.newHostBarrier()
				owned, copies := r.allocate(memory, n, 1), r.allocate(memory, n*(1-r.Rank()), 0)
				op, receiver := comm.Pull(copies, owned, plan), 0
				if direction == "Push" {
					op, receiver = comm.Push(owned, copies, reduceops.Sum, plan), 1
				}
				if r.Rank() == receiver {
					r.ErrorIs(r.runWithTimeout(verb, op), context.DeadlineExceeded)
				}
				barrier()
				err := verb.Run(r.ctx, r.Comm, op)
				r.ErrorIs(err, comm.ErrBroken)
				r.ErrorIs(err, context.DeadlineExceeded)
				r.NoError(errors.Join(owned.Free(), copies.Free()))
			})
		})
	}
}

func TestPartlyCompletedCallBreaksTheCommunicator(t *testing.T) {
	// Each has the operation of rank 0 that completes, and its counterpart on rank 1.
	completed := map[string]func(b deviceFloats) [2]comm.Op{
		"Send":      func(b deviceFloats) [2]comm.Op { return [2]comm.Op{comm.Send(b, 1, 0), comm.Recv(b, 0, 0)} },
		"Recv":      func(b deviceFloats) [2]comm.Op { return [2]comm.Op{comm.Recv(b, 1, 0), comm.Send(b, 0, 0)} },
		"Broadcast": func(b deviceFloats) [2]comm.Op { return [2]comm.Op{comm.Broadcast(b, 0), comm.Broadcast(b, 0)} },
	}
	for name, makeOps := range completed {
		t.Run(name, func(t *testing.T) {
			forEachVariant(t, func(r *simRank, verb conformance.Verb, memory conformance.Memory, n int) {
				barrier, x, y := r.newHostBarrier(), r.allocate(memory, n, 1), r.allocate(memory, n, 0)
				if op := makeOps(x)[r.Rank()]; r.Rank() == 0 {
					r.ErrorIs(r.runWithTimeout(verb, op, comm.Recv(y, 1, 1)), context.DeadlineExceeded)
				} else if err := verb.Run(r.ctx, r.Comm, op); err != nil {
					r.ErrorIs(err, context.DeadlineExceeded)
				}
				barrier()
				err := r.Do(r.ctx, comm.Barrier())
				r.ErrorIs(err, comm.ErrBroken)
				r.ErrorIs(err, context.DeadlineExceeded)
				r.NoError(errors.Join(x.Free(), y.Free()))
			})
		})
	}
}

func TestUnmatchedReceivesTimeOutWithoutEffect(t *testing.T) {
	forEachVariant(t, func(r *simRank, verb conformance.Verb, memory conformance.Memory, n int) {
		x, y, z := r.allocate(memory, n, 1), r.allocate(memory, n, 0), r.allocate(memory, n, 0)
		if r.Rank() == 0 {
			ops := []comm.Op{comm.Send(x, comm.NoRank, 0), comm.Recv(y, 1, 0), comm.Recv(z, comm.AnySource, 1)}
			r.ErrorIs(r.runWithTimeout(verb, ops...), context.DeadlineExceeded)
			cancelled, cancel := context.WithCancel(r.ctx)
			cancel()
			r.ErrorIs(r.Do(cancelled, ops...), context.Canceled)
		}
		r.barrier()
		r.NoError(verb.Run(r.ctx, r.Comm, r.ring(y, x)...))
		r.holds(y, 1)
		r.NoError(errors.Join(x.Free(), y.Free(), z.Free()))
	})
}

func TestPullAgainstPushOnOneWayPlanIsMismatch(t *testing.T) {
	for pullingRank := range 2 {
		t.Run(fmt.Sprint("Pull on rank ", pullingRank), func(t *testing.T) {
			forEachVariant(t, func(r *simRank, verb conformance.Verb, memory conformance.Memory, n int) {
				plan := r.newOneWayPlan(n)
				owned, copies := r.allocate(memory, n, 1), r.allocate(memory, n*(1-r.Rank()), 0)
				op := comm.Push(owned, copies, reduceops.Sum, plan)
				if r.Rank() == pullingRank {
					op = comm.Pull(copies, owned, plan)
				}
				r.ErrorIs(verb.Run(r.ctx, r.Comm, op), comm.ErrMismatch)
				r.NoError(errors.Join(owned.Free(), copies.Free()))
			})
		})
	}
}

func TestFreeAndPlanCloseAreDeferredDuringSparseExchange(t *testing.T) {
	for _, direction := range []string{"Pull", "Push"} {
		t.Run(direction, func(t *testing.T) {
			onEachDeviceRoute(t, func(t *testing.T, _, aware string) {
				for _, n := range []int{1, 500} { // contiguous, and packed by a kernel
					simJob{ranks: 2, aware: aware}.run(t, func(r *simRank) { checkDeferredRelease(r, direction, n) })
				}
			})
		})
	}
}

func checkDeferredRelease(r *simRank, direction string, n int) {
	plan := r.newOneWayPlan(n)
	owned, copies := r.filled(n, 3), r.filled(n*(1-r.Rank()), 4)
	op, src, dst, expected := comm.Pull(copies, owned, plan), owned, copies, float32(3)
	if direction == "Push" {
		op, src, dst, expected = comm.Push(owned, copies, reduceops.Sum, plan), copies, owned, float32(3+4*r.Rank())
	}
	r.NoError(r.stream.Sync())
	release := r.Hold(r.stream)
	request := r.Start(r.ctx, op)
	r.NoError(src.Free())
	release()
	r.NoError(plan.Close())
	r.NoError(request.Wait())
	r.holds(dst, expected)
	r.NoError(errors.Join(dst.Free(), plan.Close()))
	r.soon(func() bool { return r.Counters().DeviceBytes == 0 }, "all device memory is released")
}

func TestCloseOfCommunicatorAndPlansMayBeConcurrent(t *testing.T) {
	for range 5 {
		simJob{ranks: 2}.run(t, func(r *simRank) {
			owned, copies := r.filled(8, 1), r.filled(8*(1-r.Rank()), 0)
			plans := make([]*comm.Plan, 64)
			for i := range plans {
				plans[i] = r.newOneWayPlan(8)
				r.enqueue(comm.Pull(copies, owned, plans[i]))
			}
			r.flush()
			r.barrier()
			var closers sync.WaitGroup
			errs := make([]error, len(plans))
			closers.Go(func() {
				for i, plan := range plans {
					errs[i] = plan.Close()
				}
			})
			r.NoError(r.Close())
			closers.Wait()
			require.NoError(t, errors.Join(append(errs, owned.Free(), copies.Free())...))
			r.soon(func() bool { return r.Counters().DeviceBytes == 0 }, "all device memory is released")
		})
	}
}
