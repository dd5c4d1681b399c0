package bench

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
)

func onRanks(t *testing.T, n int, f func(context.Context, *comm.Comm) error, opts ...comm.Option) error {
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	return comm.Run(ctx, n, f, append(opts, comm.WithBackend(comm.BackendSim))...)
}

func timeCells(t *testing.T, n int, cells []Cell, opts ...comm.Option) (results []Result) {
	require.NoError(t, onRanks(t, n, func(ctx context.Context, c *comm.Comm) error {
		r := Runner{Time: time.Nanosecond, Floors: true}
		if c.Rank() == 0 {
			r.Report = func(r Result) error {
				results = append(results, r)
				return nil
			}
		}
		return r.Run(ctx, c, cells)
	}, opts...))
	require.Len(t, results, len(cells))
	return results
}

func TestEveryOperationVerbAndMemory(t *testing.T) {
	for ranks, args := range map[int][]string{
		1: {"-o", "all,Copy,Combine,Idle", "--in-place=both", "--prepared=both"},
		2: {"-o", "all", "-m", "all", "--verb", "all", "--prepared=both"},
		3: {"-o", "all,Copy", "-m", "host,device", "--in-place", "--strided", "--unaligned", "--lane", "2", "--prepared=both", "--type", "bfloat16", "-s", "5000"},
	} {
		cells := mustChoose(t, append([]string{"-s", "200", "--mode", "all"}, args...)...)
		for i, r := range timeCells(t, ranks, cells) {
			require.Equal(t, Key{Side, ranks, cells[i]}, r.Key())
			require.Positive(t, r.Microseconds, r)
			require.Equal(t, r.Bytes > 0 && !r.IsFloor(), r.Floor > 0, r)
			require.Equal(t, r.IsFloor(), r.Route.Transport == "", r)
			require.Equal(t, r.OnDevice(), r.Simulated, r)
		}
	}
}

func TestEveryTypeAndOperatorHasAFloor(t *testing.T) {
	for _, r := range timeCells(t, 1, mustChoose(t, "--type", "all", "--operator", "all", "-s", "100", "--mode", "fresh")) {
		require.Positive(t, r.Floor, r)
	}
}

func TestResultsNameTheRoute(t *testing.T) {
	results := timeCells(t, 2, mustChoose(t, "-o", "AllReduce,Broadcast", "-m", "device"), comm.WithGPUAware(comm.AwareNoReduceOps))
	require.True(t, results[0].Route.Staged)
	require.True(t, results[1].Route.Direct)
	require.Equal(t, []string{Download, Copy}, []string{results[0].floor().Operation, results[1].floor().Operation})
	require.Positive(t, results[0].Floor)
}

func TestResultsNameTheFallbackRoute(t *testing.T) {
	require.NoError(t, onRanks(t, 2, func(ctx context.Context, c *comm.Comm) error {
		d, err := c.Device()
		if err != nil {
			return err
		}
		sim.Control(d).Fail(sim.Fault{Call: sim.CallImport, Always: true}) // which Explain cannot predict
		return Runner{Time: time.Nanosecond, Report: func(r Result) error {
			assert.Equal(t, []bool{false, true}, []bool{r.Route.Direct, r.Route.Staged}, r.Route)
			return nil
		}}.Run(ctx, c, mustChoose(t, "-m", "device", "-s", "64k"))
	}))
}

func TestBuildingTheOpInTheCallAllocatesNothing(t *testing.T) {
	if testenv.Racing {
		t.Skip("the race detector allocates")
	}
	require.NoError(t, onRanks(t, 1, func(ctx context.Context, c *comm.Comm) error {
		for _, k := range mustChoose(t, "-o", "SendRecv,Broadcast,AllGather,reductions", "-m", "slice,host") {
			trial, err := k.trial(1).Prepare(ctx, c)
			if err != nil {
				return err
			}
			call, ops := trial.NewCall(), trial.Ops(0)
			withStoredOps := testing.AllocsPerRun(100, func() { err = errors.Join(err, c.Do(ctx, ops...)) })
			assert.Equal(t, withStoredOps, testing.AllocsPerRun(100, func() { err = errors.Join(err, call(ctx, 0)) }), k)
			if err = errors.Join(err, trial.Free()); err != nil {
				return err
			}
		}
		return nil
	}))
}

func TestCellRunsOnItsLane(t *testing.T) {
	k := mustChoose(t, "-o", "SendRecv", "--lane", "3")[0]
	require.NoError(t, onRanks(t, 1, func(ctx context.Context, c *comm.Comm) error {
		trial, err := k.trial(1).Prepare(ctx, c)
		if err != nil {
			return err
		}
		ops := trial.Ops(0)
		pending := c.Start(ctx, ops[1]) // a receive on lane 0, which must not match the cell's messages
		err = Runner{Time: time.Nanosecond}.Run(ctx, c, []Cell{k})
		return errors.Join(err, c.Do(ctx, ops[0]), pending.Wait(), trial.Free())
	}))
}

