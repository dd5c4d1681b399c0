package memory

import (
	"fmt"
	"math"
	"math/bits"
	"unsafe"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/heap"
)

// Region is a sequence of bytes on the host or on a device. The zero value is empty.
type Region struct {
	Ptr    unsafe.Pointer // the first byte
	Bytes  int            // without the gaps
	Layout Layout
	Mem    *Allocation    // nil for Go's memory and for a peer's
	Stream *device.Stream // nil on the host
}

// Layout places a region's bytes in rows of Width that start Stride apart. The region begins Skip
// bytes into its first row. The zero value is contiguous.
type Layout struct{ Width, Stride, Skip int }

// At returns the view of n contiguous host bytes.
func At(p unsafe.Pointer, n int) Region { return Region{Ptr: p, Bytes: n} }

// Set is an assignment that does not stall on fields which have only just been stored one by one.
func (r *Region) Set(to *Region) {
	r.Ptr, r.Bytes, r.Mem, r.Stream = to.Ptr, to.Bytes, to.Mem, to.Stream
	r.Layout.Width, r.Layout.Stride, r.Layout.Skip = to.Layout.Width, to.Layout.Stride, to.Layout.Skip
}

// OnDevice reports whether r is device memory.
func (r *Region) OnDevice() bool { return r.Stream != nil }

// Strided reports whether r has gaps.
func (r *Region) Strided() bool { return r.Layout.Width != 0 }

// Shared reports whether the node's ranks can map r.
func (r *Region) Shared() bool { return r.Mem != nil && r.Mem.Block != nil }

// Offset returns where a shared region starts in this process's heap.
func (r *Region) Offset() int { return r.Mem.Block.Offset(r.Ptr) }

// Host returns a contiguous host region as a slice.
func (r *Region) Host() []byte { return unsafe.Slice((*byte)(r.Ptr), r.Bytes) }

// View returns r as kernels take it.
func (r *Region) View() driver.View {
	l := r.Layout
	return driver.View{Ptr: uintptr(r.Ptr) - uintptr(l.Skip), Width: l.Width, Stride: l.Stride, Skip: l.Skip}
}

// distance returns how far byte i of a region lies from its first.
func (l *Layout) distance(i int) int {
	if l.Width == 0 {
		return i
	}
	return i + (l.Skip+i)/l.Width*(l.Stride-l.Width)
}

// Window returns up to n bytes of r from offset on: fewer, or none, where r ends first.
func (r *Region) Window(offset, n int) Region {
	w := *r
	w.Narrow(offset, n)
	return w
}

// Narrow is Window in place.
func (r *Region) Narrow(offset, n int) {
	r.Bytes = max(min(n, r.Bytes-offset), 0)
	if r.Bytes == 0 { // Ptr stays, as one past the end may point into another Go object
		r.Layout = Layout{}
		return
	}
	r.Ptr = unsafe.Add(r.Ptr, r.Layout.distance(offset))
	if l := &r.Layout; l.Width != 0 {
		if l.Skip = (l.Skip + offset) % l.Width; l.Skip+r.Bytes <= l.Width {
			*l = Layout{}
		}
	}
}

// Span returns the distance from the first byte of a region of n bytes to the end of its last, or
// an error for a layout, perhaps a peer's, that makes no sense.
func (l *Layout) Span(n int) (int, error) {
	if *l == (Layout{}) && n >= 0 || n == 0 {
		return n, nil
	}
	const limit = math.MaxInt / 4
	if 0 <= l.Skip && l.Skip < l.Width && l.Width <= l.Stride && l.Stride < limit && 0 < n && n < limit {
		if high, gaps := bits.Mul64(uint64((l.Skip+n-1)/l.Width), uint64(l.Stride-l.Width)); high == 0 && gaps < limit {
			return n + int(gaps), nil
		}
	}
	return 0, fmt.Errorf("%d bytes cannot have the layout %+v", n, *l)
}

// Resolve makes r a view of n bytes at offset in a peer's heap, after checking that they lie in it.
func (r *Region) Resolve(peer *heap.Peer, offset, n int, layout Layout) error {
	*r = Region{Bytes: n}
	span, err := layout.Span(n)
	if err == nil && n > 0 {
		r.Layout = layout
		r.Ptr, err = peer.Resolve(offset, span)
	}
	return err
}

// Same reports whether a and b are the same bytes in the same order.
func Same(a, b *Region) bool { return a.Ptr == b.Ptr && a.Bytes == b.Bytes && a.Layout == b.Layout }

// Overlap reports whether a and b share a byte. Tiles that only interleave do not.
func Overlap(a, b *Region) bool {
	if a.Bytes == 0 || b.Bytes == 0 {
		return false
	}
	start, end := a.Extent()
	if otherStart, otherEnd := b.Extent(); end <= otherStart || otherEnd <= start {
		return false
	}
	_, _, found := FindOverlap(a, b)
	return found
}

// FindOverlap returns the offsets in a and in b, without gaps, of the first byte that they share.
func FindOverlap(a, b *Region) (offsetA, offsetB int, found bool) {
	x, y := newCursor(a), newCursor(b)
	for x.left > 0 && y.left > 0 {
		switch p, q := uintptr(x.ptr), uintptr(y.ptr); {
		case p+uintptr(x.run) <= q:
			x.advance(x.run)
		case q+uintptr(y.run) <= p:
			y.advance(y.run)
		default:
			return a.Bytes - x.left + int(max(p, q)-p), b.Bytes - y.left + int(max(p, q)-q), true
		}
	}
	return 0, 0, false
}

// Extent returns the addresses between which a region that is not empty lies.
func (r *Region) Extent() (start, end uintptr) {
	return uintptr(r.Ptr), uintptr(r.Ptr) + uintptr(r.Layout.distance(r.Bytes-1)) + 1
}

// cursor walks the contiguous runs of a region.
type cursor struct {
	ptr        unsafe.Pointer
	run, left  int // bytes to the end of this run, and of the region
	width, gap int
}

func newCursor(r *Region) cursor {
	c := cursor{ptr: r.Ptr, run: r.Bytes, left: r.Bytes}
	if l := r.Layout; l.Width != 0 {
		c.run, c.width, c.gap = min(l.Width-l.Skip, r.Bytes), l.Width, l.Stride-l.Width
	}
	return c
}

// advance moves on by n bytes of the current run.
func (c *cursor) advance(n int) {
	c.run -= n
	if c.left -= n; c.left == 0 {
		return
	}
	if c.run == 0 {
		n += c.gap
		c.run = min(c.width, c.left)
	}
	c.ptr = unsafe.Add(c.ptr, n)
}

// MaxElement is the size in bytes of the largest element type.
const MaxElement = 1 << 30
