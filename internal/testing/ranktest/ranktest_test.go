package ranktest_test

import (
	"context"
	"os"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/reduceops"
)

func TestRanksAreProcessesOfOneJob(t *testing.T) {
	t.Run("a name (with) [odd] characters", func(t *testing.T) {
		job := ranktest.Start(t, 3, func(ctx context.Context, rank int) {
			c, err := comm.Join(ctx)
			require.NoError(t, err)
			require.Equal(t, rank, c.Rank())
			sum, err := comm.Combine(ctx, c, os.Getpid(), reduceops.Sum)
			require.NoError(t, err)
			ranktest.Say("sum", sum)
			require.NoError(t, c.Close())
		})
		job.Passes()
		require.Equal(t, strconv.Itoa(job.Process(0).Pid+job.Process(1).Pid+job.Process(2).Pid), job.Await(2, "sum"))
	})
}

func TestAFailureInARankShows(t *testing.T) {
	job := ranktest.Start(t, 2, func(_ context.Context, rank int) {
		if ranktest.Hear(); rank == 1 {
			t.Error("on purpose")
		}
	})
	job.Tell(0)
	job.Tell(1)
	job.Passes(1)
	require.Equal(t, 1, job.Wait(1).ExitCode())
	require.Contains(t, job.Output(1), "on purpose")
}
