package comm_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/reduceops"
)

func killSelf() { _ = syscall.Kill(os.Getpid(), syscall.SIGKILL); select {} }

// freeze stops a rank, and returns once it has stopped.
func freeze(t *testing.T, job *ranktest.Job, rank int) (thaw func()) {
	require.NoError(t, job.Process(rank).Signal(syscall.SIGSTOP))
	require.NoError(t, unix.Waitid(unix.P_PID, job.Process(rank).Pid, new(unix.Siginfo), unix.WSTOPPED|unix.WNOWAIT, nil))
	return func() { require.NoError(t, job.Process(rank).Signal(syscall.SIGCONT)) }
}

func TestEveryWaitForADeadRankNamesIt(t *testing.T) {
	for name, die := range map[string]func(){
		"killed": killSelf,
		"exit 0": func() { syscall.Exit(0) },
		"panic":  func() { go panic("on purpose"); select {} },
		"with a child that lives on": func() {
			child := exec.Command("cat")
			child.Stdin = os.Stdin // which the parent closes
			require.NoError(t, child.Start())
			killSelf()
		},
	} {
		t.Run(name, func(t *testing.T) {
			ranktest.Start(t, 3, func(ctx context.Context, rank int) {
				c := joinRank(ctx, t)
				waits := getWaitCases(t, 1)
				waits["AnySource"] = func(ctx context.Context, c *comm.Comm) error {
					return c.Do(ctx, comm.Recv(zeroed[int](1), comm.AnySource, 0))
				}
				splits := map[string]*comm.Comm{}
				for _, name := range slices.Sorted(maps.Keys(waits)) {
					var err error
					splits[name], err = c.Split(ctx, 0, 0)
					require.NoError(t, err)
				}
				if rank == 1 {
					die()
				}
				for name, wait := range waits {
					err := wait(ctx, splits[name])
					assert.ErrorIs(t, err, comm.ErrPeerLost, name)
					assert.ErrorContains(t, err, "rank 1 has died or exited without Close", name)
					assert.ErrorIs(t, splits[name].Do(ctx, comm.Barrier()), comm.ErrBroken, name)
				}
				require.NoError(t, c.Close())
			}).Passes(1)
		})
	}
}

func TestARankThatClosesOnSeeingADeathPassesOnTheName(t *testing.T) {
	ranktest.Start(t, 3, func(ctx context.Context, rank int) {
		c := joinRank(ctx, t)
		defer c.Close()
		pair, err := c.Split(ctx, min(rank, 1), 0)
		require.NoError(t, err)
		switch rank {
		case 0:
			require.ErrorContains(t, c.Do(ctx, comm.Recv(zeroed[int](1), 1, 0)), "rank 1 has closed the communicator, and rank 2 of the job has died")
		case 1:
			require.ErrorIs(t, pair.Do(ctx, comm.Barrier()), comm.ErrPeerLost)
		case 2:
			killSelf()
		}
	}).Passes(2)
}

func TestAStoppedRankIsNotDeadAndWhatARankFinishedBeforeDyingSucceeds(t *testing.T) {
	for lane := range 2 {
		t.Run(fmt.Sprint("lane ", lane), func(t *testing.T) {
			job := ranktest.Start(t, 2, func(ctx context.Context, rank int) {
				c := joinRank(ctx, t).Lane(lane)
				ranktest.Say("joined")
				ranktest.Hear()
				sum, err := comm.Combine(ctx, c, rank+1, reduceops.Sum)
				require.NoError(t, err)
				require.Equal(t, 3, sum)
				cell := buffer.Of([]int{7 * rank})
				if rank == 1 {
					require.NoError(t, c.Do(ctx, comm.Send(cell, 0, 0)))
					killSelf()
				}
				require.NoError(t, c.Do(ctx, comm.Recv(cell, 1, 0)))
				require.Equal(t, 7, cell.Host()[0])
			})
			job.Await(0, "joined")
			job.Await(1, "joined")
			thaw1 := freeze(t, job, 1)
			job.Tell(0)
			awaitReport(t, job, "waiting for rank 1")
			time.Sleep(120 * time.Millisecond)
			thaw0 := freeze(t, job, 0)
			thaw1()
			job.Tell(1)
			require.Equal(t, "signal: killed", job.Wait(1).String(), job)
			thaw0()
			job.Passes(1)
		})
	}
}

func awaitReport(t *testing.T, job *ranktest.Job, text string) {
	require.Eventually(t, func() bool { return strings.Contains(job.Server.Report(), text) }, ranktest.Limit(), time.Millisecond, job)
}

func TestTheFirstCauseOutlivesTheRankThatFoundIt(t *testing.T) {
	job := ranktest.Start(t, 3, func(ctx context.Context, rank int) {
		c := joinRank(ctx, t)
		var err error
		switch rank {
		case 0:
			assert.ErrorIs(t, c.Do(ctx, comm.Recv(zeroed[int](1), 1, 0)), comm.ErrMismatch)
			killSelf()
		case 1:
			ranktest.Hear()
			err = errors.Join(c.Do(ctx, comm.Send(zeroed[int](2), 0, 0)), c.Do(ctx, comm.Barrier()))
		case 2:
			err = c.Do(ctx, comm.Recv(zeroed[int8](1), 0, 0))
		}
		require.ErrorIs(t, err, comm.ErrMismatch)
		require.NotErrorIs(t, err, comm.ErrPeerLost)
	})
	awaitReport(t, job, "Recv of 1 int8 from rank 0")
	thaw := freeze(t, job, 2)
	job.Tell(1)
	job.Wait(0)
	thaw()
	job.Passes(0)
}

func TestALateReceiverNeverGetsWhatTheSenderWroteAfterGivingUp(t *testing.T) {
	job := ranktest.Start(t, 2, func(ctx context.Context, rank int) {
		c := joinRank(ctx, t)
		defer c.Close()
		if rank == 1 {
			require.ErrorIs(t, c.Do(ctx, comm.Recv(zeroed[int](1<<14), 0, 0)), comm.ErrBroken)
			return
		}
		ranktest.Hear()
		src := mappable[int](t, 1<<14)
		brief, cancel := context.WithCancel(ctx)
		request := c.Start(brief, comm.Send(src, 1, 0))
		cancel()
		require.ErrorIs(t, request.Wait(), context.Canceled)
		src.Host()[0] = 666
		ranktest.Say("reused")
		ranktest.Hear()
	})
	awaitReport(t, job, "Recv of")
	awaitReport(t, job, "waiting for rank 0")
	thaw := freeze(t, job, 1)
	job.Tell(0)
	job.Await(0, "reused")
	thaw()
	job.Wait(1)
	job.Tell(0)
	job.Passes()
}
