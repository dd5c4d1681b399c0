package memory

import (
	"sort"
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/cache"
)

// IndexList selects elements of a host region by index, in any order and with repeats. Nil selects all.
// Copying checks no index: whoever made the picks has checked them against the region.
type IndexList struct {
	Index []uint32
	// runs holds the positions in Index at which runs of consecutive indices start, and then its
	// length. It is nil where runs are too short to pay.
	runs []uint32
}

// NewIndexList takes over index.
func NewIndexList(index []uint32) *IndexList {
	const worthwhile = 16 // elements in the average run
	startsRun := func(i int) bool { return i == 0 || index[i] != index[i-1]+1 }
	p, runs := &IndexList{Index: index}, 0
	for i := range index {
		if startsRun(i) {
			if runs++; runs > max(len(index)/worthwhile, 1) {
				return p
			}
		}
	}
	p.runs = make([]uint32, 0, runs+1)
	for i := 0; len(p.runs) < runs; i++ {
		if startsRun(i) {
			p.runs = append(p.runs, uint32(i))
		}
	}
	p.runs = append(p.runs, uint32(len(index)))
	return p
}

// Run reports whether the picks are one run of consecutive elements.
func (p *IndexList) Run() bool { return len(p.runs) == 2 }

// Gather copies bytes offset to offset+n of the picked elements of r to flat.
func (p *IndexList) Gather(flat unsafe.Pointer, r *Region, elemSize, offset, n int) {
	if p == nil {
		r.Read(flat, offset, n)
	} else {
		p.copy(flat, r, elemSize, offset, n, true)
	}
}

// Scatter is the reverse of Gather.
func (p *IndexList) Scatter(flat unsafe.Pointer, r *Region, elemSize, offset, n int) {
	if p == nil {
		r.Write(flat, offset, n)
	} else {
		p.copy(flat, r, elemSize, offset, n, false)
	}
}

// CopyPicked copies the picked elements of src to as many of dst, both on the host.
func CopyPicked(dst *Region, to *IndexList, src *Region, from *IndexList, elemSize int) {
	switch {
	case to == nil && from == nil:
		CopyHost(dst, src)
	case to == nil && !dst.Strided():
		from.Gather(dst.Ptr, src, elemSize, 0, dst.Bytes)
	case from == nil && !src.Strided():
		to.Scatter(src.Ptr, dst, elemSize, 0, src.Bytes)
	case to != nil && from != nil && (to.runs == nil || from.runs == nil) && !dst.Strided() && !src.Strided():
		permute(dst.Ptr, to.Index, src.Ptr, from.Index, elemSize)
	default:
		for into, n := to.pieces(elemSize, 0), dst.pickedBytes(to, elemSize); into.done < n; {
			offset, at, step := into.next(n)
			for row := dst.Window(at, step); row.Bytes > 0; {
				run := newCursor(&row).run
				from.Gather(row.Ptr, src, elemSize, offset, run)
				offset += run
				row.Narrow(run, row.Bytes)
			}
		}
	}
}

func (r *Region) pickedBytes(p *IndexList, elemSize int) int {
	if p == nil {
		return r.Bytes
	}
	return len(p.Index) * elemSize
}

func (p *IndexList) copy(flat unsafe.Pointer, r *Region, size, offset, n int, gather bool) {
	if p.runs != nil || r.Strided() || n < 2*size {
		p.copyPieces(flat, r, size, offset, n, gather)
		return
	}
	// The bytes may begin and end inside an element.
	first, end := 0, len(p.Index)
	if n != end*size {
		first, end = (offset+size-1)/size, (offset+n)/size
	}
	head, tail := first*size-offset, offset+n-end*size
	if head > 0 {
		p.copyPieces(flat, r, size, offset, head, gather)
	}
	if gather {
		permute(unsafe.Add(flat, head), nil, r.Ptr, p.Index[first:end], size)
	} else {
		permute(r.Ptr, p.Index[first:end], unsafe.Add(flat, head), nil, size)
	}
	if tail > 0 {
		p.copyPieces(unsafe.Add(flat, n-tail), r, size, end*size, tail, gather)
	}
}

