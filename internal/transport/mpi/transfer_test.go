//go:build !nompi

package mpi

import (
	"bytes"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/internal/transport/link"
	"github.com/gpucomm/gpucomm/reduceops"
)

func shrinkChunks(t *testing.T, n int) {
	full := maxChunk
	maxChunk = n
	t.Cleanup(func() { maxChunk = full })
}

func makeRandomBytes(seed, n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed)}).Read(data)
	return data
}

func testZeroCopy(t *testing.T, r *rank) {
	shrinkChunks(t, 1<<17)
	testEmptySend(t, r)
	for id, n := range map[int]int{0: 0, 1: 1, 2: maxChunk, link.MaxTransferID - 1: 3*maxChunk + 5} {
		out, in := offHeap[byte](t, n), offHeap[byte](t, n+1)
		copy(out, makeRandomBytes(r.Rank(), n))
		send, err := r.StartSend(r.next(), id, pointer(out), n)
		require.NoError(t, err)
		require.Len(t, r.transfers.all[send].requests, max(1, (n+maxChunk-1)/maxChunk))
		receive, err := r.StartRecv(r.previous(), id, pointer(in), n)
		require.NoError(t, err)
		defer func() { // so that all are in flight at once, started in each rank's own order
			r.finish(t)(receive, nil)
			r.finish(t)(send, nil)
			require.True(t, bytes.Equal(append(makeRandomBytes(r.previous(), n), 0), in), "%d bytes", n)
		}()
	}
}

func testEmptySend(t *testing.T, r *rank) {
	const id = 5
	n := 3*maxChunk + 5
	in := offHeap[byte](t, n)
	copy(in, makeRandomBytes(0, n))
	receive, err := r.StartRecv(r.previous(), id, pointer(in), n)
	r.finish(t)(r.StartEmptySend(r.next(), id, n))
	r.finish(t)(receive, err)
	require.True(t, bytes.Equal(makeRandomBytes(0, n), in))
}

func testNative(t *testing.T, r *rank) {
	shrinkChunks(t, 4096)
	const root = 1
	for _, n := range []int{0, 1, 2500} {
		ramp := func(step, base int) []int32 {
			values := offHeap[int32](t, n)
			for i := range values {
				values[i] = int32(step*i + base)
			}
			return values
		}
		mine, sum := ramp(1, r.Rank()), ramp(3, 0+1+2)
		for _, inPlace := range []bool{false, true} {
			buffers := func() (dst, src []int32) {
				if src = ramp(1, r.Rank()); inPlace {
					return src, src
				}
				return ramp(0, 0), src
			}
			dst, src := buffers()
			r.finish(t)(r.StartAllReduce(pointer(dst), pointer(src), n, reduceops.TypeInt32, reduceops.OpSum))
			require.Equal(t, sum, dst)

			dst, src = buffers()
			r.finish(t)(r.StartReduce(pointer(dst), pointer(src), n, reduceops.TypeInt32, reduceops.OpSum, root))
			if r.Rank() == root {
				require.Equal(t, sum, dst)
			} else {
				require.Equal(t, mine, src)
			}
		}
	}
	r.finish(t)(r.StartAllReduce(nil, nil, 0, reduceops.TypeInt32, reduceops.OpSum))
	r.finish(t)(r.StartReduce(nil, nil, 0, reduceops.TypeInt32, reduceops.OpSum, root))
}

// operands gives random bits, or for floats values whose sums and products are the same in any
// order: each position draws from one group.
func operands(typ reduceops.Type, rank, n int) []byte {
	e := elements[typ]
	data := makeRandomBytes(rank+10*int(typ), n*typ.Size())
	tiny := math.SmallestNonzeroFloat64
	if e.size == 4 {
		tiny = math.SmallestNonzeroFloat32
	}
	groups := [][]float64{{1, -2, 0.5, 3}, {0, math.Copysign(0, -1)}, {math.NaN(), 1}, {math.Inf(1), math.Inf(-1), 2}, {tiny, 2 * tiny}}
	for i := 0; i < len(data); i += e.size {
		group := groups[i/e.size%len(groups)]
		switch value := group[int(data[i])%len(group)]; {
		case e.class == boolean:
			data[i] &= 1
		case e.class >= floating && e.size == 4:
			*(*float32)(unsafe.Pointer(&data[i])) = float32(value)
		case e.class >= floating:
			*(*float64)(unsafe.Pointer(&data[i])) = value
		}
	}
	return data
}

// comparableBits leaves out the payloads of NaNs.
func comparableBits(typ reduceops.Type, data []byte) []byte {
	data = slices.Clone(data)
	for e, i := elements[typ], 0; e.class >= floating && i < len(data); i += e.size {
		p := unsafe.Pointer(&data[i])
		if e.size == 4 && math.IsNaN(float64(*(*float32)(p))) || e.size == 8 && math.IsNaN(*(*float64)(p)) {
			copy(data[i:], bytes.Repeat([]byte{0xff}, e.size))
		}
	}
	return data
}

