package sim_test

import (
	"maps"
	"math"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/device/sim"
)

// asHost makes the mistake of taking a device address for a host pointer.
func asHost(ptr uintptr) unsafe.Pointer { return *(*unsafe.Pointer)(unsafe.Pointer(&ptr)) }

func TestHostAccessToDeviceAddressesFaults(t *testing.T) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	r := newRig(t, sim.Config{})
	owned := r.alloc(64)
	for _, ptr := range []uintptr{owned, r.alloc(20 << 20), r.mapped(r.export(owned)), r.register(r.pages(1))} {
		assert.Panics(t, func() { *(*byte)(asHost(ptr)) = 1 })
		assert.Panics(t, func() { t.Log(*(*byte)(asHost(ptr))) })
	}
}

func TestFreshMemoryHoldsSeededGarbage(t *testing.T) {
	fresh := func(seed uint64) []byte {
		r := newRig(t, sim.Config{Seed: seed})
		r.must(r.d.Free(r.holding(all(0, 200_000))))
		return r.read(r.alloc(200_000), 200_000)
	}
	assert.GreaterOrEqual(t, slices.Min(fresh(1)), byte(0x60))
	assert.True(t, slices.Equal(fresh(1), fresh(1)))
	assert.False(t, slices.Equal(fresh(1), fresh(2)))
}

func TestFreeReusesTheAddressWithANewID(t *testing.T) {
	r := newRig(t, sim.Config{})
	ptr := r.alloc(4 << 20)
	before, err := r.d.Lookup(ptr)
	r.must(err)
	assert.Error(t, r.d.Free(ptr+512))
	r.must(r.d.Free(ptr))
	assert.Error(t, r.d.Free(ptr))
	assert.Error(t, errorOf(r.d.Lookup(ptr)))
	assert.Error(t, r.s.Copy(ptr, ptr+8, driver.Bytes(1)))

	require.Equal(t, ptr, r.alloc(4<<20))
	after, err := r.d.Lookup(ptr)
	r.must(err)
	assert.NotEqual(t, before.ID, after.ID)
}

func TestContextsShareTheirGPUsCapacity(t *testing.T) {
	m := sim.New(sim.Config{MemoryBytes: 1000})
	a, b, elsewhere := openRig(t, m, 0), openRig(t, m, 0), openRig(t, m, 1)
	a.alloc(600)
	elsewhere.alloc(1000)
	assert.Equal(t, 600, b.used())
	assert.ErrorIs(t, errorOf(b.d.Alloc(401)), driver.ErrOutOfMemory)
	assert.ErrorIs(t, errorOf(b.d.Alloc(math.MaxInt)), driver.ErrOutOfMemory)
	assert.Error(t, errorOf(b.d.Alloc(0)))
	b.alloc(400)
	a.must(a.device.Close())
	assert.Equal(t, 400, b.used())
	assert.ErrorIs(t, errorOf(a.d.Alloc(1)), device.ErrClosed)
}

