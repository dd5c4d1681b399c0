//go:build !nompi

package clustertest

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/reduceops"
)

var twoByTwo = []int{0, 0, 1, 1}

// farApart is layouts for jobs whose first and last ranks share no memory, or do not use it.
func farApart(t *testing.T, placements [][]int, f func(*testing.T, job)) {
	layouts(t, placements, func(t *testing.T, j job) {
		if slices.Max(j.placement) == 0 {
			j.env = []string{overMPI}
		}
		f(t, j)
	})
}

func sumOf[T reduceops.Number](x []T) comm.Op {
	return comm.AllReduce(buffer.Of(x), buffer.Of(x), reduceops.Sum)
}

func allocHost(t *testing.T, n int) buffer.Buffer[float32] {
	b, err := buffer.AllocHost[float32](n)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, b.Free()) })
	return b
}

// Each failure breaks a communicator of its own, so the job still ends cleanly.
func TestFailuresReachEveryRank(t *testing.T) {
	farApart(t, [][]int{twoByTwo, nil, nil, oneNode(3)}, func(t *testing.T, j job) {
		j.joined(t, func(ctx context.Context, world *comm.Comm) {
			for _, f := range []func(*testing.T, context.Context, *comm.Comm){mismatches, latePeer, cancelled, aborted, closedPeer, truncated} {
				f(t, ctx, split(t, ctx, world, 0, 0))
				total, err := comm.Combine(ctx, world, 1, reduceops.Sum)
				require.NoError(t, err)
				require.Equal(t, world.Size(), total)
			}
		})
	})
}

func isLast(c *comm.Comm) bool { return c.Rank() == c.Size()-1 }

func mismatches(t *testing.T, ctx context.Context, c *comm.Comm) {
	x := buffer.Of(make([]float32, 100))
	for _, odd := range []struct {
		text string
		op   comm.Op
	}{
		{"200 float32", sumOf(make([]float32, 200))}, {"1000000 float32", sumOf(make([]float32, 1e6))}, {"int32", sumOf(make([]int32, 100))},
		{"Max", comm.AllReduce(x, x, reduceops.Max)}, {"Barrier", comm.Barrier()}, {"root 1", comm.Broadcast(x, 1)},
	} {
		own, op := split(t, ctx, c, 0, 0), sumOf(x.Host())
		if isLast(c) {
			op = odd.op
		}
		err := own.Do(ctx, op)
		require.ErrorIs(t, err, comm.ErrMismatch)
		require.Regexp(t, fmt.Sprintf("called AllReduce of 100 float32 with Sum, but rank %d called .*%s", c.Size()-1, odd.text), err)
		require.ErrorIs(t, own.Do(ctx, comm.Barrier()), comm.ErrBroken)
	}
}

func latePeer(t *testing.T, ctx context.Context, c *comm.Comm) {
	x := slices.Repeat([]float32{1}, 1<<18)
	if isLast(c) {
		for rank := range c.Size() - 1 {
			await(t, ctx, "gave up", rank)
		}
		require.ErrorIs(t, c.Do(ctx, sumOf(x)), comm.ErrBroken)
		announce(t, "came late", c.Rank())
		return
	}
	brief, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, c.Do(brief, sumOf(x)), context.DeadlineExceeded)
	clear(x)
	runtime.GC()
	announce(t, "gave up", c.Rank())
	await(t, ctx, "came late", c.Size()-1)
	require.ErrorIs(t, c.Do(ctx, comm.Barrier()), comm.ErrBroken)
	require.Zero(t, slices.Max(x))
}

// cancelled gives up a receive that no message has matched, which breaks nothing and is not written later.
func cancelled(t *testing.T, ctx context.Context, c *comm.Comm) {
	first, second := make([]byte, 1<<20), make([]byte, 1<<20)
	if c.Rank() == 0 {
		brief, cancel := context.WithCancel(ctx)
		request := c.Start(brief, comm.Recv(buffer.Of(first), c.Size()-1, 7))
		cancel()
		require.ErrorIs(t, request.Wait(), context.Canceled)
	}
	require.NoError(t, c.Do(ctx, comm.Barrier()))
	if isLast(c) {
		require.NoError(t, c.Do(ctx, comm.Send(buffer.Of(slices.Repeat([]byte{9}, len(first))), 0, 7)))
	} else if c.Rank() == 0 {
		require.NoError(t, c.Do(ctx, comm.Recv(buffer.Of(second), c.Size()-1, 7)))
		require.Equal(t, [2]byte{0, 9}, [2]byte{slices.Max(first), slices.Min(second)})
	}
}

func aborted(t *testing.T, ctx context.Context, c *comm.Comm) {
	cause := errors.New("the matrix is singular")
	if isLast(c) {
		c.Abort(cause)
	}
	err := c.Do(ctx, comm.Recv(buffer.Of(make([]int, 1)), comm.AnySource, 0))
	require.ErrorIs(t, err, comm.ErrBroken)
	require.ErrorIs(t, err, cause)
}

