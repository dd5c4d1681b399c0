package comm_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/reduceops"
)

var everyMemory = []conformance.Memory{conformance.Slice, conformance.AllocHost, conformance.Device}

func (r *simRank) prepareOps(ops ...comm.Op) *comm.Prepared {
	p, err := r.Prepare(r.ctx, ops...)
	r.NoError(err)
	return p
}

// set gives every element of b the value, after the work on its stream.
func (r *simRank) set(b deviceFloats, value float32) {
	if b.Stream() != nil {
		r.fill(b, value)
		return
	}
	for i := range b.Host() {
		b.Host()[i] = value
	}
}

// solverStep has a collective, a ring of messages, a Pull and a Push, all of which read src.
type solverStep struct {
	ops                            []comm.Op
	src, sum, halo, pulled, pushed deviceFloats
}

func (r *simRank) newSolverStep(memory conformance.Memory, n int) solverStep {
	var s solverStep
	for _, b := range []*deviceFloats{&s.src, &s.sum, &s.halo, &s.pulled, &s.pushed} {
		*b = r.allocate(memory, n, -1)
	}
	wanted := make([]comm.Remote, n)
	for i := range wanted {
		wanted[i] = comm.Remote{Rank: (r.Rank() + 1) % r.Size(), Index: n - 1 - i}
	}
	plan, err := r.Plan(r.ctx, n, wanted)
	r.NoError(err)
	s.ops = append(r.ring(s.halo, s.src), comm.AllReduce(s.sum, s.src, reduceops.Sum), comm.Send(s.src, comm.NoRank, 0),
		comm.Pull(s.pulled, s.src, plan), comm.Push(s.pushed, s.src, reduceops.Max, plan))
	return s
}

func (s solverStep) verify(r *simRank, step int) {
	size := r.Size()
	next, previous := float32(10*step+(r.Rank()+1)%size), float32(10*step+(r.Rank()+size-1)%size)
	r.holds(s.sum, float32(10*step*size+size*(size-1)/2))
	r.holds(s.halo, previous)
	r.holds(s.pulled, next)
	r.holds(s.pushed, previous)
}

func TestPreparedMixRunsWithAnyVerbOnEachRank(t *testing.T) {
	onEachDeviceRoute(t, func(t *testing.T, route, aware string) {
		for _, memories := range [][]conformance.Memory{{conformance.Slice}, {conformance.AllocHost}, {conformance.Device}, everyMemory} {
			for _, n := range []int{1, 3000, 90_000} {
				t.Run(fmt.Sprintf("%v %d", memories, n), func(t *testing.T) {
					simJob{ranks: 3, aware: aware}.run(t, func(r *simRank) {
						s := r.newSolverStep(memories[r.Rank()%len(memories)], n)
						p := r.prepareOps(s.ops...)
						r.holds(s.sum, -1)
						r.holds(s.pushed, -1)
						for step := range 6 {
							r.set(s.src, float32(10*step+r.Rank()))
							r.NoError(everyDeviceVerb[(step+step/3*r.Rank())%3].Run(r.ctx, r.Comm, p.Op()))
							s.verify(r, step)
						}
						if len(memories) == 1 && memories[0] == conformance.Device {
							r.Equal([]int{6, 6}, []int{r.calls("AllReduce", route), r.calls("Pull", route)})
							r.Equal(route == "direct", r.Explain(p.Op()).Direct)
						}
						r.NoError(p.Close())
					})
				})
			}
		}
	})
}

// Each rank enqueues all its runs before the next rank makes a call.
func TestPreparedEnqueueWaitsForNoPeer(t *testing.T) {
	const stepCount = 5
	onEachDeviceRoute(t, func(t *testing.T, _, aware string) {
		turns := []chan struct{}{make(chan struct{}), make(chan struct{}), make(chan struct{}), make(chan struct{})}
		close(turns[0])
		simJob{ranks: 3, aware: aware}.run(t, func(r *simRank) {
			s := r.newSolverStep(conformance.Device, 1000)
			p := r.prepareOps(s.ops...)
			r.enqueue(p.Op()) // which pins memory
			r.flush()
			select {
			case <-turns[r.Rank()]:
			case <-r.ctx.Done():
			}
			for step := range stepCount {
				r.set(s.src, float32(10*step+r.Rank()))
				r.enqueue(p.Op())
			}
			close(turns[r.Rank()+1])
			r.NoError(p.Close())
			s.verify(r, stepCount-1)
			r.flush()
		})
	})
}

