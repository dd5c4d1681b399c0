//go:build !nompi

package clustertest

import (
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
)

func inRankOrder(k *conformance.Case) { k.Rounding = true }

// series checks random cases, whose collectives must take the named transport. The MPIs here take
// only host memory, and would fault on a simulated device's, so all but shm must stage.
func series(t *testing.T, ctx context.Context, c *comm.Comm, transport string, n int, adjust func(*conformance.Case)) {
	t.Helper()
	require.NoError(t, conformance.Series(ctx, c, uint64(n), cases(n), 1<<20, adjust, func(k conformance.Case, r comm.Route) {
		if k.Operation != "SendRecv" && k.Operation != "RecvUpTo" {
			require.Equal(t, transport, r.Transport, "%v", k)
			require.False(t, r.Direct && transport != comm.TransportSHM, "%v", k)
		}
	}))
}

func TestEverythingThroughMPI(t *testing.T) {
	layouts(t, [][]int{oneNode(3), oneNode(2), oneNode(4)}, func(t *testing.T, j job) {
		j.joined(t, func(ctx context.Context, c *comm.Comm) {
			series(t, ctx, c, "mpi", 90, inRankOrder)
			series(t, ctx, c.Lane(3), "mpi", 20, inRankOrder)
			series(t, ctx, split(t, ctx, c, c.Rank()/2, -c.Rank()), "mpi", 20, inRankOrder)

			k := conformance.Case{Operation: "AllReduce", Count: 3 << 18, Memory: []conformance.Memory{conformance.Device}}
			route, err := k.Check(ctx, c)
			require.NoError(t, err)
			require.True(t, route.Staged)
			require.Regexp(t, "NO_GPU_REDUCE_OPS: .*(Open MPI|MPICH)", route.Reason)
			require.Contains(t, routesTaken(c, "AllReduce"), "staged")
			require.NotContains(t, routesTaken(c, "Send"), "direct")
		}, comm.WithTransport(comm.TransportMPI))
	})
}

func TestOneNodeUsesSharedMemoryUnderAnyLauncher(t *testing.T) {
	mpitest.Each(t, func(t *testing.T, m mpitest.MPI) {
		job{mpi: m, placement: oneNode(3)}.joined(t, func(ctx context.Context, c *comm.Comm) {
			require.Equal(t, [2]int{0, c.Rank()}, [2]int{c.Node(), c.LocalRank()})
			require.NotNil(t, c.Info().MPI)
			series(t, ctx, c, "shm", 30, inRankOrder)
		})
	})
}

var (
	interleaved = []int{1, 0, 1, 1, 0}
	inBlocks    = []int{0, 0, 1, 2, 2}
	scattered   = []int{0, 1, 2, 0, 1, 0}
)

func TestNodes(t *testing.T) {
	layouts(t, [][]int{inBlocks, interleaved, scattered}, func(t *testing.T, j job) {
		j.joined(t, func(ctx context.Context, c *comm.Comm) {
			host, local := j.placement[c.Rank()], 0
			var hosts []int // in order of their first ranks
			for rank, other := range j.placement {
				if !slices.Contains(hosts, other) {
					hosts = append(hosts, other)
				}
				if other == host && rank < c.Rank() {
					local++
				}
			}
			require.Equal(t, [2]int{slices.Index(hosts, host), local}, [2]int{c.Node(), c.LocalRank()})
			series(t, ctx, c, "tiered", 70, nil)
			series(t, ctx, c.Lane(2), "tiered", 10, nil)
			series(t, ctx, split(t, ctx, c, 0, (c.Rank()*3+1)%4), "tiered", 20, nil)
			series(t, ctx, split(t, ctx, c, c.Node(), 0), "shm", 10, inRankOrder)
			if firsts := split(t, ctx, c, -c.LocalRank(), 0); firsts != nil {
				require.Equal(t, [2]int{c.Node(), len(hosts)}, [2]int{firsts.Rank(), firsts.Size()})
				series(t, ctx, firsts, "mpi", 10, inRankOrder)
			}
		})
	})
}

// The oracle's order is that of one node. The last rank alone has the settings, which bind all.
func TestOneRanksSettingsBindAllNodes(t *testing.T) {
	layouts(t, [][]int{interleaved, scattered, nil, nil}, func(t *testing.T, j job) {
		j.run(t, func(ctx context.Context, rank int) {
			const limit = 4 << 20
			var opts []comm.Option
			if rank == len(j.placement)-1 {
				opts = append(opts, comm.Reproducible(), comm.WithGPUAware(comm.AwareNo), comm.WithStagingLimit(limit))
			}
			c, err := comm.Join(ctx, opts...)
			require.NoError(t, err)
			series(t, ctx, c, "tiered", 25, func(k *conformance.Case) {
				if k.Rounding, k.Type, k.Operator = true, "float32", "Sum"; !conformance.Reduces(k.Operation) {
					k.Operation = "AllReduce"
				}
			})
			node := split(t, ctx, c, c.Node(), 0)
			route, err := conformance.Case{Operation: "Broadcast", Count: 3 << 19, Memory: []conformance.Memory{conformance.Device}}.Check(ctx, node)
			require.NoError(t, err)
			require.Regexp(t, "staged over shm.*GPUCOMM_GPU_AWARE=no", route.String())
			require.LessOrEqual(t, c.Stats().PinnedPeak, limit)
			require.NoError(t, c.Close())
		})
	})
}
