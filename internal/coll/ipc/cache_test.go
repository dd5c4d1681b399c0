package ipc

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
)

func newTestRanks(tb testing.TB) (owner, peer *rank) {
	ranks, closeAll := twoRanks()
	tb.Cleanup(func() { require.NoError(tb, closeAll()) })
	return ranks[0], ranks[1]
}

// exportBuffer allocates a buffer and exports it.
func (r *rank) exportBuffer() (region memory.Region, d *descriptor) {
	region, d = must(memory.AllocDevice(r.stream, 4)), new(descriptor)
	must(0, r.exportAllocation(&region.Mem.GPU, d))
	return region, d
}

func TestImportClosesInvalidatedMappingsFirst(t *testing.T) {
	owner, peer := newTestRanks(t)
	for range 200 {
		region, d := owner.exportBuffer()
		must(peer.acquireMapping(0, d)).users.Add(-1)
		require.Equal(t, 1, peer.Counters().Imports)
		require.NoError(t, region.Mem.Free())
	}
}

func TestMappingInUseDefersTheFree(t *testing.T) {
	owner, peer := newTestRanks(t)
	region, d := owner.exportBuffer()
	m := must(peer.acquireMapping(0, d))
	require.NoError(t, region.Mem.Free())
	peer.sweep()
	require.Equal(t, []int{1, 4}, []int{peer.Counters().Imports, owner.Counters().DeviceBytes})
	m.users.Add(-1)
	require.NoError(t, region.Mem.FreeAndWait(t.Context()))
	require.Equal(t, []int{0, 0}, []int{peer.Counters().Imports, owner.Counters().DeviceBytes})
}

func TestLogOverflowClosesExactlyTheInvalidatedMappings(t *testing.T) {
	owner, peer := newTestRanks(t)
	var regions []memory.Region
	for range 300 {
		region, d := owner.exportBuffer()
		must(peer.acquireMapping(0, d)).users.Add(-1)
		regions = append(regions, region)
	}
	peer.remapping.Lock() // so that no sweep reads the log before it has overflowed
	for _, region := range regions[:200] {
		must(0, region.Mem.Free())
	}
	peer.remapping.Unlock()
	peer.sweep()
	require.Equal(t, 100, peer.Counters().Imports)
}

func TestStaleDescriptorIsRefused(t *testing.T) {
	owner, peer := newTestRanks(t)
	region, stale := owner.exportBuffer()
	require.NoError(t, region.Mem.Free())
	require.Zero(t, owner.Counters().DeviceBytes, "with no importer, the free is immediate")
	region, d := owner.exportBuffer()
	require.Equal(t, stale.index, d.index)
	m := must(peer.acquireMapping(0, d))
	defer m.users.Add(-1)

	_, err := peer.acquireMapping(0, stale)
	require.ErrorContains(t, err, "has been invalidated")
	_, err = peer.acquireMapping(0, &descriptor{id: 9, index: shm.MaxExports})
	require.ErrorContains(t, err, "out of range")
	require.NoError(t, region.Mem.Free())
	require.Equal(t, 4, owner.Counters().DeviceBytes, "the peer is still an importer of the slot")
}

// BenchmarkFirstUse exports and imports new buffers. The time per buffer must not grow with their count.
func BenchmarkFirstUse(b *testing.B) {
	for _, bufferCount := range []int{2_000, 20_000} {
		b.Run(fmt.Sprint(bufferCount), func(b *testing.B) {
			for b.Loop() {
				ranks, closeAll := twoRanks()
				for range bufferCount {
					_, d := ranks[0].exportBuffer()
					must(ranks[1].acquireMapping(0, d)).users.Add(-1)
				}
				b.StopTimer()
				require.NoError(b, closeAll())
				b.StartTimer()
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*bufferCount), "ns/buffer")
		})
	}
}
