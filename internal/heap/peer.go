package heap

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Peer is another rank's heap, mapped as far as it has been needed.
type Peer struct {
	fd, base int
	latest   atomic.Pointer[[]byte]
	mu       sync.Mutex
	all      [][]byte // outgrown mappings stay, as other goroutines may be using them
}

// CheckFile fails unless fd is a file that cannot shrink, as [NewFile] makes.
func CheckFile(fd int) error {
	if seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0); err != nil || seals&unix.F_SEAL_SHRINK == 0 {
		return errors.New("the descriptor is not one of sealed shared memory")
	}
	return nil
}

// NewPeer takes over the descriptor of a heap.
func NewPeer(fd int) *Peer { return NewPeerAt(fd, 0) }

// NewPeerAt is NewPeer for the part of a file that starts at base, from which offsets then count.
func NewPeerAt(fd, base int) *Peer {
	p := &Peer{fd: fd, base: base}
	p.latest.Store(new([]byte))
	return p
}

// Resolve returns the address of n bytes at offset, and fails if they lie outside the heap.
func (p *Peer) Resolve(offset, n int) (unsafe.Pointer, error) {
	if mem := *p.latest.Load(); isInRange(offset, n, len(mem)) {
		return unsafe.Pointer(&mem[offset]), nil
	}
	return p.grow(offset, n)
}

func isInRange(offset, n, size int) bool {
	return uint(offset) < uint(size) && uint(n) <= uint(size-offset)
}

func (p *Peer) grow(offset, n int) (unsafe.Pointer, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var file unix.Stat_t
	if err := unix.Fstat(p.fd, &file); err != nil {
		return nil, err
	}
	size := max(int(file.Size)-p.base, 0)
	if !isInRange(offset, n, size) {
		return nil, fmt.Errorf("%d bytes at offset %d lie outside a shared heap of %d", n, offset, size)
	}
	mem := *p.latest.Load()
	if size > cap(mem) {
		// Mapping beyond the end of the file keeps the number of mappings logarithmic in its size.
		var err error
		if mem, err = Map(p.fd, p.base, max(size, 2*cap(mem))); err != nil {
			return nil, err
		}
		p.all = append(p.all, mem)
	}
	mem = mem[:size]
	p.latest.Store(&mem)
	return unsafe.Pointer(&mem[offset]), nil
}

// Close unmaps the heap and closes its descriptor.
func (p *Peer) Close() error {
	err := unix.Close(p.fd)
	for _, mem := range p.all {
		err = errors.Join(err, unix.Munmap(mem))
	}
	return err
}
