package shm

import (
	"fmt"
	"math/bits"
	"sync/atomic"
	"unsafe"
)

// MaxExports is the most device allocations that a rank can have exported at one time.
const MaxExports = 1 << 16

// exportSlot is one export in a rank's table. Word 0 is its ID, or 0 once it is invalidated. The rest
// is a bitmap of its importers, by rank on the node.
//
// The owner clears the ID before it reads the bitmap, and an importer sets its bit before it reads the
// ID. So the owner sees the importer, or the importer sees the invalidation.
type exportSlot []atomic.Uint64

func (s *segment) countSlotWords() int { return 1 + (s.size+63)/64 }

func (s *segment) getExportSlot(owner, index int) exportSlot {
	n := s.countSlotWords()
	return unsafe.Slice((*atomic.Uint64)(unsafe.Pointer(&s.mem[s.exportsAt+(owner*MaxExports+index)*n*8])), n)
}

// ExportTable is a rank's own exports. It outlives the [Node], as exported memory does. One goroutine
// at a time may use it.
type ExportTable struct {
	segment *segment
	rank    int // on the node
}

// OpenExportTable returns this rank's table. It is called once.
func (n *Node) OpenExportTable() (*ExportTable, error) {
	fd, err := n.segment.reopenFile()
	if err != nil {
		return nil, err
	}
	s, err := openSegment(fd, n.segment.size)
	if err != nil {
		return nil, err
	}
	return &ExportTable{s, n.rank}, nil
}

// Publish puts id, which is above 0 and never used again, in the unused slot at index.
func (t *ExportTable) Publish(index int, id uint64) {
	t.segment.getExportSlot(t.rank, index)[0].Store(id)
}

// Invalidate admits no further importer to the slot at index, and tells those that it has to close.
func (t *ExportTable) Invalidate(index int) {
	t.segment.getRecord(t.rank).invalidations.Add(t.segment.getExportSlot(t.rank, index)[0].Swap(0))
}

// HasImporters reports whether a running rank maps the export at index.
func (t *ExportTable) HasImporters(index int) bool {
	bitmap := t.segment.getExportSlot(t.rank, index)[1:]
	for i := range bitmap {
		for word := bitmap[i].Load(); word != 0; word &= word - 1 {
			if t.segment.isAlive(64*i + bits.TrailingZeros64(word)) {
				return true
			}
		}
	}
	return false
}

// Close unmaps the table.
func (t *ExportTable) Close() error { return t.segment.close() }

// Import is this rank's entry in the importer bitmap of a peer's export.
type Import struct {
	slot exportSlot
	id   uint64
	rank int // on the node
}

// AddImport makes the owner of an export keep its memory allocated until [Import.Remove]. It fails
// unless the slot at index holds id. A rank adds each export at most once at a time.
func (n *Node) AddImport(owner, index int, id uint64) (Import, error) {
	if index < 0 || index >= MaxExports {
		return Import{}, fmt.Errorf("export index=%d is out of range [0, %d)", index, MaxExports)
	}
	entry := Import{n.segment.getExportSlot(n.local[owner], index), id, n.rank}
	// Checking first leaves the bit alone if it stands for a later export in the slot.
	if id != 0 && entry.IsValid() {
		if entry.slot[1+n.rank/64].Or(1 << (n.rank % 64)); entry.IsValid() {
			return entry, nil
		}
		entry.Remove()
	}
	return Import{}, fmt.Errorf("export id=%d at index=%d has been invalidated", id, index)
}

// IsValid reports whether the owner has yet to invalidate the export.
func (i Import) IsValid() bool { return i.slot[0].Load() == i.id }

// Remove tells the owner that this rank does not map the export.
func (i Import) Remove() { i.slot[1+i.rank/64].And(^(uint64(1) << (i.rank % 64))) }

// GetInvalidationLog returns the log of a rank of this node.
func (n *Node) GetInvalidationLog(rank int) *InvalidationLog {
	return &n.segment.getRecord(n.local[rank]).invalidations
}

// InvalidationLog lists a rank's latest invalidated exports, so that importers need not check them all.
type InvalidationLog struct {
	count atomic.Uint64
	ids   [126]atomic.Uint64
}

// Add appends an export's ID. Only the owner calls it, from one goroutine at a time.
func (l *InvalidationLog) Add(id uint64) {
	n := l.count.Load()
	l.ids[n%uint64(len(l.ids))].Store(id)
	l.count.Store(n + 1)
}

// Read passes on the IDs added since *seen, and advances it. It reports false if some were
// overwritten first, so that any export may be invalid.
func (l *InvalidationLog) Read(seen *uint64, invalidated func(id uint64)) (complete bool) {
	start, end := *seen, l.count.Load()
	for n := start; n < end && n-start < uint64(len(l.ids)); n++ {
		invalidated(l.ids[n%uint64(len(l.ids))].Load())
	}
	*seen = end
	return l.count.Load()-start < uint64(len(l.ids))
}
