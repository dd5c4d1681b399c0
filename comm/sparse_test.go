package comm_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/reduceops"
)

var (
	sparseRoutes   = []string{comm.AwareAuto, comm.AwareNoReduceOps, comm.AwareNo}
	sparseMemories = []conformance.Memory{conformance.Slice, conformance.AllocHost, conformance.Device, conformance.Device}
)

func TestSparseRandomPlansOnHostMemory(t *testing.T) {
	for _, size := range []int{1, 2, 3, 7} {
		onRanks(t, size, func(ctx context.Context, c *comm.Comm) error {
			return sparseSeries(ctx, c, scaled(36/size), 60_000/size, conformance.Slice, conformance.AllocHost)
		})
	}
}

func TestSparseRandomPlansOnEveryRoute(t *testing.T) {
	for _, aware := range sparseRoutes {
		for i, size := range []int{1, 2, 3, 5} {
			t.Run(fmt.Sprint(size, " ranks, ", aware), func(t *testing.T) {
				machine := sim.New(sim.Config{GPUs: 1 + size/2, Seed: uint64(size), OneQueue: i%2 == 0})
				onRanks(t, size, func(ctx context.Context, c *comm.Comm) error {
					return sparseSeries(ctx, c, scaled(7), 20_000/size, sparseMemories...)
				}, comm.WithGPUAware(aware), onMachine(machine))
			})
		}
	}
}

func TestSparseRandomPlansOnProcesses(t *testing.T) {
	ranktest.Run(t, 3, func(ctx context.Context, _ int) {
		c, err := comm.Join(ctx, comm.WithBackend(comm.BackendSim))
		require.NoError(t, err)
		require.NoError(t, errors.Join(sparseSeries(ctx, c, scaled(10), 10_000, sparseMemories...), c.Close()))
	})
}

// ghostRing is a plan in which each rank wants every step'th of the next rank's first elements.
type ghostRing struct {
	*comm.Plan
	owned, copies buffer.Buffer[float64]
	stream        *device.Stream
	gpu           *sim.Controls
}

func withGhostRing(t *testing.T, aware string, kind conformance.Memory, n, step int, f func(context.Context, *comm.Comm, ghostRing) error) {
	t.Helper()
	const owned = 100_000
	onRanks(t, 3, func(ctx context.Context, c *comm.Comm) error {
		dev, err := c.Device()
		if err != nil {
			return err
		}
		g, wanted := ghostRing{gpu: sim.Control(dev)}, make([]comm.Remote, n)
		for i := range wanted {
			wanted[i] = comm.Remote{Rank: (c.Rank() + 1) % c.Size(), Index: i * step}
		}
		if g.stream, err = dev.NewStream(); err != nil {
			return err
		}
		if g.Plan, err = c.Plan(ctx, owned, wanted); err != nil {
			return err
		}
		both, err := newSparseArray(g.stream, kind, false, owned+n, 0.0)
		if err != nil {
			return err
		}
		g.owned, g.copies = both.view.Slice(0, owned), both.view.Slice(owned, owned+n)
		return errors.Join(both.set(nil), f(ctx, c, g), both.whole.Free())
	}, comm.WithGPUAware(aware), onMachine(sim.New(sim.Config{GPUs: 3})))
}

func (g ghostRing) pull() comm.Op { return comm.Pull(g.copies, g.owned, g.Plan) }
func (g ghostRing) push() comm.Op { return comm.Push(g.owned, g.copies, reduceops.Sum, g.Plan) }

var addInGo = reduceops.Func(func(acc, next []float64) { acc[0] += next[0] })

func (g ghostRing) pushInGo() comm.Op { return comm.Push(g.owned, g.copies, addInGo, g.Plan) }

func sparseRoutesTaken(c *comm.Comm) map[string]int {
	calls := map[string]int{}
	for _, s := range c.Stats().Operations {
		if s.Operation == "Pull" || s.Operation == "Push" {
			calls[s.Operation+" "+s.Route] += s.Calls
		}
	}
	return calls
}

func TestSparseRoutesMoveOnlyTheWantedElements(t *testing.T) {
	const n, bytes = 1000, 8000
	for _, aware := range sparseRoutes {
		for _, step := range []int{1, 97} {
			withGhostRing(t, aware, conformance.Device, n, step, func(ctx context.Context, c *comm.Comm, g ghostRing) (err error) {
				for _, k := range []struct {
					name     string
					op       comm.Op
					staged   bool
					crossing int // each way, if staged
					kernels  int
				}{
					{"Pull", g.pull(), aware == comm.AwareNo, bytes, min(step-1, 1)},
					{"Push", g.push(), aware != comm.AwareAuto, bytes, 1},
					{"Push", g.pushInGo(), true, bytes, 2},
				} {
					route := c.Explain(k.op)
					assert.Equal(t, [2]bool{k.staged, !k.staged}, [2]bool{route.Staged, route.Direct}, "%s: %v", k.name, route)
					for verb := range conformance.Enqueue + 1 {
						err = errors.Join(err, verb.Run(ctx, c, k.op), c.Flush(ctx)) // which uploads the plan
						g.gpu.ResetCounters()
						label, before := k.name+" "+map[bool]string{true: "staged", false: "direct"}[k.staged], sparseRoutesTaken(c)
						err = errors.Join(err, verb.Run(ctx, c, k.op), c.Flush(ctx))
						about, counters := fmt.Sprint(aware, " ", label, " ", verb, " step ", step), g.gpu.Counters()
						assert.Equal(t, before[label]+1, sparseRoutesTaken(c)[label], about)
						assert.Equal(t, k.kernels, g.gpu.Count(sim.CallPermute)+g.gpu.Count(sim.CallAccumulate), about)
						want := [2]int{}
						if k.staged {
							want = [2]int{bytes, bytes * max(k.kernels, 1)} // a user's operator needs the targets too
						}
						assert.Equal(t, want, [2]int{counters.HostToDevice, counters.DeviceToHost}, about)
					}
				}
				return err
			})
		}
	}
}