// withLoop gives each of three ranks the loop of a cell.
func withLoop(t *testing.T, k Cell, f func(context.Context, *loop) error) error {
	return onRanks(t, 3, func(ctx context.Context, c *comm.Comm) error {
		trial, err := k.trial(c.Size()).Prepare(ctx, c)
		if err != nil {
			return err
		}
		defer trial.Free()
		return f(ctx, newLoop(c, k, trial))
	})
}

func TestCheckNoticesAWrongResult(t *testing.T) {
	require.ErrorContains(t, withLoop(t, mustChoose(t)[0], func(ctx context.Context, l *loop) error {
		if _, err := l.time(ctx, Reused, time.Nanosecond); err != nil {
			return err
		}
		l.call = func(context.Context, int) error { return nil } // the right result is still there
		_, err := l.check(ctx)
		return err
	}), "wrong result")
}

func TestRootsRotateAndFreshTouchesOnlyWhatTheCallUses(t *testing.T) {
	require.NoError(t, withLoop(t, mustChoose(t, "-o", "Broadcast")[0], func(ctx context.Context, l *loop) error {
		var roots []int
		l.call = func(_ context.Context, root int) error {
			roots = append(roots, root)
			return nil
		}
		_, err1 := l.batch(ctx, 2)
		_, err2 := l.batch(ctx, 3)
		assert.Equal(t, []int{0, 1, 2, 0, 1}, roots)
		for root, rootRegions := range l.regionsByRoot {
			assert.Equal(t, root == l.comm.Rank(), rootRegions.input.Bytes > 0)
			assert.Equal(t, root != l.comm.Rank(), rootRegions.output.Bytes > 0)
		}
		return errors.Join(err1, err2)
	}))
}

func TestFreshRewritesTheInputAndNothingElse(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		f := bufferAccessor{source: [piece]byte(bytes.Repeat([]byte{7}, piece))}
		offset, n := rapid.IntRange(0, 64).Draw(t, "offset"), rapid.IntRange(0, 3*piece).Draw(t, "n")
		got := make([]byte, offset+n+step)
		r := memory.At(unsafe.Pointer(&got[offset]), n)
		require.NoError(t, errors.Join(f.rewrite(&r), f.consume(&r)))
		require.Equal(t, slices.Concat(make([]byte, offset), bytes.Repeat([]byte{7}, n), make([]byte, step)), got)
		require.NotEqualValues(t, 7, f.source[0], "the next call has new values")
	})
}

func TestFreshLeavesTheGapsOfATile(t *testing.T) {
	f, got := bufferAccessor{source: [piece]byte(bytes.Repeat([]byte{7}, piece))}, make([]byte, 9)
	tile := region(buffer.Of(got).Strided(3, 2, 3).Slice(1, 6))
	require.NoError(t, f.rewrite(&tile))
	require.Equal(t, []byte{0, 7, 0, 7, 7, 0, 7, 7, 0}, got)
}

func TestMedianIgnoresWarmUpAndOutliers(t *testing.T) {
	for _, call := range []time.Duration{100 * time.Nanosecond, 70 * time.Microsecond, time.Second} {
		const budget = 60 * time.Millisecond
		var spent time.Duration
		batches, full := 0, 0
		got, err := median(budget, func(calls int) (time.Duration, error) {
			t := time.Duration(calls) * call
			if batches++; batches == 1 {
				return time.Minute, nil
			}
			if spent += t; t >= budget/12 {
				if full++; full == 3 {
					return 2 * t, nil
				}
			}
			return t, nil
		})
		require.NoError(t, err)
		require.InEpsilon(t, call.Seconds()*1e6, got, 1e-9)
		require.LessOrEqual(t, spent, max(budget*5/4, 4*call))
	}
}

func TestAFailureEndsEveryRank(t *testing.T) {
	full := errors.New("the disk is full")
	require.ErrorIs(t, onRanks(t, 2, func(ctx context.Context, c *comm.Comm) error {
		r := Runner{Time: time.Nanosecond}
		if c.Rank() == 0 {
			r.Report = func(Result) error { return full }
		}
		return r.Run(ctx, c, mustChoose(t, "-s", "8:64"))
	}), full)
	for _, memory := range Memories {
		err := onRanks(t, 2, func(ctx context.Context, c *comm.Comm) error {
			return Runner{Time: time.Nanosecond}.Run(ctx, c, mustChoose(t, "-s", "1000T", "-m", memory))
		})
		require.ErrorContains(t, err, fmt.Sprintf("AllReduce %d B %s", 1000<<40, memory))
		require.ErrorContains(t, err, "memory")
	}
}
