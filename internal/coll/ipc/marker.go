package ipc

import (
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// Marker is a [transport.StreamOp] that does nothing, and so shows without a driver call that a stream
// has finished the work before it.
type Marker struct {
	cache  *RegistrationCache
	signal signal
}

// Begin reports whether there was a word to mark with. If so, Release must follow.
func (k *Marker) Begin(cache *RegistrationCache) bool {
	k.cache = cache
	return cache.words.take(cache.gpu.Device.Driver(), cache.node, &k.signal)
}

func (k *Marker) index() int {
	return k.cache.node.FirstWord(k.cache.node.Rank()) + k.signal.word
}

// Queue implements [transport.StreamOp].
func (k *Marker) Queue(s driver.Stream, phase int) error {
	if phase != 0 {
		return nil
	}
	return s.WriteWord(k.cache.words.address+uintptr(8*k.index()), k.signal.sequence)
}

// Serve implements [transport.StreamOp].
func (k *Marker) Serve(w *transport.Waiter) error { return w.WaitUntil(k.Passed, nil) }

// Passed reports whether the stream has reached the marker. It never fails.
func (k *Marker) Passed() (bool, error) {
	return k.cache.node.Words()[k.index()].Load() >= k.signal.sequence, nil
}

// Lagging returns no ranks, as a marker waits for none.
func (k *Marker) Lagging() []int { return nil }

// UnblockStream implements [transport.StreamOp].
func (k *Marker) UnblockStream() {}

// Release undoes Begin, once no stream and no peer can touch the operation.
func (k *Marker) Release() { k.cache.words.give(k.signal, 1) }
