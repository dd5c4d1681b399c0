package conformance

import (
	"unsafe"

	"github.com/gpucomm/gpucomm/reduceops"
)

// Types lists the element types. The opaque one is a struct, with a user's operator.
var Types []string

// Operators lists the operators of a type.
func Operators(typ string) (names []string) {
	for _, e := range elements[typ] {
		names = append(names, e.reduction.Operator.String())
	}
	return names
}

// ElementSize returns the bytes of an element of one of [Types].
func ElementSize(typ string) int { return elements[typ][0].size }

// element is a type with one of its operators.
type element struct {
	size      int
	reduction *reduceops.Reduction
	bind      func(*Trial, *submitter) Call
}

var elements = map[string][]element{}

func add[T any](ops ...reduceops.Op[T]) {
	name := reduceops.TypeOf[T]().String()
	if elements[name] == nil {
		Types = append(Types, name)
	}
	for _, op := range ops {
		reduction, err := op().Reduction()
		if err != nil {
			panic(err)
		}
		elements[name] = append(elements[name], element{
			int(unsafe.Sizeof(*new(T))), reduction, func(t *Trial, s *submitter) Call { return bindCall(t, s, op) },
		})
	}
}

func addOrdered[T reduceops.Ordered]() {
	add[T](reduceops.Sum, reduceops.Prod, reduceops.Min, reduceops.Max)
}

func addFloat[T reduceops.Float]() {
	addOrdered[T]()
	add[T](reduceops.Avg)
}

func addInteger[T reduceops.Integer]() {
	addOrdered[T]()
	add[T](reduceops.And, reduceops.Or, reduceops.Xor)
}

// affine is the map x → Scale·x + Shift. Composing them is associative but not commutative, and 12
// bytes divide no chunk.
type affine struct{ Scale, Shift, Sum uint32 }

func compose(acc, next []affine) {
	for i, n := range next {
		acc[i] = affine{acc[i].Scale * n.Scale, acc[i].Shift*n.Scale + n.Shift, acc[i].Sum + n.Sum}
	}
}

func init() {
	addFloat[float32]()
	addFloat[float64]()
	addFloat[reduceops.Float16]()
	addFloat[reduceops.BFloat16]()
	add[complex64](reduceops.Sum, reduceops.Prod, reduceops.Avg)
	add[complex128](reduceops.Sum, reduceops.Prod, reduceops.Avg)
	addInteger[int8]()
	addInteger[int16]()
	addInteger[int32]()
	addInteger[int64]()
	addInteger[uint8]()
	addInteger[uint16]()
	addInteger[uint32]()
	addInteger[uint64]()
	add[bool](reduceops.And, reduceops.Or, reduceops.Xor)
	add[reduceops.Loc[float64]](reduceops.MinLoc, reduceops.MaxLoc)
	add[reduceops.Loc[int32]](reduceops.MinLoc, reduceops.MaxLoc)
	add(reduceops.Func(compose))
}
