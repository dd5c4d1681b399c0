package comm_test

import (
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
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

func (r *simRank) prepare(k conformance.Case) *conformance.Trial {
	if k.Memory == nil {
		k.Memory = []conformance.Memory{conformance.Device}
	}
	trial, err := k.Prepare(r.ctx, r.Comm)
	r.NoError(err)
	return trial
}

// try runs and verifies a case, and returns what the device did for the operation itself.
func (r *simRank) try(k conformance.Case) sim.Counters {
	trial := r.prepare(k)
	n := r.counted(func() { r.NoError(trial.Run(r.ctx), "%v", k) })
	r.NoError(trial.Verify(), "%v", k)
	r.NoError(trial.Free())
	return n
}

func TestOnlyStagedOperationsTouchTheHost(t *testing.T) {
	for _, aware := range []string{comm.AwareAuto, comm.AwareNoReduceOps, comm.AwareNo} {
		t.Run(aware, func(t *testing.T) {
			simJob{ranks: 3, aware: aware}.run(t, func(r *simRank) {
				for _, operation := range conformance.Operations {
					if operation == "Barrier" || operation == "Pull" || operation == "Push" {
						continue
					}
					for _, verb := range everyDeviceVerb {
						n := r.try(conformance.Case{Operation: operation, Verb: verb, Count: 1000, Root: 1, Even: true})
						if aware == comm.AwareAuto || aware == comm.AwareNoReduceOps && !conformance.Reduces(operation) {
							r.Zero(n.HostToDevice+n.DeviceToHost, "%s by %v", operation, verb)
							continue
						}
						r.Zero(n.Launches+n.DeviceToDevice, "%s by %v", operation, verb)
						r.GreaterOrEqual(n.DeviceToPinned+n.PinnedToDevice, 4000, "%s by %v", operation, verb)
						r.Equal(n.HostToDevice+n.DeviceToHost, n.DeviceToPinned+n.PinnedToDevice, "%s by %v used pageable memory", operation, verb)
					}
				}
			})
		})
	}
}

func TestEachGPUReducesItsSliceInOneLaunch(t *testing.T) {
	const ranks, count = 4, 4096
	for _, gpus := range []int{4, 2, 1} {
		t.Run(fmt.Sprint(gpus, " GPUs"), func(t *testing.T) {
			simJob{ranks: ranks, config: sim.Config{GPUs: gpus}}.run(t, func(r *simRank) {
				for _, verb := range everyDeviceVerb {
					n := r.try(conformance.Case{Operation: "AllReduce", Verb: verb, Count: count})
					launches, written := 0, 0
					if r.Rank() < gpus {
						launches, written = 1, ranks*4*count/gpus
					}
					r.Equal([]int{launches, written, 0}, []int{n.Launches, n.DeviceToDevice, n.Copies}, "rank %d by %v", r.Rank(), verb)
				}
			})
		})
	}
}

func TestATileCostsNoCallPerRow(t *testing.T) {
	onEachDeviceRoute(t, func(t *testing.T, _, aware string) {
		simJob{ranks: 2, aware: aware}.run(t, func(r *simRank) {
			// A tile that is sent, received or reduced is one copy or kernel. Other operations have a tile per rank.
			tiles := map[string]int{"Broadcast": 1, "AllReduce": 2, "SendRecv": 2, "AllGather": 3, "AllToAll": 4}
			for _, operation := range slices.Sorted(maps.Keys(tiles)) {
				for _, verb := range everyDeviceVerb {
					n := r.try(conformance.Case{Operation: operation, Type: "float64", Verb: verb, Count: 64 * 64, Strided: true, Width: 64})
					r.LessOrEqual(n.Copies+n.Launches, tiles[operation], "%s by %v", operation, verb)
				}
			}
		})
	})
}

func TestRanksThatSeeDifferentThingsTakeOneRoute(t *testing.T) {
	log := newDeviceLog(t)
	sumsRightly := func(r *simRank, x deviceFloats) {
		for i, verb := range everyDeviceVerb {
			r.NoError(verb.Run(r.ctx, r.Comm, comm.AllReduce(x, x, reduceops.Sum)))
			r.holds(x, float32(int(2)<<i))
		}
		r.Equal(3, r.calls("AllReduce", "staged"))
	}
	t.Run("host and device memory", func(t *testing.T) {
		simJob{ranks: 2}.run(t, func(r *simRank) {
			x := r.filled(5000, 1)
			if r.Rank() == 0 {
				x = buffer.Of(r.read(x))
			}
			sumsRightly(r, x)
		})
	})
	t.Run("pinning fails on one", func(t *testing.T) {
		simJob{ranks: 2, aware: comm.AwareNo}.run(t, func(r *simRank) {
			if r.Rank() == 1 {
				r.Controls.Fail(sim.Fault{Call: sim.CallRegister, Always: true})
			}
			sumsRightly(r, r.filled(1<<20, 1))
			r.Equal(r.Rank() == 0, r.Counters().DeviceToPinned > 0)
			r.Equal(r.Rank() == 0, r.Stats().PinnedPeak > 0)
		})
		require.Equal(t, 1, log.count("pinning memory was refused"))
	})
	t.Run("one hides the other's GPU", func(t *testing.T) {
		simJob{ranks: 2}.run(t, func(r *simRank) {
			if r.Rank() == 1 {
				r.Hide(0)
			}
			sumsRightly(r, r.filled(5000, 1))
			r.LessOrEqual(r.Count(sim.CallImport), 2, "a handle that will not open is not tried on every call")
		})
		require.Equal(t, 1, log.count("could not be mapped"))
	})
	t.Run("one has memory from a pool", func(t *testing.T) {
		simJob{ranks: 2}.run(t, func(r *simRank) {
			x := r.filled(1<<18, 1)
			if r.Rank() == 0 {
				x = r.unexportable(1<<18, 1)
			}
			sumsRightly(r, x)
		})
	})
}

func (r *simRank) unexportable(n int, value float32) deviceFloats {
	ptr, err := r.AllocUnexportable(4 * n)
	r.NoError(err)
	b, err := buffer.Wrap[float32](r.stream, ptr, n, nil)
	r.NoError(err)
	r.fill(b, value)
	return b
}

func TestOperationsFollowTheKernelThatFillsTheirBuffer(t *testing.T) {
	onEachDeviceRoute(t, func(t *testing.T, _, aware string) {
		simJob{ranks: 2, aware: aware}.run(t, func(r *simRank) {
			src, dst := r.filled(100, 0), r.filled(100, 0)
			r.do(comm.AllReduce(dst, src, reduceops.Sum)) // so that no first use waits for the device
			other := r.newStream()
			for i, verb := range append(everyDeviceVerb, everyDeviceVerb...) {
				// On one rank, the kernel is late on the stream of src, or dst is still in use on another.
				late := []deviceFloats{src, dst.On(other)}[i%2]
				if r.Rank() == i/3 {
					r.Delay(late.Stream(), 20*time.Millisecond)
				}
				r.fill(src, float32(7+i))
				r.fill(dst.On(other), -1)
				r.NoError(verb.Run(r.ctx, r.Comm, comm.AllReduce(dst.On(other), src, reduceops.Sum)))
				r.holds(dst.On(other), float32(14+2*i))
			}
		})
	})
}

func TestTheResultHasLandedWhenDoReturns(t *testing.T) {
	onEachDeviceRoute(t, func(t *testing.T, _, aware string) {
		simJob{ranks: 2, aware: aware, config: sim.Config{MaxDelay: 200 * time.Microsecond}}.run(t, func(r *simRank) {
			const n = 1 << 20
			x, other := r.filled(n, 0), r.newStream()
			for round := range min(scaled(34), 1000) {
				r.fill(x, float32(round))
				r.do(comm.AllReduce(x, x, reduceops.Sum))
				r.holds(x.Slice(n-16, n).On(other), float32(2*round))
				r.holds(x.Slice(0, 16).On(other), float32(2*round))
			}
		})
	})
}

func TestReduceScatterInPlaceOnTheDevice(t *testing.T) {
	onEachDeviceRoute(t, func(t *testing.T, route, aware string) {
		simJob{ranks: 2, aware: aware}.run(t, func(r *simRank) {
			x := r.filled(8, 0)
			own := x.Slice(4*r.Rank(), 4*r.Rank()+4)
			for _, verb := range everyDeviceVerb {
				r.NoError(buffer.Copy(x, buffer.Of([]float32{1, 2, 3, 4, 5, 6, 7, 8})))
				r.NoError(verb.Run(r.ctx, r.Comm, comm.ReduceScatter(own, x, reduceops.Sum)))
				r.Equal([][]float32{{2, 4, 6, 8}, {10, 12, 14, 16}}[r.Rank()], r.read(own))
			}
			r.Equal(3, r.calls("ReduceScatter", route))
		})
	})
}

func TestPinnedMemoryStaysUnderTheLimit(t *testing.T) {
	bytes, limit := 8<<20, 512<<10
	if testenv.IsLong() {
		bytes, limit = 1<<30, 64<<20
	}
	simJob{ranks: 2, aware: comm.AwareNo, options: []comm.Option{comm.WithStagingLimit(limit)}}.run(t, func(r *simRank) {
		x := r.filled(bytes/4, 1)
		r.do(comm.AllReduce(x, x, reduceops.Sum))
		r.enqueue(comm.AllReduce(x, x, reduceops.Sum))
		r.flush()
		r.Equal(2*bytes, r.Counters().DeviceToPinned)

		// More lanes than the pool has room for, started in opposite orders.
		const lanes = 16
		var requests []*comm.Request
		for i := range lanes {
			lane := []int{i, lanes - 1 - i}[r.Rank()]
			part := x.Slice(lane*x.Len()/lanes, (lane+1)*x.Len()/lanes)
			requests = append(requests, r.Lane(lane).Start(r.ctx, comm.AllReduce(part, part, reduceops.Sum)))
		}
		for _, request := range requests {
			r.NoError(request.Wait())
		}
		r.holds(x, 8)
		r.LessOrEqual(r.Counters().PeakPinnedBytes, limit)
		r.Equal(r.Counters().PeakPinnedBytes, r.Stats().PinnedPeak)
	})
}

// The user's operator runs between a window's download and its upload, so it sees what is under way.
func TestStagingOverlapsCopiesWithCommunication(t *testing.T) {
	var overlapped atomic.Int32
	simJob{ranks: 2}.run(t, func(r *simRank) {
		const bytes = 8 << 20
		x := r.filled(bytes/4, 1)
		r.ResetCounters()
		r.do(comm.AllReduce(x, x, reduceops.Func(func(acc, next []float32) {
			if n := r.Counters(); n.PinnedToDevice > 0 && n.DeviceToPinned < bytes {
				overlapped.Add(1)
				r.GreaterOrEqual(n.DeviceToPinned-n.PinnedToDevice, 3*bytes/8, "the next two windows are on their way")
			}
			for i := range acc {
				acc[i] += next[i]
			}
		})))
		r.holds(x, 2)
	})
	require.Positive(t, overlapped.Load())
}

func TestALaneNeverWaitsForAnothersStream(t *testing.T) {
	onEachDeviceRoute(t, func(t *testing.T, _, aware string) {
		simJob{ranks: 2, aware: aware}.run(t, func(r *simRank) {
			slow, quick := r.filled(100, 1), r.filled(100, 1).On(r.newStream())
			r.NoError(r.stream.Sync())
			r.do(comm.AllReduce(quick, quick, reduceops.Sum), comm.AllReduce(slow, slow, reduceops.Sum))
			release := r.Hold(r.stream)
			defer release()
			request := r.Lane(1).Start(r.ctx, comm.AllReduce(slow, slow, reduceops.Sum))
			r.NoError(r.Lane(2).Do(r.ctx, comm.AllReduce(quick, quick, reduceops.Sum)))
			r.holds(quick, 4)
			release()
			r.NoError(request.Wait())
			r.holds(slow, 4)
		})
	})
}
