package sim

import (
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/device/driver"
)

const (
	memfdName   = "gpucomm-sim"
	slabBytes   = 32 << 20
	headerBytes = 256
)

var pageBytes = os.Getpagesize()

// slab is a memfd that blocks are cut from, so that many share one descriptor and one mapping. No
// part of it is used twice, so an import that outlives the owner's Free never shows other data.
type slab struct {
	fd   int
	mem  []byte
	used int
	refs atomic.Int64 // its blocks, and the context while that still cuts from it
}

func newSlab(bytes int) (*slab, error) {
	fd, err := unix.MemfdCreate(memfdName, unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("memfd_create: %w", err)
	}
	s := &slab{fd: fd}
	if err = unix.Ftruncate(fd, int64(bytes)); err == nil {
		s.mem, err = unix.Mmap(fd, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("mapping %d bytes: %w", bytes, err)
	}
	s.refs.Store(1)
	return s, nil
}

func (s *slab) release() {
	if s.refs.Add(-1) == 0 {
		_ = unix.Munmap(s.mem) // neither can fail on what newSlab made
		_ = unix.Close(s.fd)
	}
}

// block is the memory behind an allocation: whole pages that hold a header and then the data.
type block struct {
	pages  []byte
	bytes  int
	refs   atomic.Int64 // the regions of this process that show it
	gpu    *gpu         // what it counts against; nil if another process owns it
	slab   *slab        // nil if another process owns it
	offset int          // in the slab

	localImports atomic.Int64   // the open imports by the owner's process
	importerPID  *atomic.Uint32 // its entry in the header, if another process owns it
}

// header starts a block, where every process that maps it can see it.
type header struct {
	// processes counts the mappings that use the block. Whoever takes it to 0 discards the pages.
	processes atomic.Int64
	// handle is the one valid handle from Export until Free, and zero otherwise.
	handle driver.Handle
	// importerPIDs has an entry for each open import by another process. Further ones are not tracked.
	importerPIDs [32]atomic.Uint32
}

func (b *block) header() *header { return (*header)(unsafe.Pointer(&b.pages[0])) }

func (b *block) data() []byte { return b.pages[headerBytes:][:b.bytes] }

func pagesFor(bytes int) int { return (headerBytes + bytes + pageBytes - 1) / pageBytes * pageBytes }

// newBlock takes bytes of the GPU's memory.
func (c *context) newBlock(bytes int) (*block, error) {
	for {
		used := c.gpu.used.Load()
		if free := c.config.MemoryBytes - int(used); bytes > free {
			return nil, fmt.Errorf("%w: %d bytes wanted, %d free", driver.ErrOutOfMemory, bytes, free)
		}
		if c.gpu.used.CompareAndSwap(used, used+int64(bytes)) {
			break
		}
	}
	size := pagesFor(bytes)
	s, err := c.slabWithRoom(size)
	if err != nil {
		c.gpu.used.Add(-int64(bytes))
		return nil, fmt.Errorf("%w: %w", driver.ErrOutOfMemory, err)
	}
	b := &block{pages: s.mem[s.used:][:size], bytes: bytes, gpu: c.gpu, slab: s, offset: s.used}
	s.used += size
	b.refs.Store(1)
	b.header().processes.Store(1)
	return b, nil
}

// slabWithRoom returns a slab with size unused bytes, and a reference to it.
func (c *context) slabWithRoom(size int) (*slab, error) {
	if size > slabBytes/2 {
		return newSlab(size)
	}
	if c.slab == nil || c.slab.used+size > slabBytes {
		s, err := newSlab(slabBytes)
		if err != nil {
			return nil, err
		}
		if c.slab != nil {
			c.slab.release()
		}
		c.slab = s
	}
	c.slab.refs.Add(1)
	return c.slab, nil
}

// spoil fills the data with garbage that is huge as any type of number, so that no sum hides it.
func (b *block) spoil(seed uint64) {
	_ = unix.Madvise(b.pages, unix.MADV_POPULATE_WRITE) // only saves a fault per page
	data := b.data()
	filled := min(len(data), 251)
	for i := range filled {
		seed = seed*6364136223846793005 + 1442695040888963407
		data[i] = 0x60 | byte(seed>>60)
	}
	for filled < len(data) {
		filled += copy(data[filled:], data[:min(filled, 1<<16)])
	}
}

func (b *block) release() {
	if b.refs.Add(-1) > 0 {
		return
	}
	if b.header().processes.Add(-1) == 0 {
		_ = unix.Madvise(b.pages, unix.MADV_REMOVE) // or else the pages go with the slab
	}
	if b.slab == nil {
		_ = unix.Munmap(b.pages)
		return
	}
	b.gpu.used.Add(-int64(b.bytes))
	b.slab.release()
}
