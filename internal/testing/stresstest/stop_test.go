package stresstest

import (
	"context"
	"math/rand/v2"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
)

func TestRandomProgramsWithStops(t *testing.T) {
	const size = 8
	job := ranktest.Start(t, size, func(ctx context.Context, _ int) {
		seed, operations := ordered()
		p := newProgram(join(ctx, t), seed)
		for p.operations < operations {
			require.NoError(t, p.step(ctx), "after %d operations", p.operations)
		}
		ranktest.Say("result", p.operations, "operations on each rank,", p.inBursts, "of them in bursts")
		require.NoError(t, p.world.Close())
	}, orders(*seedFlag, extent(4000, 1_000_000))...)

	ctx, finish := context.WithCancel(t.Context())
	var stopper sync.WaitGroup
	defer stopper.Wait()
	defer finish()
	stops := 0
	stopper.Go(func() {
		for rng := rand.New(rand.NewPCG(*seedFlag, 0)); ctx.Err() == nil; stops++ {
			time.Sleep(time.Duration(rng.IntN(200)) * time.Millisecond)
			rank := job.Process(rng.IntN(size))
			_ = rank.Signal(syscall.SIGSTOP) // it may have finished
			time.Sleep(time.Millisecond << rng.IntN(8) >> rng.IntN(4))
			_ = rank.Signal(syscall.SIGCONT)
		}
	})
	job.Passes()
	finish()
	stopper.Wait()
	t.Logf("%s, %d stops", job.Await(0, "result"), stops)
}
