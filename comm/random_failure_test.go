package comm_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/testing/randomprogram"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
)

func checkRandomPrograms(ctx context.Context, t *testing.T, c *comm.Comm, seed uint64) {
	counts, err := randomprogram.Run(ctx, c, seed, scaled(16)+8)
	require.NoError(t, err)
	require.Positive(t, counts.Verified)
	require.Positive(t, counts.Failed)
}

func TestRandomProgramsContinueAfterErrors(t *testing.T) {
	onEachDeviceRoute(t, func(t *testing.T, _, aware string) {
		t.Parallel() // they mostly sleep
		onRanks(t, 3, func(ctx context.Context, c *comm.Comm) error {
			checkRandomPrograms(ctx, t, c, uint64(len(aware)))
			return nil
		}, comm.WithGPUAware(aware), comm.WithBackend(comm.BackendSim))
	})
}

func TestRandomProgramsContinueAfterErrorsOnProcesses(t *testing.T) {
	ranktest.Run(t, 2, func(ctx context.Context, _ int) {
		c := joinRank(ctx, t, comm.WithBackend(comm.BackendSim))
		checkRandomPrograms(ctx, t, c, 1)
		require.NoError(t, c.Close())
	})
}
