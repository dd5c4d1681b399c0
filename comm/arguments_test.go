package comm_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/reduceops"
)

type ints = buffer.Buffer[int32]

func counting(n int, from int32) []int32 {
	s := make([]int32, n)
	for i := range s {
		s[i] = from + int32(i)
	}
	return s
}

func TestBadArgumentsAreNamedAndLeaveNobodyWaiting(t *testing.T) {
	sum := reduceops.Op[int32](reduceops.Sum[int32])
	one := func(op comm.Op) []comm.Op { return []comm.Op{op} }
	for expected, ops := range map[string]func(x ints) []comm.Op{
		"dst has 3 elements, but src has 4": func(x ints) []comm.Op { return one(comm.AllReduce(x.Slice(0, 3), x.Slice(4, 8), sum)) },
		"dst has 5 elements, but 2 ranks with a src of 2 need 4": func(x ints) []comm.Op {
			return one(comm.AllGather(x.Slice(0, 5), x.Slice(6, 8)))
		},
		"src has 5 elements, but 2 ranks with a dst of 2 need 4": func(x ints) []comm.Op {
			return one(comm.Scatter(x.Slice(6, 8), x.Slice(0, 5), 0))
		},
		"src has 3 elements, which is not a multiple of the 2 ranks": func(x ints) []comm.Op {
			return one(comm.AllToAll(x.Slice(0, 3), x.Slice(4, 7)))
		},
		"dst has 1 views, but there are 2 ranks":        func(x ints) []comm.Op { return one(comm.AllGatherV([]ints{x}, ints{})) },
		"own block has 8 elements in dst, but 0 in src": func(x ints) []comm.Op { return one(comm.GatherV([]ints{x, {}}, ints{}, 0)) },
		"root is 2, but ranks run from 0 to 1":          func(x ints) []comm.Op { return one(comm.Broadcast(x, 2)) },
		"root is -1, but ranks run from 0 to 1":         func(x ints) []comm.Op { return one(comm.Reduce(x, x, sum, -1)) },
		"to is -1, but ranks run from 0 to 1":           func(x ints) []comm.Op { return one(comm.Send(x, comm.AnySource, 0)) },
		"from is 7, but ranks run from 0 to 1":          func(x ints) []comm.Op { return one(comm.Recv(x, 7, 0)) },
		"tag is -4, but tags run from 0 to 2147483647":  func(x ints) []comm.Op { return one(comm.Send(x, 1, -4)) },
		"op is nil":                   func(x ints) []comm.Op { return one(comm.AllReduce(x, x, nil)) },
		"the zero Op is no operation": func(ints) []comm.Op { return one(comm.Op{}) },
		"is written, and overlaps src": func(x ints) []comm.Op {
			return one(comm.AllReduce(x.Slice(0, 4), x.Slice(1, 5), sum))
		},
		"and overlaps src (": func(x ints) []comm.Op { return one(comm.AllToAll(x, x)) },
		"overlaps dst[": func(x ints) []comm.Op {
			return one(comm.GatherV([]ints{x.Slice(0, 2), x.Slice(1, 3)}, x.Slice(6, 8), 0))
		},
		"overlaps src of the Send in the same call": func(x ints) []comm.Op {
			return []comm.Op{comm.Send(x, 1, 0), comm.Recv(x.Slice(7, 8), 1, 0)}
		},
		"holds pointers": func(ints) []comm.Op { return one(comm.Broadcast(buffer.Of([]*int{nil}), 0)) },
	} {
		for verb := range conformance.Enqueue + 1 {
			onRanks(t, 2, func(ctx context.Context, c *comm.Comm) error {
				if c.Rank() == 1 {
					err := c.Do(ctx, comm.Barrier())
					assert.ErrorIs(t, err, comm.ErrBroken)
					assert.ErrorContains(t, err, expected)
					return nil
				}
				x := counting(8, 1)
				assert.ErrorContains(t, verb.Run(ctx, c, ops(buffer.Of(x))...), expected)
				assert.Equal(t, counting(8, 1), x)
				return nil
			})
		}
	}
}

func TestFreedBufferIsNamed(t *testing.T) {
	onRanks(t, 1, func(ctx context.Context, c *comm.Comm) error {
		x, err := buffer.AllocHost[int32](4)
		if err == nil {
			err = x.Free()
		}
		assert.Contains(t, c.Explain(comm.Broadcast(x, 0)).String(), "no route (b: ")
		assert.ErrorIs(t, c.Do(ctx, comm.Broadcast(x, 0)), buffer.ErrFreed)
		return err
	})
}

