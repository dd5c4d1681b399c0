package drivertest

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/reduceops"
)

// grace is how long work that must not run is given to run anyway. No right back end fails for it.
const grace = 20 * time.Millisecond

// behindGate stalls the fixture's stream on a word, queues more with queue, and calls meanwhile
// before it opens the gate. A synchronous back end is still inside WaitWord then, and may take no
// other call: meanwhile is told whether queue has returned.
func (f *fixture) behindGate(queue func() error, meanwhile func(queued bool)) {
	f.Helper()
	const open = 5<<32 | 7 // an implementation that compares 32 bits gets the values below wrong
	gate, gateAddress := f.word()
	gate.Store(open - 1<<32 + 1)
	queued := make(chan error, 1)
	go func() { queued <- errors.Join(f.stream.WaitWord(gateAddress, open), queue()) }()
	func() {
		defer gate.Store(open + 1<<32 - 1)
		time.Sleep(grace)
		meanwhile(len(queued) > 0)
	}()
	f.must(<-queued, f.stream.Sync())
}

func (f *fixture) done(e driver.Event) bool {
	f.Helper()
	done, err := e.Done()
	f.must(err)
	return done
}

func until(condition func() bool) {
	for !condition() {
		runtime.Gosched()
	}
}

// testWriteWord reads a download as soon as the word says that it is there.
func testWriteWord(f *fixture) {
	const bytes = 256 << 10
	ptr, data := f.filled(2 * bytes)
	host, _ := f.pinned(bytes)
	word, address := f.word()
	for round := range 20 {
		value := uint64(round+1)<<40 | 3
		f.must(f.stream.Download(pointer(host), ptr+uintptr(round), driver.Bytes(bytes)), f.stream.WriteWord(address, value))
		until(func() bool { return word.Load() == value })
		f.equal(data[round:][:bytes], host, "round %d", round)
	}
	f.must(f.stream.Sync())
}

func testWaitWord(f *fixture) {
	host, _ := f.pinned(1000)
	ptr, data := f.alloc(len(host)), f.randomBytes(len(host))
	passed, address := f.word()
	f.behindGate(func() error {
		return errors.Join(f.stream.Upload(ptr, pointer(host), driver.Bytes(len(host))), f.stream.WriteWord(address, 9))
	}, func(bool) {
		if passed.Load() != 0 {
			f.Error("work ran ahead of a WaitWord")
		}
		copy(host, data)
	})
	f.equal(data, f.read(ptr, len(data)), "an upload of what was written during the stall")

	f.must(f.stream.WaitWord(address, 9), f.stream.WaitWord(address, 0), f.stream.WriteWord(address, 1), f.stream.Sync())
	if passed.Load() != 1 {
		f.Errorf("the word is %d after a write of 1", passed.Load())
	}
}

func testWaitWords(f *fixture) {
	f.must(f.stream.WaitWords(nil))
	open, openAddress := f.word()
	passed, passedAddress := f.word()
	open.Store(7)
	for round, at := range []int{0, 1, 254, 255, 299} {
		gate, gateAddress := f.word()
		words := slices.Repeat([]driver.Word{{Address: openAddress, Value: 7}}, 300)
		words[at] = driver.Word{Address: gateAddress, Value: 1 << 40}
		gate.Store(1<<40 - 1)
		queued := make(chan error, 1)
		go func() {
			queued <- errors.Join(f.stream.WaitWords(words), f.stream.WriteWord(passedAddress, uint64(round+1)))
		}()
		if time.Sleep(2 * time.Millisecond); passed.Load() != uint64(round) {
			f.Errorf("work ran ahead of word %d", at)
		}
		gate.Store(1 << 40)
		f.must(<-queued, f.stream.Sync())
	}
}

func testEvents(f *fixture) {
	event, other := f.newEvent(), f.newStream()
	if !f.done(event) {
		f.Error("a new event is not done")
	}
	f.must(other.Wait(event), other.Sync())

	const bytes = 1 << 20
	src, data := f.filled(bytes)
	middle := f.alloc(bytes)
	host, _ := f.pinned(bytes)
	passed, address := f.word()
	f.behindGate(func() error {
		return errors.Join(
			f.stream.Copy(middle, src, driver.Bytes(bytes)), f.stream.Record(event),
			other.Wait(event), other.Download(pointer(host), middle, driver.Bytes(bytes)), other.WriteWord(address, 1))
	}, func(queued bool) {
		if passed.Load() != 0 {
			f.Error("work ran ahead of a Wait")
		}
		if queued && f.done(event) {
			f.Error("an event is done before the work ahead of it")
		}
	})
	if !f.done(event) {
		f.Error("an event is not done after its stream's Sync")
	}
	f.must(other.Record(event))
	until(func() bool { return f.done(event) })
	f.equal(data, host, "a download that followed a copy on another stream")
}

// testWaitTakesLatestRecord shows that a Wait is not moved by a later Record of its event.
func testWaitTakesLatestRecord(f *fixture) {
	event, waiter, idle := f.newEvent(), f.newStream(), f.newStream()
	passed, address := f.word()
	f.behindGate(func() error {
		return errors.Join(f.stream.Record(event), waiter.Wait(event), idle.Record(event), waiter.WriteWord(address, 1))
	}, func(bool) {
		if passed.Load() != 0 {
			f.Error("a later Record let a Wait pass")
		}
	})
	f.must(waiter.Sync(), idle.Sync())
	if passed.Load() != 1 {
		f.Error("the work after a Wait did not run")
	}
}

