package core

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/internal/config"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/reduceops"
)

// countingTeam counts header exchanges, with which every round on the host begins.
type countingTeam struct {
	transport.Team
	count int
}

func (t *countingTeam) ExchangeHeaders(w *transport.Waiter, c *transport.Call) (bool, error) {
	t.count++
	return t.Team.ExchangeHeaders(w, c)
}

// runOnSim runs f on two ranks that have simulated GPUs.
func runOnSim(t *testing.T, f func(ctx context.Context, c *Comm)) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	machine := sim.New(sim.Config{MaxDelay: sim.NoDelay})
	require.NoError(t, Run(ctx, 2, func(ctx context.Context, c *Comm) error {
		f(ctx, c)
		return nil
	}, config.Options{OpenDevice: machine.Open, Values: map[string]string{config.EnvGPUAware: config.AwareAuto}}))
}

func newDeviceRegion(t *testing.T, c *Comm, bytes int) memory.Region {
	gpu, err := c.Device()
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, gpu.Close()) })
	s, err := gpu.NewStream()
	require.NoError(t, err)
	region, err := memory.AllocDevice(s, bytes)
	require.NoError(t, err)
	return region
}

// checkSum runs an in-place sum of the one int64 in x, and returns how many header exchanges it took.
func checkSum(t *testing.T, c *Comm, x memory.Region, run func(Op) error) (exchangeCount int) {
	team, host := &countingTeam{Team: c.lanes.zero.Team.Team}, []int64{int64(c.Rank() + 1)}
	c.lanes.zero.Team.Team = team
	defer func() { c.lanes.zero.Team.Team = team.Team }()
	var sum Op
	sum.InitReduction(transport.AllReduce, 0, &x, &x, reduceops.Sum[int64])
	require.NoError(t, errors.Join(memory.Copy(&x, new(memory.Of(host))), run(sum), memory.Copy(new(memory.Of(host)), &x)))
	require.EqualValues(t, 3, host[0])
	return team.count
}

func TestRepeatedDirectCallTakesOneHeaderExchange(t *testing.T) {
	runOnSim(t, func(ctx context.Context, c *Comm) {
		const first, repeated, otherCount = 3, 1, 300
		all := newDeviceRegion(t, c, 8*(otherCount+2))
		element := func(i int) memory.Region { return all.Window(8*i, 8) }
		do := func(op Op) error { return c.Do(ctx, op) }
		enqueue := func(op Op) error { return c.Enqueue(ctx, op) }

		require.Equal(t, first, checkSum(t, c, element(0), do))
		require.Equal(t, repeated, checkSum(t, c, element(0), enqueue))
		require.Equal(t, repeated, checkSum(t, c, element(0), do))
		require.Equal(t, first, checkSum(t, c, element(c.Rank()), do), "only rank 1 has a new buffer")
		require.Equal(t, first, checkSum(t, c, element(0), enqueue), "the ranks' entries are of different calls")
		for i := range otherCount {
			checkSum(t, c, element(2+i), enqueue)
		}
		require.Equal(t, first, checkSum(t, c, element(0), do), "the entry has been evicted")
		require.Equal(t, repeated, checkSum(t, c, element(otherCount), do))
	})
}

func TestPreparedRunTakesNoHeaderExchange(t *testing.T) {
	runOnSim(t, func(ctx context.Context, c *Comm) {
		for algorithm, x := range [...]memory.Region{memory.Of([]int64{0}), newDeviceRegion(t, c, 8)} {
			var p *Prepared
			for i := range 3 {
				count := checkSum(t, c, x, func(op Op) (err error) {
					if p == nil {
						p, err = c.Prepare(ctx, []Op{op})
					}
					var run Op
					run.SetPrepared(p)
					return errors.Join(err, c.Enqueue(ctx, run))
				})
				require.Equal(t, i == 0, count > 0)
			}
			require.Equal(t, []string{"ring", "ipc"}[algorithm], p.members[0].choice.Name)
		}
	})
}

func TestFirstLanesRunInSharedMemory(t *testing.T) {
	runOnSim(t, func(ctx context.Context, c *Comm) {
		const sharedLaneCount = 32
		for i := range sharedLaneCount + 2 {
			lane, values := MaxLane-i, []int{i * (1 - c.Rank())}
			for range 2 { // the second takes the fast path
				require.NoError(t, c.Lane(lane).Do(ctx, newBroadcast(values, 0)))
				require.Equal(t, i, values[0])
			}
			resident := c.lanes.findResident(lane)
			require.Equal(t, i < sharedLaneCount, resident != nil && resident.shmTeam != nil)
		}
	})
}