func (p *IndexList) copyPieces(flat unsafe.Pointer, r *Region, size, offset, n int, gather bool) {
	for pieces := p.pieces(size, offset); pieces.done < offset+n; {
		if done, at, step := pieces.next(offset + n); gather {
			r.Read(unsafe.Add(flat, done-offset), at, step)
		} else {
			r.Write(unsafe.Add(flat, done-offset), at, step)
		}
	}
}

// pieces walks the picked bytes in stretches that are consecutive in the region too.
type pieces struct {
	picks           *IndexList
	size, done, run int
}

func (p *IndexList) pieces(size, offset int) pieces {
	w := pieces{picks: p, size: size, done: offset}
	if p != nil {
		w.run = sort.Search(len(p.runs), func(i int) bool { return int(p.runs[i])*size > offset })
	}
	return w
}

// next returns a stretch that stops at end at the latest: its offset among the picked bytes, its
// offset in the region, and its length.
func (w *pieces) next(end int) (offset, at, n int) {
	offset, at = w.done, w.done
	if p := w.picks; p != nil {
		position := offset / w.size
		last := position + 1
		if p.runs != nil {
			last, w.run = int(p.runs[w.run]), w.run+1
		}
		at, end = offset+(int(p.Index[position])-position)*w.size, min(end, last*w.size)
	}
	w.done = end
	return offset, at, end - offset
}

// permute sets dst[to[i]] to src[from[i]]. One of the indices may be nil, which stands for i itself.
func permute(dst unsafe.Pointer, to []uint32, src unsafe.Pointer, from []uint32, size int) {
	switch size {
	case 1:
		permuteAs[[1]byte](dst, to, src, from)
	case 2:
		permuteAs[[2]byte](dst, to, src, from)
	case 4:
		permuteAs[[4]byte](dst, to, src, from)
	case 8:
		permuteAs[[8]byte](dst, to, src, from)
	case 16:
		permuteAs[[16]byte](dst, to, src, from)
	default:
		place := func(base unsafe.Pointer, index []uint32, i int) unsafe.Pointer {
			if index != nil {
				i = int(index[i])
			}
			return unsafe.Add(base, i*size)
		}
		for i := range max(len(to), len(from)) {
			cache.Move(place(dst, to, i), place(src, from, i), size)
		}
	}
}

func element[T any](base unsafe.Pointer, i uint32) *T {
	var zero T
	return (*T)(unsafe.Add(base, uintptr(i)*unsafe.Sizeof(zero)))
}

// permuteAs takes four elements a turn, as the loop's own work would otherwise be half of the time.
func permuteAs[T any](dst unsafe.Pointer, to []uint32, src unsafe.Pointer, from []uint32) {
	n := max(len(to), len(from))
	switch i := 0; {
	case to == nil:
		packed := unsafe.Slice((*T)(dst), n)
		for ; i+4 <= n; i += 4 {
			p, f := packed[i:i+4:i+4], from[i:i+4:i+4]
			p[0] = *element[T](src, f[0])
			p[1] = *element[T](src, f[1])
			p[2] = *element[T](src, f[2])
			p[3] = *element[T](src, f[3])
		}
		for ; i < n; i++ {
			packed[i] = *element[T](src, from[i])
		}
	case from == nil:
		packed := unsafe.Slice((*T)(src), n)
		for ; i+4 <= n; i += 4 {
			p, t := packed[i:i+4:i+4], to[i:i+4:i+4]
			*element[T](dst, t[0]) = p[0]
			*element[T](dst, t[1]) = p[1]
			*element[T](dst, t[2]) = p[2]
			*element[T](dst, t[3]) = p[3]
		}
		for ; i < n; i++ {
			*element[T](dst, to[i]) = packed[i]
		}
	default:
		for ; i+4 <= n; i += 4 {
			t, f := to[i:i+4:i+4], from[i:i+4:i+4]
			*element[T](dst, t[0]) = *element[T](src, f[0])
			*element[T](dst, t[1]) = *element[T](src, f[1])
			*element[T](dst, t[2]) = *element[T](src, f[2])
			*element[T](dst, t[3]) = *element[T](src, f[3])
		}
		for ; i < n; i++ {
			*element[T](dst, to[i]) = *element[T](src, from[i])
		}
	}
}