func closedPeer(t *testing.T, ctx context.Context, c *comm.Comm) {
	if isLast(c) {
		defer slog.SetLogLoggerLevel(slog.SetLogLoggerLevel(slog.LevelError)) // Close warns if a Barrier has arrived
		require.NoError(t, c.Close())
	} else {
		require.ErrorIs(t, c.Do(ctx, comm.Barrier()), comm.ErrPeerLost)
	}
}

func truncated(t *testing.T, ctx context.Context, c *comm.Comm) {
	x := allocHost(t, 1<<18)
	switch {
	case isLast(c):
		require.ErrorIs(t, c.Do(ctx, comm.Send(x, 0, 0)), comm.ErrMismatch)
	case c.Rank() == 0:
		require.Regexp(t, "1000 float32.*262144 float32", c.Do(ctx, comm.Recv(x.Slice(0, 1000), c.Size()-1, 0)))
	}
}

// Ranks are cancelled at different points of transfers that MPI cannot call back.
func TestCancellingInMidTransfer(t *testing.T) {
	farApart(t, [][]int{nil, twoByTwo, oneNode(3), nil}, func(t *testing.T, j job) {
		j.joined(t, func(ctx context.Context, world *comm.Comm) {
			for round := range 6 {
				c, slice := split(t, ctx, world, 0, 0), make([]float32, 1<<20)
				x := buffer.Of(slice)
				if round%2 == 0 {
					x = allocHost(t, len(slice))
				}
				own := ctx
				if c.Rank() == round%c.Size() {
					var cancel context.CancelFunc
					own, cancel = context.WithTimeout(ctx, time.Duration(5+3*round)*time.Millisecond)
					defer cancel()
				}
				var err error
				for err == nil {
					err = c.Do(own, comm.AllReduce(x, x, reduceops.Max))
				}
				require.ErrorIs(t, err, context.DeadlineExceeded)
				for i := range slice {
					slice[i] = 5
				}
				require.NoError(t, c.Close())
				require.NoError(t, world.Do(ctx, comm.Barrier()))
				require.Equal(t, [2]float32{5, 5}, [2]float32{slices.Min(slice), slices.Max(slice)})
			}
		})
	})
}

func TestCloseAfterAFailureWaitsForNobody(t *testing.T) {
	farApart(t, [][]int{twoByTwo, oneNode(3), nil, nil}, func(t *testing.T, j job) {
		j.unclean = true
		j.joined(t, func(ctx context.Context, c *comm.Comm) {
			if isLast(c) {
				await(t, ctx, "passed", 0)
				require.ErrorIs(t, c.Do(ctx, comm.Barrier()), comm.ErrBroken)
				return
			}
			brief, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
			defer cancel()
			require.ErrorIs(t, c.Do(brief, comm.Barrier()), context.DeadlineExceeded)
		})
	})
}

func TestTheLauncherEndsAJobWhoseRankHasDied(t *testing.T) {
	layouts(t, [][]int{{0, 1, 1}, {0, 1, 0}, nil, nil}, func(t *testing.T, j job) {
		ranktest.Child(t, func(ctx context.Context) {
			c, err := comm.Join(ctx)
			require.NoError(t, err)
			require.NoError(t, c.Do(ctx, comm.Barrier()))
			if c.Rank() == 0 {
				ranktest.Say("rank 0 exits")
				os.Exit(3)
			}
			require.Error(t, c.Do(ctx, comm.Barrier()))
		})
		require.Contains(t, j.runUntilFailure(t), "rank 0 exits")
	})
}

func TestADeadlineEndsACollectiveWhoseLinkIsCut(t *testing.T) {
	const limit = time.Second
	layouts(t, [][]int{twoByTwo, nil, nil, nil}, func(t *testing.T, j job) {
		j.unclean = true
		j.meanwhile = func(ctx context.Context, cluster *mpitest.Cluster) {
			await(t, ctx, "running", 0)
			cluster.Cut(1)
			for rank := range j.placement {
				await(t, ctx, "passed", rank)
			}
			for rank := range j.placement {
				text, _ := os.ReadFile(note("running", rank))
				t.Logf("%s", text)
			}
		}
		j.run(t, func(ctx context.Context, rank int) {
			c, err := comm.Join(ctx)
			require.NoError(t, err)
			x := allocHost(t, 1<<20)
			var deadline time.Time
			for round := 0; err == nil; round++ {
				deadline = time.Now().Add(limit)
				if round <= 1 {
					deadline = deadline.Add(ranktest.Limit()) // connections are still being made
				}
				own, cancel := context.WithDeadline(ctx, deadline)
				err = c.Do(own, comm.AllReduce(x, x, reduceops.Sum))
				if cancel(); round == 2 {
					announce(t, "running", rank)
				}
			}
			require.ErrorIs(t, err, context.DeadlineExceeded)
			failed := time.Now()
			require.NoError(t, c.Close())
			announce(t, "running", rank, "failed ", failed.Sub(deadline), " after its deadline and closed in ", time.Since(failed), ": ", err)
		})
	})
}
