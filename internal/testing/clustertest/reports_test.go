//go:build !nompi

package clustertest

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
)

// A rank cannot read the last call of a rank on another node, so it finds the call in its unexpected queue.
func TestPullAgainstBarrierNamesBothCallsAcrossNodes(t *testing.T) {
	job{mpi: mpitest.Find(t, mpitest.OpenMPI5), placement: []int{0, 1}}.joined(t, func(ctx context.Context, world *comm.Comm) {
		for timedOutRank, expected := range []string{
			`rank 0 of world.split1.*: Pull of .*; unmatched on this rank: Barrier from rank 1`,
			`rank 1 of world.split2.*: Barrier: .*; unmatched on this rank: Pull of 1 int8, plan 1 from rank 0`,
		} {
			c := split(t, ctx, world, 0, 0)
			plan, err := c.Plan(ctx, 1, []comm.Remote{{Rank: 1 - c.Rank()}})
			require.NoError(t, err)
			callCtx, cancel := context.WithCancel(ctx)
			if c.Rank() == timedOutRank {
				time.AfterFunc(time.Second, cancel)
			}
			pull := comm.Pull(buffer.Of([]int8{0}), buffer.Of([]int8{1}), plan)
			err = c.Do(callCtx, []comm.Op{pull, comm.Barrier()}[c.Rank()])
			cancel()
			require.ErrorIs(t, err, context.Canceled)
			require.Regexp(t, expected, err.Error())
		}
	})
}
