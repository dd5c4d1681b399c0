package comm_test

import (
	"context"
	"runtime"
	"runtime/pprof"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
)

func TestSplitAndCloseReuseSharedMemory(t *testing.T) {
	ranktest.Run(t, 3, func(ctx context.Context, rank int) {
		c, err := comm.Join(ctx)
		require.NoError(t, err)
		const fileBytes = 32 << 20
		require.NoError(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: fileBytes, Max: fileBytes}))
		for i := range 300 {
			split, err := c.Split(ctx, (rank+i)%4%3-1, -rank)
			require.NoError(t, err)
			require.NoError(t, split.Close())
		}
		require.NoError(t, c.Close())
	})
}

func splitMany(ctx context.Context, t testing.TB, c *comm.Comm, count int) (splits []*comm.Comm) {
	for range count {
		split, err := c.Split(ctx, 0, 0)
		assert.NoError(t, err)
		splits = append(splits, split)
	}
	return splits
}

// waitOnAll has rank 0 wait in a Barrier on all splits at once. Rank 1 enters each in turn, after delay.
// It returns the time after the delay.
func waitOnAll(ctx context.Context, t testing.TB, splits []*comm.Comm, delay time.Duration) time.Duration {
	var waiters sync.WaitGroup
	if splits[0].Rank() == 1 {
		time.Sleep(delay)
	}
	start := time.Now()
	for _, split := range splits {
		enterBarrier := func() { assert.NoError(t, split.Do(ctx, comm.Barrier(), comm.Barrier())) }
		if split.Rank() == 0 {
			waiters.Go(enterBarrier)
		} else {
			enterBarrier()
		}
	}
	waiters.Wait()
	return time.Since(start)
}

func TestWaitingCommunicatorsShareThreads(t *testing.T) {
	ranktest.Run(t, 2, func(ctx context.Context, _ int) {
		c, err := comm.Join(ctx)
		require.NoError(t, err)
		waitOnAll(ctx, t, splitMany(ctx, t, c, 200), 300*time.Millisecond)
		threadCount := pprof.Lookup("threadcreate").Count()
		t.Logf("%d threads", threadCount)
		require.Less(t, threadCount, 40+runtime.GOMAXPROCS(0))
		require.NoError(t, c.Close())
	}, "GOMAXPROCS=2")
}

// BenchmarkWaitingCommunicators reports the time to wake all communicators, one after the other.
func BenchmarkWaitingCommunicators(b *testing.B) {
	for _, count := range []int{1, 100, 1000} {
		b.Run(strconv.Itoa(count), func(b *testing.B) {
			require.NoError(b, comm.Run(b.Context(), 2, func(ctx context.Context, c *comm.Comm) error {
				splits, total := splitMany(ctx, b, c, count), time.Duration(0)
				for range b.N {
					total += waitOnAll(ctx, b, splits, 45*time.Millisecond)
				}
				if c.Rank() == 1 {
					b.ReportMetric(float64(total)/float64(b.N), "ns/op")
					b.ReportMetric(float64(pprof.Lookup("threadcreate").Count()), "threads")
				}
				return nil
			}))
		})
	}
}
