package heap

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestExtentsVisitLogarithmicallyManyNodes(t *testing.T) {
	for _, holeCount := range []int{1 << 10, 1 << 16} {
		var extents Extents
		for i := range holeCount {
			extents.Give(2*i, 1)
		}
		extents.Give(2*holeCount, 2*holeCount)
		for i := range holeCount {
			offset, _ := extents.Take(2, 1)
			require.Equal(t, 2*(holeCount+i), offset)
		}
		require.Less(t, extents.visitCount/holeCount, 200, "%d holes", holeCount)
		require.Zero(t, testing.AllocsPerRun(10, func() {
			offset, _ := extents.Take(1, 1)
			extents.Give(offset, 1)
		}))
	}
}

// BenchmarkFragmentedAlloc allocates as many blocks as the heap has holes, none of which fits.
func BenchmarkFragmentedAlloc(b *testing.B) {
	allocBlocks := func(count, pageCount int) (blocks []*Block) {
		for range count {
			block, err := Alloc(pageCount * PageSize)
			require.NoError(b, err)
			blocks = append(blocks, block)
		}
		return blocks
	}
	freeBlocks := func(blocks []*Block, step int) {
		for i := 0; i < len(blocks); i += step {
			require.NoError(b, blocks[i].Free())
		}
	}
	for _, holeCount := range []int{4000, 40_000} {
		b.Run(strconv.Itoa(holeCount), func(b *testing.B) {
			small := allocBlocks(2*holeCount, 1)
			freeBlocks(small, 2)
			for b.Loop() {
				freeBlocks(allocBlocks(holeCount, 2), 1)
			}
			freeBlocks(small[1:], 2)
		})
	}
}
