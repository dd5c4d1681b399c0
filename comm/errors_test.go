package comm_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/reduceops"
)

// outcomes runs f as n goroutine ranks on the simulation, and returns what each returned. No rank
// closes before all have returned, so only what f does can end a wait.
func outcomes(t require.TestingT, n int, f func(context.Context, *comm.Comm) error, opts ...comm.Option) []error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	errs := make([]error, n)
	var returned sync.WaitGroup
	returned.Add(n)
	err := comm.Run(ctx, n, func(ctx context.Context, c *comm.Comm) error {
		defer returned.Wait()
		defer returned.Done()
		errs[c.Rank()] = f(ctx, c)
		return nil
	}, append(opts, comm.WithBackend(comm.BackendSim))...)
	require.NoError(t, ctx.Err(), "the job hung: %v", errs)
	require.NoError(t, err)
	return errs
}

func zeroed[T any](n int) buffer.Buffer[T] { return buffer.Of(make([]T, n)) }

// mappable returns n elements that peers read and write where they lie, until the test ends.
func mappable[T any](t testing.TB, n int) buffer.Buffer[T] {
	b, err := buffer.AllocHost[T](n)
	require.NoError(t, err)
	t.Cleanup(func() { _ = b.Free() })
	return b
}

func TestMismatchNamesBothRanksAndBothCalls(t *testing.T) {
	sum := func(n int) comm.Op { return comm.AllReduce(zeroed[float32](n), zeroed[float32](n), reduceops.Sum) }
	const usual = "AllReduce of 100 float32 with Sum"
	for name, row := range map[string]struct {
		ops   [2]comm.Op
		calls [2]string
	}{
		"count":     {[2]comm.Op{sum(100), sum(200)}, [2]string{usual, "AllReduce of 200 float32 with Sum"}},
		"empty":     {[2]comm.Op{sum(100), sum(0)}, [2]string{usual, "AllReduce of 0 float32 with Sum"}},
		"operation": {[2]comm.Op{comm.Barrier(), sum(100)}, [2]string{"Barrier", usual}},
		"type": {
			[2]comm.Op{sum(100), comm.AllReduce(zeroed[int32](100), zeroed[int32](100), reduceops.Sum)},
			[2]string{usual, "AllReduce of 100 int32 with Sum"},
		},
		"operator": {
			[2]comm.Op{sum(100), comm.AllReduce(zeroed[float32](100), zeroed[float32](100), reduceops.Max)},
			[2]string{usual, "AllReduce of 100 float32 with Max"},
		},
		"root": {
			[2]comm.Op{comm.Broadcast(zeroed[int8](3), 0), comm.Broadcast(zeroed[int8](3), 1)},
			[2]string{"Broadcast of 3 int8, root 0", "Broadcast of 3 int8, root 1"},
		},
	} {
		for lane := range 2 {
			t.Run(fmt.Sprint(name, " on lane ", lane), func(t *testing.T) {
				for _, err := range outcomes(t, 2, func(ctx context.Context, c *comm.Comm) error {
					return c.Lane(lane).Do(ctx, row.ops[c.Rank()])
				}) {
					require.ErrorIs(t, err, comm.ErrMismatch)
					require.ErrorContains(t, err, "rank 0 called "+row.calls[0]+", but rank 1 called "+row.calls[1])
				}
			})
		}
	}
}

