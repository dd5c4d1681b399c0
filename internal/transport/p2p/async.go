package p2p

import "github.com/gpucomm/gpucomm/internal/wait"

// sweepKey groups single-message batches whose abort checks have the same result. A sweep stops at the
// first batch of a group that passes its check, so its cost does not depend on the size of the group.
type sweepKey struct {
	context   uint64
	peer      int
	cancelled <-chan struct{}
}

// RegisterAsync has onComplete called when b's messages have ended, unless Wait comes first. It reports false,
// and does nothing, if they have ended already or unclaimed says that someone is about to wait.
// The channel is that of b's context. Both functions are called with the engine locked.
func (e *Engine) RegisterAsync(b *Batch, cancelled <-chan struct{}, unclaimed func() bool, onComplete func()) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !unclaimed() || b.pending == 0 {
		return false
	}
	b.onComplete = onComplete
	e.asyncCount++
	if m := b.messages; m.sibling == nil {
		k := sweepKey{m.Context, m.Peer, cancelled}
		if e.sweepGroups[k] == nil {
			e.sweepGroups[k] = new(list[Batch])
		}
		e.sweepGroups[k].moveToBack(&b.live, b)
	}
	return true
}

func (e *Engine) unregisterAsync(b *Batch) (onComplete func()) {
	if onComplete = b.onComplete; onComplete != nil {
		b.onComplete = nil
		e.asyncCount--
		e.live.moveToBack(&b.live, b)
	}
	return onComplete
}

// ProgressAsync makes progress for the registered batches, unless a waiter does. It must be called again soon
// for as long as it reports that there are any.
func (e *Engine) ProgressAsync() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.asyncCount > 0 && e.progressOwner == nil {
		for end := wait.Now() + wait.Tick/10; e.progress() && e.asyncCount > 0 && wait.Now() < end; {
			continue
		}
		e.sweep()
	}
	return e.asyncCount > 0
}
