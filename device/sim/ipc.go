package sim

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/device/driver"
)

var errBadHandle = errors.New("the handle is not valid, or its memory has been freed")

// location is the content of a handle.
type location struct {
	Nonce         [16]byte // tells the block from a later one at the same place
	PID, FD, GPU  uint32
	Offset, Bytes int64
}

// exportedBlocks holds this process's exported blocks until their owners free them. An import from here
// shares the owner's mapping, as 64 contexts that map each other would run out of mappings.
var exportedBlocks = struct {
	sync.Mutex
	blocks map[driver.Handle]*block
}{blocks: map[driver.Handle]*block{}}

func (c *context) Export(base uintptr) (h driver.Handle, err error) {
	err = c.do(CallExport, func() error {
		r, err := c.regions.startingAt(base, allocated)
		if err != nil {
			return err
		}
		if !r.exportable {
			return fmt.Errorf("%#x is pool, virtual or managed memory", base)
		}
		h, err = r.block.export()
		return err
	})
	return h, err
}

func (b *block) export() (driver.Handle, error) {
	exportedBlocks.Lock()
	defer exportedBlocks.Unlock()
	h := &b.header().handle
	if *h == (driver.Handle{}) {
		at := location{
			PID: uint32(os.Getpid()), FD: uint32(b.slab.fd), GPU: uint32(b.gpu.index),
			Offset: int64(b.offset), Bytes: int64(b.bytes),
		}
		rand.Read(at.Nonce[:])
		if _, err := binary.Encode(h[:], binary.LittleEndian, at); err != nil {
			return driver.Handle{}, err
		}
		exportedBlocks.blocks[*h] = b
	}
	return *h, nil
}

// revoke makes the block's handle stale, and fails if a running process still has an import of it.
func (b *block) revoke() error {
	exportedBlocks.Lock()
	defer exportedBlocks.Unlock()
	header := b.header()
	delete(exportedBlocks.blocks, header.handle)
	header.handle = driver.Handle{}
	importCount := b.localImports.Load()
	for i := range header.importerPIDs {
		if pid := header.importerPIDs[i].Load(); pid != 0 && hasAddressSpace(pid) {
			importCount++
		}
	}
	if importCount > 0 {
		return fmt.Errorf("an allocation of %d bytes was freed with %d open imports, which CUDA leaves undefined", b.bytes, importCount)
	}
	return nil
}

// hasAddressSpace is false for a process that has exited, also before its parent has waited for it.
func hasAddressSpace(pid uint32) bool {
	_, err := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid))
	return err == nil
}

// addImporter enters this process in the header of a block that another owns.
func (b *block) addImporter() {
	for pids, i := &b.header().importerPIDs, 0; i < len(pids) && b.importerPID == nil; i++ {
		if pids[i].CompareAndSwap(0, uint32(os.Getpid())) {
			b.importerPID = &pids[i]
		}
	}
}

// removeImporter undoes the accounting of [location.open].
func (b *block) removeImporter() {
	if b.slab != nil {
		b.localImports.Add(-1)
	} else if b.importerPID != nil {
		b.importerPID.Store(0)
	}
}

func (c *context) Import(h *driver.Handle) (base uintptr, err error) {
	err = c.do(CallImport, func() error {
		var at location
		if h == nil {
			return errBadHandle
		}
		if _, err := binary.Decode(h[:], binary.LittleEndian, &at); err != nil {
			return err
		}
		if c.hidden[int(at.GPU)] {
			return fmt.Errorf("the memory is on GPU %d, which is hidden from this context", at.GPU)
		}
		b, err := at.open(h)
		if err != nil {
			return err
		}
		r := &region{origin: imported, mem: b.data(), block: b}
		err = c.add(r)
		base = r.base
		return err
	})
	return base, err
}

// open returns a new reference to the block that h names.
func (at *location) open(h *driver.Handle) (*block, error) {
	if int(at.PID) == os.Getpid() {
		exportedBlocks.Lock()
		defer exportedBlocks.Unlock()
		b := exportedBlocks.blocks[*h]
		if b == nil {
			return nil, errBadHandle
		}
		b.refs.Add(1)
		b.localImports.Add(1)
		return b, nil
	}
	pages, err := at.mapPages()
	if err != nil {
		return nil, err
	}
	b := &block{pages: pages, bytes: int(at.Bytes)}
	b.refs.Store(1)
	// Nothing is written until the whole handle is found where it says it is.
	for header := b.header(); header.handle == *h; {
		if n := header.processes.Load(); n > 0 && header.processes.CompareAndSwap(n, n+1) {
			b.addImporter()
			return b, nil
		}
	}
	_ = unix.Munmap(pages)
	return nil, errBadHandle
}

// mapPages maps the block from its owner's slab, and opens no other kind of file.
func (at *location) mapPages() ([]byte, error) {
	path := fmt.Sprintf("/proc/%d/fd/%d", at.PID, at.FD)
	target, err := os.Readlink(path)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errBadHandle, err)
	}
	if target != "/memfd:"+memfdName+" (deleted)" {
		return nil, errBadHandle
	}
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errBadHandle, err)
	}
	defer file.Close()
	stat, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if at.Bytes <= 0 || at.Bytes > stat.Size() || at.Offset < 0 || at.Offset%int64(pageBytes) != 0 {
		return nil, errBadHandle
	}
	size := pagesFor(int(at.Bytes))
	if at.Offset > stat.Size()-int64(size) {
		return nil, errBadHandle
	}
	return unix.Mmap(int(file.Fd()), at.Offset, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
}

func (c *context) Unimport(base uintptr) error {
	return c.remove(CallUnimport, &c.regions, base, imported)
}
