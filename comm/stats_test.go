package comm_test

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/internal/testing/tracetest"
	"github.com/gpucomm/gpucomm/reduceops"
)

// stagedReductions has reductions on the device staged in several windows, and the rest direct.
var stagedReductions = []comm.Option{comm.WithBackend(comm.BackendSim), comm.WithGPUAware(comm.AwareNoReduceOps), comm.WithStagingLimit(1 << 20)}

func runCases(ctx context.Context, c *comm.Comm, cases ...conformance.Case) error {
	for _, k := range cases {
		if _, err := k.Check(ctx, c); err != nil {
			return err
		}
	}
	return nil
}

func ExampleComm_Stats() {
	err := comm.Run(context.Background(), 2, func(ctx context.Context, c *comm.Comm) error {
		x, y := buffer.Of(make([]float64, 10)), buffer.Of(make([]float64, 10))
		err := c.Do(ctx, comm.AllReduce(x, x, reduceops.Sum), comm.AllReduce(y, y, reduceops.Max))
		if row := c.Stats().Operations; err == nil && c.Rank() == 0 {
			fmt.Println(row[0].Operation, row[0].Route, row[0].Calls, row[0].Bytes)
		}
		return err
	})
	fmt.Println(err)
	// Output:
	// AllReduce host 2 160
	// <nil>
}

func TestStatsCountByOperationAndRoute(t *testing.T) {
	device := []conformance.Memory{conformance.Device}
	for _, verb := range []conformance.Verb{conformance.Do, conformance.Start, conformance.Enqueue} {
		onRanks(t, 2, func(ctx context.Context, c *comm.Comm) error {
			assert.Equal(t, comm.Stats{}, c.Stats(), "joining does not count")
			err := runCases(ctx, c.Lane(int(verb)),
				conformance.Case{Operation: "AllReduce", Count: 1, Verb: verb},
				conformance.Case{Operation: "AllReduce", Count: 10000, Verb: verb},
				conformance.Case{Operation: "AllReduce", Count: 100000, Memory: device, Verb: verb},
				conformance.Case{Operation: "AllGather", Count: 100, Memory: device, Verb: verb},
				conformance.Case{Operation: "AllToAllV", Count: 7, Even: true, Verb: verb},
				conformance.Case{Operation: "RecvUpTo", Count: 5, Verb: verb},
				conformance.Case{Operation: "SendRecv", Count: 6, Memory: device, Verb: verb},
			)
			stats := c.Stats()
			var rows []string
			for _, row := range stats.Operations {
				if row.Operation != "Flush" {
					rows = append(rows, fmt.Sprintln(row.Operation, row.Route, row.Calls, row.Bytes))
					assert.Positive(t, row.Time, row.Operation)
				}
			}
			assert.Equal(t, []string{
				"AllGather direct 1 800\n", "AllToAllV host 1 56\n", "AllReduce host 2 40004\n", "AllReduce staged 1 400000\n",
				"Send host 1 20\n", "Send direct 1 24\n", "Recv direct 1 24\n", "RecvUpTo host 1 20\n",
			}, rows, verb)
			assert.True(t, 0 < stats.PinnedPeak && stats.PinnedPeak <= 1<<20, stats.PinnedPeak)
			err = errors.Join(err, c.Close())
			assert.Equal(t, stats, c.Stats(), "they outlast Close")
			return err
		}, stagedReductions...)
	}
}

func TestStatsTimeHasEveryLongWaitOfSmallOperations(t *testing.T) {
	const calls, late = 40, 30 * time.Millisecond
	onRanks(t, 2, func(ctx context.Context, c *comm.Comm) error {
		var waited time.Duration
		for i := range calls {
			if c.Rank() == 1 && i == calls-1 {
				time.Sleep(late)
			}
			began := time.Now()
			if err := c.Do(ctx, comm.Barrier()); err != nil {
				return err
			}
			waited += time.Since(began)
		}
		counted := c.Stats().Operations[0].Time
		assert.Positive(t, counted)
		assert.Less(t, counted, waited+time.Millisecond)
		if c.Rank() == 0 && waited < 2*late { // or else the machine took the time, not the wait
			assert.Greater(t, counted, waited/4)
		}
		return nil
	})
}

func TestStatsLeaveOutFailuresAndOtherCommunicators(t *testing.T) {
	onRanks(t, 2, func(ctx context.Context, c *comm.Comm) error {
		split, err := c.Split(ctx, 0, 0)
		if err != nil {
			return err
		}
		assert.Error(t, split.Do(ctx, comm.Broadcast(buffer.Of([]int{1}), c.Rank())))
		assert.Empty(t, split.Stats().Operations)
		assert.Len(t, c.Stats().Operations, 1)
		return nil
	})
}

