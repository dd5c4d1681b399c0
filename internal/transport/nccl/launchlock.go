package nccl

import "sync/atomic"

// LaunchLock lets one communicator at a time launch on a GPU. NCCL's kernels wait for their peers, so two
// GPUs that launch for two communicators in opposite orders deadlock. A communicator launches only
// once a vote has shown that all its ranks hold their gates, which gives all GPUs one order.
//
// Ranks may take their gates in any order. No cycle of waits can form, since a communicator waits
// only for one with a higher number; against a lower one, all its ranks give way and try again.
type LaunchLock struct {
	holder atomic.Uint64 // a communicator's number plus one, or zero
}

// Try takes the gate if it is free. If not, it reports whether the caller must give way and not wait.
func (g *LaunchLock) Try(number uint64) (taken, giveWay bool) {
	if g.holder.CompareAndSwap(0, number+1) {
		return true, false
	}
	holder := g.holder.Load()
	return false, holder != 0 && holder-1 < number
}

// Leave frees the gate if the communicator has it.
func (g *LaunchLock) Leave(number uint64) { g.holder.CompareAndSwap(number+1, 0) }