func testArgumentsAreNotKept(f *fixture) {
	const bytes = 100
	src, data := f.filled(bytes)
	dst := f.alloc(bytes)
	decoy, untouched := f.filled(bytes)
	f.must(f.device.LoadKernels(reduceops.TypeUint8))
	f.behindGate(func() error {
		dsts, srcs := []driver.View{{Ptr: dst}}, []driver.View{{Ptr: src}}
		err := f.stream.Combine(reduceops.TypeUint8, reduceops.OpSum, dsts, srcs, bytes)
		dsts[0].Ptr, srcs[0].Ptr = decoy, decoy
		return err
	}, func(bool) {})
	f.equal(data, f.read(dst, bytes), "the output")
	f.equal(untouched, f.read(decoy, bytes), "memory named only after the call")
}

func testClosedStreamFinishes(f *fixture) {
	ptr, data := f.filled(1 << 20)
	host, _ := f.pinned(len(data))
	word, address := f.word()
	s, err := f.device.NewStream()
	f.must(err)
	event, err := f.device.NewEvent()
	f.must(err)
	f.must(
		s.Download(pointer(host), ptr, driver.Bytes(len(data))), s.Record(event), f.stream.Wait(event),
		event.Close(), s.Close(), f.stream.WriteWord(address, 1))
	until(func() bool { return word.Load() == 1 })
	f.equal(data, host, "a download on a stream that was then closed")
	f.must(f.stream.Sync())
}

// testGoroutines shares the device and a stream between goroutines that change threads between calls.
func testGoroutines(f *fixture) {
	var group sync.WaitGroup
	for g := range 32 {
		s := f.stream
		if g%2 == 0 {
			s = f.newStream()
		}
		group.Go(func() {
			for round := range 4 {
				if err := doubleOnDevice(f.device, s, int32(100*g+round)); err != nil {
					f.Error(err)
				}
			}
		})
	}
	group.Wait()
}

func doubleOnDevice(d driver.Device, s driver.Stream, x int32) error {
	const n = 200
	ptr, err := d.Alloc(4 * n)
	if err != nil {
		return err
	}
	host, views := slices.Repeat([]int32{x}, n), []driver.View{{Ptr: ptr}, {Ptr: ptr}}
	for _, step := range []func() error{
		func() error { return s.Upload(ptr, pointer(host), driver.Bytes(4*n)) },
		func() error { return s.Combine(reduceops.TypeInt32, reduceops.OpSum, views[:1], views, n) },
		func() error { return s.Download(pointer(host), ptr, driver.Bytes(4*n)) },
		func() error { return d.Free(ptr) },
	} {
		runtime.Gosched()
		err = errors.Join(err, step())
	}
	if err == nil && !slices.Equal(host, slices.Repeat([]int32{2 * x}, n)) {
		return fmt.Errorf("twice %d is %v", x, host)
	}
	return err
}

func testNoAllocation(f *fixture) {
	if testenv.Racing {
		f.Skip("the race detector empties pools")
	}
	ptr := f.alloc(256)
	f.write(ptr, make([]byte, 256))
	pinned, _ := f.pinned(64)
	pageable := make([]byte, 64)
	_, word := f.word()
	words := []driver.Word{{Address: word}, {Address: word}}
	s, event, shape := f.stream, f.newEvent(), driver.Rows{Count: 2, Width: 8, DstStride: 16, SrcStride: 16}
	views, zeros := []driver.View{{Ptr: ptr}, {Ptr: ptr + 64}}, ptr+128
	groups := driver.Groups{Targets: zeros, Starts: zeros, Members: zeros, Count: 1}
	for name, call := range map[string]func() error{
		"Lookup":            func() error { _, err := f.device.Lookup(ptr); return err },
		"Copy":              func() error { return s.Copy(ptr, ptr+64, shape) },
		"Upload":            func() error { return s.Upload(ptr, pointer(pinned), shape) },
		"Download":          func() error { return s.Download(pointer(pinned), ptr, driver.Bytes(64)) },
		"pageable Upload":   func() error { return s.Upload(ptr, pointer(pageable), driver.Bytes(64)) },
		"pageable Download": func() error { return s.Download(pointer(pageable), ptr, shape) },
		"Combine":           func() error { return s.Combine(reduceops.TypeFloat32, reduceops.OpSum, views[:1], views, 16) },
		"Move":              func() error { return s.Move(views[0], views[1], 64) },
		"Permute":           func() error { return s.Permute(views[0], 0, views[1], zeros, 4, 16) },
		"Accumulate":        func() error { return s.Accumulate(reduceops.TypeFloat32, reduceops.OpSum, views[0], ptr+64, groups) },
		"WriteWord":         func() error { return s.WriteWord(word, 1) },
		"WaitWord":          func() error { return s.WaitWord(word, 0) },
		"WaitWords":         func() error { return s.WaitWords(words) },
		"Wait":              func() error { return s.Wait(event) },
		"Record and Done": func() error {
			err := s.Record(event)
			for done := false; err == nil && !done; {
				done, err = event.Done()
			}
			return err
		},
	} {
		var err error
		allocations := testing.AllocsPerRun(100, func() { err = errors.Join(err, call(), s.Sync()) })
		f.must(err)
		if allocations != 0 {
			f.Errorf("%s and Sync allocate %v times", name, allocations)
		}
	}
}