func TestRegisterRefusals(t *testing.T) {
	r := newRig(t, sim.Config{})
	host, heap := r.pages(4), make([]byte, 64*page)
	r.register(host[page : 3*page])
	unmapped, err := unix.Mmap(-1, 0, page, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	r.must(err)
	onDevice := r.alloc(32 << 20)
	aligned := heap[(page-int(uintptr(pointer(heap)))%page)%page:]

	assert.ErrorContains(t, errorOf(r.d.Register(pointer(host), 100)), "not whole pages")
	assert.ErrorContains(t, errorOf(r.d.Register(pointer(host[8:]), page)), "not whole pages")
	assert.ErrorContains(t, errorOf(r.d.Register(pointer(host), 2*page)), "already registered")
	assert.ErrorContains(t, errorOf(r.d.Register(pointer(host[2*page:]), 2*page)), "already registered")
	assert.ErrorContains(t, errorOf(r.d.Register(pointer(aligned), page)), "Go heap")
	assert.ErrorContains(t, errorOf(r.d.Register(asHost(onDevice), page)), "device address")
	r.must(unix.Munmap(unmapped))
	assert.ErrorContains(t, errorOf(r.d.Register(pointer(unmapped), page)), "not all mapped")
	assert.Error(t, r.d.Unregister(pointer(host[2*page:])))
	r.register(host[:page])
	r.register(host[3*page:])
	assert.Equal(t, 4*page, r.Counters().PinnedBytes)
}

// slabs returns how many of the simulation's files are open, and the memory that they take.
func slabs(t testing.TB) (files, bytes int) {
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	for _, entry := range entries {
		path := "/proc/self/fd/" + entry.Name()
		if target, _ := os.Readlink(path); strings.Contains(target, "gpucomm-sim") {
			var stat unix.Stat_t
			require.NoError(t, unix.Stat(path, &stat))
			files, bytes = files+1, bytes+int(stat.Blocks)*512
		}
	}
	return files, bytes
}

func TestSmallAllocationsShareFilesAndLeaveNothing(t *testing.T) {
	r := newRig(t, sim.Config{})
	var pointers []uintptr
	for i := range 10_000 {
		pointers = append(pointers, r.alloc(1+i%1000))
		r.export(pointers[i])
	}
	files, _ := slabs(t)
	assert.LessOrEqual(t, files, 1+10_000*page/(32<<20))

	for _, ptr := range pointers {
		r.must(r.d.Free(ptr))
	}
	files, bytes := slabs(t)
	assert.Equal(t, 1, files)
	assert.Zero(t, bytes)

	r.mapped(r.export(r.alloc(17 << 20)))
	r.must(r.device.Close())
	files, _ = slabs(t)
	assert.Zero(t, files)
}

// TestMemoryModel runs random programs against a model in which each block holds one byte value.
func TestMemoryModel(t *testing.T) {
	type block struct {
		bytes, users int
		value        byte
		handle       *driver.Handle
	}
	rapid.Check(t, func(rt *rapid.T) {
		r := newRig(t, sim.Config{MaxDelay: sim.NoDelay})
		defer r.device.Close()
		var blocks []*block
		live, owned := map[uintptr]*block{}, map[uintptr]bool{}
		pick := func(rt *rapid.T) uintptr {
			if len(live) == 0 {
				rt.Skip()
			}
			return rapid.SampledFrom(slices.Sorted(maps.Keys(live))).Draw(rt, "ptr")
		}
		rt.Repeat(map[string]func(*rapid.T){
			"alloc": func(rt *rapid.T) {
				b := &block{bytes: rapid.IntRange(1, 9000).Draw(rt, "bytes"), users: 1, value: byte(len(blocks))}
				ptr := r.holding(all(b.value, b.bytes))
				require.Nil(rt, live[ptr])
				b.handle = r.export(ptr)
				blocks, live[ptr], owned[ptr] = append(blocks, b), b, true
			},
			"import": func(rt *rapid.T) {
				b := live[pick(rt)]
				ptr, err := r.d.Import(b.handle)
				require.NoError(rt, err)
				b.users++
				live[ptr], owned[ptr] = b, false
			},
			"release": func(rt *rapid.T) {
				ptr := pick(rt)
				switch {
				case !owned[ptr]:
					require.Error(rt, r.d.Free(ptr))
					require.NoError(rt, r.d.Unimport(ptr))
				case live[ptr].users > 1:
					rt.Skip()
				default:
					require.NoError(rt, r.d.Free(ptr))
				}
				live[ptr].users--
				delete(live, ptr)
			},
			"": func(rt *rapid.T) {
				used := 0
				for _, b := range blocks {
					used += min(b.users, 1) * b.bytes
				}
				require.Equal(rt, used, r.used())
				for ptr, b := range live {
					require.Equal(rt, all(b.value, b.bytes), r.read(ptr, b.bytes))
				}
			},
		})
	})
}
