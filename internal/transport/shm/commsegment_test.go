package shm

import (
	"math"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/internal/transport"
)

// openSegments returns the nodes of size ranks, and each one's view of a new CommSegment for all.
func openSegments(t testing.TB, size int) (nodes []*Node, segments []*CommSegment) {
	nodes, err := NewLocal(size)
	require.NoError(t, err)
	offset, err := nodes[0].ReserveCommSegment(size)
	require.NoError(t, err)
	for _, node := range nodes {
		segment, err := node.OpenCommSegment(offset, node.ranks)
		require.NoError(t, err)
		segments = append(segments, segment)
	}
	t.Cleanup(func() {
		for i := range nodes {
			if segments[i] != nil {
				require.NoError(t, segments[i].Close())
			}
			if nodes[i] != nil {
				require.NoError(t, nodes[i].Close())
			}
		}
	})
	return nodes, segments
}

func TestTheFirstAbortWins(t *testing.T) {
	_, segments := openSegments(t, 3)
	require.NoError(t, segments[0].CheckNotAborted())
	require.True(t, segments[1].AbortComm([]byte("first")))
	require.False(t, segments[2].AbortComm([]byte("second")))
	require.False(t, segments[1].AbortComm([]byte("third")))
	require.Equal(t, "first", string(segments[0].Cause()))
	require.ErrorIs(t, segments[0].CheckNotAborted(), ErrAbandoned)
}

func TestASegmentIsQuiescentOnceNoMemberCanWrite(t *testing.T) {
	nodes, segments := openSegments(t, 4)
	segments[0].Leave()
	nodes[1].Leave() // without ever entering
	require.True(t, segments[0].Left(1))
	segments[2].AddInFlight(1)
	segments[2].Leave()
	require.NoError(t, segments[3].Close())
	require.NoError(t, nodes[3].segment.close()) // as death does
	segments[3], nodes[3] = nil, nil
	require.Eventually(t, func() bool { return nodes[0].Died(3) }, time.Minute, time.Millisecond)
	require.False(t, nodes[0].Died(2))
	require.False(t, segments[0].IsQuiescent())
	segments[2].AddInFlight(-1)
	require.True(t, segments[0].IsQuiescent())
}

func TestTheLastCloseFreesACommSegment(t *testing.T) {
	nodes, segments := openSegments(t, 2)
	countFileBlocks := func() int64 {
		var file unix.Stat_t
		require.NoError(t, unix.Fstat(nodes[0].segment.fd, &file))
		return file.Blocks
	}
	before := countFileBlocks()
	clear(segments[0].mem)
	for i, segment := range segments {
		require.Greater(t, countFileBlocks(), before)
		require.NoError(t, segment.Close())
		segments[i] = nil
	}
	require.Equal(t, before, countFileBlocks())
}

func TestInvalidCommSegmentOffsetsAreRejected(t *testing.T) {
	nodes, _ := openSegments(t, 1)
	for _, offset := range []int{-4096, 0, nodes[0].GetWorldOffset() + 8, 1 << 40, math.MaxInt} {
		_, err := nodes[0].OpenCommSegment(offset, []int{0})
		require.Error(t, err, offset)
	}
}

func TestWaitsAreFollowedToTheirEnds(t *testing.T) {
	nodes, _ := openSegments(t, 5)
	for rank, awaited := range [][]int{{1}, {2, 3}, {4}, {}} {
		nodes[rank].Status(rank).Waiting(awaited)
	}
	require.Equal(t, []int{1, 2, 3, 4}, nodes[0].Follow(nodes[0].Awaited()))
	nodes[4].Status(4).Called(&transport.Signature{Kind: transport.Barrier}, 0, 0)
	nodes[4].Status(4).Waiting([]int{0})
	require.Equal(t, []int{1, 2, 3, 4, 0}, nodes[0].Follow([]int{1}))
	require.True(t, nodes[0].IsAwaitedSince(4, 0))
	since := time.Now().UnixNano()
	nodes[0].Status(0).Waiting([]int{1})
	require.False(t, nodes[0].IsAwaitedSince(4, since), "rank 1 has not confirmed its wait")
	report := strings.Join(strings.Fields(nodes[0].segment.formatReport()), " ")
	require.Contains(t, report, "1 waiting for ranks 2, 3 nothing yet 2 waiting for rank 4 nothing yet 3 waiting for its device nothing yet 4 waiting for rank 0 Barrier")
	nodes[1].Status(1).Resumed()
	require.Equal(t, []int{1}, nodes[0].Follow([]int{1}))
}

func TestInvalidationLogReportsWhenSomeWereMissed(t *testing.T) {
	var r InvalidationLog
	var seen uint64
	var got []uint64
	collect := func(id uint64) { got = append(got, id) }
	r.Add(7)
	r.Add(9)
	require.True(t, r.Read(&seen, collect))
	require.True(t, r.Read(&seen, collect))
	require.Equal(t, []uint64{7, 9}, got)
	for range len(r.ids) + 1 {
		r.Add(1)
	}
	require.False(t, r.Read(&seen, collect))
}

// FuzzSharedState reads a peer's record and a CommSegment's state that hold anything at all.
func FuzzSharedState(f *testing.F) {
	for _, fill := range []string{"\x00", "\x01", "\xff", "\x7f", "\x01\x00\x00\x00"} {
		f.Add([]byte(strings.Repeat(fill, 1200)))
	}
	nodes, segments := openSegments(f, 2)
	f.Fuzz(func(t *testing.T, garbage []byte) {
		record := nodes[0].segment.getRecord(1)
		copy(unsafe.Slice((*byte)(unsafe.Pointer(&record.Status)), unsafe.Sizeof(*record)-cacheLinePair), garbage)
		record.waitingAt = math.MaxInt64
		copy(segments[1].mem[:getTeamsOffset(2)], garbage)
		defer clear(segments[1].state.lanes[:])
		require.Contains(t, nodes[0].segment.formatReport(), "\n1 ")
		require.Subset(t, []int{0, 1}, nodes[0].Follow([]int{1}))
		require.LessOrEqual(t, len(segments[0].Cause()), len(memberState{}.cause))
		read := 0
		record.invalidations.Read(new(uint64), func(uint64) { read++ })
		require.LessOrEqual(t, read, len(record.invalidations.ids))
	})
}
