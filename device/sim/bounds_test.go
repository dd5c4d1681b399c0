package sim_test

import (
	"math"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/reduceops"
)

func TestBadWorkIsRefusedWhenQueued(t *testing.T) {
	r := newRig(t, sim.Config{})
	s, a, b := r.s, r.holding(all(1, 64)), r.holding(all(2, 64))
	host, pageable := r.pages(2), make([]byte, 128)
	pinned, big := r.register(host[:page]), r.alloc(2*page)
	sum := func(dst, src driver.View, n int) error {
		return s.Combine(reduceops.TypeInt32, reduceops.OpSum, []driver.View{dst}, []driver.View{view(a), src}, n)
	}
	closedStream, closedEvent := r.newStream(), r.newEvent()
	r.must(closedStream.Close(), closedEvent.Close())
	r.ResetCounters()

	for want, errs := range map[string][]error{
		"out of bounds": {
			s.Copy(a+1, b, driver.Bytes(64)),
			s.Copy(a, b, driver.Rows{Count: 2, Width: 8, DstStride: 8, SrcStride: 57}),
			s.Upload(a, pointer(pageable), driver.Bytes(65)),
			s.Download(pointer(pageable), a, driver.Bytes(65)),
			s.Download(pointer(host), big, driver.Bytes(page+1)),
			s.Move(view(a), driver.View{Ptr: b, Width: 8, Stride: 16, Skip: 1}, 32),
			sum(view(b), view(b), 17), sum(view(b), view(b), math.MaxInt/2),
			s.Permute(view(a), 0, view(big), big, 4, 17),
			s.Permute(view(big), a, view(big), 0, 1, 17),
			s.Accumulate(reduceops.TypeInt32, reduceops.OpSum, view(big), big, driver.Groups{Targets: a, Starts: b, Members: a, Count: 16}),
		},
		"not memory that this context has": {
			s.Copy(a+64, b, driver.Bytes(1)), s.Copy(0, b, driver.Bytes(1)),
			s.Move(view(a), view(uintptr(pointer(host[page:]))), 8),
			sum(view(uintptr(pointer(host))), view(b), 1), // registered, but not its device address
		},
		"not a host address": {s.Upload(a, asHost(b), driver.Bytes(8)), s.Download(asHost(pinned), a, driver.Bytes(8))},
		"is nil":             {s.Upload(a, nil, driver.Bytes(8)), sim.Launch(r.stream, nil), sim.Launch(nil, func(sim.Kernel) {})},
		"valid": {
			s.Copy(a, b, driver.Bytes(-1)), s.Copy(a, b, driver.Rows{Count: math.MaxInt, Width: 4}),
			s.Copy(a, b, driver.Rows{Count: 2, Width: 8, DstStride: 4, SrcStride: 8}),
			s.Move(view(a), view(b), -1), s.Permute(view(a), 0, view(b), 0, 0, 1),
		},
		"misaligned":        {sum(view(b+2), view(a), 1), s.Permute(view(a), big+1, view(b), 0, 4, 1)},
		"not all multiples": {sum(driver.View{Ptr: b, Width: 6, Stride: 8}, view(a), 1)},
		"partly overlaps":   {s.Copy(a, a+1, driver.Bytes(2)), s.Move(view(a+7), view(a), 8), sum(view(b), view(b+4), 2)},
		"aligned word":      {s.WriteWord(a, 1), s.WaitWord(pinned+4, 1), s.WriteWord(uintptr(pointer(host)), 1)},
		"no kernels":        {r.d.LoadKernels(200)},
		"used after Close": {
			closedStream.Driver().Copy(a, b, driver.Bytes(1)), sim.Launch(closedStream, func(sim.Kernel) {}),
			s.Record(closedEvent), errorOf(closedEvent.Done()),
		},
	} {
		for i, err := range errs {
			assert.ErrorContains(t, err, want, "case %d", i)
		}
	}
	assert.Zero(t, r.Counters().GetQueued())
	assert.Equal(t, all(1, 64), r.read(a, 64))
}

