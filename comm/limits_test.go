package comm_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/heap"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
)

func peakResident(t *testing.T) int {
	status, err := os.ReadFile("/proc/self/status")
	require.NoError(t, err)
	kiB, err := strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(status)[1]))
	require.NoError(t, err)
	return kiB << 10
}

// capped runs f in a rank, which dies as soon as its resident memory has grown by more than the cap.
func capped(t *testing.T, capMiB int, f func()) {
	start, before, done := time.Now(), peakResident(t), make(chan struct{})
	check := func() (grown int) {
		if grown = (peakResident(t) - before) >> 20; grown > capMiB*raceFactor() {
			panic(fmt.Sprintf("resident memory has grown by %d MiB, above the cap of %d", grown, capMiB))
		}
		return grown
	}
	var watcher sync.WaitGroup
	watcher.Go(func() {
		for {
			select {
			case <-done:
				return
			case <-time.After(20 * time.Millisecond):
				check()
			}
		}
	})
	defer watcher.Wait()
	defer close(done)
	f()
	ranktest.Say("used", check(), "MiB and", time.Since(start).Round(time.Millisecond))
}

// raceFactor allows for the race detector's shadow memory.
func raceFactor() int {
	if build, _ := debug.ReadBuildInfo(); slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return 6
	}
	return 1
}

func TestAFastSenderIsHeldBackAndKeepsItsOrder(t *testing.T) {
	messages, nap := 100_000, 100*time.Millisecond
	if testenv.IsLong() {
		messages, nap = 1_000_000, 2*time.Second
	}
	job := ranktest.Start(t, 2, func(ctx context.Context, rank int) {
		c, cells := joinRank(ctx, t), zeroed[int](32)
		capped(t, 8, func() {
			time.Sleep(time.Duration(rank) * nap)
			op := []comm.Op{comm.Send(cells, 1, 0), comm.Recv(cells, 0, 0)}[rank]
			for i := range messages {
				cells.Host()[0] = i * (1 - rank)
				if err := c.Do(ctx, op); err != nil || cells.Host()[0] != i {
					t.Fatalf("message %d is %d (%v)", i, cells.Host()[0], err)
				}
			}
		})
		require.NoError(t, c.Close())
	})
	job.Passes()
	t.Log("the receiver used", job.Await(1, "used"))
}

func TestMessagesThatNobodyAsksForEndAtTheLimit(t *testing.T) {
	limit, opt := 4<<20, comm.WithUnmatchedLimit(4<<20)
	if testenv.IsLong() {
		limit, opt = 256<<20, nil
	}
	for name, wait := range map[string]comm.Op{"Recv": comm.Recv(zeroed[int](1), 0, 2), "Barrier": comm.Barrier()} {
		for _, size := range []int{0, 9000} {
			t.Run(fmt.Sprint(name, " beside messages of ", size), func(t *testing.T) {
				job := ranktest.Start(t, 2, func(ctx context.Context, rank int) {
					c, op := joinRank(ctx, t, opt), []comm.Op{comm.Send(zeroed[byte](size), 1, 1), wait}[rank]
					var err error
					capped(t, 8+2*limit>>20, func() {
						for err == nil {
							err = c.Do(ctx, op)
						}
					})
					require.ErrorContains(t, err, fmt.Sprintf("exceeds the limit of %d bytes (one of its messages: source=0, tag=1)", limit))
					require.NoError(t, c.Close())
				})
				job.Passes()
				t.Log("the receiver used", job.Await(1, "used"))
			})
		}
	}
}

func TestPendingCallsEndAtTheLimit(t *testing.T) {
	testenv.Long(t)
	for name, op := range map[string]comm.Op{"Recv": comm.Recv(buffer.Buffer[int]{}, 1, 0), "Barrier": comm.Barrier()} {
		t.Run(name, func(t *testing.T) {
			job := ranktest.Start(t, 2, func(ctx context.Context, rank int) {
				c := joinRank(ctx, t, comm.WithStallWarning(0))
				defer c.Close()
				const want = "rank 0 has passed the limit of 262144 pending calls"
				if rank == 1 {
					require.ErrorContains(t, c.Do(ctx, comm.Recv(zeroed[int](1), 0, 1)), want)
					return
				}
				capped(t, 4096, func() {
					requests := make([]*comm.Request, comm.MaxPending+1)
					for i := range requests {
						requests[i] = c.Start(ctx, op)
					}
					for _, request := range requests {
						require.ErrorContains(t, request.Wait(), want)
					}
				})
			})
			job.Passes()
			t.Log("the rank used", job.Await(0, "used"))
		})
	}
}

