package memory

import (
	"fmt"
	"slices"
)

// WrapChecker detects wrapped memory that its owner has freed, with one driver lookup for each
// allocation until Reset. The zero value is ready, and allocates only for a third allocation.
type WrapChecker struct {
	first [2]uint64 // allocation IDs
	count int       // of first
	rest  map[uint64]bool
}

// Check fails if r is wrapped memory whose allocation is no longer the one that was wrapped. It leaves
// a freed buffer and a closed stream to [Region.Hold].
func (c *WrapChecker) Check(r *Region) error {
	a := r.Mem
	if a == nil || a.wrappedPtr == 0 || a.Err() != nil || r.Stream.Err() != nil || !c.addID(a.GPU.ID) {
		return nil
	}
	switch found, err := r.Stream.Device().Driver().Lookup(a.wrappedPtr); {
	case err != nil:
		return fmt.Errorf("looking up wrapped memory, which its owner may have freed: %w", err)
	case found.ID != a.GPU.ID:
		return fmt.Errorf("%w: another allocation has replaced the one that was wrapped at %#x; call Wrap again", ErrFreed, a.wrappedPtr)
	}
	return nil
}

// addID reports whether id is new since Reset.
func (c *WrapChecker) addID(id uint64) bool {
	switch {
	case slices.Contains(c.first[:c.count], id) || c.rest[id]:
		return false
	case c.count < len(c.first):
		c.first[c.count] = id
		c.count++
	case c.rest == nil:
		c.rest = map[uint64]bool{id: true}
	default:
		c.rest[id] = true
	}
	return true
}

// Reset makes the next Check of every allocation look it up again.
func (c *WrapChecker) Reset() {
	if c.count > 0 {
		c.count = 0
		clear(c.rest)
	}
}
