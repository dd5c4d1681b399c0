package sim

import (
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/device/driver"
)

// origin says how a region came to be.
type origin string

const (
	allocated  origin = "allocated"
	imported   origin = "imported"
	registered origin = "registered"
)

// region is a range of a context's device addresses, and the memory that it stands for.
type region struct {
	origin     origin
	base       uintptr
	mem        []byte
	block      *block // nil for host memory
	id         uint64
	exportable bool
	removing   bool
	gone       atomic.Bool
}

// release fails if r is an allocation with open imports, but releases it all the same.
func (r *region) release() (err error) {
	switch r.origin {
	case allocated:
		err = r.block.revoke()
	case imported:
		r.block.removeImporter()
	case registered:
		return nil
	}
	r.block.release()
	return err
}

// add gives r its address and its ID. On failure it releases r.
func (c *context) add(r *region) (err error) {
	if r.base, err = c.space.take(len(r.mem)); err != nil {
		return errors.Join(err, r.release())
	}
	r.id = lastID.Add(1)
	c.regions.insert(r.base, r)
	c.account(r, +1)
	return nil
}

func (c *context) account(r *region, sign int) {
	switch n := &c.counters; r.origin {
	case allocated:
		n.DeviceBytes += sign * len(r.mem)
	case imported:
		n.Imports += sign
	case registered:
		n.PinnedBytes += sign * len(r.mem)
		n.PeakPinnedBytes = max(n.PeakPinnedBytes, n.PinnedBytes)
	}
}

// startingAt returns the region of the given origin whose first byte is at address.
func (t *table) startingAt(address uintptr, want origin) (*region, error) {
	r, offset := t.find(address)
	if r == nil || offset != 0 || r.origin != want {
		return nil, fmt.Errorf("%#x is not the start of memory that this context has %s", address, want)
	}
	return r, nil
}

// remove is Free, Unimport and Unregister. On a broken context it reports the fault but still
// releases, so that a test can tell a caller that cleans up from one that does not.
func (c *context) remove(call Call, in *table, address uintptr, expected origin) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	var injected error
	if c.usable() == nil {
		// Like CUDA's, an Unimport that fails has dropped its reference.
		if injected = c.enter(call); injected != nil && call != CallUnimport {
			return call.failed(injected)
		}
	}
	r, err := in.startingAt(address, expected)
	if err != nil {
		err = errors.Join(c.usable(), err)
		if call == CallUnimport {
			c.setFault(fmt.Errorf("%#x was unimported twice, or never imported", address))
		}
		return call.failed(err)
	}
	if r.removing {
		return call.failed(fmt.Errorf("%#x was released twice", address))
	}
	// Only Free is sure to wait for queued work before the memory goes.
	r.removing = true
	r.gone.Store(call != CallFree)
	err = c.drain()
	if c.closed.Load() {
		for c.regions != nil { // until Close has released r
			c.progress.Wait()
		}
		return call.failed(errContextClosed)
	}
	r.gone.Store(true)
	c.regions.remove(r.base)
	if expected == registered {
		c.pins.remove(address)
	}
	c.space.put(r.base, len(r.mem))
	c.account(r, -1)

	// Work that another goroutine queued during the drain may be running on r now.
	c.mu.Unlock()
	c.running.Lock()
	misuse := r.release()
	c.running.Unlock()
	c.mu.Lock()
	if misuse != nil {
		c.setFault(misuse)
	}
	return call.failed(errors.Join(injected, err, misuse))
}

func (c *context) Memory() (free, total int, err error) {
	err = c.do(callMemory, func() error {
		total = c.config.MemoryBytes
		free = total - int(c.gpu.used.Load())
		return nil
	})
	return free, total, err
}

func (c *context) Alloc(bytes int) (uintptr, error) { return c.alloc(bytes, true) }

func (c *context) alloc(bytes int, exportable bool) (uintptr, error) {
	var r *region
	var seed uint64
	err := c.do(CallAlloc, func() error {
		if bytes <= 0 {
			return fmt.Errorf("%d bytes wanted", bytes)
		}
		b, err := c.newBlock(bytes)
		if err != nil {
			return err
		}
		r = &region{origin: allocated, mem: b.data(), block: b, exportable: exportable}
		if err := c.add(r); err != nil {
			return fmt.Errorf("%w: %w", driver.ErrOutOfMemory, err)
		}
		seed = c.random.Uint64()
		b.refs.Add(1) // outlasts a Close during the filling, which is too slow to do under the lock
		return nil
	})
	if err != nil {
		return 0, err
	}
	r.block.spoil(seed)
	r.block.release()
	return r.base, nil
}

func (c *context) Free(ptr uintptr) error { return c.remove(CallFree, &c.regions, ptr, allocated) }

func (c *context) Lookup(ptr uintptr) (a driver.Allocation, err error) {
	err = c.do(CallLookup, func() error {
		r, _ := c.regions.find(ptr)
		if r == nil || r.origin == registered {
			return fmt.Errorf("%#x is not device memory of this context", ptr)
		}
		a = driver.Allocation{Base: r.base, Bytes: len(r.mem), ID: r.id, Exportable: r.exportable}
		return nil
	})
	return a, err
}

func (c *context) Register(host unsafe.Pointer, bytes int) (base uintptr, err error) {
	err = c.do(CallRegister, func() error {
		if err := c.drain(); err != nil {
			return err
		}
		if err := c.checkPinnable(host, bytes); err != nil {
			return fmt.Errorf("%d bytes at %p: %w", bytes, host, err)
		}
		r := &region{origin: registered, mem: unsafe.Slice((*byte)(host), bytes)}
		if err := c.add(r); err != nil {
			return err
		}
		c.pins.insert(uintptr(host), r)
		base = r.base
		return nil
	})
	return base, err
}

func (c *context) checkPinnable(host unsafe.Pointer, bytes int) error {
	address := uintptr(host)
	switch {
	case host == nil || bytes <= 0 || bytes%pageBytes != 0 || address%uintptr(pageBytes) != 0:
		return errors.New("not whole pages")
	case c.pins.overlaps(address, bytes):
		return errors.New("already registered")
	case c.regions.overlaps(address, bytes):
		return errors.New("a device address")
	case onGoHeap(host):
		return errors.New("memory of the Go heap")
	}
	if _, _, errno := unix.Syscall(unix.SYS_MSYNC, address, uintptr(bytes), unix.MS_ASYNC); errno != 0 {
		return errors.New("not all mapped")
	}
	return nil
}

// onGoHeap relies on AddCleanup's panic for memory that Go did not allocate.
func onGoHeap(p unsafe.Pointer) (yes bool) {
	defer func() { yes = recover() == nil }()
	runtime.AddCleanup((*byte)(p), func(int) {}, 0).Stop()
	return true
}

func (c *context) Unregister(host unsafe.Pointer) error {
	return c.remove(callUnregister, &c.pins, uintptr(host), registered)
}
