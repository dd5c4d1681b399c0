//go:build !nompi

package clustertest

import (
	"context"
	"log"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
)

func receiveFrom(ctx context.Context, c *comm.Comm, source int) error {
	return c.Do(ctx, comm.Recv(buffer.Of(make([]int, 1)), source, 0))
}

func raisePanic(*testing.T) { panic("the matrix is singular") }

// Rank 0 fails while rank 1 computes, or waits in Recv and exits on its error, as the README's program does.
func TestDeferredCloseLetsAFailureBePrinted(t *testing.T) {
	const panicOutput = `(?s)panic: the matrix is singular.*clustertest\.raisePanic`
	for _, k := range []struct {
		name, mpi, expectedOutput   string
		placement                   []int
		fail                        func(*testing.T)
		peerComputes, split, nested bool
	}{
		{name: "peer computes", mpi: mpitest.OpenMPI5, placement: oneNode(2), fail: raisePanic, expectedOutput: panicOutput, peerComputes: true},
		{name: "peer receives", mpi: mpitest.MPICH5, placement: oneNode(2), fail: raisePanic, expectedOutput: panicOutput},
		{name: "split", mpi: mpitest.MPICH4, placement: []int{0, 1}, fail: raisePanic, expectedOutput: panicOutput, split: true},
		{name: "wrapper", mpi: mpitest.OpenMPI4, placement: []int{0, 1}, fail: raisePanic, expectedOutput: panicOutput, peerComputes: true, nested: true},
		{
			name: "Goexit", mpi: mpitest.MPICH5, placement: oneNode(2), peerComputes: true,
			fail: func(t *testing.T) { t.Fatal("the residual is too large") }, expectedOutput: "the residual is too large",
		},
	} {
		t.Run(k.name, func(t *testing.T) {
			ranktest.Child(t, func(ctx context.Context) {
				c, err := comm.Join(ctx)
				require.NoError(t, err)
				defer time.Sleep(300 * time.Millisecond) // other deferred calls delay the output further
				if world := c; k.nested {
					defer func() { require.NoError(t, world.Close()) }()
				} else {
					defer c.Close()
				}
				if k.split {
					c = split(t, ctx, c, 0, 0)
					defer c.Close()
				}
				require.NoError(t, c.Do(ctx, comm.Barrier()))
				switch {
				case c.Rank() == 0:
					k.fail(t)
				case k.peerComputes:
					<-ctx.Done()
				default:
					log.Fatal(receiveFrom(ctx, c, 0))
				}
			})
			require.Regexp(t, k.expectedOutput, job{mpi: mpitest.Find(t, k.mpi), placement: k.placement}.runUntilFailure(t))
		})
	}
}

func closeAndRecover(t *testing.T, c *comm.Comm) {
	defer func() { require.Equal(t, "the matrix is singular", recover()) }()
	defer c.Close()
	raisePanic(t)
}

func TestRecoveredPanicsStillFinalizeMPI(t *testing.T) {
	t.Run("all ranks", func(t *testing.T) {
		job{mpi: mpitest.Find(t, mpitest.OpenMPI5), placement: oneNode(2)}.run(t, func(ctx context.Context, _ int) {
			c, err := comm.Join(ctx)
			require.NoError(t, err)
			closeAndRecover(t, split(t, ctx, c, 0, 0))
			closeAndRecover(t, c)
		})
	})
	t.Run("a peer waits on a split", func(t *testing.T) {
		job{mpi: mpitest.Find(t, mpitest.OpenMPI5), placement: oneNode(2)}.joined(t, func(ctx context.Context, world *comm.Comm) {
			if c := split(t, ctx, world, 0, 0); c.Rank() == 0 {
				closeAndRecover(t, c)
				require.ErrorIs(t, c.Do(ctx, comm.Barrier()), comm.ErrClosed)
			} else {
				require.ErrorIs(t, receiveFrom(ctx, c, 0), comm.ErrPeerLost)
			}
			require.NoError(t, world.Do(ctx, comm.Barrier()))
		})
	})
}

// The delay exceeds the timeout of a Close during a panic, which must not apply here.
func TestCloseWaitsForALateRank(t *testing.T) {
	job{mpi: mpitest.Find(t, mpitest.OpenMPI5), placement: oneNode(2)}.run(t, func(ctx context.Context, rank int) {
		c, err := comm.Join(ctx)
		require.NoError(t, err)
		defer c.Close()
		time.Sleep(time.Duration(rank) * 3 * time.Second)
	})
}
