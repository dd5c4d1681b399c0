package randomprogram

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/reduceops"
)

// step is one call, with new buffers whose values name the step and the rank.
type step struct {
	*program
	index, length int
	plan          *comm.Plan
	memory        conformance.Memory
	verb          conformance.Verb

	ops          []comm.Op
	onlyReceives bool
	buffers      []buffer.Buffer[int64]
	outputs      []output
	prepared     *comm.Prepared
	err          error // of an allocation or of Prepare
}

type output struct {
	buffer.Buffer[int64]
	expected int64
}

var stepKinds = []struct {
	name  string
	build func(*step)
}{
	{"ring", (*step).addRing},
	{"fan-in", (*step).addFanIn},
	{"Pull", (*step).addPull},
	{"Push", (*step).addPush},
	{"AllReduce", (*step).addAllReduce},
	{"Broadcast", (*step).addBroadcast},
	{"Broadcast and fan-in", func(s *step) { s.addFanIn(); s.addBroadcast() }},
}

func (s *step) getValue(rank int) int64 { return int64(1000*(s.index+1) + rank) }

func (s *step) newBuffer(length int, value int64) buffer.Buffer[int64] {
	values := make([]int64, length)
	for i := range values {
		values[i] = value
	}
	b, err := buffer.Of(values), error(nil)
	switch s.memory {
	case conformance.Slice:
		return b
	case conformance.AllocHost:
		b, err = buffer.AllocHost[int64](length)
	case conformance.Device:
		b, err = buffer.Alloc[int64](s.stream, length)
	}
	if err == nil {
		s.buffers = append(s.buffers, b)
		// Copy also reports the failure of an earlier step, after it has copied.
		if err = buffer.Copy(b, buffer.Of(values)); isInjected(err) {
			err = nil
		}
	}
	s.err = cmp.Or(s.err, err)
	return b
}

func (s *step) newInput(length int) buffer.Buffer[int64] {
	return s.newBuffer(length, s.getValue(s.comm.Rank()))
}

func (s *step) newOutput(length int, expected int64) buffer.Buffer[int64] {
	b := s.newBuffer(length, 0)
	s.outputs = append(s.outputs, output{b, expected})
	return b
}

func (s *step) addRing() {
	rank, size := s.comm.Rank(), s.comm.Size()
	left := (rank + size - 1) % size
	s.ops = append(s.ops, comm.Send(s.newInput(s.length), (rank+1)%size, 0), comm.Recv(s.newOutput(s.length, s.getValue(left)), left, 0))
}

func (s *step) addFanIn() {
	if s.comm.Rank() > 0 {
		s.ops = append(s.ops, comm.Send(s.newInput(s.length), 0, 0))
		return
	}
	for source := 1; source < s.comm.Size(); source++ {
		s.ops = append(s.ops, comm.Recv(s.newOutput(s.length, s.getValue(source)), source, 0))
	}
	s.onlyReceives = true
}

// newPlan returns a chain, in which each rank but the last copies all elements of the next, reversed.
func (p *program) newPlan(ctx context.Context, length int) (*comm.Plan, error) {
	wanted := make([]comm.Remote, p.getCopyCount(length))
	for i := range wanted {
		wanted[i] = comm.Remote{Rank: p.comm.Rank() + 1, Index: length - 1 - i}
	}
	// A peer's first step may fail while this rank is still in Plan.
	plan, err := p.comm.Plan(ctx, length, wanted)
	return plan, errors.Join(err, p.world.Do(ctx, comm.Barrier()))
}

func (p *program) getCopyCount(length int) int {
	if p.comm.Rank() == p.comm.Size()-1 {
		return 0
	}
	return length
}

func (s *step) addPull() {
	copies := s.newOutput(s.getCopyCount(s.length), s.getValue(s.comm.Rank()+1))
	s.ops = append(s.ops, comm.Pull(copies, s.newInput(s.length), s.plan))
}

func (s *step) addPush() {
	var expected int64
	if rank := s.comm.Rank(); rank > 0 {
		expected = s.getValue(rank - 1)
	}
	s.ops = append(s.ops, comm.Push(s.newOutput(s.length, expected), s.newInput(s.getCopyCount(s.length)), reduceops.Sum, s.plan))
}

func (s *step) addAllReduce() {
	var sum int64
	for rank := range s.comm.Size() {
		sum += s.getValue(rank)
	}
	s.ops = append(s.ops, comm.AllReduce(s.newOutput(s.length, sum), s.newInput(s.length), reduceops.Sum))
}

func (s *step) addBroadcast() {
	root := s.index % s.comm.Size()
	b := s.newInput(s.length)
	s.ops, s.outputs, s.onlyReceives = append(s.ops, comm.Broadcast(b, root)), append(s.outputs, output{b, s.getValue(root)}), false
}

// prepare replaces the operations by their prepared form, unless the communicator is broken.
func (s *step) prepare(ctx context.Context, lane *comm.Comm) {
	if s.err != nil {
		return
	}
	if s.prepared, s.err = lane.Prepare(ctx, s.ops...); s.err == nil {
		s.ops = []comm.Op{s.prepared.Op()}
	}
}

// call never flushes: after Enqueue, the Copy in verify must report a failure.
func (s *step) call(ctx context.Context, lane *comm.Comm) error {
	if s.verb == conformance.Enqueue {
		return lane.Enqueue(ctx, s.ops...)
	}
	return s.verb.Run(ctx, lane, s.ops...)
}

func (s *step) verify() error {
	for _, out := range s.outputs {
		actual := make([]int64, out.Len())
		if err := buffer.Copy(buffer.Of(actual), out.Buffer); err != nil {
			return err
		}
		for i, value := range actual {
			if value != out.expected {
				return fmt.Errorf("the call returned nil, but element %d is %d, expected %d", i, value, out.expected)
			}
		}
	}
	return nil
}

func (s *step) free() error {
	err := s.prepared.Close()
	for _, b := range s.buffers {
		err = errors.Join(err, b.Free())
	}
	return err
}
