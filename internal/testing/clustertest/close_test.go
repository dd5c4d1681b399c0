//go:build !nompi

package clustertest

import (
	"context"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
)

func TestAnySourceFailsOnceAllRemoteRanksHaveClosed(t *testing.T) {
	layouts(t, [][]int{{0, 1, 1}, nil, {0, 1, 0, 1}, nil}, func(t *testing.T, j job) {
		j.unclean = true
		j.joined(t, func(ctx context.Context, world *comm.Comm) {
			for _, c := range []*comm.Comm{split(t, ctx, world, 0, 0), world} {
				if c.Rank() > 0 {
					time.Sleep(time.Duration(c.Rank()/2) * 300 * time.Millisecond)
					require.NoError(t, c.Do(ctx, comm.Send(buffer.Of([]int{1}), 0, 0)))
					require.NoError(t, c.Close())
					continue
				}
				for range c.Size() - 1 {
					require.NoError(t, receiveFrom(ctx, c, comm.AnySource))
				}
				err := receiveFrom(ctx, c, comm.AnySource)
				require.ErrorIs(t, err, comm.ErrPeerLost)
				require.ErrorContains(t, err, "all other ranks have closed")
			}
		})
	})
}

func TestAWaitOnOneCommunicatorDoesNotHideACloseOfAnother(t *testing.T) {
	layouts(t, [][]int{nil, {0, 1}, nil, nil}, func(t *testing.T, j job) {
		j.joined(t, func(ctx context.Context, world *comm.Comm) {
			c, x := split(t, ctx, world, 0, 0), buffer.Of([]int{1})
			if c.Rank() == 1 {
				require.NoError(t, c.Close())
				require.NoError(t, receiveFrom(ctx, world, 0))
				require.NoError(t, world.Do(ctx, comm.Send(x, 0, 0)))
				return
			}
			reply := make(chan error)
			go func() { reply <- receiveFrom(ctx, world, 1) }()
			time.Sleep(50 * time.Millisecond)
			require.ErrorIs(t, receiveFrom(ctx, c, 1), comm.ErrPeerLost)
			require.NoError(t, world.Do(ctx, comm.Send(x, 1, 0)))
			require.NoError(t, <-reply)
		})
	})
}

// abandonTransfer times out a Send of the last rank before rank 0 posts the receive, which MPI then
// holds until the sender makes progress again.
func abandonTransfer(t *testing.T, ctx context.Context, c *comm.Comm) {
	x := allocHost(t, 1<<18)
	switch {
	case isLast(c):
		await(t, ctx, "idle", 0)
		brief, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
		defer cancel()
		require.ErrorIs(t, c.Do(brief, comm.Send(x, 0, 0)), context.DeadlineExceeded)
		announce(t, "timed out", c.Rank())
	case c.Rank() == 0:
		announce(t, "idle", 0)
		await(t, ctx, "timed out", c.Size()-1)
		require.ErrorIs(t, c.Do(ctx, comm.Recv(x, c.Size()-1, 0)), comm.ErrBroken)
	}
}

func TestCloseFinalizesMPIAfterAnAbandonedTransfer(t *testing.T) {
	farApart(t, [][]int{oneNode(3), twoByTwo, {0, 1}, oneNode(2)}, func(t *testing.T, j job) {
		j.joined(t, func(ctx context.Context, world *comm.Comm) { abandonTransfer(t, ctx, split(t, ctx, world, 0, 0)) })
	})
}

func TestAnAbandonedTransferHoldsOnlyItsOwnCommunicator(t *testing.T) {
	layouts(t, [][]int{nil, {0, 1}, nil, nil}, func(t *testing.T, j job) {
		j.joined(t, func(ctx context.Context, world *comm.Comm) {
			c, local := split(t, ctx, world, 0, 0), split(t, ctx, world, world.Rank(), 0)
			if abandonTransfer(t, ctx, c); isLast(c) {
				await(t, ctx, "released", 0) // makes no progress, so the transfer stays pending
				return
			}
			require.NoError(t, c.Close())
			initialCount, addresses := runtime.NumGoroutine(), map[*byte]bool{}
			for range 200 {
				failed := split(t, ctx, local, 0, 0)
				x, err := buffer.AllocHost[byte](1 << 20)
				require.NoError(t, err)
				addresses[&x.Host()[0]] = true
				request := failed.Start(ctx, comm.Send(x, 0, 0))
				failed.Abort(nil)
				require.ErrorIs(t, request.Wait(), comm.ErrBroken)
				require.NoError(t, x.Free())
				require.NoError(t, failed.Close())
			}
			const slack = 5 // Eventually's own goroutine, and timers
			require.Eventually(t, func() bool { return runtime.NumGoroutine() < initialCount+slack }, ranktest.Limit()/4, time.Millisecond)
			require.Less(t, len(addresses), 200, "no buffer's memory was reused")
			announce(t, "released", 0)
		})
	})
}
