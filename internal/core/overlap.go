package core

import (
	"cmp"
	"fmt"
	"slices"
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// access is a region that an operation of a call reads or writes.
type access struct {
	start, end uintptr
	region     *memory.Region
	operation  *operation
	written    bool
}

// checkOverlap fails if anything that the call writes overlaps anything else, in-place forms aside.
func (t *task) checkOverlap() (*operation, error) {
	if len(t.operations) == 1 && isTriviallyDisjoint(&t.operations[0].call) {
		return nil, nil
	}
	return t.findOverlap()
}

// isTriviallyDisjoint passes most calls quickly: those whose dsts ascend, with no src among them.
func isTriviallyDisjoint(c *transport.Call) bool {
	if len(c.Srcs)+len(c.Dsts) == 0 {
		return !memory.Overlap(&c.Dst, &c.Src) || memory.Same(&c.Dst, &c.Src) && c.Kind.Collective() && !c.Kind.Shape().SrcSplit
	}
	var low, high uintptr
	for _, dst := range getRegions(c.Dsts, &c.Dst) {
		if dst.Bytes > 0 {
			start, end := dst.Extent()
			if start < high {
				return false
			}
			low, high = cmp.Or(low, start), end
		}
	}
	for _, src := range getRegions(c.Srcs, &c.Src) {
		if start, end := src.Extent(); src.Bytes > 0 && start < high && low < end {
			return false
		}
	}
	return true
}

// getRegions returns list, or single if list is empty.
func getRegions(list []memory.Region, single *memory.Region) []memory.Region {
	if len(list) == 0 {
		return unsafe.Slice(single, 1)
	}
	return list
}

func (t *task) findOverlap() (*operation, error) {
	defer func() {
		clear(t.accesses)
		t.accesses = t.accesses[:0]
	}()
	for _, o := range t.operations {
		t.addAccesses(o)
	}
	slices.SortFunc(t.accesses, func(a, b access) int { return cmp.Compare(a.start, b.start) })
	for i := range t.accesses {
		a := &t.accesses[i]
		for j := i + 1; j < len(t.accesses) && t.accesses[j].start < a.end; j++ {
			if b := &t.accesses[j]; (a.written || b.written) && memory.Overlap(a.region, b.region) {
				return newOverlapError(a, b)
			}
		}
	}
	return nil, nil
}

func newOverlapError(a, b *access) (*operation, error) {
	if !a.written {
		a, b = b, a
	}
	other := b.operation.getArgumentName(b.region)
	if b.operation != a.operation {
		other = fmt.Sprintf("%s of the %v in the same call", other, b.operation.call.Kind)
	}
	offset, otherOffset, _ := memory.FindOverlap(a.region, b.region)
	return a.operation, fmt.Errorf("%s is written, and overlaps %s (%s is %s)",
		a.operation.getArgumentName(a.region), other, a.formatElement(offset), b.formatElement(otherOffset))
}

// formatElement names the element at a byte offset of the region, as in "dst[3]".
func (a *access) formatElement(offset int) string {
	return fmt.Sprintf("%s[%d]", a.operation.getArgumentName(a.region), a.operation.call.Elements(offset))
}

func (t *task) addAccesses(o *operation) {
	if o.peer == NoRank {
		return
	}
	c, shape := &o.call, o.call.Kind.Shape()
	add := func(r *memory.Region, written bool) {
		if r.Bytes > 0 {
			start, end := r.Extent()
			t.accesses = append(t.accesses, access{start, end, r, o, written})
		}
	}
	// In place, one side is a block of the other, and only the larger is checked.
	inPlace := false
	if c.Kind.Collective() && (!shape.SrcSplit || !shape.DstSplit) {
		var in, out memory.Region
		c.In(&in, c.Rank)
		c.Out(&out, c.Rank)
		inPlace = in.Bytes > 0 && memory.Same(&in, &out)
	}
	isSrcOnly := inPlace && (shape.SrcSplit || c.Kind == transport.Broadcast)
	if !inPlace || isSrcOnly {
		add(&c.Src, isSrcOnly && shape.Reduces)
		for i := range c.Srcs {
			add(&c.Srcs[i], false)
		}
	}
	if !isSrcOnly {
		add(&c.Dst, true)
		for i := range c.Dsts {
			add(&c.Dsts[i], true)
		}
	}
}
