package comm_test

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/reduceops"
)

func TestAnInvalidCallIsReportedAsItWasMade(t *testing.T) {
	x, y := zeroed[float64](3), zeroed[float64](5)
	views := func(counts ...int) (list []buffer.Buffer[float64]) {
		for _, count := range counts {
			list = append(list, zeroed[float64](count))
		}
		return list
	}
	for expected, op := range map[string]comm.Op{
		"Broadcast of 3 float64, root 2":                               comm.Broadcast(x, 2),
		"Broadcast of 3 float64, root 4294967296":                      comm.Broadcast(x, 1<<32),
		"Reduce of 3 float64 with Sum, root -1":                        comm.Reduce(x, x, reduceops.Sum, -1),
		"AllReduce of 3 float64":                                       comm.AllReduce(x, x, nil),
		"Gather of float64, root 7, dst count 5, src count 3":          comm.Gather(y, x, 7),
		"AllToAll of float64, dst count 5, src count 3":                comm.AllToAll(y, x),
		"AllToAllV of float64, dst counts [1 2], src counts [3 4]":     comm.AllToAllV(views(1, 2), views(3, 4)),
		"ScatterV of float64, root 0, dst count 3, src counts [3 0 1]": comm.ScatterV(x, views(3, 0, 1), 0),
		"Recv of 5 float64 from rank 2, tag 1":                         comm.Recv(y, 2, 1),
		"Pull of 3 float64":                                            comm.Pull(x, y, nil),
		"Push of 3 float64 with Sum":                                   comm.Push(y, x, reduceops.Sum, nil),
	} {
		err := outcomes(t, 2, func(ctx context.Context, c *comm.Comm) error {
			if c.Rank() == 1 {
				return nil
			}
			return c.Lane(4).Do(ctx, op)
		})[0]
		assert.ErrorContains(t, err, "gpucomm: rank 0: "+expected+" on lane 4: ")
	}
}

func TestAVectorCollectiveIsReportedWithItsCounts(t *testing.T) {
	errs := outcomes(t, 2, func(ctx context.Context, c *comm.Comm) error {
		if c.Rank() == 1 {
			return c.Do(ctx, comm.Barrier())
		}
		return c.Do(ctx, comm.AllToAllV([]ints{zeroed[int32](1), zeroed[int32](2)}, []ints{zeroed[int32](1), zeroed[int32](4)}))
	})
	require.ErrorContains(t, errs[0], "rank 0: AllToAllV of int32, dst counts [1 2], src counts [1 4]: ")
}

func TestErrorsOnASplitNameItAndTheJobRanks(t *testing.T) {
	for expected, call := range map[string]func(context.Context, *comm.Comm) error{
		"rank 0 (job rank 3) called Broadcast of 1 int8, root 0, but rank 1 (job rank 2) called Broadcast of 2 int8": func(ctx context.Context, c *comm.Comm) error {
			return c.Do(ctx, comm.Broadcast(zeroed[int8](1+c.Rank()), 0))
		},
		"rank 1 (job rank 2) called GatherV of int8, root 0 with 2 elements for rank 0 (job rank 3), but rank 0 (job rank 3) called it expecting 1": func(ctx context.Context, c *comm.Comm) error {
			return c.Do(ctx, comm.GatherV([]buffer.Buffer[int8]{zeroed[int8](1), zeroed[int8](1)}, zeroed[int8](1+c.Rank()), 0))
		},
		"rank 1 (job rank 2) has closed the communicator": func(ctx context.Context, c *comm.Comm) error {
			if c.Rank() == 1 {
				return c.Close()
			}
			return c.Do(ctx, comm.Barrier())
		},
		"rank 0 (job rank 3) of world.split2(color=1) aborted": func(ctx context.Context, c *comm.Comm) error {
			if c.Rank() == 0 {
				c.Abort(errors.New("no input"))
			}
			return c.Do(ctx, comm.Barrier())
		},
	} {
		err := outcomes(t, 4, func(ctx context.Context, c *comm.Comm) error {
			_, err := c.Split(ctx, -1, 0)
			assert.NoError(t, err)
			pair, err := c.Split(ctx, c.Rank()/2, -c.Rank())
			if err != nil || c.Rank() < 2 {
				return err
			}
			return call(ctx, pair)
		})[3]
		assert.ErrorContains(t, err, "gpucomm: rank 0 (job rank 3) of world.split2(color=1): ")
		assert.ErrorContains(t, err, expected)
	}
}

func TestAWrongTagOrLaneIsShownByTheDeadlineTheStallWarningAndClose(t *testing.T) {
	const expected = "Send of 3 int8 from rank 1, tag 7; Send of 3 int8 from rank 1, tag 8 on lane 2"
	log := captureStalls(t)
	err := outcomes(t, 2, func(ctx context.Context, c *comm.Comm) error {
		x := zeroed[int8](3)
		if c.Rank() == 1 {
			return errors.Join(c.Do(ctx, comm.Send(x, 0, 7)), c.Lane(2).Do(ctx, comm.Send(x, 0, 8)), c.Do(ctx, comm.Barrier()))
		}
		assert.NoError(t, c.Do(ctx, comm.Barrier()))
		recvCtx, cancel := context.WithCancel(ctx)
		go func() {
			defer cancel()
			for !strings.Contains(log.String(), `operation="Recv`) && ctx.Err() == nil {
				time.Sleep(time.Millisecond)
			}
		}()
		return c.Do(recvCtx, comm.Recv(x, 1, 8))
	}, comm.WithStallWarning(20*time.Millisecond))[0]
	require.ErrorIs(t, err, context.Canceled)
	require.ErrorContains(t, err, "; unmatched on this rank: "+expected)
	require.Regexp(t, `operation="Recv.* unmatched="`+expected+`"`, log)
	require.Contains(t, log.String(), `messages were never received at Close" rank=0 count=2 unmatched="`+expected+`"`)
}