func TestSparseEnqueueLeavesTheWaitingToTheStream(t *testing.T) {
	for _, aware := range sparseRoutes {
		withGhostRing(t, aware, conformance.Device, 2, 5, func(ctx context.Context, c *comm.Comm, g ghostRing) error {
			assert.False(t, c.Explain(g.pull()).Blocks)
			assert.True(t, c.Explain(g.pushInGo()).Blocks)
			run := func() error { return errors.Join(c.Enqueue(ctx, g.pull()), c.Enqueue(ctx, g.push())) }
			// This loads the kernels and pins memory for two calls at once, which waits for the GPU.
			err := errors.Join(run(), c.Flush(ctx))
			release, owned := g.gpu.Hold(g.stream), g.owned.Ptr()
			err = errors.Join(err, sim.Launch(g.stream, func(k sim.Kernel) { sim.Slice[float64](k, owned, 6)[5] = float64(c.Rank() + 1) }), run())
			release()
			copies, first := make([]float64, 2), make([]float64, 6)
			err = errors.Join(err, buffer.Copy(buffer.Of(copies), g.copies), buffer.Copy(buffer.Of(first), g.owned.Slice(0, 6)))
			assert.Equal(t, []float64{0, float64((c.Rank()+1)%3 + 1)}, copies)
			assert.Equal(t, []float64{0, 0, 0, 0, 0, 2 * float64(c.Rank()+1)}, first)
			return err
		})
	}
}

func TestSparseCallsAllocateNothing(t *testing.T) {
	if testenv.Racing {
		t.Skip("pools drop what they hold")
	}
	const runs = 30
	for _, kind := range []conformance.Memory{conformance.Slice, conformance.AllocHost, conformance.Device} {
		for _, n := range []int{10, 20_000} {
			withGhostRing(t, comm.AwareNoReduceOps, kind, n, 3, func(ctx context.Context, c *comm.Comm, g ghostRing) (err error) {
				run := func() { err = errors.Join(err, c.Do(ctx, g.pull()), c.Do(ctx, g.push()), c.Do(ctx, comm.Barrier())) }
				if run(); c.Rank() == 0 { // which counts the allocations of all ranks
					assert.Zero(t, testing.AllocsPerRun(runs, run), "%d of %v", n, kind)
				} else {
					for range runs + 1 {
						run()
					}
				}
				return errors.Join(err, c.Do(ctx, comm.Barrier()))
			})
		}
	}
}

func TestSparseCallsOnOwnElementsAllocateNothing(t *testing.T) {
	onRanks(t, 1, func(ctx context.Context, c *comm.Comm) error {
		p, err := c.Plan(ctx, 3, []comm.Remote{{Index: 2}, {Index: 0}, {Index: 2}})
		owned, copies := buffer.Of(make([]int, 3)), buffer.Of(make([]int, 6)).Strided(3, 1, 2)
		assert.Zero(t, testing.AllocsPerRun(10, func() {
			err = errors.Join(err, c.Do(ctx, comm.Pull(copies, owned, p)), c.Do(ctx, comm.Push(owned, copies, reduceops.Sum, p)))
		}))
		return err
	})
}

func TestSparsePlanGivesBackItsDeviceMemory(t *testing.T) {
	withGhostRing(t, comm.AwareNo, conformance.Device, 100, 3, func(ctx context.Context, c *comm.Comm, g ghostRing) (err error) {
		before := g.gpu.Counters().DeviceBytes
		for range 2 {
			err = errors.Join(err, c.Do(ctx, g.pull()))
			assert.Greater(t, g.gpu.Counters().DeviceBytes, before)
			err = errors.Join(err, g.Close())
			assert.Equal(t, before, g.gpu.Counters().DeviceBytes)
		}
		return err
	})
}

// Ranks 2 and 3 call nothing until the others have finished.
func TestSparseCallsInvolveOnlyNeighbours(t *testing.T) {
	onRanks(t, 4, func(ctx context.Context, c *comm.Comm) error {
		var wanted []comm.Remote
		if c.Rank() < 2 {
			wanted = []comm.Remote{{Rank: 1 - c.Rank(), Index: 2}, {Rank: 1 - c.Rank(), Index: 0}}
		}
		p, err := c.Plan(ctx, 3, wanted)
		if err != nil || c.Rank() >= 2 {
			return errors.Join(err, c.Do(ctx, comm.Barrier()))
		}
		owned, copies := counting(3, int32(10*c.Rank())), make([]int32, 2)
		for range 10 {
			err = errors.Join(err, c.Do(ctx, comm.Pull(buffer.Of(copies), buffer.Of(owned), p)))
		}
		assert.Equal(t, []int32{int32(12 - 10*c.Rank()), int32(10 - 10*c.Rank())}, copies)
		return errors.Join(err, c.Do(ctx, comm.Barrier()))
	})
}
