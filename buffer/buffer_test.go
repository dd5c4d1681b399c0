package buffer_test

import (
	"fmt"
	"math"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"weak"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/internal/heap"
)

type ints = buffer.Buffer[int32]

const gpuBytes = 1 << 20

func newStream(t *testing.T) *device.Stream {
	dev, err := sim.New(sim.Config{MemoryBytes: gpuBytes}).Open(0)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, dev.Close()) })
	return must(dev.NewStream())
}

func must[T any](x T, err error) T {
	if err != nil {
		panic(err)
	}
	return x
}

func getError[T any](_ T, err error) error { return err }

func getPanicText(f func()) (text string) {
	defer func() { text = fmt.Sprint(recover()) }()
	f()
	return ""
}

func read(t require.TestingT, b ints) []int32 {
	host := make([]int32, b.Len())
	require.NoError(t, buffer.Copy(buffer.Of(host), b))
	return host
}

func forEachAllocator(t *testing.T, f func(t *testing.T, alloc func(n int) (ints, error))) {
	t.Run("host", func(t *testing.T) { f(t, buffer.AllocHost[int32]) })
	t.Run("device", func(t *testing.T) {
		s := newStream(t)
		f(t, func(n int) (ints, error) { return buffer.Alloc[int32](s, n) })
	})
}

func TestUseAfterFreeLeavesTheMemorysNextOwnerAlone(t *testing.T) {
	forEachAllocator(t, func(t *testing.T, alloc func(int) (ints, error)) {
		old := must(alloc(3))
		view := old.Slice(1, 3)
		require.NoError(t, view.Free())
		next := must(alloc(3))
		require.NoError(t, buffer.Copy(next, buffer.Of([]int32{1, 2, 3})))

		require.ErrorIs(t, old.Free(), buffer.ErrFreed)
		require.ErrorIs(t, view.Free(), buffer.ErrFreed)
		require.EqualError(t, buffer.Copy(old, buffer.Of(make([]int32, 3))), "buffer: Copy: dst: the buffer has been freed")
		require.EqualError(t, buffer.Copy(next, old), "buffer: Copy: src: the buffer has been freed")
		require.Contains(t, getPanicText(func() { view.Ptr() }), "has been freed")
		require.Contains(t, getPanicText(func() { old.Host() }), "buffer: Host")

		require.Equal(t, []int32{1, 2, 3}, read(t, next))
		require.NoError(t, next.Free())
	})
}

func TestOnlyOneOfManyRacingFreesSucceeds(t *testing.T) {
	forEachAllocator(t, func(t *testing.T, alloc func(int) (ints, error)) {
		for range 20 {
			b := must(alloc(1000))
			var racers sync.WaitGroup
			var freed atomic.Int32
			for range 4 {
				racers.Go(func() {
					if err := buffer.Copy(buffer.Of(make([]int32, 1000)), b); err != nil {
						require.ErrorIs(t, err, buffer.ErrFreed)
					}
					if b.Free() == nil {
						freed.Add(1)
					}
				})
			}
			racers.Wait()
			require.EqualValues(t, 1, freed.Load())
		}
	})
}

func TestBadSizes(t *testing.T) {
	forEachAllocator(t, func(t *testing.T, alloc func(int) (ints, error)) {
		require.ErrorContains(t, getError(alloc(-1)), "the length -1 is negative")
		require.ErrorContains(t, getError(alloc(math.MaxInt/4+1)), "overflows")
		require.Regexp(t, "out of (host|device) memory", getError(alloc(math.MaxInt/4)))
		for _, empty := range []ints{must(alloc(0)), buffer.Of[int32](nil), {}} {
			require.Zero(t, empty.Len())
			require.NoError(t, buffer.Copy(empty, empty.Slice(0, 0).Strided(0, 5, 7)))
			require.NoError(t, empty.Free())
		}
	})
}

func TestRunningOutOfDeviceMemoryIsNotForGood(t *testing.T) {
	s := newStream(t)
	all := must(buffer.Alloc[byte](s, gpuBytes))
	require.ErrorIs(t, getError(buffer.Alloc[byte](s, 1)), driver.ErrOutOfMemory)
	require.NoError(t, all.Free())
	require.NoError(t, must(buffer.Alloc[byte](s, gpuBytes)).Free())
}

