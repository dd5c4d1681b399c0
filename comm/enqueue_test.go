package comm_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/reduceops"
	"github.com/gpucomm/gpucomm/staging"
)

func onEachRouteAndQueueing(t *testing.T, ranks int, f func(r *simRank)) {
	onEachDeviceRoute(t, func(t *testing.T, _, aware string) {
		for _, one := range []bool{false, true} {
			t.Run(fmt.Sprint("one queue ", one), func(t *testing.T) {
				simJob{ranks: ranks, aware: aware, config: sim.Config{OneQueue: one}}.run(t, f)
			})
		}
	})
}

// The streams are held throughout, so any wait of the host for its GPU would never end.
func TestEnqueueDoesNotWaitForTheGPU(t *testing.T) {
	const ranks, rounds = 3, 10
	onEachRouteAndQueueing(t, ranks, func(r *simRank) {
		x, y, side := r.filled(3000, 1), r.filled(3000, 0), r.newStream()
		step := func() {
			r.apply(x, func(v float32) float32 { return v + float32(r.Rank()) })
			r.enqueue(comm.AllReduce(x, x, reduceops.Sum))
			r.apply(x, func(v float32) float32 { return v / ranks })
			r.enqueue(r.ring(y.On(side), x)...)
		}
		step() // which loads kernels and pins memory
		r.flush()
		release, releaseSide := r.Hold(r.stream), r.Hold(side)
		defer release()
		defer releaseSide()
		n := r.counted(func() {
			for range rounds {
				step()
			}
		})
		r.Zero(n.Syncs)
		r.barrier()
		release()
		releaseSide()
		r.holds(y.On(side), 2+rounds) // with no Flush: the stream orders the copy
		r.holds(x, 2+rounds)
		r.flush()
	})
}

// Rank 0's receive is overdue on an idle stream while it waits for rank 1, and its sender's stream is held.
func TestOverdueMessageDoesNotWaitForThePeersGPU(t *testing.T) {
	simJob{ranks: 3}.run(t, func(r *simRank) {
		src, dst := r.filled(3000, float32(r.Rank())), r.filled(3000, -1).On(r.newStream())
		r.enqueue(r.ring(dst, src)...)
		r.flush()
		release := r.Hold(r.stream)
		defer release()
		if r.Rank() == 1 {
			time.Sleep(50 * time.Millisecond)
		}
		r.enqueue(r.ring(dst, src)...)
		r.barrier()
		release()
		r.holds(dst, float32((r.Rank()+2)%3))
		r.flush()
	})
}

func TestAnEnqueuedReductionMakesAsManyDriverCallsOnAnyNumberOfRanks(t *testing.T) {
	for _, ranks := range []int{2, 8} {
		simJob{ranks: ranks}.run(t, func(r *simRank) {
			x := r.filled(1000, 1)
			r.enqueue(comm.AllReduce(x, x, reduceops.Sum))
			r.counted(func() { r.enqueue(comm.AllReduce(x, x, reduceops.Sum)) })
			r.Equal([]int{2, 3, 2, 1}, []int{r.Count(sim.CallRecord), r.Count(sim.CallWriteWord), r.Count(sim.CallWaitWord), r.Count(sim.CallCombine)})
			r.holds(x, float32(ranks*ranks))
		})
	}
}

func TestEveryOperationCanBeLeftToTheStream(t *testing.T) {
	onEachRouteAndQueueing(t, 3, func(r *simRank) {
		for i, operation := range conformance.Operations {
			if operation == "Barrier" {
				continue
			}
			trial := r.prepare(conformance.Case{Operation: operation, Verb: conformance.Enqueue, Count: 500, Even: true, Strided: i%2 == 0})
			r.NoError(trial.Run(r.ctx))
			r.NoError(trial.Reset())
			release := r.Hold(trial.Input().Stream())
			r.enqueue(trial.Ops(0)...)
			r.barrier()
			release()
			r.flush()
			r.NoError(trial.Verify(), operation)
			r.NoError(trial.Free())
		}
	})
}

func TestEnqueueRunsAheadOfAFullQueueAndAnEmptyPool(t *testing.T) {
	onEachDeviceRoute(t, func(t *testing.T, _, aware string) {
		job := simJob{ranks: 3, aware: aware, config: sim.Config{OneQueue: true, QueueDepth: 4}}
		job.options = []comm.Option{comm.WithStagingLimit(staging.MinLimit)}
		job.run(t, func(r *simRank) {
			x, y := r.filled(50_000, 0), r.filled(50_000, 0)
			for round := range 12 {
				r.Delay(r.stream, time.Duration((round+r.Rank())%3)*time.Millisecond)
				r.apply(x, func(v float32) float32 { return v + float32(r.Rank()) })
				r.enqueue(comm.AllReduce(y, x, reduceops.Max))
				r.enqueue(r.ring(x, y)...)
			}
			r.holds(x, 24)
			r.flush()
		})
	})
}

