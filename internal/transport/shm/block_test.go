package shm

import (
	"bytes"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/internal/heap"
	"github.com/gpucomm/gpucomm/internal/transport"
)

func statSegment(t testing.TB, node *Node) (file unix.Stat_t) {
	require.NoError(t, unix.Fstat(node.segment.fd, &file))
	return file
}

func TestSizeClassesAreDistinctAndTight(t *testing.T) {
	pagesByClass := map[int]int{}
	for pageCount := 1; pageCount <= maxBlockPages; pageCount += 1 + pageCount/100 {
		class, classPages := getSizeClass(pageCount)
		require.True(t, pageCount <= classPages && classPages <= pageCount+pageCount/4, pageCount)
		require.Contains(t, []int{0, classPages}, pagesByClass[class])
		pagesByClass[class] = classPages
		again, _ := getSizeClass(classPages)
		require.Equal(t, class, again)
		require.Less(t, class, sizeClassCount)
	}
}

func TestLastCloseFreesBlockForReuse(t *testing.T) {
	nodes, _ := openSegments(t, 2)
	const size = 100_000
	offset, err := nodes[0].AllocBlock(size)
	require.NoError(t, err)
	first, err := nodes[0].OpenBlock(offset, size, 2)
	require.NoError(t, err)
	require.Zero(t, uintptr(unsafe.Pointer(&first.Bytes()[0]))%uintptr(heap.PageSize))
	first.Bytes()[size-1] = 7
	require.NoError(t, first.Close())
	require.NoError(t, first.Close(), "a second Close drops no reference")

	second, err := nodes[1].OpenBlock(offset, size, 2)
	require.NoError(t, err)
	require.EqualValues(t, 7, second.Bytes()[size-1])
	require.NoError(t, second.Close())
	_, err = nodes[1].OpenBlock(offset, size, 2)
	require.ErrorContains(t, err, "no shared block")

	reused, err := nodes[1].AllocBlock(size)
	require.NoError(t, err)
	require.Equal(t, offset, reused)
	third, err := nodes[0].OpenBlock(offset, size, 1)
	require.NoError(t, err)
	require.Equal(t, make([]byte, size), third.Bytes())
}

func TestBlockArgumentsAreChecked(t *testing.T) {
	nodes, _ := openSegments(t, 1)
	for _, size := range []int{-1, 0, math.MaxInt} {
		_, err := nodes[0].AllocBlock(size)
		require.ErrorContains(t, err, "out of range")
	}
	size := 2 * heap.PageSize
	offset, err := nodes[0].AllocBlock(size)
	require.NoError(t, err)
	for _, c := range [][3]int{{offset, size + 1, 1}, {offset, 0, 1}, {offset, size, 0}, {offset + size, 1, 1}, {offset + 8, 1, 1}, {0, 1, 1}, {1 << 40, 1, 1}} {
		_, err := nodes[0].OpenBlock(c[0], c[1], c[2])
		require.Error(t, err, c)
	}
}

func TestConcurrentBlocksDoNotOverlap(t *testing.T) {
	nodes, _ := openSegments(t, 4)
	const liveCount, rounds, maxPages = 1000, 4, 3
	before := statSegment(t, nodes[0]).Size
	var ranks sync.WaitGroup
	for rank, node := range nodes {
		ranks.Go(func() {
			random, live := rand.New(rand.NewPCG(1, uint64(rank))), make([]*Block, liveCount)
			for i := range rounds * liveCount {
				stamp := []byte{byte(rank + 1), byte(i % liveCount), byte(i % liveCount >> 8)}
				if block := live[i%liveCount]; block != nil {
					assert.True(t, bytes.HasSuffix(block.Bytes(), stamp))
					assert.NoError(t, block.Close())
				}
				size := (1 + random.IntN(maxPages)) * heap.PageSize
				offset, err := node.AllocBlock(size)
				assert.NoError(t, err)
				block, err := node.OpenBlock(offset, size, 1)
				if !assert.NoError(t, err) {
					return
				}
				assert.Equal(t, make([]byte, len(stamp)), block.Bytes()[size-len(stamp):])
				copy(block.Bytes()[size-len(stamp):], stamp)
				live[i%liveCount] = block
			}
		})
	}
	ranks.Wait()
	require.Less(t, int(statSegment(t, nodes[0]).Size-before), len(nodes)*liveCount*(maxPages+1)*heap.PageSize)
}

func TestMembersAgreeOnLaneTeams(t *testing.T) {
	nodes, segments := openSegments(t, 3)
	const laneCount = 40
	teams := make([][laneCount]*Team, len(nodes))
	var ranks sync.WaitGroup
	for rank, segment := range segments {
		ranks.Go(func() {
			for _, lane := range rand.New(rand.NewPCG(2, uint64(rank))).Perm(laneCount) {
				teams[rank][lane] = segment.NewLaneTeam(math.MaxUint32-uint32(lane), nil)
			}
		})
	}
	ranks.Wait()
	teamCount := 0
	for lane := range laneCount {
		for rank := range nodes {
			require.Equal(t, teams[0][lane] == nil, teams[rank][lane] == nil)
		}
		if teams[0][lane] == nil {
			continue
		}
		teamCount++
		require.Zero(t, teams[0][lane].getNextSlot().epoch.Load(), "another lane uses the same slots")
		call := transport.Call{Signature: transport.Signature{Kind: transport.Barrier}, Size: len(nodes)}
		for rank := range nodes {
			teams[rank][lane].PostHeader(&call)
		}
		done, err := teams[0][lane].ExchangeHeaders(&transport.Waiter{Policy: &nodes[0].Policy}, &call)
		require.NoError(t, err)
		require.True(t, done)
	}
	require.Equal(t, len(laneDirectory{}), teamCount)

	offsets := slices.Collect(segments[0].state.lanes.iterateOffsets())
	for _, segment := range segments {
		require.NoError(t, segment.Close())
	}
	for _, offset := range offsets {
		require.ErrorContains(t, nodes[0].FreeBlock(offset), "no shared block")
	}
}

func TestUnmappableLaneFailsItsCalls(t *testing.T) {
	_, segments := openSegments(t, 2)
	entry := &segments[0].state.lanes[0]
	entry.Store(5<<32 | math.MaxUint32)
	defer entry.Store(0)
	call := transport.Call{Signature: transport.Signature{Kind: transport.Barrier}, Size: 2}
	_, err := segments[0].NewLaneTeam(5, nil).ExchangeHeaders(&transport.Waiter{Policy: &segments[0].node.Policy}, &call)
	require.ErrorContains(t, err, "shared memory of lane 5")
}
