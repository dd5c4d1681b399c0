package memory_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/internal/exports"
	"github.com/gpucomm/gpucomm/internal/memory"
)

func TestImporterThatNeverClosesCausesTimeoutsNotHangs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, err := sim.New(sim.Config{MemoryBytes: 1000}).Open(0)
		require.NoError(t, err)
		s, err := d.NewStream()
		require.NoError(t, err)
		allocExported := func() (memory.Region, *exports.Export) {
			region, err := memory.AllocDevice(s, 1000)
			require.NoError(t, err)
			return region, exports.Register(region.Mem.GPU.Base, func() {})
		}

		region, export := allocExported()
		require.NoError(t, region.Mem.Free())
		_, err = memory.AllocDevice(s, 1000)
		require.ErrorIs(t, err, driver.ErrOutOfMemory)
		require.ErrorContains(t, err, "1 freed buffers are still")

		time.AfterFunc(50*time.Second, export.Unregister)
		_, export = allocExported()
		start := time.Now()
		require.NoError(t, d.Close())
		require.Equal(t, exports.CloseTimeout, time.Since(start))
		export.Unregister()
	})
}
