package stresstest

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/internal/wait"
	"github.com/gpucomm/gpucomm/reduceops"
)

func TestCancellations(t *testing.T) {
	job := ranktest.Start(t, 3, func(ctx context.Context, _ int) {
		seed, wanted := ordered()
		p := newProgram(join(ctx, t), seed)
		dev, err := p.world.Device()
		require.NoError(t, err)
		s, err := dev.NewStream()
		require.NoError(t, err)
		rounds, hits := 0, 0
		for ; hits < wanted; rounds++ {
			if p.cancelOnce(ctx, t, s) {
				hits++
			}
		}
		ranktest.Say("result", hits, "cancellations ended an operation, in", rounds, "tries")
		require.NoError(t, p.world.Close())
	}, orders(*seedFlag, extent(30, 10_000))...)
	job.Passes()
	t.Log(job.Await(0, "result"))
}

// cancelOnce has one rank cancel a case at a random moment, and reports whether any rank failed.
// Each rank that fails reuses and frees its buffers at once, while the others may still be at work.
func (p *program) cancelOnce(ctx context.Context, t *testing.T, s *device.Stream) bool {
	c, err := p.world.Split(ctx, 0, 0)
	require.NoError(t, err)
	k := conformance.Draw(p.shared, c.Size(), 1<<(10+p.shared.IntN(11)))
	trial, err := k.Prepare(ctx, c.Lane(p.lane()))
	require.NoError(t, err)
	garbage := buffer.Of(bytes.Repeat([]byte{0xa5}, max(trial.Input().Len(), trial.Output().Len())))
	require.NoError(t, p.world.Do(ctx, comm.Barrier()))

	doomed, cancel := context.WithCancel(ctx)
	defer cancel()
	if p.shared.IntN(c.Size()) == c.Rank() {
		delay := time.Microsecond << p.own.IntN(9)
		go func() { wait.Sleep(delay); cancel() }()
	} else if p.own.IntN(4) > 0 {
		wait.Sleep(time.Microsecond << (6 + p.own.IntN(7)))
	}
	var canaries []buffer.Buffer[byte]
	failure := trial.Run(doomed)
	if failure == nil {
		require.NoError(t, mustBeRight(trial))
	} else {
		require.ErrorIs(t, failure, context.Canceled, k)
		c.Abort(failure) // a receive that was cancelled before its match has told nobody
	}
	for _, b := range []buffer.Buffer[byte]{trial.Input(), trial.Output()} {
		// Copy needs the stream to run. After it has copied, it reports a peer's failed run on prepared buffers.
		if err := buffer.Copy(b, garbage.Slice(0, b.Len())); err != nil {
			require.True(t, k.Prepared && errors.Is(err, context.Canceled), "%v: %v", k, err)
		}
		if k.Memory[c.Rank()%len(k.Memory)] == conformance.Slice {
			canaries = append(canaries, b)
		}
	}
	require.NoError(t, trial.Free(), k)
	for range 2 { // these take the place of whatever Free has released
		onHost, hostErr := buffer.AllocHost[byte](garbage.Len())
		onDevice, deviceErr := buffer.Alloc[byte](s, garbage.Len())
		require.NoError(t, errors.Join(hostErr, deviceErr, buffer.Copy(onHost, garbage), buffer.Copy(onDevice, garbage)))
		canaries = append(canaries, onHost, onDevice)
	}

	failed, err := comm.Combine(ctx, p.world, failure != nil, reduceops.Or)
	require.NoError(t, err)
	if err := c.Close(); !failed {
		require.NoError(t, err)
	}
	require.NoError(t, p.world.Do(ctx, comm.Barrier()))
	for i, canary := range canaries {
		got := make([]byte, canary.Len())
		require.NoError(t, errors.Join(buffer.Copy(buffer.Of(got), canary), canary.Free()))
		require.True(t, bytes.Equal(got, garbage.Host()[:len(got)]), "a late write to canary %d of %d after %v: %v", i, len(canaries), k, failure)
	}
	return failed
}
