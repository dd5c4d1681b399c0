package core

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/gpucomm/gpucomm/internal/coll"
	"github.com/gpucomm/gpucomm/internal/config"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/wait"
)

// OperationStats is comm.OperationStats.
type OperationStats struct {
	Operation, Route string
	Calls, Bytes     int
	Time             time.Duration
	Blocked          int
}

type counters [transport.Kinds][coll.RouteCount]counter

type counter struct{ calls, bytes, time, blocked atomic.Int64 }

func (o *operation) getRoute() coll.Route {
	if o.choice.Entry == nil {
		return coll.Host
	}
	return o.choice.Route
}

func (o *operation) bytes() int {
	c := &o.call
	if c.Kind == transport.RecvUpTo {
		return c.BlockBytes()
	}
	src, dst := c.Src.Bytes, c.Dst.Bytes
	for i := range c.Srcs {
		src += c.Srcs[i].Bytes
	}
	for i := range c.Dsts {
		dst += c.Dsts[i].Bytes
	}
	return max(src, dst)
}

func (o *operation) count() {
	if o.counted || o.task.sparse { // the Pull or Push that it is a part of counts
		return
	}
	o.counted = true
	row := &o.comm.stats[o.call.Kind][o.getRoute()]
	row.add(o.bytes(), o.waiter.Waited, o.began, o.sampled)
	if o.task.isEnqueue && o.peer != NoRank && (o.blocked || !o.isQueued()) {
		row.blocked.Add(1)
	}
}

// enqueueOnHost is Enqueue without device memory, which is Do with its fast paths.
func (c *Comm) enqueueOnHost(ctx context.Context, ops []Op) error {
	err := c.Do(ctx, ops...)
	for i := 0; i < len(ops) && err == nil; i++ {
		c.countBlocked(&ops[i])
	}
	return err
}

func (c *communicator) countBlocked(op *Op) {
	if p, ok := op.extra.(*Prepared); ok {
		for _, m := range p.members {
			c.countBlocked(&m.op)
		}
	} else if op.rank != NoRank {
		c.stats[op.kind][coll.Host].blocked.Add(1)
	}
}

// addLaneWait adds the time since start, for which t has waited for its turn, to its operations in the lane.
func (t *task) addLaneWait(start time.Duration) {
	waited := wait.Now() - start
	for _, o := range t.operations {
		if o.inLane() {
			o.waiter.Waited += waited
		}
	}
}

// add counts a call that has spent time in long waits, and was timed from began, or as a sample, or not.
func (row *counter) add(bytes int, spent, began, sampled time.Duration) {
	calls := row.calls.Add(1)
	row.bytes.Add(int64(bytes))
	if began != 0 {
		spent = wait.Now() - began
	} else if sampled != 0 {
		elapsed := wait.Now() - sampled
		if calls > sampleInterval { // it is the estimate for the calls that were not timed
			elapsed += (sampleInterval - 1) * min(max(elapsed-spent, 0), maxSampleTime)
		}
		spent = elapsed
	}
	if spent != 0 {
		row.time.Add(int64(spent))
	}
}

// sample returns the time if the next call is one of the sample, and zero if not.
func (row *counter) sample() time.Duration {
	if calls := uint64(row.calls.Load() + 1); calls < sampleInterval || calls%sampleInterval == 0 {
		return wait.Now()
	}
	return 0
}

const (
	// sampleInterval is prime, so that the sample does not alias with a program's loop.
	sampleInterval = 61
	// maxSampleTime bounds the error from a sampled call that was descheduled.
	maxSampleTime = 20 * time.Microsecond
)

// observe starts what the counters and the trace need of an operation that is beginning.
func (o *operation) observe() {
	switch o.sampled = 0; {
	case o.began != 0:
	case o.body != nil || o.call.Kind == transport.Flush: // o.waiter lacks some of their waits
		o.began = wait.Now()
	default:
		o.sampled = o.comm.stats[o.call.Kind][coll.Host].sample()
	}
	if recorder := o.comm.job.trace; recorder != nil {
		o.waiter.Track = recorder.Begin(o.call.Kind.String())
	}
}

// GetPinnedPeak returns the most memory that the rank has pinned for staging.
func (c *Comm) GetPinnedPeak() int { return c.job.pool.Peak() }

// OperationStats yields the counts of each operation and route that has succeeded. It is an iterator.
func (c *Comm) OperationStats(yield func(OperationStats) bool) {
	for kind := range c.stats {
		// enqueueOnHost counts on the host route even where a peer's device memory made the call staged.
		host := &c.stats[kind][coll.Host]
		excess := max(host.blocked.Load()-host.calls.Load(), 0)
		correction := [coll.RouteCount]int64{coll.Host: -excess, coll.Staged: excess}
		for w := range c.stats[kind] {
			row := &c.stats[kind][w]
			stats := OperationStats{
				transport.Kind(kind).String(), coll.Route(w).String(),
				int(row.calls.Load()), int(row.bytes.Load()), time.Duration(row.time.Load()), int(row.blocked.Load() + correction[w]),
			}
			if stats.Calls > 0 && !yield(stats) {
				return
			}
		}
	}
}

// record adds the operation to the trace.
func (o *operation) record(err error) {
	details := map[string]any{
		"call": o.String(), "bytes": o.bytes(), "route": o.getRoute().String(), "transport": o.transportName(),
		"communicator": o.comm.name, "lane": o.task.lane,
	}
	if err != nil {
		details["error"] = err.Error()
	}
	if o.waiter.Track.End(details); err != nil {
		o.comm.job.trace.Flush() // the process may be about to exit
	}
}

func (o *operation) transportName() string {
	switch m := &o.message; {
	case o.getRoute() == coll.NCCL:
		return config.TransportNCCL
	case m.AbortChecker != nil && m.Peer >= 0:
		return o.comm.job.capsFor(m.Peer).Name
	}
	return o.comm.caps.Name
}