func TestCloseLogsMessagesThatAreStillInTheLink(t *testing.T) {
	log := captureStalls(t)
	require.NoError(t, errors.Join(outcomes(t, 2, func(ctx context.Context, c *comm.Comm) error {
		for tag := range 6 * c.Rank() {
			assert.NoError(t, c.Do(ctx, comm.Send(zeroed[int8](1), 0, tag)))
		}
		return nil
	})...))
	require.Regexp(t, `rank=0 count=6 unmatched="Send of 1 int8 from rank 1, tag 0; .* tag 3; and 2 more"`, log)
	require.Equal(t, 1, strings.Count(log.String(), "\n"))
}

func TestPullAgainstBarrierNamesBothCalls(t *testing.T) {
	for timedOutRank := range 2 {
		for _, err := range outcomes(t, 2, func(ctx context.Context, c *comm.Comm) error {
			plan, err := c.Plan(ctx, 1, []comm.Remote{{Rank: 0}, {Rank: 1}})
			if err != nil {
				return err
			}
			if c.Rank() == timedOutRank {
				var cancel func()
				ctx, cancel = context.WithTimeout(ctx, 400*time.Millisecond)
				defer cancel()
			}
			return c.Do(ctx, []comm.Op{comm.Pull(zeroed[int8](2), zeroed[int8](1), plan), comm.Barrier()}[c.Rank()])
		}) {
			require.ErrorContains(t, err, []string{"last call of rank 1: Barrier", "last call of rank 0: Pull of "}[timedOutRank])
			require.ErrorContains(t, err, []string{"rank 0: Pull of ", "rank 1: Barrier"}[timedOutRank])
		}
	}
}

func TestAnOverlapIsReportedByElementIndex(t *testing.T) {
	x := zeroed[int32](12)
	for expected, ops := range map[string][]comm.Op{
		"dst is written, and overlaps src (dst[0] is src[3])": {comm.AllReduce(x.Slice(3, 7), x.Slice(0, 4), reduceops.Sum)},
		"dst is written, and overlaps src (dst[2] is src[1])": {comm.AllReduce(x.Strided(3, 1, 3), x.Slice(5, 8), reduceops.Sum)},
		"dst[0] is written, and overlaps src[0] (dst[0][1] is src[0][0])": {
			comm.AllToAllV([]ints{x.Slice(0, 2)}, []ints{x.Slice(1, 3)}),
		},
		"overlaps src of the Send in the same call (dst[0] is src[7])": {comm.Send(x, 0, 0), comm.Recv(x.Slice(7, 8), 0, 0)},
	} {
		assert.ErrorContains(t, outcomes(t, 1, func(ctx context.Context, c *comm.Comm) error { return c.Do(ctx, ops...) })[0], expected)
	}
	require.ErrorContains(t, buffer.Copy(x.Slice(0, 4), x.Slice(3, 7)), "partly overlap (dst[3] is src[0])")
}

func TestEveryUseOfANilCommunicatorNamesTheCause(t *testing.T) {
	const expected = "the communicator is nil, which Split returns for a negative color"
	onRanks(t, 1, func(ctx context.Context, world *comm.Comm) error {
		c, err := world.Split(ctx, -1, 0)
		require.NoError(t, err)
		require.NoError(t, c.Close(), "so that every rank can defer it")
		_, err = comm.Combine(ctx, c, 1, reduceops.Sum)
		require.ErrorContains(t, err, expected)
		_, err = comm.Fold(ctx, c, 1, func(a, _ int) int { return a })
		require.ErrorContains(t, err, expected)
		require.ErrorContains(t, c.Start(ctx, comm.Barrier()).Wait(), expected)

		for method, value := range reflect.ValueOf(c).Methods() {
			if method.Name == "Close" || method.Name == "Start" {
				continue
			}
			var arguments []reflect.Value
			for parameter := range value.Type().Ins() {
				if arguments = append(arguments, reflect.Zero(parameter)); parameter == reflect.TypeFor[context.Context]() {
					arguments[len(arguments)-1] = reflect.ValueOf(ctx)
				}
			}
			if value.Type().IsVariadic() {
				arguments[len(arguments)-1] = reflect.ValueOf(comm.Barrier())
			}
			if last := value.Type().NumOut() - 1; last >= 0 && value.Type().Out(last) == reflect.TypeFor[error]() {
				assert.Contains(t, fmt.Sprint(value.Call(arguments)[last]), expected, method.Name)
				continue
			}
			func() {
				defer func() { assert.Contains(t, fmt.Sprint(recover()), expected, method.Name) }()
				value.Call(arguments)
			}()
		}
		return nil
	})
}
