package sim_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/reduceops"
)

func TestTrafficCounters(t *testing.T) {
	r := newRig(t, sim.Config{})
	s, a, b, host, pageable := r.s, r.alloc(400), r.alloc(400), r.pages(1), make([]byte, 400)
	pinned, zeros, starts := r.register(host), r.indices(0, 0, 0), r.indices(0, 3)
	r.must(r.d.LoadKernels(reduceops.TypeOpaque), r.d.LoadKernels(reduceops.TypeInt32))
	rows := driver.Rows{Count: 3, Width: 10, DstStride: 20, SrcStride: 30}
	for i, test := range []struct {
		queue func() error
		want  sim.Counters
	}{
		{func() error { return s.Copy(a, b, rows) }, sim.Counters{Copies: 1, DeviceToDevice: 30}},
		{func() error { return s.Upload(a, pointer(pageable), rows) }, sim.Counters{Copies: 1, HostToDevice: 30, Syncs: 1}},
		{func() error { return s.Download(pointer(pageable), a, rows) }, sim.Counters{Copies: 1, DeviceToHost: 30, Syncs: 1}},
		{func() error { return s.Upload(a, pointer(host), rows) }, sim.Counters{Copies: 1, HostToDevice: 30, PinnedToDevice: 30}},
		{func() error { return s.Download(pointer(host), a, rows) }, sim.Counters{Copies: 1, DeviceToHost: 30, DeviceToPinned: 30}},
		{func() error { return s.Move(view(pinned), view(a), 7) }, sim.Counters{Launches: 1, DeviceToHost: 7, DeviceToPinned: 7}},
		{func() error {
			return s.Combine(reduceops.TypeInt32, reduceops.OpSum, []driver.View{{Ptr: a}, {Ptr: b}}, []driver.View{{Ptr: a}, {Ptr: pinned}}, 5)
		}, sim.Counters{Launches: 1, DeviceToDevice: 40, HostToDevice: 20, PinnedToDevice: 20}},
		{func() error { return s.Permute(view(a), 0, view(pinned), zeros, 8, 3) }, sim.Counters{Launches: 1, HostToDevice: 24, PinnedToDevice: 24}},
		{func() error {
			return s.Accumulate(reduceops.TypeInt32, reduceops.OpSum, view(a), pinned, driver.Groups{Targets: zeros, Starts: starts, Members: zeros, Count: 1})
		}, sim.Counters{Launches: 1, DeviceToDevice: 4, HostToDevice: 12, PinnedToDevice: 12}},
		{func() error {
			return sim.Launch(r.stream, func(k sim.Kernel) { copy(sim.Slice[int16](k, a, 3), sim.Slice[int16](k, pinned, 3)) })
		}, sim.Counters{Launches: 1, HostToDevice: 6, PinnedToDevice: 6, DeviceToHost: 6, DeviceToPinned: 6}},
		{func() error { return s.WriteWord(pinned, 1) }, sim.Counters{}},
	} {
		r.ResetCounters()
		r.must(test.queue(), s.Sync())
		want := test.want
		want.Syncs++
		want.Calls, want.Streams, want.DeviceBytes, want.PinnedBytes, want.PeakPinnedBytes = 2, 1, 820, page, page
		assert.EqualExportedValues(t, want, r.Counters(), "case %d", i)
		assert.Equal(t, 1, r.Counters().GetQueued(), "case %d", i)
	}
}

func TestPeakPinnedBytes(t *testing.T) {
	r := newRig(t, sim.Config{})
	big := r.pages(3)
	r.register(big)
	r.register(r.pages(1))
	r.must(r.d.Unregister(pointer(big)))
	assert.Equal(t, page, r.Counters().PinnedBytes)
	assert.Equal(t, 4*page, r.Counters().PeakPinnedBytes)
	r.ResetCounters()
	assert.Equal(t, page, r.Counters().PeakPinnedBytes)
}

