package ipc

import "slices"

// Ref keeps e and its signal words until Unref, but not its mappings.
func (e *Executable) Ref() { e.refCount.Add(1) }

// Unref undoes Ref.
func (e *Executable) Unref() {
	const maxIdle = 64
	if e.refCount.Add(-1) > 0 {
		return
	}
	e.cache.words.give(e.signal, e.runCount.Swap(0))
	e.schedule.Forget()
	clear(e.mappings)
	e.mappings = e.mappings[:0]
	e.cache.idleExecutables.Put(e, maxIdle)
}

// TryAcquire keeps e and its mappings until Unacquire, unless a peer has invalidated one of them.
func (e *Executable) TryAcquire() bool {
	e.cache.mu.Lock()
	defer e.cache.mu.Unlock()
	if slices.ContainsFunc(e.mappings, func(m *mapping) bool { return m.invalidated }) {
		return false
	}
	e.acquire()
	return true
}

// acquire is for a caller that holds the cache's mu, or has acquired e already.
func (e *Executable) acquire() {
	e.Ref()
	for _, m := range e.mappings {
		m.users.Add(1)
	}
}

// Unacquire undoes NewExecutable or TryAcquire.
func (e *Executable) Unacquire() {
	for _, m := range e.mappings {
		m.users.Add(-1)
	}
	e.Unref()
}
