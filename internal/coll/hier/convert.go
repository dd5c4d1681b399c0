package hier

import (
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/reduceops"
)

func castSlice[T any](r *memory.Region) []T {
	var zero T
	return unsafe.Slice((*T)(r.Ptr), r.Bytes/int(unsafe.Sizeof(zero)))
}

// widenToFloat32 fills contiguous wide with the 16-bit floats of src as float32.
func widenToFloat32(t reduceops.Type, wide, src *memory.Region) {
	in, out := *src, castSlice[float32](wide)
	if src.Strided() { // pack it into the upper half, which the loops overwrite only behind themselves
		in = wide.Window(src.Bytes, src.Bytes)
		memory.CopyHost(&in, src)
	}
	if t == reduceops.TypeFloat16 {
		for i, x := range castSlice[reduceops.Float16](&in)[:len(out)] {
			out[i] = x.Float32()
		}
		return
	}
	for i, x := range castSlice[reduceops.BFloat16](&in)[:len(out)] {
		out[i] = x.Float32()
	}
}

// finalizeResult makes the result of c from the total over all nodes, which is contiguous and is overwritten.
func finalizeResult(c *transport.Call, dst, total *memory.Region) {
	switch {
	case c.Operator != reduceops.OpAvg:
	case c.Type == reduceops.TypeFloat64 || c.Type == reduceops.TypeComplex128:
		divideByRanks(castSlice[float64](total), c.Size)
	default:
		divideByRanks(castSlice[float32](total), c.Size)
	}
	result := total.Window(0, dst.Bytes)
	switch {
	case total.Bytes == dst.Bytes:
	case c.Type == reduceops.TypeFloat16:
		out := castSlice[reduceops.Float16](&result)
		for i, x := range castSlice[float32](total)[:len(out)] {
			out[i] = reduceops.NewFloat16(x)
		}
	default:
		out := castSlice[reduceops.BFloat16](&result)
		for i, x := range castSlice[float32](total)[:len(out)] {
			out[i] = reduceops.NewBFloat16(x)
		}
	}
	memory.CopyHost(dst, &result)
}

func divideByRanks[F float32 | float64](sums []F, ranks int) {
	for i := range sums {
		sums[i] /= F(ranks)
	}
}
