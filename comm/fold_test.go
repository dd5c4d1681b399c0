package comm_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/core"
)

func TestFoldMergesInRankOrderInFewRounds(t *testing.T) {
	type merged struct {
		Bytes []byte
		Depth int
	}
	for _, size := range []int{1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 33} {
		rng, parts := rand.New(rand.NewPCG(1, uint64(size))), make([][]byte, size)
		for rank := range parts {
			parts[rank] = slices.Repeat([]byte{byte(rank)}, rng.IntN(1<<rng.IntN(18)))
		}
		onRanks(t, size, func(ctx context.Context, c *comm.Comm) error {
			merges, rounds := 0, bits.Len(uint(size-1))
			got, err := comm.Fold(ctx, c.Lane(size%2), merged{Bytes: parts[c.Rank()]}, func(a, b merged) merged {
				merges++
				return merged{append(a.Bytes, b.Bytes...), max(a.Depth, b.Depth) + 1}
			})
			assert.True(t, slices.Equal(slices.Concat(parts...), got.Bytes), "%d ranks", size)
			assert.Equal(t, rounds, got.Depth)
			assert.LessOrEqual(t, merges, rounds)
			return err
		})
	}
}

func foldsToFirst[V any](ctx context.Context, t *testing.T, c *comm.Comm, value V) V {
	got, err := comm.Fold(ctx, c, value, func(a, _ V) V { return a })
	assert.NoError(t, err)
	assert.Equal(t, value, got)
	return got
}

func TestFoldKeepsZerosAndLeavesItsInputAlone(t *testing.T) {
	onRanks(t, 3, func(ctx context.Context, c *comm.Comm) error {
		foldsToFirst(ctx, t, c, new(0))
		foldsToFirst[*int](ctx, t, c, nil)
		foldsToFirst[any](ctx, t, c, nil)
		foldsToFirst[any](ctx, t, c, "text")
		foldsToFirst(ctx, t, c, byte(7))
		assert.True(t, math.Signbit(foldsToFirst(ctx, t, c, math.Copysign(0, -1))))
		mine := map[int]bool{c.Rank(): true}
		all, err := comm.Fold(ctx, c, mine, func(a, b map[int]bool) map[int]bool { maps.Copy(a, b); return a })
		assert.Len(t, all, 3)
		assert.Len(t, mine, 1)
		return err
	})
}

func TestFoldOfABadValueFailsOnEveryRank(t *testing.T) {
	core.FoldLimit = 1000
	defer func() { core.FoldLimit = comm.MaxFoldBytes }()
	const size = 6
	onRanks(t, size, func(ctx context.Context, c *comm.Comm) error {
		join := func(a, b []any) []any { return append(a, b...) }
		for culprit := range size {
			for i, bad := range []any{make(chan int), make([]byte, 1001)} {
				var mine []any
				if c.Rank() == culprit {
					mine = []any{bad}
				}
				got, err := comm.Fold(ctx, c, mine, join)
				assert.Nil(t, got)
				assert.ErrorContains(t, err, fmt.Sprintf("rank %d cannot send its []interface {}", culprit))
				assert.ErrorContains(t, err, []string{"chan int", "above the limit of 1000"}[i])
			}
		}
		_, err := comm.Fold(ctx, c, []any{make([]byte, 200)}, join) // only the merged value is too long
		assert.ErrorContains(t, err, "above the limit of 1000")
		if c.Rank() == 3 {
			_, err = comm.Fold(ctx, c, "text", func(a, _ string) string { return a })
		} else {
			_, err = comm.Fold(ctx, c, 1, func(a, _ int) int { return a })
		}
		assert.ErrorContains(t, err, "cannot be decoded as int")
		return c.Do(ctx, comm.Barrier())
	})
}

func TestFoldReportsAPanicOfMergeOnEveryRank(t *testing.T) {
	errs := make([]error, 4)
	onRanks(t, len(errs), func(ctx context.Context, c *comm.Comm) error {
		_, errs[c.Rank()] = comm.Fold(ctx, c, c.Rank(), func(a, _ int) int {
			if a == 2 {
				panic(errors.New("no merging today"))
			}
			return a
		})
		return nil
	})
	for _, err := range errs {
		require.ErrorContains(t, err, "no merging today")
	}
}