// TestViewBounds checks that a view is refused exactly when its last byte is outside.
func TestViewBounds(t *testing.T) {
	const size = 100
	r := newRig(t, sim.Config{MaxDelay: sim.NoDelay})
	data := make([]byte, size)
	for i := range data {
		data[i] = byte(i)
	}
	src, dst := r.holding(data), r.alloc(size)
	rapid.Check(t, func(rt *rapid.T) {
		draw := func(name string, least, most int) int { return rapid.IntRange(least, most).Draw(rt, name) }
		start, bytes := draw("start", 0, 30), draw("bytes", 1, 60)
		v := driver.View{Ptr: src + uintptr(start), Width: draw("width", 1, 12), Skip: draw("skip", 0, 30)}
		v.Stride = v.Width + draw("gap", 0, 5)
		var want []byte
		for i := v.Skip; i < v.Skip+bytes; i++ {
			if at := start + i/v.Width*v.Stride + i%v.Width; at < size {
				want = append(want, byte(at))
			}
		}
		err := r.s.Move(view(dst), v, bytes)
		require.Equal(rt, len(want) < bytes, err != nil, "%v", err)
		if err == nil {
			require.Equal(rt, want, r.read(dst, bytes))
		}
	})
}

func TestBadWorkBreaksTheContextWhenItRuns(t *testing.T) {
	launch := func(kernel func(sim.Kernel, uintptr)) func(*rig, uintptr) error {
		return func(r *rig, ptr uintptr) error { return sim.Launch(r.stream, func(k sim.Kernel) { kernel(k, ptr) }) }
	}
	accumulate := func(targets, starts, members []uint32) func(*rig, uintptr) error {
		return func(r *rig, ptr uintptr) error {
			groups := driver.Groups{Targets: r.indices(targets...), Starts: r.indices(starts...), Members: r.indices(members...), Count: len(targets)}
			return r.s.Accumulate(reduceops.TypeInt32, reduceops.OpSum, view(ptr), r.alloc(64), groups)
		}
	}
	for want, queue := range map[string]func(r *rig, ptr uintptr) error{
		"Slice: out of bounds":   launch(func(k sim.Kernel, ptr uintptr) { sim.Slice[int32](k, ptr, 17) }),
		"misaligned":             launch(func(k sim.Kernel, ptr uintptr) { sim.Slice[int32](k, ptr+1, 1) }),
		"0x0 is not memory":      launch(func(k sim.Kernel, _ uintptr) { sim.Slice[int32](k, 0, 1) }),
		"illegal access":         launch(func(_ sim.Kernel, ptr uintptr) { *(*byte)(asHost(ptr)) = 1 }),
		"panic: oops":            launch(func(sim.Kernel, uintptr) { panic("oops") }),
		"ended its goroutine":    launch(func(sim.Kernel, uintptr) { runtime.Goexit() }),
		"targets: out of bounds": accumulate([]uint32{16}, []uint32{0, 1}, []uint32{0}),
		"starts: out of bounds":  accumulate([]uint32{0}, []uint32{0, 2}, []uint32{0}),
		"members: out of bounds": accumulate([]uint32{0}, []uint32{0, 1}, []uint32{16}),
		"do not ascend":          accumulate([]uint32{0}, []uint32{1, 0}, []uint32{0}),
		"target 3 repeats":       accumulate([]uint32{3, 3}, []uint32{0, 1, 1}, []uint32{0}),
		"dstIndex: out of bounds": func(r *rig, ptr uintptr) error {
			return r.s.Permute(view(ptr), r.indices(16), view(r.alloc(64)), 0, 4, 1)
		},
		"srcIndex: out of bounds": func(r *rig, ptr uintptr) error {
			return r.s.Permute(view(r.alloc(64)), 0, view(ptr), r.indices(16), 4, 1)
		},
	} {
		t.Run(want, func(t *testing.T) {
			r := newRig(t, sim.Config{})
			r.must(queue(r, r.alloc(64)))
			assert.ErrorContains(t, r.s.Sync(), want)
			assert.ErrorContains(t, errorOf(r.d.Alloc(1)), "the context is broken")
		})
	}
}

type foreign struct {
	driver.Device
}

type foreignStream struct {
	driver.Stream
}

func TestOtherBackEndsAreRefused(t *testing.T) {
	r := newRig(t, sim.Config{})
	d := device.New(foreign{r.d})
	assert.ErrorContains(t, sim.Launch(d.Adopt(foreignStream{r.s}), func(sim.Kernel) {}), "not simulated")
	assert.Panics(t, func() { sim.Control(d) })
	assert.Panics(t, func() { r.Hold(newRig(t, sim.Config{}).stream) })
}
