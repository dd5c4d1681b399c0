package gpu_test

import (
	"fmt"
	"log"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/internal/gpu"
	"github.com/gpucomm/gpucomm/internal/outcome"
)

func must[T any](x T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return x
}

func open() *gpu.GPU { return &gpu.GPU{Device: must(sim.New(sim.Config{}).Open(0))} }

func ExampleFence() {
	g := open()
	defer g.Device.Close()
	s := must(g.Device.NewStream())
	release := sim.Control(g.Device).Hold(s)

	var fence gpu.Fence
	defer fence.Reset()
	fmt.Println(fence.Add(g, s))
	fmt.Println(fence.Reached())
	release()
	fmt.Println(s.Sync())
	fmt.Println(fence.Reached())
	// Output:
	// <nil>
	// false <nil>
	// <nil>
	// true <nil>
}

func TestAFenceOrdersAllItsStreamsAroundAnOperation(t *testing.T) {
	g := open()
	defer g.Device.Close()
	control, first, second := sim.Control(g.Device), must(g.Device.NewStream()), must(g.Device.NewStream())
	var steps atomic.Int32
	step := func(s *device.Stream, delay time.Duration, digit int32) {
		control.Delay(s, delay)
		require.NoError(t, sim.Launch(s, func(sim.Kernel) { steps.Store(10*steps.Load() + digit) }))
	}
	var fence gpu.Fence
	for range 2 {
		steps.Store(0)
		step(second, 10*time.Millisecond, 1)
		for _, s := range []*device.Stream{first, second, first} {
			require.NoError(t, fence.Add(g, s))
		}
		require.NoError(t, fence.JoinStreams())
		step(fence.Stream(), 5*time.Millisecond, 2)
		require.NoError(t, fence.ForkStreams(outcome.Mark{Log: settledLog{}}))
		step(second, 0, 3)
		fence.Drain(func() {})
		require.GreaterOrEqual(t, steps.Load(), int32(12))
		require.NoError(t, second.Sync())
		require.EqualValues(t, 123, steps.Load())
		fence.Reset()
	}
	require.Equal(t, 3, control.Counters().Events, "the second round makes none")
	require.NoError(t, g.Close())
	require.Zero(t, control.Counters().Events)
}

type settledLog struct{}

func (settledLog) GetFailure(int64) error { return nil }
func (settledLog) IsSettled(int64) bool   { return true }

func TestOnlyTheFirstUserOfAContextHasItToItself(t *testing.T) {
	first, elsewhere := open(), open()
	second, later := &gpu.GPU{Device: first.Device}, &gpu.GPU{Device: first.Device}
	require.Equal(t, []bool{true, false, true}, []bool{first.Exclusive(), second.Exclusive(), elsewhere.Exclusive()})
	require.NoError(t, second.Close())
	require.NoError(t, first.Close())
	require.True(t, later.Exclusive())
}
