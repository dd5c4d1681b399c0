package comm

import (
	"context"

	"github.com/gpucomm/gpucomm/internal/core"
)

// Prepared is a set of operations that are set up once and run any number of times.
type Prepared core.Prepared

// Prepare sets up operations without running them: it matches the messages, compares the ranks' calls,
// chooses the routes, maps the memory, and holds the buffers until [Prepared.Close]. Every rank that the
// operations involve calls it, and it waits for them. Collectives, messages, [Pull] and [Push] may be
// mixed. [AnySource] and [RecvUpTo] are refused. Prepared operations match only each other.
//
// A run is complete when this rank's buffers are, so the root of a short Broadcast need not wait for
// the other ranks. [Comm.Enqueue] of a run on the direct or the staged route waits for no peer.
// Ranks that run different collectives at one position of a lane get [ErrMismatch] once they wait.
func (c *Comm) Prepare(ctx context.Context, ops ...Op) (*Prepared, error) {
	p, err := c.toCore().Prepare(ctx, toCoreOps(ops))
	return (*Prepared)(p), err
}

// Op returns the operation that runs all of p. Any verb takes it, alone or beside others, on the lane
// that prepared it. It is an error to run it again before its Do has returned or its request has ended.
func (p *Prepared) Op() (o Op) {
	o.inner.SetPrepared((*core.Prepared)(p))
	return o
}

// Close releases p and lets go of its buffers, once the runs that have begun have ended. It is local,
// and may be called again. Closing the communicator closes p too.
func (p *Prepared) Close() error { return (*core.Prepared)(p).Close() }
