package conformance

import (
	"bytes"
	"encoding/binary"
	"math"
	"math/rand/v2"

	"github.com/gpucomm/gpucomm/reduceops"
)

// period is how often a block's values repeat, which keeps the oracle quick on huge buffers. It is
// prime, so that a misplaced chunk shows.
const period = 1021

var order = binary.NativeEndian

// float reads and writes one floating-point number.
type float struct {
	size int
	get  func([]byte) float64
	put  func([]byte, float64)
}

var (
	float32s = &float{4,
		func(b []byte) float64 { return float64(math.Float32frombits(order.Uint32(b))) },
		func(b []byte, x float64) { order.PutUint32(b, math.Float32bits(float32(x))) }}
	float64s = &float{8,
		func(b []byte) float64 { return math.Float64frombits(order.Uint64(b)) },
		func(b []byte, x float64) { order.PutUint64(b, math.Float64bits(x)) }}
	floats = map[reduceops.Type]*float{
		reduceops.TypeFloat32: float32s, reduceops.TypeComplex64: float32s,
		reduceops.TypeFloat64: float64s, reduceops.TypeComplex128: float64s,
		reduceops.TypeFloat16: {2,
			func(b []byte) float64 { return float64(reduceops.Float16(order.Uint16(b)).Float32()) },
			func(b []byte, x float64) { order.PutUint16(b, uint16(reduceops.NewFloat16(float32(x)))) }},
		reduceops.TypeBFloat16: {2,
			func(b []byte) float64 { return float64(reduceops.BFloat16(order.Uint16(b)).Float32()) },
			func(b []byte, x float64) { order.PutUint16(b, uint16(reduceops.NewBFloat16(float32(x)))) }},
	}
)

// values returns a period of the input that a rank has in a block, or n elements if that is less.
func (t *Trial) values(rank, block, n int) []byte {
	rng, typ, size := t.random(forValues, rank, block+t.runIndex*t.size), t.element.reduction.Type, t.element.size
	data := make([]byte, min(n, period)*size+7)
	for i := 0; i+8 <= len(data); i += 8 {
		order.PutUint64(data[i:], rng.Uint64())
	}
	data = data[:len(data)-7]
	rng = t.random(forValues, rank+t.size, block+t.runIndex*t.size) // so that a shorter block is a prefix
	switch f := floats[typ&^reduceops.TypeLoc]; {
	case typ&reduceops.TypeLoc != 0:
		clear(data)
		for i := 0; i < len(data); i += size {
			if data[i] = byte(rng.IntN(4)); f != nil {
				f.put(data[i:], t.number(rng, 0))
			}
			order.PutUint64(data[i+8:], rng.Uint64N(1000))
		}
	case f != nil:
		for i := 0; i < len(data); i += f.size {
			f.put(data[i:], t.number(rng, i%size))
		}
	case typ == reduceops.TypeBool:
		for i := range data {
			data[i] &= 1
		}
	}
	return data
}

// number returns a float that suits the operator, for the given offset in an element.
func (t *Trial) number(rng *rand.Rand, offset int) float64 {
	switch op := t.element.reduction.Operator; {
	case !t.shape.reduces:
		return rng.NormFloat64()
	case op != reduceops.OpSum && op != reduceops.OpAvg && op != reduceops.OpProd:
		if rng.IntN(8*t.size) == 0 {
			return math.NaN()
		}
		return pick(rng, []float64{0, math.Copysign(0, -1), 1, 2.5, -1, 7})
	case t.Rounding:
		return rng.NormFloat64()
	case op != reduceops.OpProd:
		return float64(rng.IntN(5) - 2)
	case offset > 0:
		return 0
	case rng.IntN(t.size) == 0:
		return pick(rng, []float64{2, -0.5})
	}
	return pick(rng, []float64{1, -1})
}

// same compares two elements. Any NaN stands for any other, a Loc's padding means nothing, and the
// sign of a zero in a complex product depends on the order.
func (t *Trial) same(a, b []byte) bool {
	r := t.element.reduction
	if r.Type&reduceops.TypeLoc != 0 {
		if !bytes.Equal(a[8:], b[8:]) {
			return false
		}
		size := (r.Type &^ reduceops.TypeLoc).Size()
		a, b = a[:size], b[:size]
	}
	f := floats[r.Type&^reduceops.TypeLoc]
	if f == nil || !t.shape.reduces {
		return bytes.Equal(a, b)
	}
	for i := 0; i < len(a); i += f.size {
		x, y := f.get(a[i:]), f.get(b[i:])
		signMatters := t.Rounding || r.Operator != reduceops.OpProd
		if !(math.IsNaN(x) && math.IsNaN(y)) && (x != y || signMatters && math.Signbit(x) != math.Signbit(y)) {
			return false
		}
	}
	return true
}

// repeat fills dst with copies of pattern.
func repeat(dst, pattern []byte) {
	for n := copy(dst, pattern); n > 0 && n < len(dst); n *= 2 {
		copy(dst[n:], dst[:n])
	}
}