func TestAllocHostIsZeroedAndGivenBack(t *testing.T) {
	for range 2 {
		before := heap.InUse()
		b := must(buffer.AllocHost[int32](5000))
		require.Equal(t, make([]int32, 5000), b.Host())
		copy(b.Host(), slices.Repeat([]int32{-1}, 5000))
		require.NoError(t, b.Free())
		require.LessOrEqual(t, heap.InUse(), before)
	}
}

func requireRejected[T any](t *testing.T, s *device.Stream, why string) {
	t.Helper()
	require.ErrorContains(t, getError(buffer.AllocHost[T](1)), why)
	require.ErrorContains(t, getError(buffer.Alloc[T](s, 1)), why)
	require.ErrorContains(t, getError(buffer.Wrap[T](s, 0, 0, nil)), why)
	b := buffer.Of(make([]T, 2))
	require.ErrorContains(t, buffer.Copy(b, b), why)
	require.Contains(t, getPanicText(func() { b.Host() }), why)
	require.Contains(t, getPanicText(func() { b.Slice(0, 1) }), why)
	require.Contains(t, getPanicText(func() { b.Strided(1, 1, 1) }), why)
}

func TestElementTypes(t *testing.T) {
	type particle struct {
		Position [3]float32
		ID       uintptr
	}
	s := newStream(t)
	require.NoError(t, buffer.Copy(must(buffer.Alloc[particle](s, 2)), buffer.Of(make([]particle, 2))))
	requireRejected[string](t, s, "string holds pointers")
	requireRejected[*int](t, s, "holds pointers")
	requireRejected[any](t, s, "holds pointers")
	requireRejected[[2]struct {
		particle
		neighbours []int
	}](t, s, "holds pointers")
	requireRejected[struct{}](t, s, "has 0 bytes")
}

func TestMisuseOfDeviceMemory(t *testing.T) {
	s, foreign := newStream(t), newStream(t)
	b, host := must(buffer.Alloc[int32](s, 4)), buffer.Of(make([]int32, 4))
	require.Contains(t, getPanicText(func() { b.Host() }), "Host of device memory")
	require.ErrorContains(t, getError(buffer.Alloc[int32](nil, 1)), "the stream is nil")
	require.ErrorContains(t, buffer.Copy(b.On(nil), host), "nil stream")
	require.ErrorContains(t, buffer.Copy(b.On(foreign), host), "another device")
	require.Nil(t, host.On(s).Stream())

	require.ErrorContains(t, getError(buffer.Wrap[int32](s, host.Ptr(), 4, nil)), "not device memory")
	require.ErrorContains(t, getError(buffer.Wrap[int32](s, 0, 4, nil)), "not device memory")
	require.ErrorContains(t, getError(buffer.Wrap[int32](s, b.Ptr()+4, 4, nil)), "overrun their allocation")
	require.ErrorContains(t, getError(buffer.Wrap[int32](s, b.Ptr()+1, 1, nil)), "not aligned")

	other := must(s.Device().NewStream())
	require.NoError(t, s.Close())
	require.ErrorIs(t, buffer.Copy(b, host), device.ErrClosed)
	require.ErrorIs(t, getError(buffer.Alloc[int32](s, 1)), device.ErrClosed)
	require.NoError(t, buffer.Copy(b.On(other), host))
	require.NoError(t, b.Free())
}

func TestFreeAfterTheDeviceHasClosed(t *testing.T) {
	s := newStream(t)
	b := must(buffer.Alloc[int32](s, 4))
	require.NoError(t, s.Device().Close())
	require.NoError(t, b.Free())
}

func TestWrapKeepsItsOwnerUntilFreeAndFreesNothing(t *testing.T) {
	s := newStream(t)
	whole, owner := must(buffer.Alloc[int32](s, 4)), new([64]byte)
	alive := weak.Make(owner)
	part := must(buffer.Wrap[int32](s, whole.Ptr()+8, 2, owner))
	require.NoError(t, buffer.Copy(part, buffer.Of([]int32{5, 6})))
	runtime.GC()
	require.NotNil(t, alive.Value())
	require.NoError(t, part.Free())
	runtime.GC()
	require.Nil(t, alive.Value())
	require.Equal(t, []int32{5, 6}, read(t, whole)[2:])
	runtime.KeepAlive(part)
}