// Rank 1 needs the first message before it makes the call that the second one waits for.
func TestRanksMayGroupEnqueuedMessagesDifferently(t *testing.T) {
	onEachRouteAndQueueing(t, 2, func(r *simRank) {
		there, back := r.filled(5000, float32(7-7*r.Rank())), r.filled(5000, 0)
		for round := range 2 {
			if r.Rank() == 0 {
				r.Delay(r.stream, time.Duration(round)*30*time.Millisecond)
				r.enqueue(comm.Send(there, 1, 0), comm.Recv(back, 1, 0))
				r.holds(back, 8)
				r.fill(back, 0)
			} else {
				r.enqueue(comm.Recv(there, 0, 0))
				r.flush()
				r.apply(there, func(v float32) float32 { return v + 1 })
				r.enqueue(comm.Send(there, 0, 0))
			}
			r.flush()
		}
	})
}

// All ranks have one order of messages, but each cuts its own into calls, and waits, as it likes.
func TestAnyGroupingOfEnqueuedMessages(t *testing.T) {
	const ranks, messages = 4, 24
	for seed := range uint64(scaled(6)) {
		job := simJob{ranks: ranks, aware: []string{comm.AwareAuto, comm.AwareNo}[seed%2], config: sim.Config{Seed: seed, GPUs: 3, OneQueue: seed%3 > 0}}
		job.options = []comm.Option{comm.WithStagingLimit(staging.MinLimit)}
		job.run(t, func(r *simRank) {
			common, own := rand.New(rand.NewPCG(seed, ranks)), rand.New(rand.NewPCG(seed, uint64(r.Rank())))
			streams, received := []*device.Stream{r.stream, r.newStream()}, map[int]deviceFloats{}
			defer streams[1].Close()
			var call []comm.Op
			for i := range messages {
				from, to, n := common.IntN(ranks), common.IntN(ranks), 1<<common.IntN(15)
				buffer := func(value float32) deviceFloats {
					b, s := r.filled(n, value), streams[own.IntN(2)]
					r.NoError(s.WaitFor(r.stream))
					return b.On(s)
				}
				if from == r.Rank() {
					call = append(call, comm.Send(buffer(float32(i)), to, i))
				}
				if to == r.Rank() {
					received[i] = buffer(-1)
					call = append(call, comm.Recv(received[i], from, i))
				}
				switch choice := own.IntN(12); {
				case choice == 0:
					r.do(call...)
				case choice < 4 || i == messages-1:
					if r.enqueue(call...); choice == 1 {
						r.flush()
					}
				default:
					continue
				}
				call = nil
			}
			for i, b := range received {
				r.holds(b, float32(i))
			}
			r.flush()
		})
	}
}

func TestEnqueueWhereOneRankHasNothingInAnOperation(t *testing.T) {
	onEachRouteAndQueueing(t, 2, func(r *simRank) {
		x, all, own := r.filled(10, 1), r.filled(10, 0), r.filled(10-10*r.Rank(), 5)
		r.enqueue(comm.AllReduce(x, x, reduceops.Sum), comm.GatherV([]deviceFloats{all, {}}, own, 0))
		r.holds(x, 2)
		r.holds(all, float32(5-5*r.Rank()))
		r.flush()
	})
}

func TestEnqueueOnRanksThatShareAContext(t *testing.T) {
	onEachDeviceRoute(t, func(t *testing.T, _, aware string) {
		shared, err := sim.New(sim.Config{OneQueue: true}).Open(0)
		require.NoError(t, err)
		defer shared.Close()
		onRanks(t, 3, func(ctx context.Context, c *comm.Comm) error {
			r := newSimRank(t, ctx, c)
			x, y := r.filled(1000, 1), r.filled(1000, 0)
			for range 3 {
				r.enqueue(comm.AllReduce(y, x, reduceops.Sum))
				r.enqueue(r.ring(x, y)...)
			}
			r.holds(x, 27)
			return c.Flush(ctx)
		}, comm.WithDevice(shared), comm.WithGPUAware(aware))
	})
}

func TestAllocatingAndFreeingBesideEnqueuedOperations(t *testing.T) {
	onEachRouteAndQueueing(t, 2, func(r *simRank) {
		total := r.filled(1000, 0)
		for round := range 8 {
			r.Delay(r.stream, time.Duration((round+r.Rank())%2)*time.Millisecond)
			x := r.filled(1000, float32(round))
			r.enqueue(comm.AllReduce(total, x, reduceops.Sum))
			r.NoError(x.Free()) // while it is in use
			r.NoError(r.filled(10, 0).Free())
			if round%4 == 0 {
				runtime.GC()
			}
		}
		r.holds(total, 14)
		r.flush()
		r.soon(func() bool { return r.Counters().DeviceBytes == 4000 }, "each buffer is released after its operation")
	})
}

