package transport

import "math/bits"

// Every size at which an algorithm changes comes from the two below and from the number of ranks.
// They are the least that current server cores have, so they are safe on all.
const (
	level1 = 32 << 10  // a core's first-level data cache
	level2 = 512 << 10 // and its second
)

const (
	// SlotBytes is the chunk in which Go slices cross a shared-memory team. A rank's two slots, a peer's two and
	// the windows of src and dst fit in the second-level cache together.
	SlotBytes = level2 / 8
	// CopyBelow is the size under which shared memory is copied like any other: less than it costs to
	// wait for a peer to finish with it.
	CopyBelow = level1 / 2
	// WholeBelow is the most input that a rank reduces alone. Beyond it ranks take a slice each,
	// which costs another round.
	WholeBelow = level1
	// InlineBytes is the most that all ranks' payloads add to the headers of a portable collective.
	InlineBytes = level1
	// EagerBytes is the longest message that is sent before its receive is known.
	EagerBytes = level1 * 3 / 4
	// CMAMinBytes is the minimum block size for process_vm_readv from a peer's Go memory.
	CMAMinBytes = level1 / 8
	// CMAMinRanks is the fewest ranks for which such reads, side by side, beat one rank's packing for all.
	// Each takes about three times as long as a plain copy.
	CMAMinRanks = 6
	// CMAScatterAbove is the src of a Scatter beyond which slots take more rounds than such reads.
	CMAScatterAbove = 2 * SlotBytes
	// CMAAllToAllAbove is the src of an AllToAll beyond which it and dst leave the last-level cache.
	CMAAllToAllAbove = CachedBytes / 2
	// StepBytes is the most of one message that is copied before the others get their turn.
	StepBytes = level2 / 2
	// CachedBytes is the most of a buffer that stays in the last-level cache from one call to the next.
	CachedBytes = 16 * level2
	// ScratchBytes is the window of a large portable reduction, which stays in the last-level cache.
	ScratchBytes = 2 * level2
)

// PieceBytes returns the piece in which n bytes go one way through shared memory, up to most: small
// enough for copying in to overlap copying out, and large enough to be worth a trip between cores.
func PieceBytes(n, most int) int {
	pieces := min(n/(level1/2)+1, 8) // of one length, so that no trip is spent on a short last one
	return min((n/pieces+64)&^63, most)
}

// RingBytes returns the size of the ring between two of a node's ranks: a power of two, such that
// all of a rank's rings stay near the size of its cache.
func RingBytes(ranks int) int { return max(level2/2>>bits.Len(uint(ranks-1)/8), level1) }