func TestViewsOutOfRangePanic(t *testing.T) {
	b := buffer.Of(make([]int32, 10))
	require.Len(t, b.Strided(3, 2, 4).Host(), 10, "a tile may end with its last row")
	for _, args := range [][2]int{{-1, 0}, {3, 2}, {0, 11}} {
		require.Contains(t, getPanicText(func() { b.Slice(args[0], args[1]) }), "out of range for length 10")
	}
	for _, args := range [][3]int{{3, 3, 4}, {1, 11, 11}, {2, 3, 2}, {-1, 1, 1}, {2, 1, math.MaxInt}, {math.MaxInt, 2, 2}} {
		require.Contains(t, getPanicText(func() { b.Strided(args[0], args[1], args[2]) }), "buffer: Strided(")
	}
	require.Contains(t, getPanicText(func() { b.Strided(2, 2, 3).Strided(1, 1, 1) }), "strided already")
}

func TestCopyChecksLengthsAndOverlap(t *testing.T) {
	forEachAllocator(t, func(t *testing.T, alloc func(int) (ints, error)) {
		b := must(alloc(6))
		defer b.Free()
		require.NoError(t, buffer.Copy(b, buffer.Of([]int32{1, 2, 3, 4, 5, 6})))
		require.ErrorContains(t, buffer.Copy(b, b.Slice(0, 2)), "dst has 6 elements and src has 2")
		require.ErrorContains(t, buffer.Copy(b.Slice(0, 4), b.Slice(1, 5)), "overlap")
		require.NoError(t, buffer.Copy(b, b))
		require.NoError(t, buffer.Copy(b.Strided(3, 1, 2), b.Slice(1, 6).Strided(3, 1, 2)), "columns only interleave")
		require.Equal(t, []int32{2, 2, 4, 4, 6, 6}, read(t, b))
	})
}

func TestCopyFollowsBothStreams(t *testing.T) {
	s := newStream(t)
	src, dst := must(buffer.Alloc[int32](s, 1)), must(buffer.Alloc[int32](must(s.Device().NewStream()), 1))
	for round, late := range []ints{src, dst} {
		sim.Control(s.Device()).Delay(late.Stream(), 10*time.Millisecond)
		require.NoError(t, sim.Launch(src.Stream(), func(k sim.Kernel) { sim.Slice[int32](k, src.Ptr(), 1)[0] = int32(round + 1) }))
		require.NoError(t, sim.Launch(dst.Stream(), func(k sim.Kernel) { sim.Slice[int32](k, dst.Ptr(), 1)[0] = -1 }))
		require.NoError(t, buffer.Copy(dst, src))
		require.Equal(t, []int32{int32(round + 1)}, read(t, dst))
	}
}

func TestCopyBetweenAnyViews(t *testing.T) {
	streams := []*device.Stream{newStream(t), newStream(t)}
	rapid.Check(t, func(t *rapid.T) {
		n := rapid.IntRange(0, 60).Draw(t, "n")
		// draw returns a buffer that counts up from first, a view of n of its elements, and their places.
		draw := func(first int32) (whole, view ints, places []int) {
			width, gap, skip := rapid.IntRange(1, 9).Draw(t, "width"), rapid.IntRange(0, 3).Draw(t, "gap"), rapid.IntRange(0, 9).Draw(t, "skip")
			rows := (skip + n + width - 1) / width
			content := make([]int32, 2+rows*(width+gap))
			for i := range content {
				content[i] = first + int32(i)
			}
			switch kind := rapid.IntRange(0, 3).Draw(t, "kind"); kind {
			case 2:
				whole = buffer.Of(make([]int32, len(content)))
			case 3:
				whole = must(buffer.AllocHost[int32](len(content)))
			default:
				whole = must(buffer.Alloc[int32](streams[kind], len(content)))
			}
			t.Cleanup(func() { require.NoError(t, whole.Free()) })
			require.NoError(t, buffer.Copy(whole, buffer.Of(content)))
			for i := skip; i < skip+n; i++ {
				places = append(places, 1+i/width*(width+gap)+i%width)
			}
			return whole, whole.Slice(1, whole.Len()).Strided(rows, width, width+gap).Slice(skip, skip+n), places
		}
		_, src, from := draw(1000)
		whole, dst, to := draw(0)
		expected := read(t, whole)
		for i := range n {
			expected[to[i]] = 1000 + int32(from[i])
		}
		require.NoError(t, buffer.Copy(dst, src))
		require.Equal(t, expected, read(t, whole))
	})
}
