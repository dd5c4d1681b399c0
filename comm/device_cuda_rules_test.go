//go:build !nocuda

package comm_test

import (
	"context"
	"maps"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device/cuda"
	"github.com/gpucomm/gpucomm/internal/testing/cudatest"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/reduceops"
)

func TestFreeOrderOnCUDA(t *testing.T) {
	checkFreeOrder(t, comm.BackendCUDA, cudaDriver(t))
	t.Run("goroutines", func(t *testing.T) {
		ranktest.Run(t, 1, func(ctx context.Context, _ int) {
			require.NoError(t, comm.Run(ctx, 2, func(ctx context.Context, c *comm.Comm) error {
				r := newBackendRank(ctx, t, c)
				r.freeInLoop()
				r.allocMapped(1024)
				return r.device.Close()
			}, comm.WithBackend(comm.BackendCUDA), comm.WithGPUAware(comm.AwareAuto)))
		}, cudaDriver(t)...)
	})
}

// During each capture a rank closes a mapping of its peer's and frees a buffer, both in the background.
func TestBackgroundWorkLeavesACUDACaptureValid(t *testing.T) {
	ranktest.Run(t, 2, func(ctx context.Context, _ int) {
		r := joinOnBackend(ctx, t, comm.BackendCUDA)
		release, err := cuda.Bind(r.device)
		require.NoError(t, err)
		defer release()
		for _, modeName := range slices.Sorted(maps.Keys(cudatest.CaptureModes)) {
			x := r.allocMapped(1 << 20)
			require.NoError(t, r.Enqueue(ctx, comm.AllReduce(x, x, reduceops.Sum)))
			end := cudatest.BeginCapture(t, r.stream.Handle(), cudatest.CaptureModes[modeName])
			require.NoError(t, r.Do(ctx, comm.Barrier()))
			require.NoError(t, x.FreeAndWait(ctx))
			require.NoError(t, r.Do(ctx, comm.Barrier()))
			require.NoError(t, end(), modeName)
			require.NoError(t, r.Flush(ctx))
		}
		end := cudatest.BeginCapture(t, r.stream.Handle(), cudatest.CaptureModes["global"])
		require.NoError(t, r.Close()) // which unpins
		require.NoError(t, end(), "Close")
	}, cudaDriver(t)...)
}

func requireStandIn(t *testing.T) {
	if os.Getenv("GPUCOMM_TEST_REAL_GPU") != "" {
		t.Skip("needs the stand-in for libcuda")
	}
}

func TestStandInWithoutStreamMemOps(t *testing.T) {
	requireStandIn(t)
	onEachDeviceRoute(t, func(t *testing.T, route, aware string) {
		ranktest.Run(t, 2, func(ctx context.Context, _ int) {
			c, err := comm.Join(ctx, comm.WithBackend(comm.BackendCUDA), comm.WithGPUAware(aware))
			require.NoError(t, err)
			x, err := buffer.Alloc[float32](newBackendRank(ctx, t, c).stream, 1)
			require.NoError(t, err)
			require.True(t, c.Explain(comm.Broadcast(x, 0)).Blocks)
			require.NoError(t, checkOnCUDA(ctx, c, route))
			require.NoError(t, c.Close())
		}, append(cudaDriver(t), "GPUCOMM_TEST_NO_STREAM_MEM_OPS=1")...)
	})
}

func TestStandInTransientImportError(t *testing.T) {
	requireStandIn(t)
	ranktest.Run(t, 2, func(ctx context.Context, _ int) {
		const errorOutOfMemory = 2
		cudatest.Load(t).FailNext("cuIpcOpenMemHandle_v2", errorOutOfMemory)
		r := joinOnBackend(ctx, t, comm.BackendCUDA)
		x, err := buffer.Alloc[float32](r.stream, 1000)
		require.NoError(t, err)
		for range 2 {
			require.NoError(t, r.Do(ctx, comm.AllReduce(x, x, reduceops.Sum)))
		}
		stats := simRank{Comm: r.Comm}
		require.Equal(t, []int{1, 1}, []int{stats.calls("AllReduce", "staged"), stats.calls("AllReduce", "direct")})
		require.NoError(t, r.Close())
	}, cudaDriver(t)...)
}

// The other tests of the free order rely on this.
func TestStandInFaultsOnFreeBeforeClose(t *testing.T) {
	requireStandIn(t)
	ranktest.Run(t, 2, func(ctx context.Context, rank int) {
		r := joinOnBackend(ctx, t, comm.BackendCUDA)
		x := r.allocMapped(1024)
		if rank == 1 {
			require.ErrorContains(t, r.device.Driver().Free(x.Ptr()), "CUDA_ERROR_ILLEGAL_STATE")
		}
		require.NoError(t, r.Do(ctx, comm.Barrier()))
		require.Equal(t, rank == 1, r.Close() != nil, "the context is broken")
	}, cudaDriver(t)...)
}
