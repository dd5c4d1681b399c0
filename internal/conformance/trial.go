package conformance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device"
)

// Trial is one rank's buffers for a case, filled and ready to run.
type Trial struct {
	Case
	comm       *comm.Comm
	rank, size int
	shape      shape
	element    element
	memory     Memory
	stream     *device.Stream
	arrays     []*array
	src, dst   side
	status     comm.Status
	plan       *comm.Plan
	prepared   [][]*comm.Prepared // by root, then by call; one entry if the operation has no root
	runIndex   int                // chooses the input values
}

// spare is how much longer than its message the buffer of RecvUpTo is.
const spare = 3

// Prepare allocates and fills the buffers. It is local, except for Pull, Push and a prepared case.
func (k Case) Prepare(ctx context.Context, c *comm.Comm) (*Trial, error) {
	t := &Trial{Case: k, comm: c, rank: c.Rank(), size: c.Size(), shape: shapes[k.Operation]}
	t.Type, t.Prepared = cmp.Or(t.Type, Types[0]), k.Prepared && CanPrepare(k.Operation)
	if k.MixedVerbs {
		t.Verb = k.Verb.rotate(t.rank)
	}
	operators := Operators(t.Type)
	operator := slices.IndexFunc(operators, func(name string) bool { return k.Operator == "" || strings.EqualFold(name, k.Operator) })
	switch {
	case t.shape.feeds == nil:
		return nil, fmt.Errorf("the operation %q is not one of %v", k.Operation, Operations)
	case operators == nil:
		return nil, fmt.Errorf("the type %q is not one of %v", k.Type, Types)
	case operator < 0:
		return nil, fmt.Errorf("the operator %q is not one of %v, which %s has", k.Operator, operators, t.Type)
	}
	if t.element = elements[t.Type][operator]; len(k.Memory) > 0 {
		t.memory = k.Memory[t.rank%len(k.Memory)]
	}
	err := t.allocate()
	if err == nil && t.shape.sparse {
		t.plan, err = c.Plan(ctx, t.Count, t.wanted(t.rank))
	}
	if err == nil {
		err = t.Reset()
	}
	if err == nil && t.Prepared {
		err = t.prepareOps(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, t.Free())
	}
	return t, nil
}

// length returns the elements that one rank has for another.
func (t *Trial) length(from, to int) int {
	switch {
	case !t.shape.varying || t.Even:
		return t.Count
	case !t.shape.srcSplit:
		to = 0
	case !t.shape.dstSplit:
		from = 0
	}
	if rng := t.random(forLengths, from, to); t.size < 3 || rng.IntN(6) > 0 {
		return t.Count - rng.IntN(t.Count/2+1)
	}
	return 0
}

func (t *Trial) allocate() (err error) {
	if t.memory == Device {
		d, err := t.comm.Device()
		if err != nil {
			return err
		}
		if t.stream, err = d.NewStream(); err != nil {
			return err
		}
	}
	size := t.element.size
	t.src.bounds, t.dst.bounds = []int{0}, []int{0}
	for peer := range t.size {
		if t.shape.srcSplit || peer == 0 {
			t.src.bounds = append(t.src.bounds, t.src.bounds[peer]+t.length(t.rank, peer)*size)
		}
		if t.shape.dstSplit || peer == 0 {
			t.dst.bounds = append(t.dst.bounds, t.dst.bounds[peer]+t.length(peer, t.rank)*size)
		}
	}
	if t.Operation == "RecvUpTo" {
		t.dst.bounds[1] += spare * size
	}
	larger, smaller := &t.dst, &t.src
	if t.shape.srcSplit {
		larger, smaller = smaller, larger
	}
	rng := t.random(forLayout, t.rank, 0)
	if larger.array, err = t.newArray(larger.bounds[larger.blocks()]/size, rng); err != nil {
		return err
	}
	if t.InPlace && !t.shape.separate || t.Operation == "Broadcast" {
		*smaller = side{larger.array, larger.bounds[t.rank%larger.blocks():][:2]}
		return nil
	}
	smaller.array, err = t.newArray(smaller.bounds[smaller.blocks()]/size, rng)
	return err
}

// Input returns all that the operation may read on this rank, as bytes.
func (t *Trial) Input() buffer.Buffer[byte] { return t.src.all() }

// Output returns all that the operation may write on this rank, as bytes.
func (t *Trial) Output() buffer.Buffer[byte] { return t.dst.all() }

// Uses reports whether this rank's input is read, and whether its output is written, for a root.
func (t *Trial) Uses(root int) (input, output bool) {
	for peer := range t.size {
		input = input || t.shape.feeds(t.rank, peer, root, t.size)
		output = output || t.shape.feeds(peer, t.rank, root, t.size)
	}
	return input, output
}

// Ops returns this rank's operations for any root. Verify expects the case's own.
func (t *Trial) Ops(root int) []comm.Op { return slices.Concat(t.buildOps(root)...) }

// Run runs the operations with the case's verb, and waits for them.
func (t *Trial) Run(ctx context.Context) error { return t.Verb.Run(ctx, t.comm, t.Ops(t.Root)...) }

// Run runs ops with the verb, and waits for them.
func (v Verb) Run(ctx context.Context, c *comm.Comm, ops ...comm.Op) error {
	s := submitter{comm: c, verb: v}
	if err := s.submit(ctx, ops...); err != nil || v != Enqueue {
		return err
	}
	return c.Flush(ctx)
}

// Reset puts the inputs and the guard cells back.
func (t *Trial) Reset() error {
	for _, a := range t.arrays {
		if t.memory != Device {
			t.paintBefore(a.whole.Host(), a)
			continue
		}
		image := make([]byte, a.whole.Len())
		t.paintBefore(image, a)
		if err := buffer.Copy(a.whole, buffer.Of(image)); err != nil {
			return err
		}
	}
	return nil
}

// Free releases the prepared operations, the plan, the buffers and the stream.
func (t *Trial) Free() (err error) {
	for _, p := range slices.Concat(t.prepared...) {
		err = errors.Join(err, p.Close())
	}
	if t.plan != nil {
		err = errors.Join(err, t.plan.Close())
	}
	for _, a := range t.arrays {
		err = errors.Join(err, a.whole.Free())
	}
	if t.stream != nil {
		err = errors.Join(err, t.stream.Close())
	}
	return err
}
