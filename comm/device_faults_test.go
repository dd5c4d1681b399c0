package comm_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/reduceops"
	"github.com/gpucomm/gpucomm/staging"
)

// deviceFault is one failing driver call, on one of three ranks of which 0 and 2 share a GPU.
type deviceFault struct {
	conformance.Case
	aware string
	rank  int
	sim.Fault
}

func (f deviceFault) String() string {
	return fmt.Sprintf("%s by %v, GPU-aware %s, on rank %d %+v", f.Operation, f.Verb, f.aware, f.rank, f.Fault)
}

// try reports whether the operation made as many calls as the fault waits for, and whether any rank failed.
func (f deviceFault) try(t *testing.T) (injected, failed bool) {
	const ranks = 3
	job := simJob{ranks: ranks, aware: f.aware, faulty: true, config: sim.Config{GPUs: 2, Seed: f.Seed, OneQueue: f.Nth%2 == 0}}
	job.options = []comm.Option{comm.WithStagingLimit(staging.MinLimit)}
	var prepared sync.WaitGroup
	var failures [ranks]error
	prepared.Add(ranks)
	job.run(t, func(r *simRank) {
		trial := func() *conformance.Trial {
			defer prepared.Done()
			return r.prepare(f.Case)
		}()
		defer trial.Free()
		if prepared.Wait(); r.Rank() == f.rank {
			r.Controls.Fail(f.Fault)
		}
		err := trial.Run(r.ctx)
		r.ClearFaults()
		stalled := trial.Input().Stream().Sync() // returns only if the stream runs again
		if failures[r.Rank()] = err; r.Rank() == f.rank {
			injected = r.Counters().Injected > 0
		}
		switch {
		case err != nil:
			r.ErrorIs(err, sim.ErrInjected, "%v", f)
		case stalled != nil: // the context broke after the operation
			r.True(f.Async && r.Rank() == f.rank, "%v: %v", f, stalled)
		default:
			if err := trial.Verify(); !f.Async || !errors.Is(err, sim.ErrInjected) {
				r.NoError(err, "%v", f)
			}
		}
	})
	return injected, errors.Join(failures[:]...) != nil
}

func everyDeviceFault() (all []deviceFault) {
	for _, aware := range []string{comm.AwareAuto, comm.AwareNo} {
		for i, operation := range conformance.Operations {
			for j := range 18 {
				k := conformance.Case{Operation: operation, Verb: conformance.Verb(j % 3), Count: 3000, Root: 1, Strided: (i+j)%2 == 0, Seed: uint64(j)}
				if operation != "Barrier" {
					all = append(all, deviceFault{k, aware, j / 3 % 3, sim.Fault{Async: j >= 9}})
				}
			}
		}
	}
	return all
}

// Rank 0 gives up and reuses its input while rank 1's kernel has yet to read it.
func TestAKernelThatReadsAnAbandonedBufferIsNoSuccess(t *testing.T) {
	for _, verb := range []conformance.Verb{conformance.Do, conformance.Enqueue} {
		ending, cancel := context.WithCancel(t.Context())
		stalled, reused := make(chan struct{}), make(chan struct{})
		simJob{ranks: 2, config: sim.Config{OneQueue: true}}.run(t, func(r *simRank) {
			src, dst := r.filled(1000, 1), r.filled(1000, 0)
			op := comm.Reduce(dst, src, reduceops.Sum, 1)
			r.NoError(verb.Run(r.ctx, r.Comm, op))
			if r.Rank() == 0 {
				defer close(reused)
				<-stalled
				r.ErrorIs(verb.Run(ending, r.Comm, op), context.Canceled)
				r.fill(src, 100)
				r.NoError(r.stream.Sync())
				return
			}
			wait := func() error { return r.Flush(r.ctx) }
			if verb == conformance.Do {
				wait = r.Start(r.ctx, op).Wait // which follows the stream as it is before the stall
			}
			defer cancel()
			release := r.Hold(r.stream)
			defer release()
			if close(stalled); verb == conformance.Enqueue {
				r.enqueue(op)
			}
			r.soon(func() bool { return r.Count(sim.CallCombine) == 2 }, "the kernel is queued")
			cancel()
			<-reused
			release()
			r.ErrorIs(wait(), context.Canceled)
		})
	}
}

// Each run must end in the right answer, or in an error that names the fault, and leave nothing behind.
func TestFailingEachDriverCallInTurn(t *testing.T) {
	newDeviceLog(t)
	all := everyDeviceFault()
	var runs, survived int
	try := func(f deviceFault) bool {
		injected, failed := f.try(t)
		if injected {
			if runs++; !failed {
				survived++
			}
		}
		require.False(t, failed && !injected, "%v", f)
		return injected
	}
	if testenv.IsLong() {
		for _, f := range all {
			for f.Nth = 1; try(f); f.Nth++ {
			}
		}
	} else {
		rng := rand.New(rand.NewPCG(1, 2))
		for range scaled(100) {
			f := all[rng.IntN(len(all))]
			f.Nth = 1 + rng.IntN(1+rng.IntN(30))
			try(f)
		}
	}
	t.Logf("%d faults: %d ended in the right answer on all ranks, and the rest in an error", runs, survived)
	require.Greater(t, runs, survived)
}
