package stresstest

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"runtime"
	"runtime/pprof"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/reduceops"
)

// eachWait runs f for each kind of wait that rank 0 can make for rank 1.
func eachWait(t *testing.T, f func(t *testing.T, wait func(context.Context, *comm.Comm) error)) {
	long := buffer.Of(make([]byte, 1<<20))
	for _, row := range []struct {
		name string
		lane int
		op   comm.Op
	}{{"Barrier", 0, comm.Barrier()}, {"lane", 1, comm.Barrier()}, {"Recv", 0, comm.Recv(long, 1, 0)}, {"Send", 0, comm.Send(long, 1, 0)}} {
		t.Run(row.name, func(t *testing.T) {
			f(t, func(ctx context.Context, c *comm.Comm) error { return c.Lane(row.lane).Do(ctx, row.op) })
		})
	}
}

func requireWithin(t *testing.T, bound time.Duration, delays []time.Duration) {
	slices.Sort(delays)
	t.Logf("%d tries: median %v, worst %v", len(delays), delays[len(delays)/2].Round(100*time.Microsecond), slices.Max(delays).Round(100*time.Microsecond))
	require.Less(t, slices.Max(delays), bound)
}

func TestADeathIsNoticedWithin100ms(t *testing.T) {
	testenv.Long(t)
	eachWait(t, func(t *testing.T, wait func(context.Context, *comm.Comm) error) { timeDeaths(t, 50, 0, wait) })
	t.Run("2GiB", func(t *testing.T) { // which the kernel takes longer than that to free
		timeDeaths(t, 3, 2<<30, func(ctx context.Context, c *comm.Comm) error { return c.Do(ctx, comm.Barrier()) })
	})
}

func timeDeaths(t *testing.T, tries, residentBytes int, wait func(context.Context, *comm.Comm) error) {
	var delays []time.Duration
	for range tries {
		job := ranktest.Start(t, 2, func(ctx context.Context, rank int) {
			c := join(ctx, t)
			if rank == 1 {
				_, err := unix.Mmap(-1, 0, residentBytes+1, unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_POPULATE)
				require.NoError(t, err)
				ranktest.Say("ready")
				ranktest.Hear()
			}
			require.ErrorIs(t, wait(ctx, c), comm.ErrPeerLost)
			ranktest.Say("noticed", time.Now().UnixNano())
		})
		job.Await(1, "ready")
		time.Sleep(5*time.Millisecond + rand.N(20*time.Millisecond))
		killed := time.Now()
		require.NoError(t, job.Process(1).Kill())
		job.Passes(1)
		noticed, err := strconv.ParseInt(job.Await(0, "noticed"), 10, 64)
		require.NoError(t, err)
		delays = append(delays, time.Unix(0, noticed).Sub(killed))
		if job.Wait(1); residentBytes > 0 {
			t.Log("the process had ended after", time.Since(killed).Round(time.Millisecond))
		}
		job.Close()
	}
	requireWithin(t, 100*time.Millisecond, delays)
}

func TestADeadlineIsKeptWithin50ms(t *testing.T) {
	testenv.Long(t)
	eachWait(t, func(t *testing.T, wait func(context.Context, *comm.Comm) error) {
		var delays []time.Duration
		require.NoError(t, comm.Run(t.Context(), 2, func(ctx context.Context, world *comm.Comm) error {
			for range extent(0, 50) {
				c, err := world.Split(ctx, 0, 0)
				if err != nil {
					return err
				}
				if c.Rank() == 0 {
					deadline := time.Now().Add(rand.N(25 * time.Millisecond))
					ctx, cancel := context.WithDeadline(ctx, deadline)
					err = wait(ctx, c)
					delays = append(delays, time.Since(deadline))
					cancel()
					require.ErrorIs(t, err, context.DeadlineExceeded)
				}
			}
			return world.Do(ctx, comm.Barrier())
		}))
		requireWithin(t, 50*time.Millisecond, delays)
	})
}

func cpuTime(t *testing.T) time.Duration {
	var usage unix.Rusage
	require.NoError(t, unix.Getrusage(unix.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// Without -long the bound only tells sleeping from spinning.
func TestAWaitingRankLeavesItsCoreAlone(t *testing.T) {
	length, bound := 300*time.Millisecond, 0.2
	if testenv.IsLong() {
		length, bound = 5*time.Second, 0.02
	}
	eachWait(t, func(t *testing.T, wait func(context.Context, *comm.Comm) error) {
		t.Parallel()
		job := ranktest.Start(t, 2, func(ctx context.Context, rank int) {
			c := join(ctx, t)
			if rank == 1 {
				ranktest.Hear()
				return
			}
			ctx, cancel := context.WithTimeout(ctx, length)
			defer cancel()
			before := cpuTime(t)
			require.ErrorIs(t, wait(ctx, c), context.DeadlineExceeded)
			share := float64(cpuTime(t)-before) / float64(length)
			ranktest.Say("used", fmt.Sprintf("%.2f%% of a core", 100*share))
			require.Less(t, share, bound)
		})
		job.Wait(0)
		job.Tell(1)
		job.Passes()
		t.Log(job.Await(0, "used"))
	})
}

func TestSignalsNeitherFailNorEndAWait(t *testing.T) {
	ranktest.Run(t, 2, func(ctx context.Context, rank int) {
		c := join(ctx, t)
		require.NoError(t, pprof.StartCPUProfile(io.Discard))
		defer pprof.StopCPUProfile()
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		thread := unix.Gettid()
		var done atomic.Bool
		defer done.Store(true)
		go func() {
			for !done.Load() {
				runtime.GC()
				_ = unix.Tgkill(os.Getpid(), thread, unix.SIGURG) // Go's own pre-emption signal
			}
		}()
		for round := range extent(500, 100_000) {
			if round%100 == rank {
				time.Sleep(5 * time.Millisecond)
			}
			lane := c.Lane(round / 100 % 2)
			require.NoError(t, lane.Do(ctx, comm.Barrier()))
			least, err := comm.Combine(ctx, lane, round, reduceops.Min)
			require.NoError(t, err)
			require.Equal(t, round, least, "a rank went ahead of the other")
		}
		require.NoError(t, c.Close())
	})
}
