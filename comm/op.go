package comm

import (
	"unsafe"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/internal/core"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/reduceops"
)

// Op is an operation and its arguments. Making one does nothing, and it can be run again and again.
//
// Only element counts must agree between ranks, not strides or kinds of memory. Arguments that only
// the root needs are ignored elsewhere. Apart from the in-place form that a function names, a buffer
// that is written may overlap no other of the same call.
type Op struct{ inner core.Op }

// Special ranks for point-to-point operations.
const (
	// AnySource lets a receive match a message from any rank.
	AnySource = core.AnySource
	// NoRank makes a send or a receive do nothing, as at the edge of a grid.
	NoRank = core.NoRank
)

// Status describes the message that [RecvUpTo] got.
type Status struct {
	Source int // the sender's rank
	Len    int // in elements
}

// toRegion relies on a Buffer being a Region and nothing more.
func toRegion[T any](b *buffer.Buffer[T]) *memory.Region { return (*memory.Region)(unsafe.Pointer(b)) }

var _ [unsafe.Sizeof(buffer.Buffer[byte]{})]byte = [unsafe.Sizeof(memory.Region{})]byte{}

func toViewList[T any](views []buffer.Buffer[T]) memory.Region {
	return core.NewViewList(*(*[]memory.Region)(unsafe.Pointer(&views)))
}

// Send sends src to a rank, which may be this one. Messages match in order per lane, peer and tag.
// It may wait for its receive. Tags span 0 to [MaxTag].
func Send[T any](src buffer.Buffer[T], to, tag int) (o Op) {
	o.inner.Init[T](transport.Send, to, &memory.Region{}, toRegion(&src))
	o.inner.SetTag(tag)
	return o
}

// Recv receives a message of exactly dst's length.
func Recv[T any](dst buffer.Buffer[T], from, tag int) (o Op) {
	o.inner.Init[T](transport.Recv, from, toRegion(&dst), &memory.Region{})
	o.inner.SetTag(tag)
	return o
}

// RecvUpTo receives a message of at most dst's length, and describes it in st unless that is nil.
func RecvUpTo[T any](dst buffer.Buffer[T], from, tag int, st *Status) (o Op) {
	o.inner.Init[T](transport.RecvUpTo, from, toRegion(&dst), &memory.Region{})
	o.inner.SetTag(tag)
	o.inner.SetStatus((*core.Status)(st))
	return o
}

// Barrier waits until every rank has called it.
func Barrier() Op { return Op{core.NewBarrier()} }

// Broadcast copies the root's b to every other rank's.
func Broadcast[T any](b buffer.Buffer[T], root int) (o Op) {
	o.inner.Init[T](transport.Broadcast, root, toRegion(&b), toRegion(&b))
	return o
}

// Gather puts rank i's src in block i of the root's dst, which is Size times as long.
// In place, the root's src is its own block of dst.
func Gather[T any](dst, src buffer.Buffer[T], root int) (o Op) {
	o.inner.Init[T](transport.Gather, root, toRegion(&dst), toRegion(&src))
	return o
}

// GatherV is [Gather] with a view for each rank, as long as that rank's src.
func GatherV[T any](dst []buffer.Buffer[T], src buffer.Buffer[T], root int) (o Op) {
	o.inner.Init[T](transport.GatherV, root, new(toViewList(dst)), toRegion(&src))
	return o
}

// Scatter puts block i of the root's src, which is Size times as long as dst, in rank i's dst.
// In place, the root's dst is its own block of src.
func Scatter[T any](dst, src buffer.Buffer[T], root int) (o Op) {
	o.inner.Init[T](transport.Scatter, root, toRegion(&dst), toRegion(&src))
	return o
}

// ScatterV is [Scatter] with a view for each rank, as long as that rank's dst.
func ScatterV[T any](dst buffer.Buffer[T], src []buffer.Buffer[T], root int) (o Op) {
	o.inner.Init[T](transport.ScatterV, root, toRegion(&dst), new(toViewList(src)))
	return o
}

// AllGather is [Gather] to every rank.
func AllGather[T any](dst, src buffer.Buffer[T]) (o Op) {
	o.inner.Init[T](transport.AllGather, 0, toRegion(&dst), toRegion(&src))
	return o
}

// AllGatherV is [GatherV] to every rank.
func AllGatherV[T any](dst []buffer.Buffer[T], src buffer.Buffer[T]) (o Op) {
	o.inner.Init[T](transport.AllGatherV, 0, new(toViewList(dst)), toRegion(&src))
	return o
}

// AllToAll puts block j of rank i's src in block i of rank j's dst. Both have Size blocks.
func AllToAll[T any](dst, src buffer.Buffer[T]) (o Op) {
	o.inner.Init[T](transport.AllToAll, 0, toRegion(&dst), toRegion(&src))
	return o
}

// AllToAllV puts rank i's src[j] in rank j's dst[i], which has the same length.
func AllToAllV[T any](dst, src []buffer.Buffer[T]) (o Op) {
	o.inner.Init[T](transport.AllToAllV, 0, new(toViewList(dst)), new(toViewList(src)))
	return o
}

// Reduce combines all ranks' src, element by element, into the root's dst.
// In place, the two are the same view.
func Reduce[T any](dst, src buffer.Buffer[T], op reduceops.Op[T], root int) (o Op) {
	o.inner.InitReduction(transport.Reduce, root, toRegion(&dst), toRegion(&src), op)
	return o
}

// AllReduce is [Reduce] to every rank. All get the same bits.
func AllReduce[T any](dst, src buffer.Buffer[T], op reduceops.Op[T]) (o Op) {
	o.inner.InitReduction(transport.AllReduce, 0, toRegion(&dst), toRegion(&src), op)
	return o
}

// ReduceScatter combines block i of all ranks' src, which is Size times as long as dst, into rank i's
// dst. In place, dst is this rank's block of src.
func ReduceScatter[T any](dst, src buffer.Buffer[T], op reduceops.Op[T]) (o Op) {
	o.inner.InitReduction(transport.ReduceScatter, 0, toRegion(&dst), toRegion(&src), op)
	return o
}

// Scan combines the src of ranks 0 to i into rank i's dst. In place, the two are the same view.
func Scan[T any](dst, src buffer.Buffer[T], op reduceops.Op[T]) (o Op) {
	o.inner.InitReduction(transport.Scan, 0, toRegion(&dst), toRegion(&src), op)
	return o
}

// ExclusiveScan is [Scan] of ranks 0 to i-1. It leaves rank 0's dst alone.
func ExclusiveScan[T any](dst, src buffer.Buffer[T], op reduceops.Op[T]) (o Op) {
	o.inner.InitReduction(transport.ExclusiveScan, 0, toRegion(&dst), toRegion(&src), op)
	return o
}
