package core

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/wait"
)

// Close is comm.Comm.Close.
func (c *Comm) Close() error {
	if c == nil || c.view {
		return nil
	}
	if j := c.job; (j.MPI != nil || j.nccl != nil) && !j.Goroutines && isUnwinding() {
		return c.closeInBackground()
	}
	return c.runClose(func() {})
}

// runClose closes once. beforeLeave runs when new calls are refused, and before other ranks can tell.
func (c *communicator) runClose(beforeLeave func()) (err error) {
	c.closeOnce.Do(func() {
		if err = c.close(beforeLeave); err != nil {
			err = fmt.Errorf("gpucomm: Close: %w", err)
		}
	})
	return err
}

func (c *communicator) close(beforeLeave func()) (err error) {
	j := c.job
	j.progressTimer.startAsyncProgress()
	if c.enqueued.needsFlush() {
		err = errors.Join(err, (&Comm{communicator: c}).Flush(context.Background()))
	}
	c.pending.Add(closing)
	beforeLeave()
	if c.closed.Store(true); c.context == worldContext {
		j.leaveNow.Store(true)
	}
	for c.pending.Load() != closing {
		j.progressTimer.startAsyncProgress()
		wait.Sleep(50 * time.Microsecond)
	}
	c.segment.Leave()
	if c.context == worldContext {
		err = errors.Join(err, j.closeSplits())
	}
	err = errors.Join(err, c.closeNCCL())
	err = errors.Join(err, c.prepared.closeAll(), c.closePlans())
	if c.context == worldContext {
		err = errors.Join(err, j.finalizeMPI(c), j.trace.Close())
	} else {
		c.logUnreceived()
	}
	j.unregister(c)
	if len(c.deferredReleases) == 0 {
		return errors.Join(err, c.segment.Close(), j.release())
	}
	j.reapers.Go(c.runDeferredReleases)
	return err
}

// closeSplits closes every communicator but the first, and any that a Split under way still makes.
func (j *job) closeSplits() (err error) {
	for all := j.communicators(); len(all) > 1; all = j.communicators() {
		for _, c := range all {
			if c.context != worldContext {
				err = errors.Join(err, (&Comm{communicator: c}).Close())
			}
		}
	}
	j.Node.Leave()
	return err
}

// runDeferredReleases releases what failed operations held, once no peer can write there.
func (c *communicator) runDeferredReleases() {
	j := c.job
	for !c.segment.IsQuiescent() || j.engine.HoldsMemory(c.context) && !j.ended.Load() {
		time.Sleep(wait.Tick)
		j.engine.Poll()
	}
	if j.engine.HoldsMemory(c.context) {
		abandoned.Put(c, MaxPending) // MPI was left unfinalized, and may write there until the process ends
		return
	}
	for _, release := range c.deferredReleases {
		release()
	}
	c.deferredReleases = nil
	if err := errors.Join(c.segment.Close(), j.release()); err != nil {
		slog.Debug("gpucomm: releasing a failed communicator", "error", err)
	}
}

// finalizeMPI finalizes MPI if every rank gets this far. Until they have, it answers those that ask
// whether this rank has closed, and watches for their failure, which MPI_Finalize would not.
func (j *job) finalizeMPI(world *communicator) error {
	clean := j.MPI != nil && world.runFinalizeBarrier()
	world.logUnreceived()
	j.engine.Close()
	if j.ended.Store(true); j.MPI == nil {
		return nil
	}
	return j.MPI.Close(clean)
}

// runFinalizeBarrier waits until every rank is closing the job's first communicator and all abandoned transfers
// have ended, which they do once both of their ranks poll. It reports false after a failure.
func (c *communicator) runFinalizeBarrier() bool {
	engine := c.job.engine
	if !c.awaitClosingRanks() {
		return false
	}
	for pending := true; pending; {
		var ok bool
		if pending, ok = c.allReduceOnClose(engine.HasAbandoned()); !ok {
			return false
		}
	}
	// An empty send may have started after this rank's all-reduce. Its receive has completed.
	for deadline := wait.Now() + time.Second; engine.HasAbandoned() && wait.Now() < deadline; {
		engine.Poll()
	}
	return true
}

// awaitClosingRanks is a barrier of the ranks that close the job's first communicator. It runs once.
func (c *communicator) awaitClosingRanks() bool {
	j := c.job
	j.closeBarrier.Do(func() {
		_, j.allClosing = c.allReduceOnClose(false)
		j.leaveNow.Store(true)
	})
	return j.allClosing
}

// allReduceOnClose returns the logical OR of all closing ranks' flags. ok is false after a failure.
func (c *communicator) allReduceOnClose(flag bool) (anyFlag, ok bool) {
	if c.segment.Broken() {
		return false, false
	}
	t := c.newTask(context.Background(), 0)
	o := t.add()
	o.call = transport.Call{Signature: transport.Signature{Kind: transport.Close}, Rank: c.rank, Size: len(c.ranks)}
	if flag {
		o.call.Flags = transport.Blocking
	}
	if _, err := c.connect(new(link), c.ranks, 0, tagFinalize).ExchangeHeaders(&o.waiter, &o.call); err != nil {
		t.fail(o, err)
		return false, false
	}
	return o.call.All != 0, true
}
