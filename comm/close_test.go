package comm_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/reduceops"
)

func TestCloseCanBeRepeatedAndLeavesBuffersUsable(t *testing.T) {
	require.NoError(t, (*comm.Comm)(nil).Close())
	require.NoError(t, errors.Join(outcomes(t, 2, func(ctx context.Context, c *comm.Comm) error {
		dev, err := c.Device()
		require.NoError(t, err)
		s, err := dev.NewStream()
		require.NoError(t, err)
		b, err := buffer.Alloc[int32](s, 2)
		require.NoError(t, err)
		require.NoError(t, buffer.Copy(b, buffer.Of([]int32{1, 2})))
		require.NoError(t, c.Lane(1).Close())
		split, err := c.Split(ctx, 0, 0)
		require.NoError(t, err)
		require.NoError(t, split.Enqueue(ctx, comm.AllReduce(b, b, reduceops.Sum)))

		var closers sync.WaitGroup
		for range 3 {
			closers.Go(func() { assert.NoError(t, c.Close()) })
		}
		closers.Wait()
		c.Abort(errors.New("too late"))
		_, err = c.Split(ctx, 0, 0)
		for _, err := range []error{err, split.Do(ctx, comm.Barrier()), c.Lane(2).Start(ctx, comm.Barrier()).Wait(), c.Flush(ctx)} {
			assert.ErrorIs(t, err, comm.ErrClosed)
		}
		got := zeroed[int32](2)
		err = errors.Join(split.Close(), buffer.Copy(got, b), b.Free(), s.Close(), dev.Close())
		assert.Equal(t, []int32{2, 4}, got.Host(), "Close waits for what was enqueued")
		return err
	})...))
}

func TestWaitingForARankThatHasClosed(t *testing.T) {
	for name, wait := range getWaitCases(t, 1) {
		t.Run(name, func(t *testing.T) {
			err := outcomes(t, 2, func(ctx context.Context, c *comm.Comm) error {
				if c.Rank() == 1 {
					return c.Close()
				}
				return wait(ctx, c)
			})[0]
			require.ErrorIs(t, err, comm.ErrPeerLost)
			require.ErrorContains(t, err, "rank 1 has closed the communicator")
		})
	}
}

func TestAnySourceGetsAllThatWasSentBeforeTheOthersClosed(t *testing.T) {
	errs := outcomes(t, 3, func(ctx context.Context, c *comm.Comm) error {
		cell := buffer.Of([]int{c.Rank()})
		if c.Rank() > 0 {
			time.Sleep(time.Duration(c.Rank()-1) * 50 * time.Millisecond)
			return errors.Join(c.Do(ctx, comm.Send(cell, 0, 0)), c.Close())
		}
		for sum := 0; ; sum += cell.Host()[0] {
			if err := c.Do(ctx, comm.Recv(cell, comm.AnySource, 0)); err != nil {
				assert.Equal(t, 3, sum)
				return err
			}
		}
	})
	require.ErrorIs(t, errs[0], comm.ErrPeerLost)
	require.ErrorContains(t, errs[0], "all other ranks have closed")
}

func TestCloseEndsStartedOperationsAndLeavesNoGoroutine(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	for name, wait := range getWaitCases(t, 1) {
		closed := make(chan struct{})
		errs := outcomes(t, 2, func(ctx context.Context, c *comm.Comm) error {
			if c.Rank() == 1 {
				<-closed
				return c.Lane(8).Do(ctx, comm.Barrier())
			}
			time.AfterFunc(10*time.Millisecond, func() {
				assert.NoError(t, c.Close())
				close(closed)
			})
			return wait(ctx, c)
		})
		require.ErrorIs(t, errs[0], comm.ErrClosed, name)
		require.ErrorIs(t, errs[1], comm.ErrPeerLost, name)
		require.NotErrorIs(t, errs[1], comm.ErrClosed, "%s: this rank has not closed", name)
	}
}

func TestCloseAfterAFailureWaitsForNobodyAndKeepsExposedMemory(t *testing.T) {
	closed := make(chan struct{})
	require.NoError(t, errors.Join(outcomes(t, 2, func(ctx context.Context, c *comm.Comm) error {
		if c.Rank() == 1 {
			<-closed
			return nil
		}
		defer close(closed)
		b, err := buffer.AllocHost[int](1 << 14)
		require.NoError(t, err)
		exposed := b.Host()
		exposed[0] = 7
		request := c.Start(ctx, comm.AllReduce(b, b, reduceops.Sum))
		c.Abort(nil)
		assert.ErrorIs(t, request.Wait(), comm.ErrBroken)
		err = errors.Join(b.Free(), c.Close())
		next := mappable[int](t, 1<<14).Host()
		assert.NotSame(t, &exposed[0], &next[0], "rank 1 could still write there")
		assert.Equal(t, 7, exposed[0])
		return err
	})...))
}

func TestMessagesThatComeAfterCloseAreDropped(t *testing.T) {
	const limit, size = 1 << 20, 24_000
	newDeviceLog(t) // each Close warns
	onRanks(t, 2, func(ctx context.Context, world *comm.Comm) error {
		for round := range 4 * limit / size {
			c, err := world.Split(ctx, 0, 0)
			if err != nil {
				return err
			}
			if c.Rank() == 0 {
				err = c.Do(ctx, comm.Send(zeroed[byte](size), 1, 0))
			}
			// A barrier leaves the message in the link, until a receive or the next Split takes it out.
			err = errors.Join(err, world.Do(ctx, comm.Barrier()), c.Close())
			if peer := 1 - world.Rank(); round%2 == 0 {
				err = errors.Join(err, world.Do(ctx, comm.Send(zeroed[int](1), peer, 0), comm.Recv(zeroed[int](1), peer, 0)))
			} else {
				c, splitErr := world.Lane(1).Split(ctx, 0, 0)
				err = errors.Join(err, splitErr, c.Close())
			}
			if err != nil {
				return err
			}
		}
		return nil
	}, comm.WithUnmatchedLimit(limit))
}
