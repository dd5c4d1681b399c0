// Package cache moves data between cores at the least cost to their caches.
package cache

import "unsafe"

//go:generate go run -C ../../tools ./cachegen -out ../internal/cache/cache_amd64.s

const (
	line = 64
	// inFlight is as much as a core can have on its way at once.
	inFlight = 2 << 10
)

// Relax tells the processor that this is a spin loop, which keeps it from fighting a writer for the line.
func Relax() { relax() }

// PrefetchWrite has n bytes at p brought to this core for writing, if they are few, and does not wait for them.
// A store that a peer waits for then costs one trip between cores, not two.
func PrefetchWrite(p unsafe.Pointer, n int) {
	if n < streamFrom {
		claim(uintptr(p), n)
	}
}

// PrefetchRead has the first of n bytes at p brought to this core, and does not wait for them. The processor
// would notice only after several trips that they are read in order.
func PrefetchRead(p unsafe.Pointer, n int) {
	if n > 2*line {
		fetch(uintptr(p), min(n, inFlight))
	}
}

// Expect is PrefetchRead for a few lines that a flag is about to announce. Called with each poll, it has them
// travel beside the flag and not after it. It does nothing for a nil p.
func Expect(p unsafe.Pointer, n int) {
	if p != nil && n <= 8*line {
		fetch(uintptr(p), n+int(uintptr(p)%line))
	}
}

// Move copies n bytes, which are the same or do not overlap.
func Move(dst, src unsafe.Pointer, n int) {
	if dst != src {
		copy(unsafe.Slice((*byte)(dst), n), unsafe.Slice((*byte)(src), n))
	}
}

// UncachedBytes is the length from which no cache keeps a buffer until its next use.
const UncachedBytes = 32 << 20

// MovePart is Move into a part of a buffer of whole bytes. One that no cache keeps is written past the
// caches, which spares reading it first.
func MovePart(dst, src unsafe.Pointer, n, whole int) {
	if whole >= UncachedBytes && n >= streamFrom && canStream && dst != src {
		moveStreaming(dst, src, n)
	} else {
		Move(dst, src, n)
	}
}

// moveStreaming is Move with stores that go past the caches.
func moveStreaming(dst, src unsafe.Pointer, n int) {
	streamRow(dst, src, n)
	fence()
}

func streamRow(dst, src unsafe.Pointer, n int) {
	if n < 2*line {
		Move(dst, src, n)
		return
	}
	head := int(-uintptr(dst) % line)
	end := n - (n-head)%line
	Move(dst, src, head)
	if end < n {
		Move(unsafe.Add(dst, end), unsafe.Add(src, end), n-end)
	}
	stream(unsafe.Add(dst, head), unsafe.Add(src, head), end-head)
}