func TestTenTimesTheSizeTakesNoMoreScratchMemory(t *testing.T) {
	testenv.Long(t)
	for name, route := range map[string]struct {
		lane   int
		memory conformance.Memory
	}{"slots": {0, conformance.Slice}, "in place": {0, conformance.AllocHost}, "messages": {1, conformance.Slice}, "staged": {0, conformance.Device}} {
		t.Run(name, func(t *testing.T) {
			ranktest.Run(t, 3, func(ctx context.Context, _ int) {
				c := joinRank(ctx, t)
				// scratch returns what is held off the Go heap after a run, and what the run took on it.
				scratch := func(operation string, count int) (held, taken int) {
					trial, err := conformance.Case{Operation: operation, Count: count, Even: true, Memory: []conformance.Memory{route.memory}}.Prepare(ctx, c.Lane(route.lane))
					require.NoError(t, err)
					var before, after runtime.MemStats
					runtime.ReadMemStats(&before)
					require.NoError(t, trial.Run(ctx))
					runtime.ReadMemStats(&after)
					require.NoError(t, errors.Join(trial.Verify(), trial.Free()))
					return heap.InUse(), int(after.TotalAlloc - before.TotalAlloc)
				}
				for _, operation := range []string{"SendRecv", "Broadcast", "Gather", "ScatterV", "AllGather", "AllToAll", "Reduce", "AllReduce", "ReduceScatter", "Scan"} {
					small, _ := scratch(operation, 2_000_003)
					large, taken := scratch(operation, 20_000_030)
					require.LessOrEqual(t, large, small, operation)
					require.Less(t, taken, 256<<10, operation)
				}
				require.NoError(t, c.Close())
			}, "GPUCOMM_DEVICE=sim", "GPUCOMM_GPU_AWARE=no", "GPUCOMM_STAGING_LIMIT=16MiB") // windows grow until the limit stops them
		})
	}
}

func TestTagsLanesAndRanksEndAtTheirLimits(t *testing.T) {
	exchange := func(lane, tag int) error {
		return outcomes(t, 1, func(ctx context.Context, c *comm.Comm) error {
			return c.Lane(lane).Do(ctx, comm.Send(zeroed[int](1), 0, tag), comm.Recv(zeroed[int](1), 0, tag), comm.Barrier())
		})[0]
	}
	require.NoError(t, exchange(comm.MaxLane, comm.MaxTag))
	for _, beyond := range []int{-1, 1 << 31, 1 << 32} {
		require.ErrorContains(t, exchange(beyond, 0), "lanes run from 0 to 2147483647")
		require.ErrorContains(t, exchange(0, beyond), "tags run from 0 to 2147483647")
	}
	for _, n := range []int{-1, 0, 513, 1 << 40} {
		require.ErrorContains(t, comm.Run(t.Context(), n, nil), "a node has 1 to 512 ranks")
	}
}

func TestAsManyRanksAsANodeTakes(t *testing.T) {
	testenv.Long(t)
	job := ranktest.Start(t, 1, func(context.Context, int) {
		capped(t, 8192, func() {
			require.NoError(t, errors.Join(outcomes(t, 512, func(ctx context.Context, c *comm.Comm) error {
				_, err := conformance.Case{Operation: "AllReduce", Count: 1000}.Check(ctx, c)
				if err == nil {
					_, err = conformance.Case{Operation: "SendRecv", Count: 1000}.Check(ctx, c)
				}
				return err
			})...))
		})
	})
	job.Passes()
	t.Log("512 ranks used", job.Await(0, "used"))
}
