package memory

import (
	"encoding/binary"
	"math/bits"
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/cache"
	"github.com/gpucomm/gpucomm/reduceops"
)

// CopyHost copies between host regions of one length, which are the same or do not overlap.
func CopyHost(dst, src *Region) {
	if dst.Layout.Width|src.Layout.Width == 0 {
		moveLong(dst.Ptr, src.Ptr, src.Bytes)
		return
	}
	to, from := newCursor(dst), newCursor(src)
	for from.left > 0 {
		n := min(to.run, from.run)
		if n == 8 { // a column of float64, as in a halo
			*(*[8]byte)(to.ptr) = *(*[8]byte)(from.ptr)
		} else {
			cache.Move(to.ptr, from.ptr, n)
		}
		to.advance(n)
		from.advance(n)
	}
}

// CopyToAll copies src to each of dsts, in pieces that are read from memory only once.
func CopyToAll(dsts []Region, src *Region) {
	if len(dsts) == 1 {
		CopyHost(&dsts[0], src)
		return
	}
	const piece = 64 << 10
	for offset := 0; offset < src.Bytes; offset += piece {
		from := src.Window(offset, piece)
		for i := range dsts {
			if from.Strided() {
				to := dsts[i].Window(offset, piece)
				CopyHost(&to, &from)
			} else {
				dsts[i].Write(from.Ptr, offset, from.Bytes)
			}
		}
	}
}

// moveLong keeps its result in the caches, unless it is too long for them. Go's own copy writes past
// them from 1 MiB on.
func moveLong(dst, src unsafe.Pointer, n int) {
	const piece = 512 << 10
	for n < cache.UncachedBytes && n > piece {
		cache.Move(dst, src, piece)
		dst, src, n = unsafe.Add(dst, piece), unsafe.Add(src, piece), n-piece
	}
	cache.Move(dst, src, n)
}

// Rewritten guesses from a few words whether a shared region has changed since it was last asked.
func (r *Region) Rewritten() bool {
	stamp := uint64(uintptr(r.Ptr))
	for i := range 4 {
		var word [8]byte
		at := r.Window(r.Bytes/4*i, len(word))
		copy(word[:], unsafe.Slice((*byte)(at.Ptr), newCursor(&at).run))
		stamp = bits.RotateLeft64(stamp, 13)*0x9e3779b97f4a7c15 + binary.NativeEndian.Uint64(word[:])
	}
	return r.Mem.stamp.Swap(stamp) != stamp
}

// Share is Read into memory that another core will read.
func (r *Region) Share(w *cache.Writer, dst unsafe.Pointer, offset, n int) {
	switch n = min(n, r.Bytes-offset); {
	case n <= 0:
	case r.Layout.Width >= cache.LongRow:
		w.FillRows(dst, n, func(to unsafe.Pointer, move cache.Mover) {
			window := r.Window(offset, n)
			for from := newCursor(&window); from.left > 0; from.advance(from.run) {
				move(unsafe.Add(to, n-from.left), from.ptr, from.run)
			}
		})
	case r.Strided():
		w.Fill(dst, n, func(to unsafe.Pointer) { r.Read(to, offset, n) })
	default:
		w.Move(dst, unsafe.Add(r.Ptr, offset), n)
	}
}

// Read copies the bytes of r from offset on to dst, until either ends.
func (r *Region) Read(dst unsafe.Pointer, offset, n int) {
	if r.Layout.Width == 0 {
		if n = min(n, r.Bytes-offset); n > 0 {
			cache.Move(dst, unsafe.Add(r.Ptr, offset), n)
		}
		return
	}
	from := r.Window(offset, n)
	CopyHost(&Region{Ptr: dst, Bytes: from.Bytes}, &from)
}

// Write copies n bytes from src into r from offset on, until either ends.
func (r *Region) Write(src unsafe.Pointer, offset, n int) {
	if r.Layout.Width == 0 {
		if n = min(n, r.Bytes-offset); n > 0 {
			cache.MovePart(unsafe.Add(r.Ptr, offset), src, n, r.Bytes)
		}
		return
	}
	to := r.Window(offset, n)
	CopyHost(&to, &Region{Ptr: src, Bytes: to.Bytes})
}

// Combiner reduces host regions. It is only scratch space, so that doing so allocates nothing.
type Combiner struct {
	ptrs    []unsafe.Pointer
	cursors []cursor
}

// Combine reduces views[dsts:] into each of views[:dsts]. All have one length.
func (c *Combiner) Combine(r *reduceops.Reduction, elemSize int, views []Region, dsts int) {
	if views[0].Bytes == 0 {
		return
	}
	c.ptrs = c.ptrs[:0]
	strided := 0
	for i := range views {
		c.ptrs = append(c.ptrs, views[i].Ptr)
		strided |= views[i].Layout.Width
	}
	if strided == 0 {
		r.Combine(c.ptrs[:dsts], c.ptrs[dsts:], views[0].Bytes/elemSize)
		return
	}
	c.cursors = c.cursors[:0]
	for i := range views {
		c.cursors = append(c.cursors, newCursor(&views[i]))
	}
	for c.cursors[0].left > 0 {
		n := c.cursors[0].run
		for i := range c.cursors {
			n, c.ptrs[i] = min(n, c.cursors[i].run), c.cursors[i].ptr
		}
		r.Combine(c.ptrs[:dsts], c.ptrs[dsts:], n/elemSize)
		for i := range c.cursors {
			c.cursors[i].advance(n)
		}
	}
}

// Forget drops the pointers that Combine was given, so that their memory can be collected.
func (c *Combiner) Forget() {
	clear(c.ptrs)
	clear(c.cursors)
}
