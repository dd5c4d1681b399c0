package comm_test

import (
	"testing"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/reduceops"
)

// The capture is on the very stream that has the enqueued operation and the freed buffer.
func TestBackgroundWorkLeavesACaptureValid(t *testing.T) {
	onEachDeviceRoute(t, func(t *testing.T, _, aware string) {
		simJob{ranks: 2, aware: aware}.run(t, func(r *simRank) {
			x := r.filled(1000, 1)
			sum := comm.AllReduce(x, x, reduceops.Sum)
			r.enqueue(sum) // which loads kernels and pins memory
			r.flush()
			release := r.Hold(r.stream)
			defer release()
			r.enqueue(sum)
			end := r.BeginCapture(r.stream)
			r.NoError(x.Free())
			release()
			r.soon(func() bool { n := r.Counters(); return n.DeviceBytes+n.Imports == 0 }, "the buffer is unmapped and released")
			nodeCount, err := end()
			r.NoError(err)
			r.Zero(nodeCount)
		})
	})
}