func oracle(typ reduceops.Type, op reduceops.Operator, ranks, n int) []byte {
	var srcs []unsafe.Pointer
	for rank := range ranks {
		srcs = append(srcs, pointer(operands(typ, rank, n)))
	}
	dst := make([]byte, n*typ.Size())
	reduceops.Builtin(typ, op).CombinePortable([]unsafe.Pointer{pointer(dst)}, srcs, n)
	return dst
}

// testArithmetic checks all that Computes accepts against the portable kernels, at lengths that
// reach the libraries' vector loops and their scalar tails.
func testArithmetic(t *testing.T, r *rank) {
	const longest = 257
	dst, src := offHeap[byte](t, 16*longest), offHeap[byte](t, 16*longest)
	accepted := 0
	for _, typ := range reduceops.Types() {
		for _, op := range reduceops.Operators() {
			if !r.Capabilities().Computes(typ, op) {
				_, err := r.StartAllReduce(pointer(dst), pointer(src), 1, typ, op)
				require.ErrorContains(t, err, "does not compute")
				continue
			}
			accepted++
			for _, n := range []int{1, longest} {
				expected := oracle(typ, op, r.Size(), n)
				copy(src, operands(typ, r.Rank(), n))
				r.finish(t)(r.StartAllReduce(pointer(dst), pointer(src), n, typ, op))
				assert.True(t, bytes.Equal(comparableBits(typ, expected), comparableBits(typ, dst[:len(expected)])), "%v of %d %v", op, n, typ)
			}
		}
	}
	require.GreaterOrEqual(t, accepted, 49)
}

func testConcurrent(t *testing.T, r *rank) {
	const rounds = 30
	value := offHeap[float64](t, 1)
	var natives sync.WaitGroup
	natives.Go(func() {
		for i := range rounds {
			value[0] = float64(i)
			transfer, err := r.StartAllReduce(pointer(value), pointer(value), 1, reduceops.TypeFloat64, reduceops.OpSum)
			if !assert.NoError(t, err) || !assert.NoError(t, pollUntil(r.ctx, func() (bool, error) { return r.Test(transfer) })) {
				return
			}
			assert.Equal(t, float64(3*i), value[0])
		}
	})
	defer natives.Wait()
	for i := range rounds {
		r.send(t, r.next(), []byte(strconv.Itoa(i)))
		require.Equal(t, strconv.Itoa(i), string(r.receive(t, r.previous())))
	}
	r.pollUntil(t, r, r.Flushed)
}

func testErrors(t *testing.T, r *rank) {
	memory := offHeap[byte](t, 16)
	var failure *Error
	_, err := r.StartReduce(nil, pointer(memory), 1, reduceops.TypeInt32, reduceops.OpSum, r.Size())
	require.ErrorAs(t, err, &failure)
	require.Regexp(t, "^mpi: MPI_Ireduce: .*(?i:invalid root)", err.Error())

	_, err = r.StartRecv(-1, 0, pointer(memory), 1)
	require.ErrorContains(t, err, "peer -1")
	_, err = r.StartSend(0, link.MaxTransferID, pointer(memory), 1)
	require.ErrorContains(t, err, "out of range")
	_, err = r.StartSend(0, 0, pointer(memory), -1)
	require.ErrorContains(t, err, "negative")
	require.ErrorContains(t, r.Commit(0), "without Reserve")

	receive, err := r.StartRecv(r.previous(), 0, pointer(memory), 4)
	require.NoError(t, err)
	r.finish(t)(r.StartSend(r.next(), 0, pointer(memory[8:]), 8))
	err = pollUntil(r.ctx, func() (bool, error) { return r.Test(receive) })
	require.ErrorAs(t, err, &failure)
	require.Contains(t, failure.Text, "truncated")
	_, err = r.Test(receive)
	require.ErrorContains(t, err, "not running")
}

func TestCountsPast31Bits(t *testing.T) {
	testenv.Long(t)
	if role() == "" {
		mpitest.Each(t, func(t *testing.T, m mpitest.MPI) { requirePass(t, launch(t, m, 2), 2, "rank") })
		return
	}
	const n = 1<<31 + 1
	r := join(t, testConfig())
	memory := offHeap[byte](t, n)
	if r.Rank() == 0 {
		memory[n-1] = 1
		r.finish(t)(r.StartSend(1, 0, pointer(memory), n))
	} else {
		r.finish(t)(r.StartRecv(0, 0, pointer(memory), n))
		require.EqualValues(t, 1, memory[n-1])
	}
	memory[n-1] = 4 << r.Rank()
	r.finish(t)(r.StartAllReduce(pointer(memory), pointer(memory), n, reduceops.TypeUint8, reduceops.OpOr))
	require.EqualValues(t, 12, memory[n-1])
}
