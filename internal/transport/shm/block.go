package shm

import (
	"fmt"
	"math"
	"math/bits"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/internal/heap"
)

// allocator is the shared state of the block allocator: a bump pointer, and a lock-free stack of free
// blocks for each size class. Every update is one compare-and-swap, so a rank that dies or stops
// leaks at most one block and blocks no other rank. Page indexes count from segment.blocksAt.
type allocator struct {
	endPage atomic.Uint64
	// freeLists holds the page index of the top block in the low half, and an ABA counter in the high half.
	freeLists [sizeClassCount]atomic.Uint64
}

// blockHeader occupies the page before a block, and outlives the block's release.
type blockHeader struct {
	tag        atomic.Uint64 // getBlockTag(offset) while the block is allocated
	pageCount  atomic.Uint32 // of the size class
	closeCount atomic.Uint32
	nextFree   atomic.Uint32
}

const (
	maxBlockPages  = 1 << 31
	sizeClassCount = 128
)

func getBlockTag(offset int) uint64 { return uint64(offset) ^ 0x6770_7563_6f6d_6d21 }

// getSizeClass epochs pageCount up by less than a quarter.
func getSizeClass(pageCount int) (class, classPages int) {
	shift := max(bits.Len(uint(pageCount-1))-3, 0)
	units := (pageCount-1)>>shift + 1
	return 4*shift + units - 1, units << shift
}

// Block is one member's reference to memory that several ranks of a node share.
type Block struct {
	segment             *segment
	header              *blockHeader
	mem                 []byte
	offset, memberCount int
}

// AllocBlock allocates a zeroed, page-aligned block, whose offset is never 0. One rank calls it, and
// sends the offset to the other members. Pages use memory only once they are touched.
func (n *Node) AllocBlock(bytes int) (offset int, err error) { return n.segment.allocBlock(bytes) }

// OpenBlock maps the first bytes of the block at offset, and fails if no such block is allocated.
// Each of memberCount members calls it once.
func (n *Node) OpenBlock(offset, bytes, memberCount int) (*Block, error) {
	if memberCount < 1 {
		return nil, fmt.Errorf("shared block: memberCount=%d is less than 1", memberCount)
	}
	header, err := n.segment.getBlockHeader(offset)
	if err != nil {
		return nil, err
	}
	if header.tag.Load() != getBlockTag(offset) || bytes < 1 || bytes > int(header.pageCount.Load())*heap.PageSize {
		return nil, fmt.Errorf("no shared block of %d bytes is allocated at offset=%d", bytes, offset)
	}
	start, err := n.segment.blocks.Resolve(offset, bytes)
	if err != nil {
		return nil, err
	}
	return &Block{n.segment, header, unsafe.Slice((*byte)(start), bytes), offset, memberCount}, nil
}

// FreeBlock releases a block that no member has opened or will open.
func (n *Node) FreeBlock(offset int) error {
	block, err := n.OpenBlock(offset, 1, 1)
	if err != nil {
		return err
	}
	return block.Close()
}

// Bytes returns the block's memory, which is valid until the block or its node is closed.
func (b *Block) Bytes() []byte { return b.mem }

// Close drops this member's reference. The last member to do so frees the memory and the offset.
func (b *Block) Close() error {
	if !b.dropReference() {
		return nil
	}
	return b.free()
}

func (b *Block) dropReference() (isLast bool) {
	isOpen := b.mem != nil
	b.mem = nil
	return isOpen && int(b.header.closeCount.Add(1)) == b.memberCount
}

func (b *Block) free() error {
	s, pageCount := b.segment, int(b.header.pageCount.Load())
	if pageCount < 1 || pageCount > maxBlockPages || !b.header.tag.CompareAndSwap(getBlockTag(b.offset), 0) {
		return fmt.Errorf("the header of the shared block at offset=%d is corrupt", b.offset)
	}
	if err := heap.Punch(s.fd, s.blocksAt+b.offset, pageCount*heap.PageSize); err != nil {
		return fmt.Errorf("freeing shared memory: %w", err)
	}
	class, _ := getSizeClass(pageCount)
	for list := &s.getHeader().allocator.freeLists[class]; ; {
		top := list.Load()
		b.header.nextFree.Store(uint32(top))
		if list.CompareAndSwap(top, replaceTop(top, uint32(b.offset/heap.PageSize))) {
			return nil
		}
	}
}

func replaceTop(top uint64, page uint32) uint64 { return (top>>32+1)<<32 | uint64(page) }

func (s *segment) getBlockHeader(offset int) (*blockHeader, error) {
	if offset < heap.PageSize || offset%heap.PageSize != 0 {
		return nil, fmt.Errorf("shared block offset=%d is not a positive multiple of the page size", offset)
	}
	header, err := s.blocks.Resolve(offset-heap.PageSize, heap.PageSize)
	return (*blockHeader)(header), err
}

func (s *segment) allocBlock(bytes int) (offset int, err error) {
	if bytes < 1 || bytes > maxBlockPages*heap.PageSize {
		return 0, fmt.Errorf("shared block: bytes=%d is out of range [1, %d]", bytes, maxBlockPages*heap.PageSize)
	}
	class, pageCount := getSizeClass((bytes-1)/heap.PageSize + 1)
	if offset, err = s.popFreeBlock(class); offset == 0 && err == nil {
		offset, err = s.appendBlock(pageCount)
	}
	if err != nil {
		return 0, err
	}
	header, err := s.getBlockHeader(offset)
	if err != nil {
		return 0, err
	}
	header.pageCount.Store(uint32(pageCount))
	header.closeCount.Store(0)
	header.tag.Store(getBlockTag(offset))
	return offset, nil
}

// popFreeBlock returns offset 0 if the class has no free block.
func (s *segment) popFreeBlock(class int) (offset int, err error) {
	for list := &s.getHeader().allocator.freeLists[class]; ; {
		top := list.Load()
		if offset = int(uint32(top)) * heap.PageSize; offset == 0 {
			return 0, nil
		}
		header, err := s.getBlockHeader(offset)
		if err != nil || list.CompareAndSwap(top, replaceTop(top, header.nextFree.Load())) {
			return offset, err
		}
	}
}

func (s *segment) appendBlock(pageCount int) (offset int, err error) {
	for endPage := &s.getHeader().allocator.endPage; ; {
		headerPage := endPage.Load()
		nextPage := headerPage + 1 + uint64(pageCount)
		if headerPage > math.MaxUint32 || nextPage > math.MaxUint32 {
			return 0, fmt.Errorf("%w: the control segment has no space for %d more pages", heap.ErrOutOfMemory, pageCount)
		}
		// Unlike truncating, allocating the next block's header cannot undo another rank's growth.
		if err := unix.Fallocate(s.fd, 0, int64(s.blocksAt)+int64(nextPage)*int64(heap.PageSize), int64(heap.PageSize)); err != nil {
			return 0, fmt.Errorf("growing shared memory: %w", err)
		}
		if endPage.CompareAndSwap(headerPage, nextPage) {
			return int(headerPage+1) * heap.PageSize, nil
		}
	}
}
