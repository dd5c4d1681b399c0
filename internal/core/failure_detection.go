package core

import (
	"fmt"
	"slices"

	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/wait"
)

// Check implements [transport.AbortChecker].
func (o *operation) Check(awaited []int) error {
	c, job := o.comm, o.comm.job
	if c.segment.Broken() {
		return c.getBrokenError()
	}
	if o.call.Kind != transport.Close {
		if c.closed.Load() {
			return ErrClosed
		}
		o.probe()
	}
	if err := c.checkPeers(awaited, o.call.Kind == transport.Close); err != nil {
		return err
	}
	job.status.Waiting(awaited)
	now := wait.Now()
	if o.since == 0 {
		o.since = now
	}
	if err := o.checkPositions(awaited, now-o.since); err != nil {
		return err
	}
	if err := o.task.getContextError(); err != nil {
		return o.newWaitError(err, awaited)
	}
	if limit := job.settings.StallWarning; !o.warned && limit > 0 && now-o.since >= limit {
		o.warned = true
		o.logStall(awaited, now-o.since)
	}
	// A peer may be blocked in a send until this rank has drained its messages.
	return job.engine.Drain(func() bool {
		o.awaited = job.Node.Follow(append(o.awaited[:0], awaited...))
		return !job.engine.NearOnly() || slices.Contains(o.awaited, job.Rank)
	})
}

// newLaneTimeoutError is the error of an operation whose context has ended before its turn in the lane came.
func (o *operation) newLaneTimeoutError() error {
	err := contextError(o.task.ctx)
	if awaited := o.comm.job.Node.Awaited(); len(awaited) > 0 {
		return o.newWaitError(fmt.Errorf("%w behind an earlier call,", err), awaited)
	}
	return fmt.Errorf("%w behind an earlier call", err)
}

// checkPeers fails if one of the awaited ranks will never make its call. It names a dead rank before one that has
// closed, which may have done so because of that death.
func (c *communicator) checkPeers(awaited []int, isClosing bool) error {
	anyRank := len(awaited) == 1 && awaited[0] == transport.AnyRank
	if anyRank { // a rank that has closed had sent all that it meant to, but one that has died may not have
		awaited = c.near
	}
	if dead := slices.IndexFunc(awaited, c.hasDied); dead >= 0 {
		return fmt.Errorf("%w: %s has died or exited without Close", ErrPeerLost, c.formatRank(awaited[dead]))
	}
	switch {
	case anyRank:
		if len(c.ranks) > 1 && !slices.ContainsFunc(c.ranks, func(rank int) bool { return rank != c.job.Rank && !c.hasLeft(rank) }) {
			return fmt.Errorf("%w: all other ranks have closed the communicator", ErrPeerLost)
		}
	case isClosing:
		if exited := slices.IndexFunc(awaited, c.hasExited); exited >= 0 {
			return fmt.Errorf("%w: %s has exited", ErrPeerLost, c.formatRank(awaited[exited]))
		}
	default:
		if left := slices.IndexFunc(awaited, c.hasLeft); left >= 0 {
			return fmt.Errorf("%w: %s has closed the communicator%s", ErrPeerLost, c.formatRank(awaited[left]), c.job.describeDeadRank())
		}
	}
	return nil
}

// describeDeadRank names a dead rank of the node, which is the likely reason for another to have closed.
func (j *job) describeDeadRank() string {
	for rank := range j.NodeOf {
		if j.Node.Has(rank) && j.Node.Died(rank) {
			return fmt.Sprintf(", and rank %d of the job has died", rank)
		}
	}
	return ""
}

func (c *communicator) hasExited(rank int) bool { return c.job.Node.Has(rank) && c.job.Node.Gone(rank) }

// hasDied checks in this order, since a rank that closes and exits between the two checks did not die.
func (c *communicator) hasDied(rank int) bool { return c.hasExited(rank) && !c.hasLeft(rank) }

func (c *communicator) hasLeft(rank int) bool {
	if c.job.Node.Has(rank) {
		return c.segment.Left(c.locations[c.rankOf(rank)].Local)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.leftFar[rank]
}

// DeferRelease implements [transport.AbortChecker].
func (o *operation) DeferRelease(release func()) {
	c := o.comm
	c.mu.Lock()
	defer c.mu.Unlock()
	c.deferredReleases = append(c.deferredReleases, release)
}
