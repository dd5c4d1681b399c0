package conformance

import (
	"cmp"
	"context"
	"fmt"

	"github.com/gpucomm/gpucomm/comm"
)

// CanPrepare reports whether Comm.Prepare takes an operation.
func CanPrepare(operation string) bool { return operation != "RecvUpTo" }

// prepareOps prepares the operations once for each root.
func (t *Trial) prepareOps(ctx context.Context) error {
	rootCount := 1
	if t.shape.rooted {
		rootCount = t.size
	}
	byRoot := make([][]*comm.Prepared, rootCount)
	defer func() { t.prepared = byRoot }() // until then, buildOps returns the plain operations
	for root := range byRoot {
		for _, ops := range t.buildOps(root) {
			p, err := t.comm.Prepare(ctx, ops...)
			if err != nil {
				return err
			}
			byRoot[root] = append(byRoot[root], p)
		}
	}
	return nil
}

func (t *Trial) bindPrepared(s *submitter) Call {
	byRoot := make([][]*comm.Prepared, t.size)
	for root := range byRoot {
		byRoot[root] = t.prepared[root%len(t.prepared)]
	}
	return func(ctx context.Context, root int) error {
		for _, p := range byRoot[root] {
			if err := s.submit(ctx, p.Op()); err != nil {
				return err
			}
		}
		return nil
	}
}

// preparedRunCount gives each of two roots a second run.
const preparedRunCount = 4

// RunAndVerify runs the trial and verifies it. A prepared trial runs several times, with new inputs and
// alternating roots. A wrong result does not end the runs, as the peers would wait for the rest.
func (t *Trial) RunAndVerify(ctx context.Context) (wrongResult, err error) {
	if err := t.Run(ctx); err != nil {
		return nil, err
	}
	wrongResult = t.Verify()
	for firstRoot := t.Root; t.Prepared && t.runIndex+1 < preparedRunCount; {
		t.runIndex++
		t.Root = (firstRoot + t.runIndex%2) % t.size
		if t.MixedVerbs {
			t.Verb = t.Verb.rotate(1)
		}
		if err := t.Reset(); err != nil {
			return wrongResult, err
		}
		if err := t.Run(ctx); err != nil {
			return wrongResult, fmt.Errorf("%s: %w", t.describeRun(), err)
		}
		if err := t.Verify(); err != nil {
			wrongResult = cmp.Or(wrongResult, fmt.Errorf("%s: %w", t.describeRun(), err))
		}
	}
	return wrongResult, nil
}

func (t *Trial) describeRun() string {
	return fmt.Sprintf("run %d of %d (root=%d, verb=%v)", t.runIndex+1, preparedRunCount, t.Root, t.Verb)
}

func (v Verb) rotate(steps int) Verb { return Verb((int(v) + steps) % int(Enqueue+1)) }