func TestAnyDisagreementFailsEveryRankAndWritesNothing(t *testing.T) {
	collectives := []string{"Broadcast", "Gather", "Scatter", "AllGather", "AllToAll", "Reduce", "AllReduce", "ReduceScatter", "Scan", "GatherV", "AllToAllV"}
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.IntRange(2, 5).Draw(t, "size")
		odd, lane := rapid.IntRange(0, size-1).Draw(t, "odd rank"), rapid.IntRange(0, 1).Draw(t, "lane")
		k := conformance.Case{
			Operation: rapid.SampledFrom(collectives).Draw(t, "operation"), Type: "float32", Even: true,
			Count:  1<<rapid.IntRange(0, 15).Draw(t, "log of count") + rapid.IntRange(0, 1).Draw(t, "more"),
			Memory: rapid.SliceOfN(rapid.SampledFrom([]conformance.Memory{conformance.Slice, conformance.AllocHost, conformance.Device}), 1, 2).Draw(t, "memory"),
			Verb:   conformance.Verb(rapid.IntRange(0, 2).Draw(t, "verb")),
		}
		other := k
		switch aspect := rapid.IntRange(0, 4).Draw(t, "aspect"); {
		case aspect == 0:
			other.Operation = "ExclusiveScan"
		case aspect == 1:
			other.Type = "int32"
		case aspect == 2 && conformance.Reduces(k.Operation):
			other.Operator = conformance.Operators(k.Type)[1]
		case aspect == 3 && slices.Contains([]string{"Broadcast", "Gather", "GatherV", "Scatter", "Reduce"}, k.Operation):
			other.Root = 1
		default:
			other.Count = rapid.SampledFrom([]int{0, k.Count + 1, 4 * k.Count}).Draw(t, "other count")
		}
		for _, err := range outcomes(t, size, func(ctx context.Context, c *comm.Comm) error {
			mine := k
			if c.Rank() == odd {
				mine = other
			}
			trial, err := mine.Prepare(ctx, c.Lane(lane))
			if err != nil {
				return err
			}
			defer trial.Free()
			before, after := zeroed[byte](trial.Output().Len()), zeroed[byte](trial.Output().Len())
			assert.NoError(t, buffer.Copy(before, trial.Output()))
			err = trial.Run(ctx)
			assert.NoError(t, buffer.Copy(after, trial.Output()))
			assert.True(t, string(before.Host()) == string(after.Host()), "rank %d's dst was written", c.Rank())
			return err
		}) {
			require.ErrorIs(t, err, comm.ErrMismatch)
			require.ErrorContains(t, err, fmt.Sprintf("rank %d called", odd))
		}
	})
}

func TestMismatchUsesTheRanksOfItsCommunicatorAndBreaksNoOther(t *testing.T) {
	errs := outcomes(t, 4, func(ctx context.Context, c *comm.Comm) error {
		pair, err := c.Split(ctx, c.Rank()/2, -c.Rank())
		if err == nil {
			err = pair.Do(ctx, comm.Broadcast(zeroed[int8](max(c.Rank(), 1)), 0))
		}
		assert.NoError(t, c.Do(ctx, comm.Barrier()))
		return err
	})
	require.NoError(t, errors.Join(errs[:2]...))
	for _, err := range errs[2:] {
		require.ErrorContains(t, err, "rank 0 (job rank 3) called Broadcast of 3 int8, root 0, but rank 1 (job rank 2) called Broadcast of 2 int8")
	}
}

func TestAMessageThatDoesNotFitIsAnErrorWithBothSizes(t *testing.T) {
	for _, scale := range []int{1, 1 << 10, 1 << 16} {
		for name, receive := range map[string]func(buffer.Buffer[byte]) comm.Op{
			"Recv":     func(dst buffer.Buffer[byte]) comm.Op { return comm.Recv(dst, 0, 0) },
			"RecvUpTo": func(dst buffer.Buffer[byte]) comm.Op { return comm.RecvUpTo(dst, comm.AnySource, 0, nil) },
		} {
			src, dst := mappable[byte](t, 8*scale), mappable[byte](t, 8*scale)
			copy(src.Host(), strings.Repeat("x", 8*scale))
			for _, err := range outcomes(t, 2, func(ctx context.Context, c *comm.Comm) error {
				if c.Rank() == 1 {
					return c.Do(ctx, receive(dst.Slice(0, 4*scale)))
				}
				return errors.Join(c.Do(ctx, comm.Send(src, 1, 0)), c.Do(ctx, comm.Barrier()))
			}) {
				require.ErrorIs(t, err, comm.ErrMismatch)
				require.ErrorContains(t, err, fmt.Sprintf("rank 0 called Send of %d uint8, but rank 1 called %s of %d uint8", 8*scale, name, 4*scale))
			}
			require.NotContains(t, string(dst.Host()), "x")
		}
	}
}

