package stresstest

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
)

func TestKills(t *testing.T) {
	survive := func(ctx context.Context, _ int) {
		seed, victim := ordered()
		ctx, cancel := context.WithTimeout(ctx, 50*time.Second) // so that a hang shows where
		defer cancel()
		c, err := comm.Join(ctx)
		if err == nil {
			ranktest.Say("joined")
			p := newProgram(c, seed)
			for err == nil {
				err = p.step(ctx)
			}
			ranktest.Say("operations", p.operations)
			_ = c.Close() // it may repeat the failure of what was enqueued
		}
		require.NotErrorIs(t, err, errWrong)
		require.NotErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorIs(t, err, comm.ErrPeerLost)
		require.Regexp(t, fmt.Sprintf(`rank \d has died|rank %d (of the job has died|exited)`, victim), err.Error())
	}
	ranktest.New(t, 1, survive).Close() // Go opens its poller's descriptors on first use
	scratch, before := t.TempDir(), measure(t)
	jobs, early, operations := extent(12, 2000), 0, 0
	for i := range jobs {
		seed := *seedFlag + uint64(i)
		rng := rand.New(rand.NewPCG(seed, 0))
		size := 2 + rng.IntN(3)
		victim := rng.IntN(size)
		job := ranktest.Start(t, size, survive, append(orders(seed, victim), "TMPDIR="+scratch)...)
		if rng.IntN(8) == 0 {
			time.Sleep(time.Duration(rng.Int64N(int64(8 * time.Millisecond))))
		} else {
			job.Await(victim, "joined")
			time.Sleep(time.Duration(rng.Int64N(int64(30 * time.Millisecond))))
		}
		require.NoError(t, job.Process(victim).Kill(), "seed %d: %v", seed, job)
		job.Passes(victim)
		require.Equal(t, "signal: killed", job.Wait(victim).String(), "seed %d: %v", seed, job)
		if survivor := (victim + 1) % size; strings.Contains(job.Output(survivor), "joined\n") && strings.Contains(job.Output(survivor), "operations") {
			n, _ := strconv.Atoi(job.Await(survivor, "operations"))
			operations += n
		} else {
			early++
		}
		job.Close()
		for rank := range size {
			require.ErrorIs(t, job.Process(rank).Signal(syscall.Signal(0)), os.ErrProcessDone)
		}
		sockets, err := os.ReadFile("/proc/net/unix")
		require.NoError(t, err)
		require.NotContains(t, string(sockets), job.Server.Address())
	}
	for _, pattern := range []string{scratch + "/*", "/dev/shm/*gpucomm*"} {
		left, _ := filepath.Glob(pattern)
		require.Empty(t, left)
	}
	after := measure(t)
	require.Equal(t, [2]int{before.Descriptors, before.Mappings}, [2]int{after.Descriptors, after.Mappings}, "the hubs' descriptors and mappings")
	t.Logf("%d jobs, %d of them killed before Join had returned, %d operations before the kills", jobs, early, operations)
}
