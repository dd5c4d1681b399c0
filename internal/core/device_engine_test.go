package core

import (
	"bytes"
	"context"
	"errors"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/internal/config"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/reduceops"
)

// hostArithmetic is a transport that claims to take device pointers and then, like Open MPI's
// non-blocking reductions, computes on them with the CPU.
type hostArithmetic struct{ transport.Team }

var errTouchedDevice = errors.New("segmentation fault")

func (g hostArithmetic) Run(w *transport.Waiter, c *transport.Call) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if _, faulted := recover().(interface{ Addr() uintptr }); faulted {
			err = errTouchedDevice
		}
	}()
	if c.Reduction != nil && bytes.Count(c.Src.Host(), []byte{0}) == 0 {
		return errors.New("the input is not the test's")
	}
	return g.Team.Run(w, c)
}

func TestATransportThatReducesOnTheHostWorksOnceItSaysSo(t *testing.T) {
	sum := func(declared bool) error {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		return Run(ctx, 2, func(ctx context.Context, c *Comm) error {
			c.lanes.zero.Team.Team = hostArithmetic{c.lanes.zero.Team.Team}
			c.caps = transport.Capabilities{Name: "test", Reduces: func(transport.Kind, reduceops.Type, reduceops.Operator) bool { return true }}
			if declared {
				c.caps.Refuse(transport.Reductions, "it computes on the host")
			}
			d, err := c.Device()
			require.NoError(t, err)
			t.Cleanup(func() { require.NoError(t, d.Close()) })
			s, err := d.NewStream()
			require.NoError(t, err)
			host := slices.Repeat([]float32{1}, 100_000)
			x, err := buffer.Alloc[float32](s, len(host))
			require.NoError(t, err)
			require.NoError(t, buffer.Copy(x, buffer.Of(host)))
			region := (*memory.Region)(unsafe.Pointer(&x))
			var broadcast, allReduce, reduce Op
			broadcast.Init[float32](transport.Broadcast, 0, region, region)
			allReduce.InitReduction(transport.AllReduce, 0, region, region, reduceops.Sum[float32])
			reduce.InitReduction(transport.Reduce, 0, region, region, reduceops.Sum[float32])
			require.True(t, c.Explain(broadcast).Direct)
			require.Equal(t, declared, strings.Contains(c.Explain(allReduce).Reason, "NO_GPU_REDUCE_OPS"))

			if err := c.Do(ctx, allReduce); err != nil {
				return err
			}
			require.NoError(t, c.Start(ctx, reduce).Wait())
			require.NoError(t, buffer.Copy(buffer.Of(host), x))
			require.True(t, slices.Equal(slices.Repeat([]float32{float32(4 - 2*c.Rank())}, len(host)), host))
			return nil
		}, config.Options{Values: map[string]string{config.EnvDevice: config.BackendSim}})
	}
	require.ErrorIs(t, sum(false), errTouchedDevice)
	require.NoError(t, sum(true))
}
