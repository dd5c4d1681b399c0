//go:build !nompi

package clustertest

import (
	"context"
	"fmt"
	"io"
	"math"
	"os"
	"runtime"
	"runtime/pprof"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/reduceops"
)

func TestWhereMPIGoesWrong(t *testing.T) {
	mpitest.Each(t, func(t *testing.T, m mpitest.MPI) {
		job{mpi: m, placement: oneNode(2), env: []string{overMPI, "GOMAXPROCS=1"}}.joined(t, func(ctx context.Context, c *comm.Comm) {
			for _, f := range []func(*testing.T, context.Context, *comm.Comm){narrowSumsWrap, nanAndZeros, reduceScatterInPlace, fastSender, preempted} {
				f(t, ctx, c)
			}
		})
	})
}

func narrowSumsWrap(t *testing.T, ctx context.Context, c *comm.Comm) {
	x := slices.Repeat([]uint8{200}, 257)
	require.NoError(t, c.Do(ctx, sumOf(x)))
	require.Equal(t, slices.Repeat([]uint8{144}, len(x)), x)
}

func nanAndZeros(t *testing.T, ctx context.Context, c *comm.Comm) {
	for _, pair := range [][2]float64{{math.NaN(), 1}, {math.Copysign(0, -1), 0}} {
		for order := range 2 {
			for _, count := range []int{1, 33} {
				x := slices.Repeat([]float32{float32(pair[c.Rank()^order])}, count)
				require.NoError(t, c.Do(ctx, comm.AllReduce(buffer.Of(x), buffer.Of(x), reduceops.Min)))
				require.Equal(t, fmt.Sprint(slices.Repeat(pair[:1], count)), fmt.Sprint(x))
			}
		}
	}
}

func reduceScatterInPlace(t *testing.T, ctx context.Context, c *comm.Comm) {
	d, err := c.Device()
	require.NoError(t, err)
	s, err := d.NewStream()
	require.NoError(t, err)
	x := []float32{1, 2, 3, 4, 5, 6, 7, 8}
	all, err := buffer.Alloc[float32](s, len(x))
	require.NoError(t, err)
	own := all.Slice(4*c.Rank(), 4*c.Rank()+4)
	require.NoError(t, buffer.Copy(all, buffer.Of(x)))
	require.NoError(t, c.Do(ctx, comm.ReduceScatter(own, all, reduceops.Sum)))
	require.NoError(t, buffer.Copy(buffer.Of(x[:4]), own))
	require.Equal(t, [][]float32{{2, 4, 6, 8}, {10, 12, 14, 16}}[c.Rank()], x[:4])
	require.NoError(t, all.Free())
}

// fastSender must be held back while its receiver sleeps, and keep its order.
func fastSender(t *testing.T, ctx context.Context, c *comm.Comm) {
	x := []int{0}
	op, messages := comm.Send(buffer.Of(x), 1, 0), 20_000
	if testenv.IsLong() {
		messages = 1_000_000
	}
	if c.Rank() == 1 {
		op = comm.Recv(buffer.Of(x), 0, 0)
		time.Sleep(100 * time.Millisecond)
		require.NoFileExists(t, note("sent much", 0))
	}
	for i := range messages {
		x[0] = i - c.Rank()
		if err := c.Do(ctx, op); err != nil || x[0] != i {
			t.Fatalf("message %d is %d: %v", i, x[0], err)
		}
		if i == 1000 {
			announce(t, "sent much", c.Rank())
		}
	}
}

// preempted runs on one core beside a busy goroutine, under the signals of the collector and the profiler.
func preempted(t *testing.T, ctx context.Context, c *comm.Comm) {
	require.NoError(t, pprof.StartCPUProfile(io.Discard))
	defer pprof.StopCPUProfile()
	var stop atomic.Bool
	defer stop.Store(true)
	go func() {
		for !stop.Load() {
			runtime.GC()
		}
	}()
	for i := range cases(40) {
		x := []int{i}
		require.NoError(t, c.Do(ctx, comm.Barrier()))
		require.NoError(t, c.Start(ctx, sumOf(x)).Wait())
		require.Equal(t, 2*i, x[0])
	}
	x := slices.Repeat([]int{1}, 1<<16)
	request := c.Start(ctx, sumOf(x))
	for busy := true; busy; {
		select {
		case <-request.Done():
			busy = false
		default:
		}
	}
	require.NoError(t, request.Wait())
	require.Equal(t, 2, slices.Min(x))
}

func TestAWaitingRankSparesItsCore(t *testing.T) {
	testenv.Long(t)
	mpitest.Each(t, func(t *testing.T, m mpitest.MPI) {
		job{mpi: m, placement: []int{0, 1}}.joined(t, func(ctx context.Context, c *comm.Comm) {
			const wait = 5 * time.Second
			spent := func() time.Duration {
				var usage unix.Rusage
				require.NoError(t, unix.Getrusage(unix.RUSAGE_SELF, &usage))
				return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
			}
			before := spent()
			if c.Rank() == 1 {
				time.Sleep(wait)
			}
			require.NoError(t, c.Do(ctx, comm.Barrier()))
			announce(t, "spent", c.Rank(), spent()-before)
			require.Less(t, spent()-before, wait/50)
		})
		spent, _ := os.ReadFile(note("spent", 0))
		t.Logf("%s on the core", spent)
	})
}

func TestCountsPast31Bits(t *testing.T) {
	testenv.Long(t)
	mpitest.Each(t, func(t *testing.T, m mpitest.MPI) {
		job{mpi: m, placement: oneNode(2), env: []string{overMPI}}.joined(t, func(ctx context.Context, c *comm.Comm) {
			const block, n = 1<<30 + 8, 1<<31 + 1
			shared, err := buffer.AllocHost[byte](2 * block)
			require.NoError(t, err)
			defer shared.Free()
			for _, b := range []buffer.Buffer[byte]{shared, buffer.Of(shared.Host())} { // as if it were Go's memory
				x, rank := b.Host(), c.Rank()
				x[n-1] = byte(7 * (1 - rank))
				require.NoError(t, c.Do(ctx, []comm.Op{comm.Send(b.Slice(0, n), 1, 0), comm.Recv(b.Slice(0, n), 0, 0)}[rank]))
				require.EqualValues(t, 7, x[n-1])
				require.NoError(t, c.Do(ctx, comm.AllReduce(b.Slice(0, n), b.Slice(0, n), reduceops.Sum)))
				require.EqualValues(t, 14, x[n-1])
				x[block-1], x[2*block-1] = byte(1+rank), byte(3+rank)
				require.NoError(t, c.Do(ctx, comm.AllGather(b, b.Slice(rank*block, (rank+1)*block))))
				require.Equal(t, [2]byte{1, 4}, [2]byte{x[block-1], x[2*block-1]})
			}
		})
	})
}
