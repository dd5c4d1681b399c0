package comm_test

import (
	"testing"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/reduceops"
)

// Only rank 1 lacks stream memory operations, so rank 0 has to learn that it must block.
func TestEnqueueBlocksWithoutStreamMemOps(t *testing.T) {
	onEachDeviceRoute(t, func(t *testing.T, route, aware string) {
		openDevice := comm.WithDevices(func(rank int) (*device.Device, error) {
			d, err := sim.New(sim.Config{NoStreamMemOps: rank == 1}).Open(rank)
			t.Cleanup(func() { _ = d.Close() })
			return d, err
		})
		simJob{ranks: 2, aware: aware, options: []comm.Option{openDevice}}.run(t, func(r *simRank) {
			x := r.filled(1000, 1)
			sum := comm.AllReduce(x, x, reduceops.Sum)
			r.Equal(r.Rank() == 1, r.Explain(sum).Blocks)
			r.Equal(r.Rank() == 1, r.Explain(comm.Send(x, 0, 0)).Blocks)
			r.enqueue(sum)
			r.enqueue(r.ring(r.filled(1000, 0), x)...)
			r.holds(x, 2)
			r.Equal([]int{1, 0}, []int{r.calls("AllReduce", route), r.Count(sim.CallWaitWord)})
			for _, operation := range conformance.Operations {
				k := conformance.Case{Operation: operation, Count: 3000, Verb: conformance.Enqueue, Memory: []conformance.Memory{conformance.Device}}
				_, err := k.Check(r.ctx, r.Comm)
				r.NoError(err, operation)
			}
		})
	})
}
