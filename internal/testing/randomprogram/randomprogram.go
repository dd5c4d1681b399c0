// Package randomprogram runs random programs of messages, sparse exchanges and collectives, with
// deadlines and cancellations at random points. A program continues after an error, and every call that
// returns nil must have delivered the data of its own step.
package randomprogram

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/internal/conformance"
)

// Counts says what the calls of one rank returned.
type Counts struct{ Verified, Failed int }

const stepCount = 10

// program is one rank's state. All ranks draw the same values from shared.
type program struct {
	world, comm *comm.Comm
	stream      *device.Stream
	shared, own *rand.Rand
	counts      Counts
}

// Run runs programCount programs, each on its own Split of world. All ranks pass the same arguments.
func Run(ctx context.Context, world *comm.Comm, seed uint64, programCount int) (Counts, error) {
	gpu, err := world.Device()
	if err != nil {
		return Counts{}, err
	}
	p := program{world: world, shared: rand.New(rand.NewPCG(seed, 0)), own: rand.New(rand.NewPCG(seed, uint64(world.Rank()+1)))}
	if p.stream, err = gpu.NewStream(); err != nil {
		return Counts{}, err
	}
	defer p.stream.Close()
	for index := range programCount {
		if p.comm, err = world.Split(ctx, 0, 0); err != nil {
			return p.counts, err
		}
		// The barrier keeps a rank from closing while its peers have steps left.
		if err := errors.Join(p.runSteps(ctx), world.Do(ctx, comm.Barrier())); err != nil {
			return p.counts, fmt.Errorf("seed=%d, program=%d, rank=%d: %w", seed, index, world.Rank(), err)
		}
		if err := p.comm.Close(); err != nil && !isInjected(err) {
			return p.counts, err
		}
	}
	return p.counts, nil
}

func isInjected(err error) bool {
	return errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded)
}

// runSteps repeats one kind of step on one lane, so that a step could receive the data of an earlier one.
func (p *program) runSteps(ctx context.Context) error {
	length, lane := []int{1, 3, 700, 5000, 70_000}[p.shared.IntN(5)], p.comm.Lane(p.shared.IntN(4)/3)
	plan, err := p.newPlan(ctx, length)
	if err != nil {
		return err
	}
	usualKind, usualMemory := p.shared.IntN(len(stepKinds)), p.shared.IntN(3)
	usualVerb, isPrepared := conformance.Verb(p.shared.IntN(3)), p.shared.IntN(4) == 0
	for index := range stepCount {
		s := step{program: p, index: index, length: length, plan: plan, memory: conformance.Memory(usualMemory), verb: usualVerb}
		kind := usualKind
		if p.shared.IntN(4) == 0 {
			kind = p.shared.IntN(len(stepKinds))
		}
		if p.own.IntN(8) == 0 {
			s.memory, s.verb = conformance.Memory(p.own.IntN(3)), conformance.Verb(p.own.IntN(3))
		}
		stepKinds[kind].build(&s)
		if isPrepared {
			s.prepare(ctx, lane)
		}
		if err := errors.Join(p.runStep(ctx, lane, &s), s.free()); err != nil {
			return fmt.Errorf("step=%d (%s of %d by %v on %v): %w", index, stepKinds[kind].name, length, s.verb, s.memory, err)
		}
	}
	return nil
}

func (p *program) runStep(ctx context.Context, lane *comm.Comm, s *step) error {
	if s.err != nil && (!isInjected(s.err) || ctx.Err() != nil) {
		return s.err
	}
	if p.own.IntN(8) == 0 {
		time.Sleep(25 * time.Millisecond) // long enough for a peer to notice its deadline
	}
	err := p.callWithFault(ctx, lane, s)
	if err != nil && s.onlyReceives { // which may have left its messages for the next receive
		p.counts.Failed++
		err = s.call(ctx, lane)
	}
	if err == nil {
		err = s.verify()
	}
	switch {
	case ctx.Err() != nil:
		return fmt.Errorf("the program hung: %w", errors.Join(err, ctx.Err()))
	case err == nil:
		p.counts.Verified++
	case isInjected(err):
		p.counts.Failed++
		return nil
	}
	return err
}

// callWithFault always cancels the call's context on return, as a deferred cancel does.
func (p *program) callWithFault(ctx context.Context, lane *comm.Comm, s *step) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	delay := time.Microsecond << p.own.IntN(12)
	switch p.own.IntN(12) {
	case 0:
		defer time.AfterFunc(delay, cancel).Stop()
	case 1:
		ctx, cancel = context.WithTimeout(ctx, delay)
		defer cancel()
	}
	return s.call(ctx, lane)
}
