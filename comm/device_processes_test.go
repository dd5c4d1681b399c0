package comm_test

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/reduceops"
)

func TestEnqueueBehindAStalledStreamOnProcesses(t *testing.T) { enqueueBehindAGate(t, comm.BackendSim) }

func TestEnqueueBehindAStalledStreamOnARealGPU(t *testing.T) {
	if os.Getenv("GPUCOMM_TEST_REAL_GPU") == "" {
		t.Skip("needs GPUCOMM_TEST_REAL_GPU=1")
	}
	enqueueBehindAGate(t, comm.BackendCUDA)
}

// enqueueBehindAGate queues a chain of operations, each on the result of the last, behind a wait that
// ends only when all ranks have. It logs how long Enqueue took.
func enqueueBehindAGate(t *testing.T, backend string) {
	const n, rounds, steps = 1024, 5, 16
	onEachDeviceRoute(t, func(t *testing.T, route, aware string) {
		job := ranktest.Start(t, 2, func(ctx context.Context, rank int) {
			c, err := comm.Join(ctx, comm.WithBackend(backend), comm.WithGPUAware(aware))
			require.NoError(t, err)
			d, err := c.Device()
			require.NoError(t, err)
			s, err := d.NewStream()
			require.NoError(t, err)
			both, err := buffer.Alloc[int32](s, 2*n)
			require.NoError(t, err)
			page, err := buffer.AllocHost[byte](os.Getpagesize())
			require.NoError(t, err)
			gate := (*atomic.Uint64)(unsafe.Pointer(&page.Host()[0]))
			address, err := d.Driver().Register(unsafe.Pointer(gate), page.Len())
			require.NoError(t, err)

			x, y, host := both.Slice(0, n), both.Slice(n, 2*n), make([]int32, n)
			calls := [][]comm.Op{{comm.AllReduce(y, x, reduceops.Sum)}, {comm.Send(y, 1-rank, 0), comm.Recv(x, 1-rank, 0)}}
			var times [2][]time.Duration
			for round := range int32(rounds) { // the first is not stalled, as it loads kernels and pins memory
				require.NoError(t, buffer.Copy(x, buffer.Of(slices.Repeat([]int32{round + int32(rank)}, n))))
				require.NoError(t, s.Driver().WaitWord(address, uint64(round)))
				for step := range 2 * steps {
					start := time.Now()
					err := c.Enqueue(ctx, calls[step%2]...)
					times[step%2] = append(times[step%2], time.Since(start))
					require.NoError(t, err)
				}
				require.NoError(t, c.Do(ctx, comm.Barrier()))
				gate.Store(uint64(round))
				require.NoError(t, buffer.Copy(buffer.Of(host), x))
				require.Equal(t, slices.Repeat([]int32{(2*round + 1) << (steps - 1)}, n), host)
				require.NoError(t, c.Flush(ctx))
			}
			require.Equal(t, rounds*steps, (&simRank{Comm: c}).calls("AllReduce", route))
			require.NoError(t, c.Close())
			slices.Sort(times[0])
			slices.Sort(times[1])
			ranktest.Say("median", fmt.Sprintf("AllReduce %v, Send and Recv %v", times[0][rounds*steps/2], times[1][rounds*steps/2]))
		})
		job.Passes()
		t.Logf("Enqueue of 4 KiB on %s, median: %s", backend, strings.TrimSpace(job.Await(0, "median")))
	})
}
