// Package core runs the calls of package comm: it validates them, orders them in lanes, waits for
// their peers and decides their failure. Package coll chooses and runs the algorithms.
package core

import (
	"errors"
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/reduceops"
)

// Op is the untyped content of a comm.Op.
type Op struct {
	kind     transport.Kind
	elemType reduceops.Type
	elemSize uint32
	rank     int // the root or the peer
	tag      int
	// A list of views has Ptr pointing to its first, and Bytes counting them.
	dst, src  memory.Region
	reduction *reduceops.Reduction
	extra     any // a *Status, a *Plan, a *Prepared, the body of a compound operation, or the error of a bad operator
}

// The special ranks of messages.
const (
	AnySource = transport.AnyRank
	NoRank    = -2
)

// Status is comm.Status.
type Status struct{ Source, Len int }

func (s *Status) set(source, length int) {
	if s != nil {
		*s = Status{source, length}
	}
}

// NewBarrier returns a Barrier.
func NewBarrier() Op { return Op{kind: transport.Barrier} }

// Init makes the zero o an operation that moves elements of type T. rank is the root or the peer.
func (o *Op) Init[T any](kind transport.Kind, rank int, dst, src *memory.Region) {
	var zero T
	o.kind, o.elemType, o.elemSize, o.rank = kind, reduceops.TypeOf[T](), uint32(unsafe.Sizeof(zero)), rank
	o.dst.Set(dst)
	o.src.Set(src)
}

// InitReduction makes the zero o an operation that combines elements with op.
func (o *Op) InitReduction[T any](kind transport.Kind, root int, dst, src *memory.Region, op reduceops.Op[T]) {
	var zero T
	o.kind, o.elemSize, o.rank = kind, uint32(unsafe.Sizeof(zero)), root
	o.dst.Set(dst)
	o.src.Set(src)
	if op == nil {
		o.extra, o.elemType = errors.New("op is nil"), reduceops.TypeOf[T]()
	} else if r, err := op().Reduction(); err != nil {
		o.extra, o.elemType = err, reduceops.TypeOf[T]()
	} else {
		o.reduction, o.elemType = r, r.Type
	}
}

// SetTag sets the tag of a message.
func (o *Op) SetTag(tag int) { o.tag = tag }

// SetStatus sets where a RecvUpTo describes its message.
func (o *Op) SetStatus(status *Status) { o.extra = status }

// SetPlan sets the plan of a Pull or a Push.
func (o *Op) SetPlan(plan *Plan) {
	if o.extra == nil {
		o.extra = plan
	}
}

// NewViewList returns the argument of a vector collective that stands for views.
func NewViewList(views []memory.Region) memory.Region {
	return memory.Region{Ptr: unsafe.Pointer(unsafe.SliceData(views)), Bytes: len(views)}
}

func getViews(list *memory.Region) []memory.Region {
	return unsafe.Slice((*memory.Region)(list.Ptr), list.Bytes)
}

// newSliceOp returns a collective that the library itself runs on Go slices.
func newSliceOp[T any](kind transport.Kind, root int, dst, src []T) (o Op) {
	o.Init[T](kind, root, new(memory.Of(dst)), new(memory.Of(src)))
	return o
}

// newAllGather returns the in-place AllGather of one element for each rank.
func newAllGather[T any](all []T, rank int) Op {
	return newSliceOp(transport.AllGather, 0, all, all[rank:rank+1])
}

func newBroadcast[T any](data []T, root int) Op {
	return newSliceOp(transport.Broadcast, root, data, data)
}
