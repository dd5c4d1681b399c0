//go:build !nompi

package clustertest

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/reduceops"
)

const reducedBytes, rounds, callsInRound = 4 << 20, 5, 3

// perCall returns the bytes that have crossed the link, both ways, for each AllReduce and each of its bytes.
func perCall(cluster *mpitest.Cluster) float64 {
	received, sent := cluster.Traffic(0)
	return float64(received+sent) / (rounds * callsInRound * reducedBytes)
}

// Each node must at least send its own sum, so the least there can be is 2. Under -long the test also
// logs the traffic and the time of the same MPI alone.
func TestAReductionCrossesTheLinkOncePerNode(t *testing.T) {
	layouts(t, [][]int{{0, 1, 0, 1, 0, 1, 0, 1}, nil, {0, 0, 0, 0, 1, 1, 1, 1}, nil}, func(t *testing.T, j job) {
		cluster := j.joined(t, func(ctx context.Context, c *comm.Comm) {
			const n = reducedBytes / 4
			src, dst := allocHost(t, n), allocHost(t, n)
			copy(src.Host(), slices.Repeat([]float32{float32(c.Rank())}, n))
			best := time.Hour
			for range rounds {
				require.NoError(t, c.Do(ctx, comm.Barrier()))
				start := time.Now()
				for range callsInRound {
					require.NoError(t, c.Do(ctx, comm.AllReduce(dst, src, reduceops.Sum)))
				}
				require.NoError(t, c.Do(ctx, comm.Barrier()))
				best = min(best, time.Since(start))
			}
			require.Equal(t, [2]float32{28, 28}, [2]float32{slices.Min(dst.Host()), slices.Max(dst.Host())})
			announce(t, "best", c.Rank(), best/callsInRound)
		})
		best, _ := os.ReadFile(note("best", 0))
		t.Logf("gpucomm: %.3f times the buffer on the link, in %s", perCall(cluster), best)
		require.InDelta(t, 2.05, perCall(cluster), 0.05)
		if testenv.IsLong() {
			logMPIAlone(t, j)
		}
	})
}

// logMPIAlone waits only for the figure, and not for long: MPICH spins where ranks share cores, and
// over TCP it may never leave MPI_Finalize.
func logMPIAlone(t *testing.T, j job) {
	const patience = 10 * time.Second
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	cluster, program := mpitest.NewCluster(t, 2), j.mpi.Compile(t, "testdata/allreduce.c")
	cmd := cluster.Command(ctx, j.mpi, j.placement, program, strings.Fields(fmt.Sprint(reducedBytes, rounds, callsInRound))...)
	output, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	var seconds float64
	if _, err := fmt.Fscan(output, &seconds); err == nil {
		t.Logf("MPI alone: %.3f times the buffer on the link, in %.1fms", perCall(cluster), 1000*seconds/callsInRound)
	} else {
		require.Error(t, ctx.Err(), "MPI alone printed no time: %v", err)
		t.Logf("MPI alone: not done after %v", patience)
	}
	cancel()
	_ = cmd.Wait()
}