func TestPreparedRootRunsAheadByABoundedCount(t *testing.T) {
	for name, makeOp := range map[string]func(x deviceFloats, rank int) comm.Op{
		"Broadcast": func(x deviceFloats, _ int) comm.Op { return comm.Broadcast(x, 0) },
		"Scan":      func(x deviceFloats, _ int) comm.Op { return comm.Scan(x, x, reduceops.Max) },
		"Send":      func(x deviceFloats, rank int) comm.Op { return []comm.Op{comm.Send(x, 1, 0), comm.Recv(x, 0, 0)}[rank] },
	} {
		t.Run(name, func(t *testing.T) {
			const stepCount = 2000
			leadCount := make(chan int, 1)
			simJob{ranks: 2}.run(t, func(r *simRank) {
				x := zeroed[float32](1)
				p := r.prepareOps(makeOp(x, r.Rank()))
				if r.Rank() == 1 {
					r.InDelta(stepCount/2, <-leadCount, stepCount/2-3, "runs that ended before the receiver began")
				}
				for step := range stepCount {
					x.Host()[0] = float32(step * (1 - r.Rank()))
					timer := time.AfterFunc(100*time.Millisecond, func() {
						select {
						case leadCount <- step:
						default:
						}
					})
					r.do(p.Op())
					timer.Stop()
					r.Equal(float32(step), x.Host()[0])
				}
			})
		})
	}
}

func TestDifferentPreparedCollectivesAreMismatch(t *testing.T) {
	for _, other := range []string{"prepared", "plain"} {
		t.Run(other, func(t *testing.T) {
			forEachVariant(t, func(r *simRank, verb conformance.Verb, memory conformance.Memory, n int) {
				x, y, z := r.allocate(memory, n, 1), r.allocate(memory, n, 0), r.allocate(memory, n, 0)
				ops := []comm.Op{comm.AllReduce(y, x, reduceops.Sum), comm.AllReduce(z, x, reduceops.Sum)}
				ops[0] = r.prepareOps(ops[0]).Op()
				if other == "prepared" {
					ops[1] = r.prepareOps(ops[1]).Op()
				}
				r.do(ops...)
				r.holds(z, 2)
				r.ErrorIs(verb.Run(r.ctx, r.Comm, ops[r.Rank()]), comm.ErrMismatch)
			})
		})
	}
}

func TestPrepareComparesTheCalls(t *testing.T) {
	x := func(n int) deviceFloats { return zeroed[float32](n) }
	for expected, ops := range map[string][2]comm.Op{
		"Prepare of AllReduce of 3 float32": {comm.AllReduce(x(2), x(2), reduceops.Sum), comm.AllReduce(x(3), x(3), reduceops.Sum)},
		"Recv of 3 float32":                 {comm.Send(x(2), 1, 0), comm.Recv(x(3), 0, 0)},
		"AllGatherV":                        {comm.AllGatherV([]deviceFloats{x(1), x(2)}, x(1)), comm.AllGatherV([]deviceFloats{x(1), x(3)}, x(3))},
	} {
		for _, err := range outcomes(t, 2, func(ctx context.Context, c *comm.Comm) error {
			_, err := c.Prepare(ctx, ops[c.Rank()])
			return err
		}) {
			require.ErrorIs(t, err, comm.ErrMismatch)
			require.ErrorContains(t, err, expected)
		}
	}
}

func TestPreparedMessagesMatchOnlyEachOther(t *testing.T) {
	simJob{ranks: 2}.run(t, func(r *simRank) {
		for _, n := range []int{0, 1, 50_000} {
			first, second, plain := mappable[float32](t, n), mappable[float32](t, n), mappable[float32](t, n)
			if r.Rank() == 0 {
				r.set(first, 1)
				r.set(second, 2)
				r.set(plain, 3)
				p, q := r.prepareOps(comm.Send(first, 1, 0)), r.prepareOps(comm.Send(second, 1, 0))
				r.do(q.Op(), comm.Send(plain, 1, 0), p.Op())
				continue
			}
			request := r.Start(r.ctx, comm.Recv(plain, 0, 0))
			r.do(r.prepareOps(comm.Recv(first, 0, 0), comm.Recv(second, 0, 0)).Op())
			r.NoError(request.Wait())
			r.holds(first, 1)
			r.holds(second, 2)
			r.holds(plain, 3)
		}
	})
}

func TestEmptyPreparedRunsWithEveryVerb(t *testing.T) {
	simJob{ranks: 2}.run(t, func(r *simRank) {
		p := r.prepareOps()
		for _, verb := range everyDeviceVerb {
			r.NoError(verb.Run(r.ctx, r.Comm, p.Op()))
		}
		r.NoError(p.Close())
		r.ErrorContains(r.Do(r.ctx, p.Op()), "has been closed")
	})
}

