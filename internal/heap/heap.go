// Package heap allocates host memory that the other ranks of a node can map.
//
// A process has one sparse memfd, which its peers get once, when they join. An offset into it names
// a byte for good, so no peer's mapping goes stale, and a free returns the pages for all of them.
// A memfd has no name to leave behind, and does not count against /dev/shm.
package heap

import (
	"errors"
	"fmt"
	"math"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ErrOutOfMemory is wrapped by the error of an allocation that the machine has too little memory for.
var ErrOutOfMemory = errors.New("out of host memory")

// PageSize is the unit of allocation.
var PageSize = os.Getpagesize()

var heap struct {
	sync.Mutex
	free       Extents
	size, used int
	windows    map[int]*window // by offset
}

// window is a mapping that the blocks inside it share, as Linux gives a process only about 65,000.
type window struct {
	mem            []byte
	offset, blocks int
}

const windowBytes = 64 << 20

// File returns the process's memfd, which stays open.
var File = sync.OnceValues(func() (int, error) {
	heap.free.Give(0, math.MaxInt/2)
	heap.windows = map[int]*window{}
	return NewFile("gpucomm-heap")
})

// NewFile makes a memfd that cannot shrink, so that no peer can turn a mapping into a SIGBUS.
func NewFile(name string) (int, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return -1, fmt.Errorf("creating shared memory: %w", err)
	}
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK); err != nil {
		return -1, errors.Join(fmt.Errorf("sealing shared memory: %w", err), unix.Close(fd))
	}
	return fd, nil
}

// Map maps n bytes of a memfd for reading and writing.
func Map(fd, offset, n int) ([]byte, error) {
	mem, err := unix.Mmap(fd, int64(offset), n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("%w: mapping %d shared bytes: %w", ErrOutOfMemory, n, err)
	}
	return mem, nil
}

// Punch returns a part of a memfd to the system. It reads as zeros afterwards.
func Punch(fd, offset, n int) error {
	return unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, int64(offset), int64(n))
}

// Block is zeroed, page-aligned memory in the heap.
type Block struct {
	mem    []byte
	offset int
	window *window
}

// Alloc returns a block of at least n bytes, for n above zero.
func Alloc(n int) (*Block, error) {
	fd, err := File()
	if err != nil {
		return nil, err
	}
	// Shared pages are not accounted until they are touched, and then the kernel kills instead of failing.
	var machine unix.Sysinfo_t
	if err := unix.Sysinfo(&machine); err != nil {
		return nil, err
	}
	total := int(machine.Totalram+machine.Totalswap) * int(machine.Unit)

	heap.Lock()
	defer heap.Unlock()
	if n > total-heap.used {
		return nil, fmt.Errorf("%w: %d bytes requested, %d in use, and the machine has %d", ErrOutOfMemory, n, heap.used, total)
	}
	n = RoundUp(n, PageSize)
	offset, _ := heap.free.Take(n, PageSize)
	w, err := mapGrown(fd, offset, n)
	if err != nil {
		heap.free.Give(offset, n)
		return nil, err
	}
	heap.used += n
	w.blocks++
	return &Block{w.mem[offset-w.offset:][:n:n], offset, w}, nil
}

func mapGrown(fd, offset, n int) (*window, error) {
	if end := offset + n; end > heap.size {
		// Growing by halves keeps peers from mapping the file again and again.
		size := RoundUp(end+end/2, 16<<20)
		if err := unix.Ftruncate(fd, int64(size)); err != nil {
			return nil, fmt.Errorf("%w: growing shared memory to %d bytes: %w", ErrOutOfMemory, size, err)
		}
		heap.size = size
	}
	start := offset / windowBytes * windowBytes
	if offset+n > start+windowBytes {
		mem, err := Map(fd, offset, n)
		return &window{mem: mem, offset: offset}, err
	}
	if heap.windows[start] == nil {
		mem, err := Map(fd, start, windowBytes)
		if err != nil {
			return nil, err
		}
		heap.windows[start] = &window{mem: mem, offset: start}
	}
	return heap.windows[start], nil
}

// Ptr returns the block's first byte.
func (b *Block) Ptr() unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(b.mem)) }

// Bytes returns the block's size.
func (b *Block) Bytes() int { return len(b.mem) }

// Offset returns the name by which peers know p, which points into the block.
func (b *Block) Offset(p unsafe.Pointer) int { return b.offset + int(uintptr(p)-uintptr(b.Ptr())) }

// Unmapping is told, once it is set, of every block before its pages go.
var Unmapping atomic.Pointer[func(p unsafe.Pointer, n int)]

// Free releases the block. It is called once.
func (b *Block) Free() error {
	if notify := Unmapping.Load(); notify != nil {
		(*notify)(b.Ptr(), len(b.mem))
	}
	fd, _ := File()
	if err := Punch(fd, b.offset, len(b.mem)); err != nil {
		return fmt.Errorf("freeing shared memory: %w", err)
	}
	heap.Lock()
	defer heap.Unlock()
	heap.free.Give(b.offset, len(b.mem))
	heap.used -= len(b.mem)
	w := b.window
	if w.blocks--; w.blocks > 0 {
		return nil
	}
	if heap.windows[w.offset] == w {
		delete(heap.windows, w.offset)
	}
	return unix.Munmap(w.mem)
}

// InUse returns the bytes in live blocks.
func InUse() int {
	heap.Lock()
	defer heap.Unlock()
	return heap.used
}
