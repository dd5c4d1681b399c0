package shm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/heap"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/wait"
	"github.com/gpucomm/gpucomm/reduceops"
)

// checkerFunc is an AbortChecker, which a waiter calls between Arm and Sleep.
type checkerFunc func() error

func (f checkerFunc) Check([]int) error         { return f() }
func (checkerFunc) DeferRelease(release func()) { release() }

type receiverFunc func(frame []byte)

func (f receiverFunc) Deliver(_ int, frame []byte) bool { f(frame); return true }

func encodeWords(values ...int) (text []byte) {
	for _, value := range values {
		text = binary.NativeEndian.AppendUint64(text, uint64(value))
	}
	return text
}

// FuzzRing gives a ring's cells any lengths, and requires every frame to lie in the ring.
func FuzzRing(f *testing.F) {
	f.Add(encodeWords(0, 56, 57, 32768, 32767, 100))
	f.Add(bytes.Repeat(encodeWords(30000), 20))
	f.Add(encodeWords(32769))
	f.Add(encodeWords(-1))
	f.Fuzz(func(t *testing.T, lengths []byte) {
		nodes, _ := openSegments(t, 2)
		r, sent, got := &nodes[0].in[1], 0, 0
		for ; sent < min(len(lengths)/8, ringCells); sent++ {
			r.cells[sent].length = uint32(binary.NativeEndian.Uint64(lengths[8*sent:]))
			r.cells[sent].number.Store(uint32(sent + 1))
		}
		_, err := nodes[0].Poll(receiverFunc(func(frame []byte) {
			got++
			start := uintptr(unsafe.Pointer(unsafe.SliceData(frame))) - uintptr(unsafe.Pointer(r.cells))
			require.LessOrEqual(t, start+uintptr(len(frame)), unsafe.Sizeof(*r.cells)+uintptr(len(r.data)))
			require.Zero(t, start%8)
		}))
		require.Equal(t, err == nil, got == sent)
	})
}

// FuzzTeam has a peer post the same call, and then puts anything in its slot. The call may fail
// or give a wrong result, but it must touch no memory but its own buffers and the peer's heap.
func FuzzTeam(f *testing.F) {
	for kind := transport.Broadcast; kind <= transport.ExclusiveScan; kind++ {
		for _, count := range []uint16{3, 1000, 20000} {
			for _, garbage := range [][]byte{
				nil, encodeWords(-8, -8), encodeWords(0, math.MaxInt), encodeWords(0, 1<<40), encodeWords(0, -1), encodeWords(1<<20 - 4), encodeWords(0, 4, 0, 0, 0, 0, 4000, 4, 1<<60, 0),
			} {
				f.Add(uint8(kind), count, count == 1000, uint32(len(garbage)/64)*uint32(transport.Strided), garbage)
			}
		}
	}
	nodes, segments := openSegments(f, 2)
	require.NoError(f, nodes[0].heaps[0].Close())
	nodes[0].heaps[0] = heap.NewPeer(newFile(f, 1<<20))
	nodes[0].heaps[1] = nodes[0].heaps[0]
	const guard, maxBytes = 256, 2 * 4 * math.MaxUint16
	arena, err := memory.AllocHost(2*maxBytes + 3*guard)
	require.NoError(f, err)
	defer arena.Mem.Free()
	sum, err := reduceops.Sum[int32]().Reduction()
	require.NoError(f, err)
	pattern := bytes.Repeat([]byte{0xa5}, arena.Bytes)

	f.Fuzz(func(t *testing.T, kind uint8, count uint16, shared bool, flip uint32, garbage []byte) {
		if !transport.Kind(kind).Collective() {
			return
		}
		copy(arena.Host(), pattern)
		clear(segments[0].mem)
		call := func(rank int) *transport.Call {
			c := &transport.Call{Rank: rank, Size: 2, Signature: transport.Signature{Count: int(count), ElemSize: 4, Root: 1, Kind: transport.Kind(kind)}}
			if c.Kind.Shape().Reduces {
				c.Reduction = sum
			}
			if c.Kind.Shape().ToRoot {
				c.Root = 0
			}
			own := arena
			if !shared {
				own.Mem = nil
			}
			c.Src, c.Dst = own.Window(guard, c.BlockBytes()*c.SrcBlocks()), own.Window(2*guard+maxBytes, c.BlockBytes()*c.DstBlocks())
			c.SetFlags()
			return c
		}
		mine, theirs, c := segments[0].NewTeam(0, nil), segments[1].NewTeam(0, nil), call(0)
		if c.Kind.Shape().IsVector {
			c.Label = &transport.Signature{Kind: c.Kind}
		}
		peerCall := call(1)
		peerCall.Label = c.Label
		theirs.PostHeader(peerCall)
		s := theirs.getCurrentSlots()[1]
		s.flags, s.content = s.flags^transport.Flags(flip), s.content^content(flip>>16)
		copy(unsafe.Slice(&s.small[0], transport.SlotBytes), garbage)
		first := bytes.Clone(unsafe.Slice((*byte)(unsafe.Pointer(s)), 1024))
		_ = transport.Do(mine, &transport.Waiter{Policy: new(wait.Policy), AbortChecker: checkerFunc(func() error {
			if theirs.epoch > 100 { // the peer may claim blocks of any length for the others
				return errors.New("enough")
			}
			copy(unsafe.Slice((*byte)(unsafe.Pointer(theirs.getNextSlot())), len(first))[4:], first[4:])
			theirs.postEpoch()
			return nil
		})}, c)
		copy(c.Dst.Host(), pattern)
		require.True(t, bytes.Equal(pattern, arena.Host()), "memory outside dst was written")
	})
}
