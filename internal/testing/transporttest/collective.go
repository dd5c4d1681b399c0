package transporttest

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/reduceops"
)

// Collective is a call on Go's memory that any number of ranks can make.
type Collective struct {
	Kind        transport.Kind
	Element     Element
	Count, Root int
	Strided     bool
	// InPlace holds for the kinds whose src can be the whole dst.
	InPlace bool
}

// Element is a type with an operator, and a way to fill a buffer with values of it.
type Element struct {
	Name      string
	Size      int
	Reduction *reduceops.Reduction
	fill      func(b []byte, rng *rand.Rand)
}

// String returns the name.
func (e Element) String() string { return e.Name }

// ElementOf describes a reduction of the values that draw makes.
func ElementOf[T any](name string, op reduceops.Op[T], draw func(*rand.Rand) T) Element {
	var zero T
	size := int(unsafe.Sizeof(zero))
	reduction, err := op().Reduction()
	if err != nil {
		panic(err)
	}
	return Element{name, size, reduction, func(b []byte, rng *rand.Rand) {
		for at := 0; at < len(b); at += size {
			*(*T)(unsafe.Pointer(&b[at])) = draw(rng)
		}
	}}
}

// Affine is the composition of maps x ↦ ax + b, which shows operands that are out of order. Its size
// divides no power of two.
var Affine = ElementOf("affine", reduceops.Func(func(acc, next [][3]uint32) {
	for i, f := range next {
		acc[i] = [3]uint32{acc[i][0] * f[0], acc[i][1]*f[0] + f[1], acc[i][2] + f[2]}
	}
}), func(rng *rand.Rand) [3]uint32 { return [3]uint32{rng.Uint32() | 1, rng.Uint32(), rng.Uint32()} })

// Calls returns each rank's call, and a function that checks all their buffers afterwards.
func (k Collective) Calls(ranks int) (calls []transport.Call, verify func() error) {
	rng, shape := rand.New(rand.NewPCG(uint64(k.Count), uint64(ranks))), k.Kind.Shape()
	calls = make([]transport.Call, ranks)
	var buffers [][]byte
	allocate := func(count int) memory.Region {
		size, n := k.Element.Size, count*k.Element.Size
		r := memory.Region{Bytes: n}
		if k.Strided && count > 3 {
			r.Layout = memory.Layout{Width: 3 * size, Stride: 4 * size}
			n += count / 3 * size
		}
		buffer := make([]byte, n+16*size)
		k.Element.fill(buffer, rng)
		r.Ptr, buffers = unsafe.Pointer(&buffer[8*size]), append(buffers, buffer)
		return r
	}
	blocks := func(n int) (list []memory.Region) {
		for range n {
			list = append(list, allocate(rng.IntN(k.Count+1)))
		}
		return list
	}
	for rank := range calls {
		c := &calls[rank]
		c.Signature = transport.Signature{Kind: k.Kind, Count: k.Count, ElemSize: uint32(k.Element.Size), Type: k.Element.Reduction.Type}
		if c.Rank, c.Size = rank, ranks; shape.Rooted() {
			c.Root = int32(k.Root)
		}
		if shape.Reduces {
			c.Reduction, c.Operator = k.Element.Reduction, k.Element.Reduction.Operator
		}
		switch {
		case !c.Sends(rank):
		case !shape.IsVector:
			c.Src = allocate(k.Count * c.SrcBlocks())
		case shape.SrcSplit:
			c.Srcs = blocks(ranks)
		default:
			c.Src = blocks(1)[0]
		}
	}
	var block memory.Region
	for rank := range calls {
		switch c := &calls[rank]; {
		case !c.Receives(rank):
		case c.Sends(rank) && (k.Kind == transport.Broadcast || k.InPlace && !shape.SrcSplit && !shape.DstSplit):
			c.Dst = c.Src
		case !shape.IsVector:
			c.Dst = allocate(k.Count * c.DstBlocks())
		case !shape.DstSplit:
			calls[k.Root].Out(&block, rank)
			c.Dst = allocate(block.Bytes / k.Element.Size)
		default:
			for from := range calls {
				calls[from].Out(&block, rank)
				c.Dsts = append(c.Dsts, allocate(block.Bytes/k.Element.Size))
			}
		}
		calls[rank].SetFlags()
	}
	return calls, expect(calls, buffers)
}

// expect runs the calls serially on their own buffers, keeps the outcome, and puts back the inputs.
func expect(calls []transport.Call, buffers [][]byte) (verify func() error) {
	other := make([][]byte, len(buffers))
	for i, buffer := range buffers {
		other[i] = bytes.Clone(buffer)
	}
	runSerially(calls)
	for i, buffer := range buffers {
		want := bytes.Clone(buffer)
		copy(buffer, other[i])
		other[i] = want
	}
	return func() error {
		for i, buffer := range buffers {
			if bytes.Equal(buffer, other[i]) {
				continue
			}
			at := 0
			for buffer[at] == other[i][at] {
				at++
			}
			return fmt.Errorf("byte %d of %d in buffer %d is %#x, not %#x", at, len(buffer), i, buffer[at], other[i][at])
		}
		return nil
	}
}

func runSerially(calls []transport.Call) {
	var writes []func()
	var result []byte
	for to := range calls {
		c, shape := &calls[to], calls[to].Kind.Shape()
		var inputs []unsafe.Pointer
		for from, end := c.Senders(to); from < end && (to == 0 || c.Kind != transport.AllReduce); from++ {
			var in, out memory.Region
			calls[from].Out(&out, to)
			input := make([]byte, out.Bytes+8)
			out.Read(unsafe.Pointer(&input[0]), 0, out.Bytes)
			if inputs = append(inputs, unsafe.Pointer(&input[0])); !shape.Reduces {
				c.In(&in, from)
				writes = append(writes, func() { in.Write(unsafe.Pointer(&input[0]), 0, in.Bytes) })
			}
		}
		if shape.Reduces && inputs != nil {
			result = make([]byte, c.BlockBytes()+8)
			c.Reduction.CombinePortable([]unsafe.Pointer{unsafe.Pointer(&result[0])}, inputs, c.Count)
		}
		if own := result; shape.Reduces && c.Receives(to) {
			writes = append(writes, func() { c.Dst.Write(unsafe.Pointer(&own[0]), 0, c.Dst.Bytes) })
		}
	}
	for _, write := range writes {
		write()
	}
}

// Check runs k on the group that each rank makes, and compares every byte with the serial outcome.
func (k Collective) Check(n *Network, ranks int, group func(rank int) transport.Team) error {
	calls, verify := k.Calls(ranks)
	err := n.Run(ranks, func(rank int, w *transport.Waiter) error { return transport.Do(group(rank), w, &calls[rank]) })
	if err == nil {
		err = verify()
	}
	if err != nil {
		return fmt.Errorf("%+v on %d ranks: %w", k, ranks, err)
	}
	return nil
}
