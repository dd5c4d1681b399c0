package coll

import (
	"github.com/gpucomm/gpucomm/internal/coll/ipc"
	"github.com/gpucomm/gpucomm/internal/gpu"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/staging"
)

// Run is the state of one run of an [Executable], or of its Init. It is reused after Reset.
type Run struct {
	Waiter *transport.Waiter
	Team   *Team
	Call   *transport.Call
	// GPU is nil if this rank has no device memory in the operation.
	GPU   *GPU
	Fence gpu.Fence
	// NCCL runs the call on the communicator's NCCL twin, if Team.Caps has one.
	NCCL Runner
	// Held is what the run has to release once no stream or peer can touch it.
	Held interface{ Release() }

	cacheKey []byte
	cached   *ipcExecutable // with its mappings acquired
	transfer ipc.Transfer
	pipeline staging.Pipeline
	step     transport.Call
}

// ExchangeHeaders compares the ranks' calls, and reports whether their payloads were inline. If they
// were not, r is a run of c among team.
func (r *Run) ExchangeHeaders(team *Team, c *transport.Call) (done bool, err error) {
	if c.CacheID = 0; r.GPU != nil && team.Caps.Maps {
		r.Team, r.Call = team, c
		r.GPU.executables.lookUp(r)
	}
	if done, err = team.ExchangeHeaders(r.Waiter, c); !done { // a short call leaves nothing to reset
		r.Team, r.Call = team, c
	}
	return done, err
}

// AllReduceFlags is a barrier of the run's ranks that returns the union of their flags.
func (r *Run) AllReduceFlags(flags transport.Flags) (transport.Flags, error) {
	return transport.AllReduceFlags(r.Team.Team, r.Waiter, r.Call, &r.step, flags)
}

// Broadcast gives every rank the bytes that rank 0 has in data.
func (r *Run) Broadcast(data memory.Region) error {
	src := data
	if r.Call.Rank != 0 {
		src = memory.Region{}
	}
	r.step.SetBytes(r.Call, transport.Broadcast, data.Bytes, data, src)
	return transport.Do(r.Team.Team, r.Waiter, &r.step)
}

// Copy copies between regions of which one is on the device, on a stream of the library's, and waits.
func (r *Run) Copy(dst, src *memory.Region) error {
	if src.Bytes == 0 || memory.Same(dst, src) {
		return nil
	}
	s, err := r.GPU.Stream()
	if err != nil {
		return err
	}
	if err = memory.QueueCopy(s.Driver(), dst, src); err == nil {
		err = r.GPU.Finish(r.Waiter, s)
	}
	r.GPU.Return(r.Waiter, s, err)
	return err
}

// Drain waits until a failed run has no work left on any stream. queued is nil unless it was put on one.
func (r *Run) Drain(queued transport.StreamOp) {
	if r.transfer.Drain(); queued == nil {
		return
	}
	r.Fence.Drain(func() {
		if queued == &r.transfer { // a late stream's write for an earlier run may have lowered a signal
			queued.UnblockStream()
		}
	})
}

// Reset releases all that the run holds.
func (r *Run) Reset() {
	if r.Held != nil {
		r.Held.Release()
	}
	r.releaseCached()
	r.Fence.Reset()
	r.Team, r.Call, r.GPU, r.Held, r.cacheKey = nil, nil, nil, nil, r.cacheKey[:0]
}

func (r *Run) releaseCached() {
	if r.cached != nil {
		_ = r.cached.Release() // which never fails
		r.cached = nil
	}
}
