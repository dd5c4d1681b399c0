package comm_test

import (
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/reduceops"
)

func TestAnAddressThatIsUsedAgainIsMappedAgain(t *testing.T) {
	simJob{ranks: 2}.run(t, func(r *simRank) {
		const n = 1 << 20
		const roundCount = 12
		dst, addresses := r.filled(n, 0), map[uintptr]bool{}
		for i := range roundCount {
			verb := everyDeviceVerb[i%len(everyDeviceVerb)]
			ptr, err := r.device.Driver().Alloc(4 * n)
			r.NoError(err)
			addresses[ptr] = true
			src, err := buffer.Wrap[float32](r.stream, ptr, n, nil)
			r.NoError(err)
			r.fill(src, float32(i+1))
			r.NoError(verb.Run(r.ctx, r.Comm, r.ring(dst, src)...))
			r.holds(dst, float32(i+1))
			r.NoError(src.FreeAndWait(r.ctx))
			r.NoError(r.device.Driver().Free(ptr))
		}
		r.Less(len(addresses), roundCount, "no address was used again")
		r.Equal(roundCount, r.calls("Send", "direct"))
	})
}

func TestMappingsAreKeptUntilTheirMemoryIsFreed(t *testing.T) {
	simJob{ranks: 2, config: sim.Config{MemoryBytes: 16 << 20}}.run(t, func(r *simRank) {
		x := r.filled(1000, 1)
		for range 5 {
			r.do(comm.AllReduce(x, x, reduceops.Sum))
		}
		r.Equal([]int{1, 1}, []int{r.Count(sim.CallExport), r.Count(sim.CallImport)})
		r.NoError(x.Free())

		// All these would not fit on the GPU together.
		for round := range min(scaled(150), 1000) {
			n := 1 + round*7919%(1<<17)
			src, dst := r.filled(n, float32(round)), r.filled(n, -1)
			r.do(r.ring(dst, src)...)
			r.holds(dst.Slice(n-1, n), float32(round))
			r.NoError(src.Free())
			r.NoError(dst.Free())
		}
		r.soon(func() bool {
			free, total, err := r.device.Driver().Memory()
			return err == nil && free == total && r.Counters().Imports == 0
		}, "all memory comes back with no further call")
		r.barrier()
	})
}

func TestAllocWaitsForPeersToUnmapWhatWasFreed(t *testing.T) {
	simJob{ranks: 2, config: sim.Config{MemoryBytes: 1 << 20}}.run(t, func(r *simRank) {
		for range 3 {
			x := r.filled(200_000, 1)
			r.do(comm.AllReduce(x, x, reduceops.Sum))
			r.NoError(x.Free())
		}
	})
}

// Closing a mapping waits for the device, which must not hold up operations on other buffers.
func TestClosingAMappingHoldsUpNoOperation(t *testing.T) {
	simJob{ranks: 2}.run(t, func(r *simRank) {
		kept, freed := r.filled(100, 1), r.filled(100, 1)
		r.do(comm.AllReduce(kept, kept, reduceops.Sum), comm.AllReduce(freed, freed, reduceops.Sum))
		if r.Rank() == 0 {
			defer r.Hold(r.newStream())()
		}
		r.barrier()
		if r.Rank() == 1 {
			r.NoError(freed.Free())
		} else {
			r.soon(func() bool { return r.Count(sim.CallUnimport) == 1 }, "the mapping is being closed")
		}
		r.do(comm.AllReduce(kept, kept, reduceops.Sum))
		r.holds(kept, 4)
	})
}

func TestFailedUnimportIsNotRetried(t *testing.T) {
	log := newDeviceLog(t)
	simJob{ranks: 2}.run(t, func(r *simRank) {
		r.Controls.Fail(sim.Fault{Call: sim.CallUnimport})
		for range 3 {
			x := r.filled(1000, 1)
			r.do(comm.AllReduce(x, x, reduceops.Sum))
			r.holds(x, 2)
			r.NoError(x.FreeAndWait(r.ctx))
		}
		r.barrier()
		r.Equal([]int{3, 3}, []int{r.Count(sim.CallUnimport), r.calls("AllReduce", "direct")})
	})
	require.Equal(t, 2, log.count("closing the mapping"))
}

func TestTransientMappingErrorStagesOnlyOneCall(t *testing.T) {
	newDeviceLog(t)
	for _, call := range []sim.Call{sim.CallExport, sim.CallImport} {
		for _, verb := range everyDeviceVerb {
			simJob{ranks: 2}.run(t, func(r *simRank) {
				x := r.filled(1000, 1)
				if r.Rank() == 1 {
					r.Controls.Fail(sim.Fault{Call: call})
				}
				for range 3 {
					r.NoError(verb.Run(r.ctx, r.Comm, comm.AllReduce(x, x, reduceops.Sum)))
				}
				r.holds(x, 8)
				r.Equal([]int{1, 2}, []int{r.calls("AllReduce", "staged"), r.calls("AllReduce", "direct")})
			})
		}
	}
}

func TestFailingImportIsRetriedWithBackoff(t *testing.T) {
	newDeviceLog(t)
	simJob{ranks: 2}.run(t, func(r *simRank) {
		x := r.filled(1000, 0)
		r.Controls.Fail(sim.Fault{Call: sim.CallImport, Always: true})
		for call := range 32 {
			if call == 20 {
				r.Equal(5, r.Count(sim.CallImport), "calls 1, 2, 4, 8 and 16")
				r.ClearFaults()
			}
			r.do(comm.AllReduce(x, x, reduceops.Sum))
		}
		r.Equal([]int{31, 1}, []int{r.calls("AllReduce", "staged"), r.calls("AllReduce", "direct")})
	})
}

func TestMemoryThatCannotBeExportedIsSentThroughTheHost(t *testing.T) {
	simJob{ranks: 2}.run(t, func(r *simRank) {
		const n = 1 << 18
		src, dst := r.unexportable(n, float32(r.Rank())), r.filled(n, -1)
		r.True(r.Explain(comm.Send(src, 0, 0)).Staged)
		r.do(r.ring(dst, src)...)
		r.holds(dst, float32(1-r.Rank()))
		r.Equal([]int{1, 1}, []int{r.calls("Send", "staged"), r.calls("Recv", "staged")})
	})
}

func TestManyGoroutinesShareOneDevice(t *testing.T) {
	onEachDeviceRoute(t, func(t *testing.T, _, aware string) {
		simJob{ranks: 2, aware: aware}.run(t, func(r *simRank) {
			var lanes sync.WaitGroup
			for lane := range 32 {
				lanes.Go(func() {
					s := r.newStream()
					x, err := buffer.Alloc[float32](s, 100+lane)
					r.NoError(err)
					for round := range 3 {
						r.fill(x, float32(lane+round))
						runtime.Gosched()
						r.NoError(r.Lane(lane).Do(r.ctx, comm.AllReduce(x, x, reduceops.Sum)))
						r.holds(x, float32(2*(lane+round)))
					}
					r.NoError(x.Free())
				})
			}
			lanes.Wait()
		})
	})
}
