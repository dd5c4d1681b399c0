package comm_test

import (
	"context"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/internal/testing/tracetest"
	"github.com/gpucomm/gpucomm/reduceops"
)

// sumStats adds up the rows of an operation over all routes.
func sumStats(c *comm.Comm, operation string) (sum comm.OperationStats) {
	for _, row := range c.Stats().Operations {
		if row.Operation == operation {
			sum.Calls, sum.Blocked, sum.Time = sum.Calls+row.Calls, sum.Blocked+row.Blocked, sum.Time+row.Time
		}
	}
	return sum
}

func TestStatsHaveTheRealTimeOfFlush(t *testing.T) {
	const delay = 100 * time.Millisecond
	simJob{ranks: 2}.run(t, func(r *simRank) {
		r.NoError(r.Start(r.ctx, comm.Barrier()).Wait()) // a sampled call, whose state Flush reuses
		time.Sleep(delay)
		start := time.Now()
		for range 100 {
			r.flush()
		}
		r.LessOrEqual(sumStats(r.Comm, "Flush").Time, time.Since(start))

		x := r.filled(10, 1)
		r.enqueue(comm.AllReduce(x, x, reduceops.Sum))
		release := r.Hold(r.stream)
		r.enqueue(comm.AllReduce(x, x, reduceops.Sum))
		time.AfterFunc(delay, release)
		start = time.Now()
		r.flush()
		elapsed := time.Since(start)
		r.Equal(101, sumStats(r.Comm, "Flush").Calls)
		r.Greater(sumStats(r.Comm, "Flush").Time, elapsed/4)
	})
}

func TestStatsHaveTheWaitsOfCompoundCallsThatAreNotSampled(t *testing.T) {
	onRanks(t, 2, func(ctx context.Context, c *comm.Comm) (err error) {
		var elapsed, before time.Duration
		for i := 0; i < 70 && err == nil; i++ {
			if i == 69 && c.Rank() == 1 {
				time.Sleep(100 * time.Millisecond)
			}
			before = sumStats(c, "Fold").Time
			start := time.Now()
			_, err = comm.Fold(ctx, c, 1, func(a, b int) int { return a + b })
			elapsed = time.Since(start)
		}
		if c.Rank() == 0 {
			assert.Greater(t, sumStats(c, "Fold").Time-before, elapsed/4)
		}
		return err
	})
}

func TestStatsCountTheEnqueueCallsThatBlocked(t *testing.T) {
	onEachDeviceRoute(t, func(t *testing.T, _, aware string) {
		simJob{ranks: 2, aware: aware}.run(t, func(r *simRank) {
			x, y, host := r.filled(4, 1), r.filled(4, 1), zeroed[float32](4)
			plan, err := r.Plan(r.ctx, 4, []comm.Remote{{Rank: 0}, {Rank: 1}})
			r.NoError(err)
			for _, row := range []struct {
				operation        string
				onDevice, onHost []comm.Op
			}{
				{"Scan", []comm.Op{comm.Scan(x, x, reduceops.Sum)}, []comm.Op{comm.Scan(host, host, reduceops.Sum)}},
				{"Recv", r.ring(y, x), r.ring(host, zeroed[float32](4))},
				{"Pull", []comm.Op{comm.Pull(y.Slice(0, 2), x, plan)}, []comm.Op{comm.Pull(zeroed[float32](2), host, plan)}},
			} {
				expectBlocked := func(expected int) {
					r.flush()
					r.Equal(expected, sumStats(r.Comm, row.operation).Blocked, row.operation)
				}
				r.enqueue(row.onDevice...)
				r.do(row.onDevice...)
				r.do(row.onHost...)
				expectBlocked(0)
				r.enqueue(row.onHost...)
				expectBlocked(1)
				r.enqueue([][]comm.Op{row.onHost, row.onDevice}[r.Rank()]...)
				expectBlocked(2)
			}
			for _, row := range r.Stats().Operations {
				r.LessOrEqual(row.Blocked, row.Calls)
			}
		})
	})
}

func TestTraceHasFlushTheLaneAndTheCommunicator(t *testing.T) {
	path := filepath.Join(t.TempDir(), "trace.json")
	simJob{ranks: 2, options: []comm.Option{comm.WithTrace(path)}}.run(t, func(r *simRank) {
		split, err := r.Split(r.ctx, 5, 0)
		r.NoError(err)
		r.NoError(split.Lane(3).Do(r.ctx, comm.Barrier()))
		r.flush()
	})
	spans, err := tracetest.Read(path)
	require.NoError(t, err)
	for name, expected := range map[string][]any{"Barrier": {"world.split1(color=5)", 3.0}, "Flush": {"world", 0.0}} {
		require.Len(t, spansOf(spans, 1, name), 1, name)
		details := spansOf(spans, 1, name)[0].Details
		require.Equal(t, expected, []any{details["communicator"], details["lane"]})
	}
}

func TestAfterOneWarmUpStepStagedBucketsDoNotBlock(t *testing.T) {
	simJob{ranks: 2, aware: comm.AwareNo}.run(t, func(r *simRank) {
		var buckets []deviceFloats
		for range 16 {
			buckets = append(buckets, r.filled(1<<18, 1))
		}
		for _, bucket := range buckets { // an idle GPU needs one lease at a time
			r.enqueue(comm.AllReduce(bucket, bucket, reduceops.Sum))
			r.flush()
		}
		r.ResetCounters()
		release := r.Hold(r.stream)
		timeout := time.AfterFunc(10*time.Second, release)
		for _, bucket := range buckets {
			r.enqueue(comm.AllReduce(bucket, bucket, reduceops.Sum))
		}
		r.True(timeout.Stop(), "Enqueue waited for the stream")
		release()
		r.flush()
		r.Zero(r.Count(sim.CallRegister))
		r.Equal(32, r.calls("AllReduce", "staged"))
		r.Zero(sumStats(r.Comm, "AllReduce").Blocked)
		r.holds(buckets[15], 4)
	})
}