func TestMisuseOfPreparedNamesTheCause(t *testing.T) {
	x := zeroed[int](1)
	prepare := func(op comm.Op) func(context.Context, *comm.Comm, *comm.Prepared) error {
		return func(ctx context.Context, c *comm.Comm, _ *comm.Prepared) error {
			_, err := c.Prepare(ctx, op)
			return err
		}
	}
	for expected, misuse := range map[string]func(context.Context, *comm.Comm, *comm.Prepared) error{
		"AnySource cannot be prepared": prepare(comm.Recv(x, comm.AnySource, 0)),
		"RecvUpTo cannot be prepared":  prepare(comm.RecvUpTo(x, 0, 0, nil)),
		"prepared already":             func(ctx context.Context, c *comm.Comm, p *comm.Prepared) error { return prepare(p.Op())(ctx, c, p) },
		"Prepared is nil": func(ctx context.Context, c *comm.Comm, _ *comm.Prepared) error {
			return c.Do(ctx, (*comm.Prepared)(nil).Op())
		},
		"has been closed": func(ctx context.Context, c *comm.Comm, p *comm.Prepared) error {
			return errors.Join(p.Close(), c.Do(ctx, p.Op()))
		},
		"run on lane 3": func(ctx context.Context, c *comm.Comm, p *comm.Prepared) error { return c.Lane(3).Do(ctx, p.Op()) },
		"has not ended": func(ctx context.Context, c *comm.Comm, p *comm.Prepared) error { return c.Do(ctx, p.Op(), p.Op()) },
		"overlaps": func(ctx context.Context, c *comm.Comm, p *comm.Prepared) error {
			return c.Do(ctx, p.Op(), comm.Recv(x, 0, 0))
		},
		"another communicator": func(ctx context.Context, c *comm.Comm, p *comm.Prepared) error {
			split, err := c.Split(ctx, 0, 0)
			return errors.Join(err, split.Do(ctx, p.Op()))
		},
	} {
		require.ErrorContains(t, outcomes(t, 1, func(ctx context.Context, c *comm.Comm) error {
			p, err := c.Prepare(ctx, comm.AllReduce(x, x, reduceops.Sum))
			require.NoError(t, err)
			return misuse(ctx, c, p)
		})[0], expected)
	}
}

func TestPreparedHoldsItsBuffersUntilClose(t *testing.T) {
	onEachDeviceRoute(t, func(t *testing.T, _, aware string) {
		simJob{ranks: 2, aware: aware}.run(t, func(r *simRank) {
			src, dst := r.filled(1000, 1), r.filled(1000, 0)
			p := r.prepareOps(comm.AllReduce(dst, src, reduceops.Sum))
			r.NoError(src.Free())
			request := r.Start(r.ctx, p.Op())
			r.NoError(errors.Join(p.Close(), p.Close(), request.Wait()))
			r.holds(dst, 2)
			r.soon(func() bool { return r.Counters().DeviceBytes == 4000 }, "src is released")
		})
	})
}

// Rank 0 enqueues a second run, which fails before rank 1 has read the result of the first.
func TestPeersFailedRunInvalidatesPreparedResult(t *testing.T) {
	simJob{ranks: 2}.run(t, func(r *simRank) {
		barrier, x := r.newHostBarrier(), r.filled(1000, 1)
		p := r.prepareOps(comm.AllReduce(x, x, reduceops.Sum))
		r.do(p.Op())
		if barrier(); r.Rank() == 0 {
			r.ErrorIs(r.runWithTimeout(conformance.Enqueue, p.Op()), context.DeadlineExceeded)
			r.NoError(r.stream.Sync())
		}
		if barrier(); r.Rank() == 1 {
			r.ErrorIs(buffer.Copy(zeroed[float32](1000), x), context.DeadlineExceeded)
			r.ErrorIs(r.Flush(r.ctx), context.DeadlineExceeded)
			r.NoError(r.stream.Sync())
		}
	})
}

func TestPreparedRunAllocatesNothing(t *testing.T) {
	if testenv.Racing {
		t.Skip("the race detector empties pools")
	}
	for _, memory := range everyMemory {
		simJob{ranks: 2, config: sim.Config{MaxDelay: sim.NoDelay}}.run(t, func(r *simRank) {
			const runCount = 200
			op := r.prepareOps(r.newSolverStep(memory, 100).ops[:3]...).Op()
			var failure error
			run := func() { failure = errors.Join(failure, conformance.Enqueue.Run(r.ctx, r.Comm, op)) }
			for range runCount + r.Rank()*(runCount+1) {
				run()
			}
			if r.Rank() == 0 { // which counts for the whole process
				r.Zero(testing.AllocsPerRun(runCount, run), memory)
			}
			r.NoError(failure)
			r.barrier()
		})
	}
}
