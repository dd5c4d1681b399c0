package comm_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
)

const (
	smallUnmatchedLimit = 16 << 20
	eagerLength         = 2000 // int64 elements
)

// Rank 2 receives from ranks 0 and 1 in each step, and rank 1 is late. Rank 0 sends three times the limit.
func TestRunAheadOfSenderIsBounded(t *testing.T) {
	const stepCount = 3 * smallUnmatchedLimit / (8 * eagerLength)
	for _, operation := range []string{"Pull", "Send"} {
		t.Run(operation, func(t *testing.T) {
			onRanks(t, 3, func(ctx context.Context, c *comm.Comm) error {
				var wanted []comm.Remote
				for i := range 2 * eagerLength * (c.Rank() / 2) {
					wanted = append(wanted, comm.Remote{Rank: i / eagerLength, Index: i % eagerLength})
				}
				plan, err := c.Plan(ctx, eagerLength, wanted)
				owned, copies := make([]int64, eagerLength), make([]int64, len(wanted))
				ops := []comm.Op{comm.Pull(buffer.Of(copies), buffer.Of(owned), plan)}
				if operation == "Send" && c.Rank() < 2 {
					ops[0] = comm.Send(buffer.Of(owned), 2, 0)
				} else if operation == "Send" {
					ops = []comm.Op{comm.Recv(buffer.Of(copies[:eagerLength]), 0, 0), comm.Recv(buffer.Of(copies[eagerLength:]), 1, 0)}
				}
				if c.Rank() == 1 {
					time.Sleep(300 * time.Millisecond)
				}
				for step := int64(0); step < stepCount && err == nil; step++ {
					owned[0] = step
					if err = c.Do(ctx, ops...); err == nil && c.Rank() == 2 && (copies[0] != step || copies[eagerLength] != step) {
						return fmt.Errorf("step %d received steps %d and %d", step, copies[0], copies[eagerLength])
					}
				}
				return err
			}, comm.WithUnmatchedLimit(smallUnmatchedLimit))
		})
	}
}

// Rank 2 waits for rank 1, which waits for rank 0, whose sends to rank 2 take three quarters of the limit.
func TestFlowControlDoesNotBlockAnAwaitedSender(t *testing.T) {
	const messageCount = smallUnmatchedLimit * 3 / 4 / (8 * eagerLength)
	onRanks(t, 3, func(ctx context.Context, c *comm.Comm) (err error) {
		payload, token := zeroed[int64](eagerLength), zeroed[int](1)
		repeat := func(op comm.Op) (err error) {
			for i := 0; i < messageCount && err == nil; i++ {
				err = c.Do(ctx, op)
			}
			return err
		}
		switch c.Rank() {
		case 0:
			return errors.Join(repeat(comm.Send(payload, 2, 0)), c.Do(ctx, comm.Send(token, 1, 0)))
		case 1:
			return errors.Join(c.Do(ctx, comm.Recv(token, 0, 0)), c.Do(ctx, comm.Send(token, 2, 0)))
		}
		return errors.Join(c.Do(ctx, comm.Recv(token, 1, 0)), repeat(comm.Recv(payload, 0, 0)))
	}, comm.WithUnmatchedLimit(smallUnmatchedLimit))
}

func TestUnmatchedLimitBreaksOnlyTheCommunicatorThatExceedsIt(t *testing.T) {
	onRanks(t, 2, func(ctx context.Context, c *comm.Comm) error {
		early := buffer.Of([]int{7 * (1 - c.Rank())})
		if c.Rank() == 0 { // stays unmatched throughout
			require.NoError(t, c.Do(ctx, comm.Send(early, 1, 5)))
		}
		for range 2 {
			split, err := c.Split(ctx, 0, 0)
			require.NoError(t, err)
			op := []comm.Op{comm.Send(zeroed[int64](eagerLength), 1, 1), comm.Recv(zeroed[int](1), 0, 2)}[c.Rank()]
			for err == nil {
				err = split.Do(ctx, op)
			}
			require.ErrorIs(t, err, comm.ErrBroken)
			require.ErrorContains(t, err, "source=0, tag=1")
		}
		if c.Rank() == 1 {
			require.NoError(t, c.Do(ctx, comm.Recv(early, 0, 5)))
			require.Equal(t, []int{7}, early.Host())
		}
		return c.Lane(1).Do(ctx, comm.Barrier())
	}, comm.WithUnmatchedLimit(1<<20))
}
