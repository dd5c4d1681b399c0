package shm_test

import (
	"context"
	"os"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
)

func TestTheKernelMarksTheExitFutexOfAKilledRank(t *testing.T) {
	job := ranktest.New(t, 2, func(ctx context.Context, rank int) {
		_, err := shm.Join(ctx, os.Getenv(shm.EnvJob), rank, 2)
		require.NoError(t, err)
		runtime.GC()
		ranktest.Say("joined")
		ranktest.Hear()
	})
	job.Launch(1, job.Command(1))
	node, err := shm.Join(t.Context(), job.Server.Address(), 0, 2)
	require.NoError(t, err)
	defer node.Close()
	job.Await(1, "joined")
	require.False(t, node.Gone(1))
	require.NoError(t, job.Process(1).Kill())
	job.Wait(1)
	require.True(t, node.HasExitFutexFired(1))
}
