package core

import (
	"fmt"
	"sync/atomic"
)

// enqueueLog is the [outcome.Log] of a communicator. Its fields are tickets, or 0 for none.
type enqueueLog struct {
	comm        *communicator
	last        atomic.Int64 // given to the proxy
	served      atomic.Int64
	firstFailed atomic.Int64
	accepted    atomic.Int64 // the latest for which Enqueue returned nil
	reported    atomic.Int64 // the latest that a failed Flush has waited for
}

func (l *enqueueLog) hasFailed() bool { return l.firstFailed.Load() != 0 }

// markFailed precedes the unblocking of the failed operation's stream.
func (l *enqueueLog) markFailed(ticket int64) {
	for old := l.firstFailed.Load(); (old == 0 || ticket < old) && !l.firstFailed.CompareAndSwap(old, ticket); {
		old = l.firstFailed.Load()
	}
}

func (l *enqueueLog) markServingFailed()        { l.markFailed(l.served.Load() + 1) }
func (l *enqueueLog) markAccepted(ticket int64) { storeMax(&l.accepted, ticket) }
func (l *enqueueLog) markReported(ticket int64) { storeMax(&l.reported, ticket) }

func storeMax(word *atomic.Int64, value int64) {
	for old := word.Load(); old < value && !word.CompareAndSwap(old, value); {
		old = word.Load()
	}
}

// needsFlush reports whether an operation is pending, or has failed without any call reporting it.
func (l *enqueueLog) needsFlush() bool {
	return l.served.Load() < l.last.Load() || !l.IsSettled(l.accepted.Load())
}

// IsSettled implements [outcome.Log].
func (l *enqueueLog) IsSettled(ticket int64) bool {
	served, failed := l.served.Load(), l.firstFailed.Load()
	return ticket <= served && (failed == 0 || ticket < failed) || ticket <= l.reported.Load() || l.comm.closed.Load()
}

// GetFailure implements [outcome.Log].
func (l *enqueueLog) GetFailure(ticket int64) error {
	c := l.comm
	defer c.exit()
	// After Close has begun all tickets are settled, and the shared segment may be unmapped.
	if c.pending.Add(1) >= closing || l.IsSettled(ticket) {
		return nil
	}
	// A peer that fails unblocks this rank's stream before the proxy has seen the failure.
	if !l.hasFailed() && !c.segment.Forced() && !c.hasRemoteNCCLFailure() {
		return nil
	}
	return fmt.Errorf("gpucomm: an enqueued operation has failed: %w", c.getBrokenError())
}

// hasRemoteNCCLFailure reports whether an abort on another node may have ended NCCL's kernels here.
func (c *communicator) hasRemoteNCCLFailure() bool {
	if c.job.nccl == nil || len(c.far) == 0 {
		return false
	}
	c.job.engine.Poll()
	return c.segment.Broken()
}
