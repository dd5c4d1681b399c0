package comm_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/staging"
)

// onRanks runs f on n goroutine ranks, under a deadline.
func onRanks(t *testing.T, n int, f func(context.Context, *comm.Comm) error, opts ...comm.Option) {
	t.Helper()
	limit := time.Minute
	if testenv.IsLong() {
		limit = time.Hour
	}
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	defer cancel()
	require.NoError(t, comm.Run(ctx, n, f, opts...))
}

// scaled returns how many random cases to run, where n suits an ordinary run.
func scaled(n int) int {
	switch {
	case testenv.IsLong():
		return 100 * n
	case testing.Short():
		return n/8 + 1
	}
	return n
}

func inRankOrder(k *conformance.Case) { k.Rounding = true }

func hostOnly(k *conformance.Case) {
	inRankOrder(k)
	for i := range k.Memory {
		k.Memory[i] = min(k.Memory[i], conformance.AllocHost)
	}
}

func TestRandomCasesOnHostMemory(t *testing.T) {
	for size := 1; size <= 9; size++ {
		t.Run(fmt.Sprint(size, " ranks"), func(t *testing.T) {
			onRanks(t, size, func(ctx context.Context, c *comm.Comm) error {
				if err := conformance.Series(ctx, c, 1, scaled(300/size), 512<<10, hostOnly, nil); err != nil {
					return err
				}
				return conformance.Series(ctx, c.Lane(5), 2, scaled(120/size), 512<<10, hostOnly, nil)
			})
		})
	}
}

// Each rank count has its own GPUs and queues, and the routes in Stats must be those of the setting.
func TestRandomCasesOnEveryRoute(t *testing.T) {
	for size := 1; size <= 9; size++ {
		aware := []string{comm.AwareAuto, comm.AwareNoReduceOps, comm.AwareNo}[size%3]
		t.Run(fmt.Sprint(size, " ranks, ", aware), func(t *testing.T) {
			machine := sim.New(sim.Config{GPUs: []int{size, 1, 2}[size/3%3], Seed: uint64(size), OneQueue: size%2 == 0})
			onRanks(t, size, func(ctx context.Context, c *comm.Comm) error {
				var wrong error
				err := conformance.Series(ctx, c.Lane(size/5), 3, scaled(400/size), 256<<10, inRankOrder, func(k conformance.Case, r comm.Route) {
					if err := checkRoute(k, r, aware); err != nil {
						wrong = err
					}
				})
				if err != nil {
					return err
				}
				return wrong
			}, comm.WithGPUAware(aware), comm.WithStagingLimit(staging.MinLimit<<(size%4)), onMachine(machine))
		})
	}
}

func onMachine(machine *sim.Machine) comm.Option {
	return comm.WithDevices(func(rank int) (*device.Device, error) { return machine.Open(rank % machine.GPUs()) })
}

func checkRoute(k conformance.Case, r comm.Route, aware string) error {
	if len(k.Memory) > 1 || !r.Staged && !r.Direct { // a rank with no data has no device route
		return nil
	}
	staged := aware == comm.AwareNo || conformance.Reduces(k.Operation) && (aware == comm.AwareNoReduceOps || k.Type == "opaque")
	if k.Memory[0] != conformance.Device || r.Staged != staged {
		return fmt.Errorf("%v went %v", k, r)
	}
	return nil
}

func TestEveryOperationAroundEverySwitch(t *testing.T) {
	switches := []int{0, 32, transport.CopyBelow, transport.EagerBytes, transport.WholeBelow, transport.SlotBytes, transport.StepBytes}
	for _, size := range []int{2, 3} {
		onRanks(t, size, func(ctx context.Context, c *comm.Comm) error {
			for _, operation := range conformance.Operations {
				for i, bytes := range switches {
					for _, count := range slices.Compact([]int{max(bytes/size/4-1, 0), bytes / size / 4, bytes/size/4 + 1, bytes / 4, bytes/4 + 1}) {
						for memory := range conformance.Device {
							k := conformance.Case{
								Operation: operation, Count: count, Root: count % size, Even: true, Rounding: true,
								Memory: []conformance.Memory{memory}, InPlace: (count+i)%2 == 0,
							}
							if testing.Short() && count > 1<<10 || operation[0] == 'P' && count > 1<<13 {
								continue
							}
							if _, err := k.Check(ctx, c); err != nil {
								return fmt.Errorf("%v: %w", k, err)
							}
						}
					}
				}
			}
			return nil
		})
	}
}

func TestSixtyFourRanks(t *testing.T) {
	onRanks(t, 64, func(ctx context.Context, c *comm.Comm) error {
		if err := conformance.Series(ctx, c, 4, scaled(10), 32<<10, inRankOrder, nil); err != nil {
			return err
		}
		return conformance.Series(ctx, c.Lane(1), 5, scaled(4), 32<<10, hostOnly, nil)
	}, comm.WithBackend(comm.BackendSim))
}

func TestRandomCasesOnProcesses(t *testing.T) {
	for _, size := range []int{2, 5} {
		t.Run(fmt.Sprint(size, " ranks"), func(t *testing.T) {
			ranktest.Run(t, size, func(ctx context.Context, _ int) {
				c, err := comm.Join(ctx, comm.WithBackend(comm.BackendSim))
				require.NoError(t, err)
				require.NoError(t, conformance.Series(ctx, c, 6, 400/size, 2<<20, inRankOrder, nil))
				require.NoError(t, conformance.Series(ctx, c.Lane(1), 7, 100/size, 2<<20, inRankOrder, nil))
				require.NoError(t, c.Close())
			})
		})
	}
}

// Shared memory that keeps changing goes through the slots now and then, by one rank's choice alone.
func TestRewrittenSharedMemoryTakesEitherWay(t *testing.T) {
	for _, operation := range []string{"AllReduce", "Scatter", "AllToAllV", "SendRecv"} {
		onRanks(t, 2, func(ctx context.Context, c *comm.Comm) error {
			for seed := range uint64(scaled(100)) {
				k := conformance.Case{Operation: operation, Count: 9000, Seed: seed, Memory: []conformance.Memory{conformance.AllocHost}}
				if _, err := k.Check(ctx, c); err != nil {
					return fmt.Errorf("%v: %w", k, err)
				}
			}
			return nil
		})
	}
}
