package p2p

import (
	"bytes"
	"errors"
	"math"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/internal/heap"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/link"
	"github.com/gpucomm/gpucomm/internal/wait"
	"github.com/gpucomm/gpucomm/reduceops"
)

// scriptedPeer is a peer that sends given frames and ignores what it gets. It plays the job's part too.
type scriptedPeer struct {
	frames [][]byte
	heap   *heap.Peer
	events wait.EventCount
	sink   [1 << 10]uint64
}

func (s *scriptedPeer) MaxFrame() int                   { return 8 * len(s.sink) }
func (s *scriptedPeer) Reserve(_, n int) []byte         { return getBytes(&s.sink)[:n] }
func (s *scriptedPeer) Commit(int) error                { return nil }
func (s *scriptedPeer) Flushed() bool                   { return true }
func (s *scriptedPeer) Has(int) bool                    { return true }
func (s *scriptedPeer) Heap(int) *heap.Peer             { return s.heap }
func (s *scriptedPeer) GetEventCount() *wait.EventCount { return &s.events }

func (s *scriptedPeer) PollPeer(_ int, to link.Receiver) (bool, error) { return s.Poll(to) }

func (s *scriptedPeer) Poll(to link.Receiver) (bool, error) {
	if len(s.frames) == 0 {
		return false, nil
	}
	frame := s.frames[0]
	s.frames = s.frames[1:]
	to.Deliver(1, append(make([]byte, 0, 64+len(frame)), frame...)) // aligned, as a link's are
	return true, nil
}

func (*scriptedPeer) Aborted(uint64, []byte)       {}
func (*scriptedPeer) Closed(uint64, int)           {}
func (*scriptedPeer) CheckNotAborted(uint64) error { return nil }
func (*scriptedPeer) FindOpenRank(uint64) int      { return -1 }
func (*scriptedPeer) Expects(uint64) bool          { return true }
func (*scriptedPeer) IsAwaited(int, int64) bool    { return true }
func (*scriptedPeer) State(uint64) (bool, []byte)  { return true, nil }

func (*scriptedPeer) HandlePosition(uint64, int, []byte)         {}
func (*scriptedPeer) AbortContext(uint64, error) ([]int, []byte) { return nil, nil }

func getBytes[T any](value *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(value)), unsafe.Sizeof(*value))
}

// FuzzFrames sends any three frames to a rank with a send and two receives pending. They may fail,
// but nothing may be touched apart from the receives' buffers and the peer's heap.
func FuzzFrames(f *testing.F) {
	const n, guard, heapBytes = 40 << 10, 256, 1 << 20
	frame := func(kind frameKind, tag uint32, size int, body []byte) []byte {
		h := header{kind: kind, call: transport.Send, elemType: reduceops.TypeUint8, elemSize: 1, Address: Address{Tag: tag}, bytes: size}
		return slices.Concat(getBytes(&h), body)
	}
	for _, shared := range []bool{false, true} {
		for _, size := range []int{-1, 0, 8, n, n + 1, math.MaxInt} {
			f.Add(shared, frame(frameEager, 1, size, make([]byte, 8)), frame(frameFIN, 1, size, nil), []byte{1})
			for _, t := range []rendezvousHeader{
				{}, {access: mapped}, {access: mapped, offset: heapBytes - 8}, {access: mapped, offset: -8, from: 64}, {from: size},
				{access: mapped, layout: memory.Layout{Width: 8, Stride: 1 << 59}}, {access: zeroCopy, offset: -1}, {access: deviceOnly},
			} {
				f.Add(shared, frame(frameRTS, 0, size, getBytes(&t)), frame(frameData, 2, 8, make([]byte, 8)), frame(frameFIN, 2, size, nil))
				f.Add(shared, frame(frameRTS, 1, size, getBytes(&t)), frame(frameData, 2, 16, make([]byte, 16)), frame(frameStateQuery, 0, 0, nil))
				f.Add(shared, frame(frameCTS, 1, 0, getBytes(&t)), frame(frameCTS, 1, 0, getBytes(&t)), frame(frameDevice, 1, 0, nil))
			}
		}
	}
	file, err := heap.NewFile("test")
	require.NoError(f, err)
	require.NoError(f, unix.Ftruncate(file, heapBytes))
	peer := heap.NewPeer(file)
	defer peer.Close()
	arena, err := memory.AllocHost(3*(n+guard) + guard)
	require.NoError(f, err)
	defer arena.Mem.Free()
	pattern := bytes.Repeat([]byte{0xa5}, arena.Bytes)

	f.Fuzz(func(t *testing.T, shared bool, first, second, third []byte) {
		copy(arena.Host(), pattern)
		s := &scriptedPeer{frames: [][]byte{first, second, third}, heap: peer}
		e := New(Config{Size: 2, Near: s, Control: s, MaxUnmatched: 1 << 20})
		var batch Batch
		messages := []Message{{Send: true, Peer: 1}, {Peer: 1}, {Peer: transport.AnyRank, UpTo: true, Address: Address{Tag: 1}}}
		for i := range messages {
			m := &messages[i]
			m.Call = transport.Signature{Kind: transport.Send, Count: n, ElemSize: 1, Type: reduceops.TypeUint8}
			if m.Data = arena.Window(guard+i*(n+guard), n); !shared {
				m.Data.Mem = nil
			}
			e.Post(&batch, m)
		}
		for range 8 {
			e.progress()
		}
		e.failEngine(errors.New("the script has ended"))
		require.Zero(t, batch.pending)
		for _, m := range messages[1:] {
			copy(m.Data.Host(), pattern)
		}
		require.True(t, bytes.Equal(pattern, arena.Host()), "memory outside the receives was written")
	})
}
