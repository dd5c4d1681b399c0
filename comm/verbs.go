package comm

import (
	"context"
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/core"
)

// MaxPending is the most calls that a rank may have under way on one communicator.
const MaxPending = core.MaxPending

func toCoreOps(ops []Op) []core.Op { return *(*[]core.Op)(unsafe.Pointer(&ops)) }

// Do runs operations and returns when their results are there. They progress together, so an
// exchange of large messages cannot deadlock, and collectives run in argument order.
// Device buffers are read after the work already queued on their streams.
//
// On existing buffers Do allocates nothing.
func (c *Comm) Do(ctx context.Context, ops ...Op) error { return c.toCore().Do(ctx, toCoreOps(ops)...) }

// Start is [Comm.Do] that returns at once. The operations are in their lane's order when it returns, and
// advance without the caller. Their buffers must be left alone until the request has ended.
func (c *Comm) Start(ctx context.Context, ops ...Op) *Request {
	return (*Request)(c.toCore().Start(ctx, toCoreOps(ops)...))
}

// Request is a call that has been started.
type Request core.Request

// Wait returns when the request has ended, with its error. It may be called again, and from any goroutine.
func (r *Request) Wait() error { return (*core.Request)(r).Wait() }

// Done returns a channel that is closed when the request has ended.
func (r *Request) Done() <-chan struct{} { return (*core.Request)(r).Done() }

// Enqueue puts operations on their buffers' streams and does not wait for the GPU: later work on
// those streams follows them. It waits for the peers to make the call, and all ranks must enqueue in
// one order, across lanes and communicators. Once Enqueue has returned, cancelling ctx has no effect,
// but its deadline still applies. If an operation then fails, whatever waits for its streams returns
// the failure, until [Comm.Flush] or [Comm.Close] has reported it.
//
// It is [Comm.Do] if any rank of an operation has a host buffer, has only empty ones or uses another
// verb, if the call mixes messages and collectives, while the staging pool is exhausted, and on the
// routes for which [Comm.Explain] says so. The first use of an element type or of more pinned memory
// may wait for the GPU, as the driver does when it loads a kernel or pins.
//
// On existing buffers Enqueue allocates nothing.
func (c *Comm) Enqueue(ctx context.Context, ops ...Op) error {
	return c.toCore().Enqueue(ctx, toCoreOps(ops)...)
}

// Flush waits for all that has been enqueued on the communicator, and reports the first failure.
// If ctx ends first, it breaks the communicator, which frees the streams.
func (c *Comm) Flush(ctx context.Context) error { return c.toCore().Flush(ctx) }
