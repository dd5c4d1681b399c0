package comm

import (
	"context"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/internal/core"
	"github.com/gpucomm/gpucomm/reduceops"
)

// Combine returns the reduction of every rank's x. It is an [AllReduce] of one value.
func Combine[T any](ctx context.Context, c *Comm, x T, op reduceops.Op[T]) (T, error) {
	cell := []T{x}
	err := c.Do(ctx, AllReduce(buffer.Of(cell), buffer.Of(cell), op))
	return cell[0], err
}

// MaxFoldBytes is the most that a value of [Fold] may take once encoded, at any stage of merging.
const MaxFoldBytes = core.MaxFoldBytes

// Fold gives every rank the merge of all ranks' values, in rank order, in a logarithmic number of
// rounds. It is a collective for data of no fixed shape, such as maps with different keys.
//
// merge must be associative, and must not communicate. It is given copies, which it may change and
// return; a nil map arrives as an empty one. Values travel by [encoding/gob], so only exported fields
// do. One that cannot be encoded, or that passes [MaxFoldBytes], is an error on every rank, which
// leaves the communicator whole.
func Fold[V any](ctx context.Context, c *Comm, mine V, merge func(a, b V) V) (V, error) {
	return core.Fold(ctx, c.toCore(), mine, merge)
}
