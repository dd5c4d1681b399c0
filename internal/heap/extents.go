package heap

import "math/rand/v2"

// Extents tracks the free parts of a range of offsets, in logarithmic time. The zero value has none.
type Extents struct {
	root       *extent
	unused     *extent  // nodes for reuse, linked by right, so that a steady state does not allocate
	visitCount int      // nodes that searches and updates have visited
	random     rand.PCG // for priorities
}

// extent is a node of a treap that is ordered by offset.
type extent struct {
	start, end  int
	maxLength   int // in this subtree
	priority    uint64
	left, right *extent
}

// Take removes the lowest n contiguous free bytes that start at a multiple of align.
func (e *Extents) Take(n, align int) (offset int, ok bool) {
	x := e.findFirstFit(e.root, n, align)
	if x == nil {
		return 0, false
	}
	start, end := x.start, x.end
	offset = RoundUp(start, align)
	e.root = e.remove(e.root, x)
	e.insert(start, offset)
	e.insert(offset+n, end)
	return offset, true
}

// Give adds n free bytes at offset.
func (e *Extents) Give(offset, n int) {
	var before, after *extent
	for x := e.root; x != nil; e.visitCount++ {
		if x.start < offset {
			before, x = x, x.right
		} else {
			after, x = x, x.left
		}
	}
	start, end := offset, offset+n
	if before != nil && before.end == start {
		start, e.root = before.start, e.remove(e.root, before)
	}
	if after != nil && after.start == end {
		end, e.root = after.end, e.remove(e.root, after)
	}
	e.insert(start, end)
}

func (e *Extents) findFirstFit(tree *extent, n, align int) *extent {
	if e.visitCount++; tree == nil || tree.maxLength < n {
		return nil
	}
	if x := e.findFirstFit(tree.left, n, align); x != nil {
		return x
	}
	if tree.end-RoundUp(tree.start, align) >= n {
		return tree
	}
	return e.findFirstFit(tree.right, n, align)
}

func (e *Extents) insert(start, end int) {
	if start == end {
		return
	}
	x := e.unused
	if x == nil {
		x = new(extent)
	}
	e.unused, *x = x.right, extent{start: start, end: end, maxLength: end - start, priority: e.random.Uint64()}
	low, high := e.split(e.root, start)
	e.root = e.merge(e.merge(low, x), high)
}

// remove returns tree without its node x.
func (e *Extents) remove(tree, x *extent) *extent {
	switch {
	case tree == x:
		tree = e.merge(x.left, x.right)
		e.unused, x.right = x, e.unused
		return tree
	case x.start < tree.start:
		tree.left = e.remove(tree.left, x)
	default:
		tree.right = e.remove(tree.right, x)
	}
	return e.updateMaxLength(tree)
}

// split divides tree into the extents that start below offset and the others.
func (e *Extents) split(tree *extent, offset int) (low, high *extent) {
	if tree == nil {
		return nil, nil
	}
	if tree.start < offset {
		tree.right, high = e.split(tree.right, offset)
		return e.updateMaxLength(tree), high
	}
	low, tree.left = e.split(tree.left, offset)
	return low, e.updateMaxLength(tree)
}

// merge is the inverse of split.
func (e *Extents) merge(low, high *extent) *extent {
	switch {
	case low == nil:
		return high
	case high == nil:
		return low
	case low.priority > high.priority:
		low.right = e.merge(low.right, high)
		return e.updateMaxLength(low)
	}
	high.left = e.merge(low, high.left)
	return e.updateMaxLength(high)
}

func (e *Extents) updateMaxLength(x *extent) *extent {
	e.visitCount++
	x.maxLength = x.end - x.start
	for _, child := range [...]*extent{x.left, x.right} {
		if child != nil {
			x.maxLength = max(x.maxLength, child.maxLength)
		}
	}
	return x
}

// RoundUp returns the first multiple of unit that is at least n.
func RoundUp(n, unit int) int { return (n + unit - 1) / unit * unit }