func spansOf(spans []tracetest.Span, rank int, name string) []tracetest.Span {
	return slices.DeleteFunc(slices.Clone(spans), func(s tracetest.Span) bool { return s.Rank != rank || s.Name != name })
}

func TestTraceShowsWhoWasLateAndThePhasesOfStaging(t *testing.T) {
	path := filepath.Join(t.TempDir(), "trace.json")
	onRanks(t, 2, func(ctx context.Context, c *comm.Comm) error {
		for spans := []tracetest.Span(nil); c.Rank() == 1 && len(spans) == 0 && ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
			spans, _ = tracetest.Read(path) // until it shows rank 0 waiting
		}
		return runCases(ctx, c, conformance.Case{Operation: "Barrier"},
			conformance.Case{Operation: "AllReduce", Count: 500000, Memory: []conformance.Memory{conformance.Device}})
	}, append(stagedReductions, comm.WithTrace(path))...)
	spans, err := tracetest.Read(path)
	require.NoError(t, err)
	wait := spansOf(spans, 0, "waiting for peers")[0]
	require.Equal(t, "Barrier", wait.Parent)
	require.Greater(t, wait.End, spansOf(spans, 1, "Barrier")[0].Start)
	for rank := range 2 {
		details := spansOf(spans, rank, "AllReduce")[0].Details
		require.Equal(t, []any{2e6, "staged", "shm"}, []any{details["bytes"], details["route"], details["transport"]})
		require.Equal(t, "AllReduce", spansOf(spans, rank, "reduction")[0].Parent)
		downloads, uploads := spansOf(spans, rank, "download"), spansOf(spans, rank, "upload")
		require.Len(t, uploads, len(downloads))
		require.Less(t, uploads[0].Start, downloads[len(downloads)-1].End, "staging overlaps")
	}
}

func TestTraceOfAnyOperationsNests(t *testing.T) {
	for _, awareness := range []string{comm.AwareAuto, comm.AwareNo} {
		path := filepath.Join(t.TempDir(), "trace.json")
		onRanks(t, 3, func(ctx context.Context, c *comm.Comm) error {
			return conformance.Series(ctx, c, 5, scaled(100), 1<<17, nil, nil)
		}, comm.WithBackend(comm.BackendSim), comm.WithGPUAware(awareness), comm.WithTrace(path))
		spans, err := tracetest.Read(path)
		require.NoError(t, err)
		require.Greater(t, len(spans), 3*scaled(100))
		for _, s := range spans {
			require.Less(t, s.End, tracetest.Never, s)
			require.Equal(t, s.Row == "operations" && s.Details["call"] == nil, s.Parent != "", "phases, and only those, are inside operations: %+v", s)
		}
	}
}

func TestTraceSurvivesAKilledJob(t *testing.T) {
	const cause = "\"]},\n<b>the user's text"
	path := filepath.Join(t.TempDir(), "trace.json")
	job := ranktest.Start(t, 2, func(ctx context.Context, rank int) {
		c, err := comm.Join(ctx)
		require.NoError(t, err)
		split, err := c.Split(ctx, 0, 0)
		require.NoError(t, err)
		if rank == 1 {
			ranktest.Hear()
			split.Abort(errors.New(cause))
			ranktest.Hear()
		}
		require.Error(t, split.Do(ctx, comm.Barrier()))
		require.NoError(t, c.Do(ctx, comm.Recv(buffer.Of([]int{0}), 1, 0)))
	}, "GPUCOMM_TRACE="+path)
	running := func(name string) func() bool {
		return func() bool {
			spans, _ := tracetest.Read(path)
			return len(spansOf(spans, 0, name)) > 0 && len(spansOf(spans, 1, "Split")) > 0
		}
	}
	require.Eventually(t, running("Barrier"), ranktest.Limit(), 10*time.Millisecond)
	job.Tell(1)
	require.Eventually(t, running("Recv"), ranktest.Limit(), 10*time.Millisecond)
	job.Close()
	spans, err := tracetest.Read(path)
	require.NoError(t, err)
	require.Contains(t, spansOf(spans, 0, "Barrier")[0].Details["error"], cause)
	require.Len(t, spansOf(spans, 0, "Recv"), 1)
}

func TestTraceThatCannotBeWrittenFailsTheJoin(t *testing.T) {
	err := comm.Run(t.Context(), 2, func(context.Context, *comm.Comm) error { return nil }, comm.WithTrace(filepath.Join(t.TempDir(), "no", "trace.json")))
	require.ErrorContains(t, err, "GPUCOMM_TRACE: open ")
}
