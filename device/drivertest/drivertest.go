// Package drivertest is the conformance suite of device back ends.
//
// It assumes only package driver's contract, that empty work succeeds, and that a Combine which the
// contract rules out is an error. It never touches device memory from the host, makes no illegal
// access, and accepts a back end that runs work before the queueing call returns.
package drivertest

import (
	"fmt"
	"math/rand/v2"
	"os"
	"runtime/debug"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/device/driver"
)

// patience is how long one subtest may take before it counts as hung.
const patience = 2 * time.Minute

// Run tests a back end. Each call of open must return a new Device on the same GPU, which the suite
// closes. It counts allocations, so no other test may run in parallel.
func Run(t *testing.T, open func() (driver.Device, error)) {
	for _, test := range []struct {
		name string
		run  func(*fixture)
	}{
		{"Info", testInfo},
		{"Lookup", testLookup},
		{"OutOfMemory", testOutOfMemory},
		{"Register", testRegister},
		{"ExportImport", testExportImport},
		{"BadHandle", testBadHandle},
		{"Copy", testCopy},
		{"HostCopies", testHostCopies},
		{"Combine", testCombine},
		{"CombineShapes", testCombineShapes},
		{"BadCombine", testBadCombine},
		{"Move", testMove},
		{"Permute", testPermute},
		{"Accumulate", testAccumulate},
		{"EmptyWork", testEmptyWork},
		{"WriteWord", testWriteWord},
		{"WaitWord", testWaitWord},
		{"WaitWords", testWaitWords},
		{"Events", testEvents},
		{"WaitTakesLatestRecord", testWaitTakesLatestRecord},
		{"ArgumentsAreNotKept", testArgumentsAreNotKept},
		{"ClosedStreamFinishes", testClosedStreamFinishes},
		{"Goroutines", testGoroutines},
		{"NoAllocation", testNoAllocation},
	} {
		t.Run(test.name, func(t *testing.T) {
			// A call that is stuck in a driver cannot be interrupted, so a hang ends the process.
			watchdog := time.AfterFunc(patience, func() {
				debug.SetTraceback("all")
				panic(fmt.Sprintf("drivertest: %s has not finished after %v", t.Name(), patience))
			})
			t.Cleanup(func() { watchdog.Stop() })
			test.run(newFixture(t, open))
		})
	}
}

// fixture is a device and a stream, with helpers whose results are released when the test ends.
type fixture struct {
	*testing.T
	open   func() (driver.Device, error)
	device driver.Device
	stream driver.Stream
	random *rand.Rand
}

func newFixture(t *testing.T, open func() (driver.Device, error)) *fixture {
	f := &fixture{T: t, open: open, random: rand.New(rand.NewPCG(1, 2))}
	var err error
	f.device, err = open()
	f.must(err)
	f.atEnd(f.device.Close)
	f.stream = f.newStream()
	return f
}

// peer opens a second device.
func (f *fixture) peer() *fixture { return newFixture(f.T, f.open) }

func (f *fixture) must(errs ...error) {
	f.Helper()
	for _, err := range errs {
		if err != nil {
			f.Fatal(err)
		}
	}
}

func (f *fixture) atEnd(release func() error) {
	f.Helper()
	f.Cleanup(func() {
		if err := release(); err != nil {
			f.Errorf("cleaning up: %v", err)
		}
	})
}

func (f *fixture) newStream() driver.Stream {
	f.Helper()
	s, err := f.device.NewStream()
	f.must(err)
	f.atEnd(s.Close)
	return s
}

func (f *fixture) newEvent() driver.Event {
	f.Helper()
	e, err := f.device.NewEvent()
	f.must(err)
	f.atEnd(e.Close)
	return e
}

func (f *fixture) alloc(bytes int) uintptr {
	f.Helper()
	ptr, err := f.device.Alloc(bytes)
	f.must(err)
	f.atEnd(func() error { return f.device.Free(ptr) })
	return ptr
}

// pages returns whole pages off the Go heap.
func (f *fixture) pages(bytes int) []byte {
	f.Helper()
	page := os.Getpagesize()
	host, err := unix.Mmap(-1, 0, (bytes+page-1)/page*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANONYMOUS)
	f.must(err)
	f.atEnd(func() error { return unix.Munmap(host) })
	return host
}

// pinned returns registered memory and its device address.
func (f *fixture) pinned(bytes int) ([]byte, uintptr) {
	f.Helper()
	host := f.pages(bytes)
	ptr, err := f.device.Register(pointer(host), len(host))
	f.must(err)
	f.atEnd(func() error { return f.device.Unregister(pointer(host)) })
	return host[:bytes], ptr
}

// word returns a registered word that holds 0, and its device address.
func (f *fixture) word() (*atomic.Uint64, uintptr) {
	f.Helper()
	if f.device.Info().NoStreamMemOps {
		f.Skip("the device has no stream memory operations")
	}
	host, ptr := f.pinned(32)
	return (*atomic.Uint64)(pointer(host[24:])), ptr + 24
}

func pointer[T any](s []T) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(s)) }

func (f *fixture) randomBytes(n int) []byte {
	b := make([]byte, n)
	f.randomize(b)
	return b
}

func (f *fixture) randomize(b []byte) {
	var bits uint64
	for i := range b {
		if i%8 == 0 {
			bits = f.random.Uint64()
		}
		b[i] = byte(bits >> (i % 8 * 8))
	}
}

// write sets device memory, and waits until that is done.
func (f *fixture) write(ptr uintptr, data []byte) {
	f.Helper()
	f.must(f.stream.Upload(ptr, pointer(data), driver.Bytes(len(data))), f.stream.Sync())
}

// read returns device memory as it is after the work on the fixture's stream.
func (f *fixture) read(ptr uintptr, bytes int) []byte {
	f.Helper()
	data := make([]byte, bytes)
	f.must(f.stream.Download(pointer(data), ptr, driver.Bytes(bytes)))
	return data
}

// filled returns new device memory and the random bytes that it holds.
func (f *fixture) filled(bytes int) (uintptr, []byte) {
	f.Helper()
	ptr, data := f.alloc(bytes), f.randomBytes(bytes)
	f.write(ptr, data)
	return ptr, data
}

func (f *fixture) equal(want, got []byte, format string, args ...any) {
	f.Helper()
	if string(want) == string(got) {
		return
	}
	i := 0
	for want[i] == got[i] {
		i++
	}
	end := min(i+16, len(want))
	f.Fatalf("%s: from byte %d of %d: got % x, want % x", fmt.Sprintf(format, args...), i, len(want), got[i:end], want[i:end])
}
