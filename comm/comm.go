package comm

import (
	"context"
	"fmt"
	"unsafe"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/internal/core"
)

// Comm is a set of ranks that communicate. It is safe for concurrent use.
//
// Close of a nil Comm does nothing. Any other call on one returns an error, or panics if it cannot.
type Comm struct{ inner core.Comm }

// A Comm is only its field, so a pointer converts either way, and nil stays nil.
func fromCore(c *core.Comm) *Comm { return (*Comm)(unsafe.Pointer(c)) }

func (c *Comm) toCore() *core.Comm { return (*core.Comm)(unsafe.Pointer(c)) }

// mustGetCore is toCore for a method that cannot return an error.
func (c *Comm) mustGetCore() *core.Comm {
	if c == nil {
		panic(core.ErrNilComm)
	}
	return c.toCore()
}

// Join makes this process a rank of the job that gpucomm run, mpirun, srun or another MPI launcher started,
// and waits for the others. With no launcher the job has one rank. The context governs only the joining.
//
// Of nested launchers the innermost counts. Join records in the environment that this process is the
// rank, so a program that it starts afterward is not.
func Join(ctx context.Context, opts ...Option) (*Comm, error) {
	c, err := core.Join(ctx, collectOptions(opts))
	if err != nil {
		return nil, fmt.Errorf("gpucomm: Join: %w", err)
	}
	return fromCore(c), nil
}

// Run runs a job of n ranks as goroutines of this process, each calling f, and returns when all have.
// A rank that returns an error or panics breaks the job's communicator, and Run returns the first cause.
func Run(ctx context.Context, n int, f func(context.Context, *Comm) error, opts ...Option) error {
	return core.Run(ctx, n, func(ctx context.Context, c *core.Comm) error { return f(ctx, fromCore(c)) }, collectOptions(opts))
}

// Rank returns this rank, from 0.
func (c *Comm) Rank() int { return c.mustGetCore().Rank() }

// Size returns the number of ranks.
func (c *Comm) Size() int { return c.mustGetCore().Size() }

// Node returns this rank's node, from 0. Split by it for a communicator per node.
func (c *Comm) Node() int { return c.mustGetCore().Node() }

// LocalRank returns this rank's index among the communicator's ranks on its node.
func (c *Comm) LocalRank() int { return c.mustGetCore().LocalRank() }

// Device returns this rank's GPU: its index among the job's ranks on its node, modulo the visible
// GPUs, unless [WithDevice] gave one. It is opened on first use, and stays open after Close.
func (c *Comm) Device() (*device.Device, error) {
	if c == nil {
		return nil, core.ErrNilComm
	}
	return c.toCore().Device()
}

// The largest tag and lane.
const (
	MaxTag  = core.MaxTag
	MaxLane = core.MaxLane
)

// Lane returns a view of c with its own order of collectives and its own tags, so that goroutines can
// communicate independently. Lanes span 0 to [MaxLane], and c itself is lane 0. The call is local, and
// closing a lane does nothing.
func (c *Comm) Lane(k int) *Comm { return fromCore(c.mustGetCore().Lane(k)) }

// Split divides the ranks into communicators, one for each color, ordered by key and then by rank.
// It is a collective, and returns nil for a negative color. Each result breaks and closes on its own.
func (c *Comm) Split(ctx context.Context, color, key int) (*Comm, error) {
	if c == nil {
		return nil, core.ErrNilComm
	}
	split, err := c.toCore().Split(ctx, color, key)
	return fromCore(split), err
}

// Abort breaks the communicator on every rank. Pending and later operations fail with [ErrBroken],
// wrapping cause unless there was an earlier one.
func (c *Comm) Abort(cause error) { c.mustGetCore().Abort(cause) }

// Close leaves the communicator. It waits for what has been enqueued, returns a failure of that which
// no Flush has reported, and fails started operations that have not ended. Closing the communicator that
// Join returned closes all that were split from it, and under MPI or NCCL waits for the other ranks to do
// so too. After a failure it waits for nobody.
//
// Under MPI or NCCL, a Close that is deferred and runs during a panic or [runtime.Goexit] blocks for at
// most two seconds, so that the failure is printed. It finishes in the background if the process continues.
//
// Close logs the messages that have arrived and were never received, unless the communicator is broken.
// It may be called again, and with buffers and streams still open, which stay usable.
func (c *Comm) Close() error { return c.toCore().Close() }

// The errors to test for with [errors.Is].
var (
	// ErrMismatch means that ranks differ in operation, count, type, operator or root.
	ErrMismatch = core.ErrMismatch
	// ErrPeerLost means that a rank that was waited for has died or closed the communicator.
	ErrPeerLost = core.ErrPeerLost
	// ErrBroken means that an operation has failed on some rank. The error wraps that first cause too.
	ErrBroken = core.ErrBroken
	// ErrClosed means that this rank has closed the communicator.
	ErrClosed = core.ErrClosed
)