func TestAbortEndsEveryWaitAndEveryLaterCall(t *testing.T) {
	cause := fmt.Errorf("reading the mesh: %w", io.ErrUnexpectedEOF)
	for _, err := range outcomes(t, 4, func(ctx context.Context, c *comm.Comm) (err error) {
		switch c.Rank() {
		case 0:
			err = c.Do(ctx, comm.Barrier())
		case 1:
			err = c.Lane(5).Start(ctx, comm.Barrier()).Wait()
		case 2:
			err = c.Do(ctx, comm.Recv(zeroed[int](1), comm.AnySource, 0))
		case 3:
			time.Sleep(20 * time.Millisecond)
			c.Abort(cause)
			err = c.Do(ctx, comm.Barrier())
		}
		c.Abort(errors.New("a later cause"))
		_, split := c.Split(ctx, 0, 0)
		for _, later := range []error{split, c.Do(ctx, comm.Send(zeroed[int](1), 0, 0)), c.Lane(9).Enqueue(ctx, comm.Barrier())} {
			assert.ErrorIs(t, later, io.ErrUnexpectedEOF)
		}
		return err
	}) {
		require.ErrorIs(t, err, comm.ErrBroken)
		require.ErrorIs(t, err, io.ErrUnexpectedEOF)
		require.NotErrorIs(t, err, comm.ErrPeerLost)
		require.ErrorContains(t, err, "rank 3 aborted: reading the mesh: unexpected EOF")
	}
}

func TestAnyCauseReachesTheOtherRanks(t *testing.T) {
	many := errors.Join(errors.New("a"), errors.New("b"), errors.New("c"), errors.New("d"), errors.New("e"), comm.ErrPeerLost)
	for _, row := range []struct {
		cause, wraps error
		text         string
	}{
		{nil, comm.ErrBroken, "no cause was given"},
		{errors.New("a\x00b\xff"), comm.ErrBroken, "aborted: a b"},
		{fmt.Errorf("x%s: %w", strings.Repeat("é", 5000), io.EOF), io.EOF, "éé"},
		{many, comm.ErrPeerLost, "a\nb"},
	} {
		err := outcomes(t, 2, func(ctx context.Context, c *comm.Comm) error {
			if c.Rank() == 0 {
				c.Abort(row.cause)
			}
			return c.Do(ctx, comm.Barrier())
		})[1]
		require.ErrorIs(t, err, row.wraps)
		require.ErrorContains(t, err, row.text)
	}
}

func TestAPanicInAUsersOperatorFailsEveryRank(t *testing.T) {
	for _, err := range outcomes(t, 3, func(ctx context.Context, c *comm.Comm) error {
		op := reduceops.Func(func(_, _ []int) {
			if c.Rank() == 1 {
				panic("out of cheese")
			}
		})
		return errors.Join(c.Do(ctx, comm.AllReduce(zeroed[int](4), zeroed[int](4), op)), c.Do(ctx, comm.Barrier()))
	}) {
		require.ErrorContains(t, err, "panic: out of cheese")
	}
}

// A rank whose call has failed may reuse its buffers at once, while a slow peer is still reading them.
func TestNoRankSucceedsWithWhatAFailedPeerWroteLater(t *testing.T) {
	const n = 1 << 12
	cancelableCtx, cancel := context.WithCancel(context.Background())
	defer cancel()
	reused := make(chan struct{})
	errs := outcomes(t, 2, func(ctx context.Context, c *comm.Comm) error {
		src, dst := mappable[int](t, n), mappable[int](t, n)
		slow := reduceops.Func(func(_, _ []int) {
			if c.Rank() == 1 {
				cancel()
				<-reused
			}
		})
		if c.Rank() == 0 {
			defer close(reused)
			ctx = cancelableCtx
		}
		return c.Do(ctx, comm.AllReduce(dst, src, slow))
	})
	require.ErrorIs(t, errs[0], context.Canceled)
	require.ErrorIs(t, errs[1], comm.ErrBroken)
}
