package bench

import (
	"context"
	"errors"
	"slices"
	"time"
	"unsafe"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/reduceops"
)

const (
	minBatches = 3
	maxBatches = 5
)

// loop makes one rank's calls.
type loop struct {
	comm          *comm.Comm
	trial         *conformance.Trial
	regionsByRoot []rootRegions // by root
	root          int           // of the next call
	call          conformance.Call
	hops          int             // that a call stands for
	fresh         *bufferAccessor // nil for reused buffers
}

// rootRegions is a rank's part in a call with one root.
type rootRegions struct{ input, output memory.Region }

func region(b buffer.Buffer[byte]) memory.Region { return *(*memory.Region)(unsafe.Pointer(&b)) }

func newLoop(c *comm.Comm, k Cell, t *conformance.Trial) *loop {
	l := &loop{comm: c, trial: t, regionsByRoot: make([]rootRegions, c.Size()), call: t.NewCall(), hops: 1}
	if k.Operation == PingPong {
		l.hops = c.Size()
	}
	input, output := region(t.Input()), region(t.Output())
	for root := range l.regionsByRoot {
		rootRegions := &l.regionsByRoot[root]
		reads, writes := t.Uses(root)
		if reads || k.Operation == "ExclusiveScan" { // MPI may read the last rank's too
			rootRegions.input = input
		}
		if writes && (k.Operation != "Broadcast" || !reads) {
			rootRegions.output = output
		}
	}
	switch k.Operation {
	case CombineValue:
		x, sum := (*float64)(input.Ptr), (*float64)(output.Ptr)
		l.call = func(ctx context.Context, _ int) (err error) {
			*sum, err = comm.Combine(ctx, c, *x, reduceops.Sum)
			return err
		}
	case Copy:
		l.call = func(context.Context, int) error { return move(&output, &input) }
	case Idle, Download: // the latter gets its call with its pinned memory
		l.call = func(context.Context, int) error { return nil }
	case Combine:
		l.call = combiner(k, &output, &input)
	}
	return l
}

// combiner returns the function that combines src into dst, both contiguous on the host.
func combiner(k Cell, dst, src *memory.Region) conformance.Call {
	types, operators := reduceops.Types(), reduceops.Operators()
	reduction := reduceops.Builtin(
		types[slices.IndexFunc(types, func(t reduceops.Type) bool { return t.String() == k.Type })],
		operators[slices.IndexFunc(operators, func(op reduceops.Operator) bool { return op.String() == k.Operator })])
	operands, count := []unsafe.Pointer{dst.Ptr, src.Ptr}, k.Bytes/reduction.Type.Size()
	return func(context.Context, int) error {
		reduction.Combine(operands[:1], operands, count)
		return nil
	}
}

// finish waits for what the calls left on the stream.
func (l *loop) finish(ctx context.Context) error {
	if s := l.trial.Input().Stream(); s != nil {
		return errors.Join(l.comm.Flush(ctx), s.Sync())
	}
	return nil
}

// batch returns the time that the slowest rank took for that many calls.
func (l *loop) batch(ctx context.Context, calls int) (time.Duration, error) {
	err := l.comm.Do(ctx, comm.Barrier())
	began := time.Now()
	for ; calls > 0 && err == nil; calls-- {
		t := &l.regionsByRoot[l.root]
		if l.fresh == nil {
			err = l.call(ctx, l.root)
		} else if err = l.fresh.rewrite(&t.input); err == nil {
			if err = l.call(ctx, l.root); err == nil {
				err = l.fresh.consume(&t.output)
			}
		}
		if l.root++; l.root == len(l.regionsByRoot) {
			l.root = 0
		}
	}
	if err == nil {
		err = l.finish(ctx)
	}
	if err != nil {
		return 0, err
	}
	return comm.Combine(ctx, l.comm, time.Since(began), reduceops.Max)
}

// median returns the microseconds of a call. Every rank takes the same steps, as batch gives all the
// same time.
func median(budget time.Duration, batch func(calls int) (time.Duration, error)) (float64, error) {
	share, calls := budget/(maxBatches+1), 1
	_, err := batch(calls)
	var t time.Duration
	for err == nil {
		if t, err = batch(calls); t >= share/2 {
			break
		}
		calls = int(float64(calls) * min(float64(share)/float64(t), 16))
	}
	var times []time.Duration
	for spent := time.Duration(0); err == nil && (len(times) < minBatches || len(times) < maxBatches && spent < budget); spent += t {
		t, err = batch(calls)
		times = append(times, t)
	}
	if err != nil {
		return 0, err
	}
	slices.Sort(times)
	return float64(times[len(times)/2]) / float64(time.Microsecond) / float64(calls), nil
}

func (l *loop) time(ctx context.Context, mode string, budget time.Duration) (microseconds float64, err error) {
	if l.fresh = nil; mode == Fresh {
		if l.fresh, err = newBufferAccessor(l.trial); err != nil {
			return 0, err
		}
		defer func() { err = errors.Join(err, l.fresh.free()) }()
	}
	microseconds, err = median(budget, func(calls int) (time.Duration, error) { return l.batch(ctx, calls) })
	return microseconds / float64(l.hops), err
}

// check makes one more call, on known inputs, verifies it, and returns the route that it took.
func (l *loop) check(ctx context.Context) (comm.Route, error) {
	before := l.comm.Stats()
	err := l.trial.Reset()
	if err == nil {
		err = l.call(ctx, l.trial.Root)
	}
	if err == nil {
		err = l.finish(ctx)
	}
	if err == nil {
		err = l.trial.Verify()
	}
	return l.trial.GetRouteTaken(before), err
}
