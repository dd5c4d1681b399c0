package comm_test

import (
	"testing"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/reduceops"
)

func (r *simRank) wrap(ptr uintptr, n int) deviceFloats {
	b, err := buffer.Wrap[float32](r.stream, ptr, n, nil)
	r.NoError(err)
	return b
}

func TestAWrappedBufferWhoseAllocationWasReplacedIsAnError(t *testing.T) {
	const n = 1000
	onEachDeviceRoute(t, func(t *testing.T, route, aware string) {
		for _, verb := range everyDeviceVerb {
			simJob{ranks: 2, aware: aware}.run(t, func(r *simRank) {
				gpu := r.device.Driver()
				ptr, err := gpu.Alloc(4 * n)
				r.NoError(err)
				stale := r.wrap(ptr, n)
				r.do(comm.AllReduce(stale, stale, reduceops.Sum))
				r.NoError(r.wrap(ptr, n).FreeAndWait(r.ctx)) // peers unmap, and stale is not marked as freed
				r.barrier()
				var replacement deviceFloats
				for rank := range 2 { // in turn, as the ranks share an address space
					if r.Rank() == rank {
						r.NoError(gpu.Free(ptr))
						r.ErrorContains(buffer.Copy(zeroed[float32](n), stale), "src: looking up wrapped memory, which its owner may have freed")
						for i := 0; i < 100 && replacement.Ptr() != ptr; i++ {
							replacement = r.filled(n, 2)
						}
					}
					r.barrier()
				}
				r.Equal(ptr, replacement.Ptr())
				r.do(comm.AllReduce(r.wrap(ptr, n), replacement, reduceops.Sum))
				r.holds(replacement, 4)
				r.Equal(2, r.calls("AllReduce", route))

				r.ErrorIs(buffer.Copy(stale, zeroed[float32](n)), buffer.ErrFreed)
				r.barrier()
				split, err := r.Split(r.ctx, r.Rank(), 0)
				r.NoError(err)
				err = verb.Run(r.ctx, split, comm.Broadcast(r.wrap(ptr, 1), 0), comm.Scan(stale.Slice(1, 2), r.filled(1, 0), reduceops.Sum))
				r.ErrorIs(err, buffer.ErrFreed)
				r.ErrorContains(err, "dst: the buffer has been freed: another allocation has replaced the one that was wrapped")
			})
		}
	})
}

func TestACallLooksUpEachWrappedAllocationOnce(t *testing.T) {
	simJob{ranks: 2, aware: comm.AwareNo}.run(t, func(r *simRank) { // no export, so no lookup in the background
		allocated := r.filled(8, 1)
		x, y := r.wrap(allocated.Ptr(), 8), r.wrap(r.filled(8, 1).Ptr(), 8)
		for expected, ops := range [][]comm.Op{
			{comm.AllReduce(allocated, allocated, reduceops.Sum)},
			{comm.AllReduce(x, x, reduceops.Sum)},
			{
				comm.AllToAllV([]deviceFloats{x.Slice(0, 1), x.Slice(1, 2)}, []deviceFloats{y.Slice(0, 1), y.Slice(1, 2)}),
				comm.Barrier(), comm.Scan(x.Slice(2, 4), y.Slice(2, 4), reduceops.Sum),
			},
		} {
			for _, verb := range everyDeviceVerb {
				r.ResetCounters()
				r.NoError(verb.Run(r.ctx, r.Comm, ops...))
				r.Equal(expected, r.Count(sim.CallLookup), verb)
			}
		}
		r.ResetCounters()
		r.NoError(buffer.Copy(x.Slice(0, 4), x.Slice(4, 8)))
		r.Equal(1, r.Count(sim.CallLookup))
	})
}
