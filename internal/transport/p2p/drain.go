package p2p

import "github.com/gpucomm/gpucomm/internal/wait"

// Drain takes in frames for a caller that waits for something else, for as long as they keep coming
// but at most a tick. It does nothing while the engine is in use, or unless needed says so.
func (e *Engine) Drain(needed func() bool) error {
	if !e.mu.TryLock() {
		return nil
	}
	defer e.mu.Unlock()
	if e.progressOwner != nil || !needed() {
		return nil
	}
	for end := wait.Now() + wait.Tick; e.progress() && wait.Now() < end; {
		wait.Sleep(0) // lets a sender that shares this core fill its ring again
	}
	return e.err
}
