package conformance

import (
	"context"
	"slices"
	"unsafe"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/reduceops"
)

// Call runs a trial's operations once with the given root. It waits for Start, but not for Enqueue.
type Call func(ctx context.Context, root int) error

// NewCall returns the call that a benchmark times. It builds the Op inside the call, as a program
// does, and wraps contiguous Go slices with buffer.Of there too.
func (t *Trial) NewCall() Call {
	return t.bind(&submitter{comm: t.comm, verb: t.Verb})
}

func (t *Trial) bind(s *submitter) Call {
	if t.prepared != nil {
		return t.bindPrepared(s)
	}
	return t.element.bind(t, s)
}

// buildOps returns the operations for root, grouped by the call that submits them.
func (t *Trial) buildOps(root int) [][]comm.Op {
	recorder := &submitter{verb: record}
	_ = t.bind(recorder)(context.Background(), root) // recording cannot fail
	return recorder.recorded
}

// record is the verb that stores operations instead of running them.
const record = Enqueue + 1

// submitter applies a verb. It is not a function value, which would move every Op to the heap.
type submitter struct {
	comm     *comm.Comm
	verb     Verb
	recorded [][]comm.Op
}

func (s *submitter) submit(ctx context.Context, ops ...comm.Op) error {
	switch s.verb {
	case Do:
		return s.comm.Do(ctx, ops...)
	case Start:
		return s.comm.Start(ctx, ops...).Wait()
	case Enqueue:
		return s.comm.Enqueue(ctx, ops...)
	}
	s.recorded = append(s.recorded, slices.Clone(ops))
	return nil
}

// operand is the src or the dst of an operation, as a whole and by block.
type operand[T any] struct {
	view        buffer.Buffer[T]
	blockViews  []buffer.Buffer[T]
	slice       []T   // nil unless each call wraps it
	blockSlices [][]T // likewise
}

func newOperand[T any](s *side, wrapsSlices bool) *operand[T] {
	o := &operand[T]{view: castView[T](s.all())}
	for i := range s.blocks() {
		o.blockViews = append(o.blockViews, castView[T](s.block(i)))
	}
	if wrapsSlices {
		o.slice = o.view.Host()
		for _, view := range o.blockViews {
			o.blockSlices = append(o.blockSlices, view.Host())
		}
	}
	return o
}

// castView retypes a view, whose lengths are kept in bytes.
func castView[T any](b buffer.Buffer[byte]) buffer.Buffer[T] {
	return *(*buffer.Buffer[T])(unsafe.Pointer(&b))
}

// getView returns a pointer, as a result by value would be one more copy than a program makes.
func (o *operand[T]) getView() *buffer.Buffer[T] {
	if o.slice != nil {
		o.view = buffer.Of(o.slice)
	}
	return &o.view
}

func (o *operand[T]) getViews() []buffer.Buffer[T] {
	for i, block := range o.blockSlices {
		o.blockViews[i] = buffer.Of(block)
	}
	return o.blockViews
}

const ringTag = 77

// bindCall chooses the constructor once, so that the call itself does not dispatch on the operation.
func bindCall[T any](t *Trial, s *submitter, op reduceops.Op[T]) Call {
	wrapsSlices := t.memory == Slice && !t.Strided && s.verb != record
	dst, src := newOperand[T](&t.dst, wrapsSlices), newOperand[T](&t.src, wrapsSlices)
	next, previous := (t.rank+1)%t.size, (t.rank+t.size-1)%t.size
	if t.isPingPong() {
		return func(ctx context.Context, _ int) (err error) {
			if t.rank > 0 {
				err = s.submit(ctx, comm.Recv(*dst.getView(), previous, ringTag))
			}
			if err == nil {
				err = s.submit(ctx, comm.Send(*src.getView(), next, ringTag))
			}
			if err == nil && t.rank == 0 {
				err = s.submit(ctx, comm.Recv(*dst.getView(), previous, ringTag))
			}
			return err
		}
	}
	switch t.Operation {
	case "SendRecv":
		return func(ctx context.Context, _ int) error {
			return s.submit(ctx, comm.Send(*src.getView(), next, ringTag), comm.Recv(*dst.getView(), previous, ringTag))
		}
	case "RecvUpTo":
		return func(ctx context.Context, _ int) error {
			return s.submit(ctx, comm.Send(*src.getView(), next, ringTag), comm.RecvUpTo(*dst.getView(), comm.AnySource, ringTag, &t.status))
		}
	case "Barrier":
		return func(ctx context.Context, _ int) error {
			return s.submit(ctx, comm.Barrier())
		}
	case "Broadcast":
		return func(ctx context.Context, root int) error {
			return s.submit(ctx, comm.Broadcast(*dst.getView(), root))
		}
	case "Gather":
		return func(ctx context.Context, root int) error {
			return s.submit(ctx, comm.Gather(*dst.getView(), *src.getView(), root))
		}
	case "GatherV":
		return func(ctx context.Context, root int) error {
			return s.submit(ctx, comm.GatherV(dst.getViews(), *src.getView(), root))
		}
	case "Scatter":
		return func(ctx context.Context, root int) error {
			return s.submit(ctx, comm.Scatter(*dst.getView(), *src.getView(), root))
		}
	case "ScatterV":
		return func(ctx context.Context, root int) error {
			return s.submit(ctx, comm.ScatterV(*dst.getView(), src.getViews(), root))
		}
	case "AllGather":
		return func(ctx context.Context, _ int) error {
			return s.submit(ctx, comm.AllGather(*dst.getView(), *src.getView()))
		}
	case "AllGatherV":
		return func(ctx context.Context, _ int) error {
			return s.submit(ctx, comm.AllGatherV(dst.getViews(), *src.getView()))
		}
	case "AllToAll":
		return func(ctx context.Context, _ int) error {
			return s.submit(ctx, comm.AllToAll(*dst.getView(), *src.getView()))
		}
	case "AllToAllV":
		return func(ctx context.Context, _ int) error {
			return s.submit(ctx, comm.AllToAllV(dst.getViews(), src.getViews()))
		}
	case "Reduce":
		return func(ctx context.Context, root int) error {
			return s.submit(ctx, comm.Reduce(*dst.getView(), *src.getView(), op, root))
		}
	case "AllReduce":
		return func(ctx context.Context, _ int) error {
			return s.submit(ctx, comm.AllReduce(*dst.getView(), *src.getView(), op))
		}
	case "ReduceScatter":
		return func(ctx context.Context, _ int) error {
			return s.submit(ctx, comm.ReduceScatter(*dst.getView(), *src.getView(), op))
		}
	case "Scan":
		return func(ctx context.Context, _ int) error {
			return s.submit(ctx, comm.Scan(*dst.getView(), *src.getView(), op))
		}
	case "ExclusiveScan":
		return func(ctx context.Context, _ int) error {
			return s.submit(ctx, comm.ExclusiveScan(*dst.getView(), *src.getView(), op))
		}
	case "Pull":
		return func(ctx context.Context, _ int) error {
			return s.submit(ctx, comm.Pull(*dst.getView(), *src.getView(), t.plan))
		}
	case "Push":
		return func(ctx context.Context, _ int) error {
			return s.submit(ctx, comm.Push(*dst.getView(), *src.getView(), op, t.plan))
		}
	}
	panic("conformance: no constructor for operation " + t.Operation)
}

func (t *Trial) isPingPong() bool { return t.PingPong && t.Operation == "SendRecv" && t.size > 1 }