// Rank 1's stream never reaches the operations, so only a deadline can free rank 0's.
func TestDeadlineFreesStalledStreams(t *testing.T) {
	for _, governed := range []string{"the operation", "a later operation", "Flush"} {
		t.Run(governed, func(t *testing.T) {
			onEachRouteAndQueueing(t, 2, func(r *simRank) {
				other, err := r.Split(r.ctx, 0, 0)
				r.NoError(err)
				x := r.filled(1000, 1)
				r.enqueue(comm.AllReduce(x, x, reduceops.Sum))
				r.flush()
				ending, cancel := context.WithTimeout(r.ctx, 300*time.Millisecond)
				defer cancel()
				contexts := map[string]context.Context{"the operation": r.ctx, "a later operation": r.ctx, "Flush": r.ctx}
				if r.Rank() == 0 {
					contexts[governed] = ending
				} else {
					defer r.Hold(r.stream)()
				}
				defer func() { r.NoError(other.Do(r.ctx, comm.Barrier())) }()
				if errors.Join(
					r.Enqueue(contexts["the operation"], comm.AllReduce(x, x, reduceops.Sum)),
					r.Enqueue(contexts["a later operation"], comm.Broadcast(x, 1)),
				) != nil { // on a loaded machine the deadline may pass before the peer has called
					r.ErrorIs(r.Do(r.ctx, comm.Barrier()), context.DeadlineExceeded)
					_ = r.Flush(r.ctx) // which fails only if an Enqueue succeeded
					return
				}
				if r.Rank() == 0 && governed != "Flush" {
					r.ErrorIs(r.stream.Sync(), context.DeadlineExceeded)
				}
				r.ErrorIs(r.Flush(contexts["Flush"]), context.DeadlineExceeded)
				if r.Rank() == 0 {
					r.NoError(r.stream.Sync())
				}
			})
		})
	}
}

func TestAFailureFreesStreamsBehindAnotherCommunicatorsOperation(t *testing.T) {
	onEachDeviceRoute(t, func(t *testing.T, _, aware string) {
		simJob{ranks: 2, aware: aware}.run(t, func(r *simRank) {
			other, err := r.Split(r.ctx, 0, 0)
			r.NoError(err)
			slow, doomed := r.filled(100, 1), r.filled(100, 1)
			r.enqueue(comm.AllReduce(slow, slow, reduceops.Sum), comm.AllReduce(doomed, doomed, reduceops.Sum))
			r.flush()
			release := r.Hold(r.stream)
			defer release()
			if r.Rank() == 0 {
				doomed = doomed.On(r.newStream())
			}
			r.enqueue(comm.AllReduce(slow, slow, reduceops.Sum))
			r.NoError(other.Enqueue(r.ctx, comm.AllReduce(doomed, doomed, reduceops.Sum)))
			r.barrier()
			cause := errors.New("enough")
			other.Abort(cause)
			if r.ErrorIs(other.Flush(r.ctx), cause); r.Rank() == 0 {
				r.NoError(doomed.Stream().Sync())
			}
			r.barrier()
			release()
			r.flush()
			r.holds(slow, 4)
		})
	})
}

// Rank 1 has closed, but its kernel has yet to run, and will write to rank 0's buffer.
func TestMemoryOutlivesAPeersLateKernel(t *testing.T) {
	released, closed := make(chan struct{}), make(chan struct{})
	simJob{ranks: 2}.run(t, func(r *simRank) {
		x := r.filled(1000, 1)
		r.enqueue(comm.AllReduce(x, x, reduceops.Sum))
		r.flush()
		if r.Rank() == 1 {
			defer r.Hold(r.stream)()
		}
		if err := r.Enqueue(r.ctx, comm.AllReduce(x, x, reduceops.Sum)); r.Rank() == 1 {
			r.NoError(err)
			r.Abort(nil)
		}
		r.ErrorIs(errors.Join(r.Flush(r.ctx), r.Do(r.ctx, comm.Barrier())), comm.ErrBroken)
		r.NoError(errors.Join(x.Free(), r.Close()))
		if r.Rank() == 1 {
			close(closed)
			<-released
			return
		}
		defer close(released)
		<-closed
		r.Never(func() bool { return r.Counters().DeviceBytes == 0 }, 60*time.Millisecond, time.Millisecond)
	})
}

func TestDeviceOperationsAllocateNothing(t *testing.T) {
	if testenv.Racing {
		t.Skip("the race detector empties pools")
	}
	onEachDeviceRoute(t, func(t *testing.T, _, aware string) {
		simJob{ranks: 2, aware: aware, config: sim.Config{MaxDelay: sim.NoDelay}}.run(t, func(r *simRank) {
			for _, operation := range []string{"AllReduce", "Broadcast", "AllToAllV", "Scan", "SendRecv"} {
				for _, verb := range []conformance.Verb{conformance.Do, conformance.Enqueue} {
					const runs = 50
					ops := r.prepare(conformance.Case{Operation: operation, Count: 1000, Even: true, Strided: operation == "Scan"}).Ops(0)
					var failure error
					run := func() { failure = cmp.Or(failure, verb.Run(r.ctx, r.Comm, ops...)) }
					for range runs {
						run()
					}
					if r.Rank() == 0 { // which counts for the whole process
						r.Zero(testing.AllocsPerRun(runs, run), "%s by %v", operation, verb)
					} else {
						for range runs + 1 {
							run()
						}
					}
					r.NoError(failure)
					r.barrier()
				}
			}
		})
	})
}