func TestNilSlicesAreFineEverywhere(t *testing.T) {
	onRanks(t, 2, func(ctx context.Context, c *comm.Comm) error {
		none, list, peer := buffer.Of[int32](nil), make([]ints, 2), 1-c.Rank()
		status := comm.Status{Len: 9}
		err := c.Do(ctx, comm.Send(none, peer, 0), comm.RecvUpTo(none, comm.AnySource, 0, &status),
			comm.Broadcast(none, 1), comm.Gather(none, none, 0), comm.Scatter(none, none, 0), comm.AllGather(none, none),
			comm.AllToAll(none, none), comm.GatherV(list, none, 0), comm.ScatterV(none, list, 0), comm.AllGatherV(list, none),
			comm.AllToAllV(list, list), comm.Reduce(none, none, reduceops.Sum, 0), comm.AllReduce(none, none, reduceops.Sum),
			comm.ReduceScatter(none, none, reduceops.Sum), comm.Scan(none, none, reduceops.Sum), comm.ExclusiveScan(none, none, reduceops.Sum))
		assert.Equal(t, comm.Status{Source: peer}, status)
		return err
	})
}

func TestOnlyTheRootNeedsItsArguments(t *testing.T) {
	onRanks(t, 3, func(ctx context.Context, c *comm.Comm) error {
		var sums, all []int32
		if c.Rank() == 1 {
			sums, all = make([]int32, 2), make([]int32, 6)
		}
		mine := buffer.Of(counting(2, int32(10*c.Rank())))
		err := c.Do(ctx, comm.Reduce(buffer.Of(sums), mine, reduceops.Sum, 1), comm.Gather(buffer.Of(all), mine, 1))
		if c.Rank() == 1 {
			assert.Equal(t, []int32{30, 33}, sums)
			assert.Equal(t, []int32{0, 1, 10, 11, 20, 21}, all)
		}
		return err
	})
}

// The values are those that MPI libraries get wrong, and are written out so that they owe nothing to the oracle.
func TestArithmeticThatOthersGetWrong(t *testing.T) {
	onRanks(t, 2, func(ctx context.Context, c *comm.Comm) error {
		small := slices.Repeat([]uint8{200}, 257)
		halves := counting(8, 1)
		own := buffer.Of(halves).Slice(4*c.Rank(), 4*c.Rank()+4)
		err := c.Do(ctx, comm.AllReduce(buffer.Of(small), buffer.Of(small), reduceops.Sum), comm.ReduceScatter(own, buffer.Of(halves), reduceops.Sum))
		assert.Equal(t, slices.Repeat([]uint8{144}, 257), small)
		assert.Equal(t, [][]int32{{2, 4, 6, 8}, {10, 12, 14, 16}}[c.Rank()], own.Host())
		nan, negativeZero := float32(math.NaN()), float32(math.Copysign(0, -1))
		for _, pair := range [][3]float32{{1, nan, nan}, {nan, 1, nan}, {0, negativeZero, negativeZero}, {negativeZero, 0, negativeZero}} {
			for _, n := range []int{1, 33} {
				x := slices.Repeat(pair[c.Rank():][:1], n)
				err = errors.Join(err, c.Do(ctx, comm.AllReduce(buffer.Of(x), buffer.Of(x), reduceops.Min)))
				assert.Equal(t, fmt.Sprint(slices.Repeat(pair[2:], n)), fmt.Sprint(x))
			}
		}
		return err
	})
}

func TestCountsPastTwoToThe31(t *testing.T) {
	testenv.Long(t)
	onRanks(t, 2, func(ctx context.Context, c *comm.Comm) error {
		for memory := range conformance.Device {
			for _, k := range []conformance.Case{
				{Operation: "SendRecv", Count: 1<<31 + 1}, {Operation: "AllGather", Count: 1<<30 + 8}, {Operation: "AllReduce", Count: 1<<31 + 1},
			} {
				k.Type, k.InPlace, k.Memory = "uint8", true, []conformance.Memory{memory}
				if _, err := k.Check(ctx, c); err != nil {
					return fmt.Errorf("%v: %w", k, err)
				}
				debug.FreeOSMemory()
			}
		}
		return nil
	})
}
