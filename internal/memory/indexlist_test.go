package memory_test

import (
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gpucomm/gpucomm/internal/memory"
)

// pickedArray is a region with picks, and the place of each picked byte in the memory under it.
type pickedArray struct {
	bytes  []byte
	region memory.Region
	picks  *memory.IndexList
	places []int
}

// drawPicked picks n different elements, in runs or singly, or all of exactly n.
func drawPicked(t *rapid.T, n, size int) pickedArray {
	rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
	run := rapid.SampledFrom([]int{0, 1, 3, 40, 1000}).Draw(t, "run")
	length, index := n, make([]uint32, n)
	for i := range index {
		index[i] = uint32(i)
	}
	var a pickedArray
	if run > 0 {
		order := rng.Perm(n/run + 2)
		for i := range index {
			index[i] = uint32(order[i/run]*run + i%run)
		}
		length, a.picks = len(order)*run, memory.NewIndexList(slices.Clone(index))
		require.Equal(t, int(index[n-1]-index[0]) == n-1 && slices.IsSorted(index), a.picks.Run())
	}
	width, gap := rapid.IntRange(1, 5).Draw(t, "width"), rapid.IntRange(0, 1).Draw(t, "gap")
	a.bytes = make([]byte, 2*length*size+1)
	for i := range a.bytes {
		a.bytes[i] = byte(rng.Uint32())
	}
	if a.region = memory.At(unsafe.Pointer(&a.bytes[0]), length*size); gap > 0 {
		a.region.Layout = memory.Layout{Width: width * size, Stride: (width + gap) * size}
	}
	for i := range n * size {
		at := int(index[i/size])
		a.places = append(a.places, (at+at/width*gap)*size+i%size)
	}
	return a
}

func TestPicksMoveExactlyThePickedBytes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		n, size := rapid.IntRange(1, 130).Draw(t, "n"), rapid.SampledFrom([]int{1, 2, 3, 4, 8, 16, 24}).Draw(t, "size")
		src, dst := drawPicked(t, n, size), drawPicked(t, n, size)
		expected, before := slices.Clone(dst.bytes), slices.Clone(dst.bytes)
		for i, at := range dst.places {
			expected[at] = src.bytes[src.places[i]]
		}
		memory.CopyPicked(&dst.region, dst.picks, &src.region, src.picks, size)
		require.Equal(t, expected, dst.bytes)

		copy(dst.bytes, before)
		for offset := 0; offset < n*size; {
			flat := make([]byte, rapid.IntRange(1, n*size-offset).Draw(t, "frame"))
			src.picks.Gather(unsafe.Pointer(&flat[0]), &src.region, size, offset, len(flat))
			dst.picks.Scatter(unsafe.Pointer(&flat[0]), &dst.region, size, offset, len(flat))
			offset += len(flat)
		}
		require.Equal(t, expected, dst.bytes)
	})
}