// everyCall makes each kind of driver call, and stops at the first error.
func everyCall(r *rig, host []byte) (err error) {
	var ptr, pinned, mapped uintptr
	var handle driver.Handle
	var extra driver.Stream
	var event driver.Event
	d, s, shape := r.d, r.s, driver.Bytes(64)
	for _, call := range []func() error{
		func() error { _, _, err = d.Memory(); return err },
		func() error { ptr, err = d.Alloc(128); return err },
		func() error { return errorOf(d.Lookup(ptr)) },
		func() error { pinned, err = d.Register(pointer(host), page); return err },
		func() error { handle, err = d.Export(ptr); return err },
		func() error { mapped, err = d.Import(&handle); return err },
		func() error { extra, err = d.NewStream(); return err },
		func() error { event, err = d.NewEvent(); return err },
		func() error { return s.Upload(ptr, pointer(host), shape) },
		func() error { return s.Copy(ptr+64, mapped, shape) },
		func() error { return s.Move(view(ptr), view(ptr+64), 64) },
		func() error { return s.Permute(view(ptr), 0, view(ptr+64), 0, 4, 16) },
		func() error {
			return s.Combine(reduceops.TypeInt8, reduceops.OpSum, []driver.View{{Ptr: ptr}}, []driver.View{{Ptr: ptr}}, 1)
		},
		func() error {
			return s.Accumulate(reduceops.TypeInt8, reduceops.OpSum, view(ptr+64), ptr, driver.Groups{Targets: ptr, Starts: ptr, Members: ptr, Count: 1})
		},
		func() error { return sim.Launch(r.stream, func(sim.Kernel) {}) },
		func() error { return s.Download(pointer(host), ptr, shape) },
		func() error { return s.WriteWord(pinned, 1) },
		func() error { return s.WaitWord(pinned, 1) },
		func() error { return s.Record(event) },
		func() error { return s.Wait(event) },
		func() error {
			for done := false; !done && err == nil; {
				done, err = event.Done()
			}
			return err
		},
		s.Sync,
		func() error { return event.Close() },
		func() error { return extra.Close() },
		func() error { return d.Unimport(mapped) },
		func() error { return d.Unregister(pointer(host)) },
		func() error { return d.Free(ptr) },
	} {
		if err = call(); err != nil {
			break
		}
	}
	return err
}

func runWith(t *testing.T, faults ...sim.Fault) (*rig, error) {
	r := newRig(t, sim.Config{})
	defer r.ClearFaults()
	r.ResetCounters()
	for _, f := range faults {
		r.Controls.Fail(f)
	}
	return r, everyCall(r, r.pages(1))
}

func TestEveryCallCanFail(t *testing.T) {
	clean, err := runWith(t)
	require.NoError(t, err)
	counters := clean.Counters()
	assert.Equal(t, 29, counters.Calls)
	assert.Equal(t, counters.Calls, clean.Count(sim.AnyCall))
	assert.Equal(t, 2, clean.Count(sim.CallLoadKernels))

	for call := sim.CallMemory; call <= sim.CallCloseEvent; call++ {
		_, err := runWith(t, sim.Fault{Call: call})
		assert.ErrorIs(t, err, sim.ErrInjected, call)
		if call != sim.CallLoadKernels {
			assert.ErrorContains(t, err, "sim: "+call.String()+":")
		}
	}
	for async, total := range map[bool]int{false: counters.Calls, true: counters.GetQueued()} {
		for n := 1; n <= total+1; n++ {
			r, err := runWith(t, sim.Fault{Nth: n, Async: async})
			assert.Equal(t, n <= total, errors.Is(err, sim.ErrInjected), "call %d, async %t: %v", n, async, err)
			assert.Equal(t, n <= total, r.Counters().Injected == 1)
		}
	}
}

func TestFailAlways(t *testing.T) {
	r := newRig(t, sim.Config{})
	r.Controls.Fail(sim.Fault{Call: sim.CallAlloc, Nth: 2, Always: true, Err: driver.ErrOutOfMemory})
	ptr := r.alloc(8)
	for range 3 {
		assert.ErrorIs(t, errorOf(r.d.Alloc(8)), driver.ErrOutOfMemory)
	}
	r.must(r.d.Free(ptr))
	r.ClearFaults()
	r.alloc(8)
	assert.Equal(t, 3, r.Counters().Injected)
}

func TestAnAsynchronousFaultBreaksOnlyItsContext(t *testing.T) {
	m := sim.New(sim.Config{})
	r, neighbour := openRig(t, m, 0), openRig(t, m, 0)
	word, address := r.word()
	ptr, event, stalled := r.alloc(16), r.newEvent(), r.newStream()
	r.Controls.Fail(sim.Fault{Call: sim.CallCopy, Async: true})
	release := r.Hold(r.stream)
	r.must(
		stalled.Driver().WaitWord(address, 1),
		r.s.Copy(ptr, ptr+8, driver.Bytes(8)), r.s.WriteWord(address, 1), r.s.Record(event), errorOf(event.Done()))
	release()

	assert.ErrorIs(t, stalled.Sync(), sim.ErrInjected)
	assert.ErrorIs(t, errorOf(event.Done()), sim.ErrInjected)
	assert.ErrorContains(t, r.s.Sync(), "a queued Copy failed")
	assert.ErrorIs(t, r.d.Free(ptr), sim.ErrInjected)
	assert.Zero(t, r.Counters().DeviceBytes)
	assert.Zero(t, word.Load(), "work after the fault is dropped")
	r.must(event.Close(), stalled.Close())
	neighbour.holding(all(1, 8))
}
