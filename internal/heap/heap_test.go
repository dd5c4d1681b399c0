package heap_test

import (
	"bytes"
	"math"
	"os"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/gpucomm/gpucomm/internal/heap"
	"github.com/gpucomm/gpucomm/internal/memory"
)

func getBytes(b *heap.Block) []byte { return unsafe.Slice((*byte)(b.Ptr()), b.Bytes()) }

func mapOwnHeap(t testing.TB) *heap.Peer {
	file, err := heap.File()
	require.NoError(t, err)
	file, err = unix.Dup(file)
	require.NoError(t, err)
	peer := heap.NewPeer(file)
	t.Cleanup(func() { require.NoError(t, peer.Close()) })
	return peer
}

func TestBlocksAreZeroedSeparateAndSeenByPeers(t *testing.T) {
	peer := mapOwnHeap(t)
	rapid.Check(t, func(t *rapid.T) {
		before, live := heap.InUse(), []*heap.Block{}
		free := func(i int) {
			b := live[i]
			for _, at := range []int{0, b.Bytes() - 1} {
				seen, err := peer.Resolve(b.Offset(unsafe.Add(b.Ptr(), at)), 1)
				require.NoError(t, err)
				require.Equal(t, byte(b.Bytes()/heap.PageSize)|1, *(*byte)(seen))
			}
			require.NoError(t, b.Free())
			live = slices.Delete(live, i, i+1)
		}
		for range rapid.IntRange(1, 12).Draw(t, "steps") {
			if len(live) > 0 && rapid.IntRange(0, 2).Draw(t, "free") == 0 {
				free(rapid.IntRange(0, len(live)-1).Draw(t, "which"))
				continue
			}
			n := 1<<rapid.IntRange(1, 26).Draw(t, "log") + rapid.IntRange(-1, 1).Draw(t, "more")
			b, err := heap.Alloc(n)
			require.NoError(t, err)
			require.GreaterOrEqual(t, b.Bytes(), n)
			require.Zero(t, uintptr(b.Ptr())%uintptr(heap.PageSize))
			for _, at := range []int{0, b.Bytes() - 1} {
				require.Zero(t, getBytes(b)[at])
				getBytes(b)[at] = byte(b.Bytes()/heap.PageSize) | 1
			}
			live = append(live, b)
		}
		for len(live) > 0 {
			free(0)
		}
		require.Equal(t, before, heap.InUse())
	})
}

func TestFreeReturnsThePages(t *testing.T) {
	file, err := heap.File()
	require.NoError(t, err)
	getFileBytes := func() int {
		var stat unix.Stat_t
		require.NoError(t, unix.Fstat(file, &stat))
		return int(stat.Blocks) * 512
	}
	before := getFileBytes()
	b, err := heap.Alloc(8 << 20)
	require.NoError(t, err)
	clear(getBytes(b))
	require.GreaterOrEqual(t, getFileBytes(), before+8<<20)
	require.NoError(t, b.Free())
	require.Equal(t, before, getFileBytes())
}

func TestMoreBlocksThanLinuxAllowsMappings(t *testing.T) {
	blocks := make([]*heap.Block, 70_000)
	for i := range blocks {
		var err error
		blocks[i], err = heap.Alloc(8)
		require.NoError(t, err)
	}
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	require.Less(t, bytes.Count(maps, []byte("\n")), 1000)
	for _, b := range blocks {
		require.NoError(t, b.Free())
	}
}

func TestMoreThanTheMachineHasIsRefused(t *testing.T) {
	for _, n := range []int{1 << 50, math.MaxInt} {
		_, err := heap.Alloc(n)
		require.ErrorIs(t, err, heap.ErrOutOfMemory)
	}
}

func TestAHeapCannotShrinkUnderAPeer(t *testing.T) {
	file, err := heap.NewFile("test")
	require.NoError(t, err)
	defer unix.Close(file)
	require.NoError(t, unix.Ftruncate(file, 1<<20))
	require.ErrorIs(t, unix.Ftruncate(file, 0), unix.EPERM)
	require.NoError(t, heap.CheckFile(file))

	plain, err := os.Create(t.TempDir() + "/plain")
	require.NoError(t, err)
	defer plain.Close()
	require.Error(t, heap.CheckFile(int(plain.Fd())))
}

func TestExtentsReturnTheLowestOffsetThatFits(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var extents heap.Extents
		var taken [][2]int
		used := make([]bool, 64)
		mark := func(at, n int, as bool) { copy(used[at:], slices.Repeat([]bool{as}, n)) }
		extents.Give(0, len(used))
		for range 40 {
			if last := len(taken) - 1; last >= 0 && rapid.Bool().Draw(t, "give") {
				i := rapid.IntRange(0, last).Draw(t, "which")
				extents.Give(taken[i][0], taken[i][1])
				mark(taken[i][0], taken[i][1], false)
				taken = slices.Delete(taken, i, i+1)
				continue
			}
			n, align, expected := rapid.IntRange(1, 20).Draw(t, "n"), rapid.IntRange(1, 8).Draw(t, "align"), 0
			for expected+n <= len(used) && slices.Contains(used[expected:expected+n], true) {
				expected += align
			}
			at, ok := extents.Take(n, align)
			if require.Equal(t, expected+n <= len(used), ok); ok {
				require.Equal(t, expected, at)
				mark(at, n, true)
				taken = append(taken, [2]int{at, n})
			}
		}
	})
}

// FuzzResolve requires that whatever view a peer names is refused, or lies in its heap.
func FuzzResolve(f *testing.F) {
	const size = 1 << 16
	file, err := heap.NewFile("test")
	require.NoError(f, err)
	require.NoError(f, unix.Ftruncate(file, size))
	peer := heap.NewPeer(file)
	f.Cleanup(func() { require.NoError(f, peer.Close()) })
	base, err := peer.Resolve(0, size)
	require.NoError(f, err)
	for _, offset := range []int{-1, 0, 8, size - 8, size, math.MaxInt} {
		for _, n := range []int{-1, 9, size, math.MaxInt} {
			f.Add(offset, n, 0, 0, 0)
			f.Add(offset, n, 4, 64, 1)
			f.Add(offset, n, 1, 1<<61, 0)
			f.Add(offset, n, 4, -4, -1)
		}
	}
	f.Fuzz(func(t *testing.T, offset, n, width, stride, skip int) {
		var r memory.Region
		if r.Resolve(peer, offset, n, memory.Layout{Width: width, Stride: stride, Skip: skip}) != nil || n == 0 {
			return
		}
		start, end := r.Extent()
		require.True(t, uintptr(base) <= start && start < end && end <= uintptr(base)+size)
		require.LessOrEqual(t, n, size)
		r.Read(unsafe.Pointer(&make([]byte, n)[0]), 0, n)
	})
}
