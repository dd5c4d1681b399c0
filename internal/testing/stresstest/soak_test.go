package stresstest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/internal/heap"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/reduceops"
)

// holdings is what a process holds. Mappings counts those of shared memory. Of the node's shared
// memory, TouchedKiB are the pages of this rank's heap, and ControlKiB those of rings and rooms.
type holdings struct {
	PrivateKiB, SharedKiB, GoHeapKiB, Descriptors, Mappings, Goroutines int
	HeapKiB, TouchedKiB, ControlKiB                                     int
	PinnedKiB, DeviceKiB, Imports, Streams, Events                      int
}

func measure(t *testing.T) (h holdings) {
	debug.FreeOSMemory()
	own, heapErr := heap.File()
	descriptors, listErr := filepath.Glob("/proc/self/fd/*")
	maps, mapsErr := os.ReadFile("/proc/self/maps")
	status, statusErr := os.ReadFile("/proc/self/status")
	require.NoError(t, errors.Join(listErr, mapsErr, statusErr, heapErr))
	for name, into := range map[string]*int{"RssAnon:": &h.PrivateKiB, "RssShmem:": &h.SharedKiB} {
		_, rest, _ := strings.Cut(string(status), name)
		_, err := fmt.Sscan(rest, into)
		require.NoError(t, err)
	}
	for _, path := range descriptors {
		var file unix.Stat_t
		if name, _ := os.Readlink(path); unix.Stat(path, &file) == nil && strings.Contains(name, "gpucomm-node") {
			h.ControlKiB = int(file.Blocks / 2)
		} else if filepath.Base(path) == strconv.Itoa(own) {
			h.TouchedKiB = int(file.Blocks / 2)
		}
	}
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	h.GoHeapKiB, h.HeapKiB = int(memory.HeapAlloc>>10), heap.InUse()>>10
	h.Descriptors, h.Mappings, h.Goroutines = len(descriptors), strings.Count(string(maps), "memfd:"), runtime.NumGoroutine()
	return h
}

// TestSoak compares what a rank holds at rest a quarter of the way through with what it holds at the end.
func TestSoak(t *testing.T) {
	job := ranktest.Start(t, 3, func(ctx context.Context, _ int) {
		runtime.MemProfileRate = 0 // the profiler keeps a record of every stack that it samples
		seed, milliseconds := ordered()
		wanted := 4
		if testenv.IsLong() {
			wanted = 20
		}
		p, start, length := newProgram(join(ctx, t), seed), time.Now(), time.Duration(milliseconds)*time.Millisecond
		dev, err := p.world.Device()
		require.NoError(t, err)
		s, err := dev.NewStream()
		require.NoError(t, err)
		var samples []holdings
		rounds := 0
		for ; len(samples) < wanted; rounds++ {
			for range 10 {
				require.NoError(t, p.step(ctx))
			}
			p.cancelOnce(ctx, t, s)
			elapsed, err := comm.Combine(ctx, p.world, time.Since(start), reduceops.Max)
			require.NoError(t, err)
			if elapsed < length*time.Duration(len(samples)+1)/time.Duration(wanted) {
				continue
			}
			time.Sleep(80 * time.Millisecond) // for what is released late
			h, gpu := measure(t), sim.Control(dev).Counters()
			h.PinnedKiB, h.DeviceKiB, h.Imports, h.Streams, h.Events = gpu.PinnedBytes>>10, gpu.DeviceBytes>>10, gpu.Imports, gpu.Streams, gpu.Events
			// Shared pages become resident as the pools are first touched, which these two bound.
			assert.LessOrEqual(t, h.TouchedKiB, h.HeapKiB+4096, "freed pages stay")
			assert.LessOrEqual(t, h.ControlKiB, 16<<10, "closed rooms stay")
			samples = append(samples, h)
			ranktest.Say(fmt.Sprintf("after %v, %d rounds, %d operations: %+v", elapsed.Round(time.Second), rounds, p.operations, h))
			require.NoError(t, p.world.Do(ctx, comm.Barrier()))
		}
		if first, last := samples[wanted/4-1], samples[wanted-1]; testenv.IsLong() {
			// Pages that Go's collector has yet to return add megabytes to some samples.
			least := func(some []holdings) int {
				return slices.MinFunc(some, func(a, b holdings) int { return a.PrivateKiB - b.PrivateKiB }).PrivateKiB
			}
			assert.LessOrEqual(t, least(samples[wanted*3/4:]), least(samples[wanted/4-1:wanted/2])*5/4)
			assert.LessOrEqual(t, last.GoHeapKiB, first.GoHeapKiB*5/4)
			assert.LessOrEqual(t, last.Descriptors, first.Descriptors+2)
			assert.LessOrEqual(t, last.Mappings, first.Mappings+4)
			assert.LessOrEqual(t, last.Goroutines, first.Goroutines+4)
			assert.LessOrEqual(t, last.HeapKiB+last.PinnedKiB+last.DeviceKiB, (first.HeapKiB+first.PinnedKiB+first.DeviceKiB)*3/2)
		}
		require.NoError(t, errors.Join(p.world.Close(), s.Close()))
		require.EventuallyWithT(t, func(t *assert.CollectT) {
			gpu := sim.Control(dev).Counters()
			assert.Zero(t, heap.InUse()+gpu.PinnedBytes+gpu.DeviceBytes+gpu.Imports+gpu.Streams+gpu.Events, "%d bytes of heap and %+v", heap.InUse(), gpu)
		}, 20*time.Second, time.Millisecond, "Close gives everything back")
	}, orders(*seedFlag, extent(400, 20*60*1000))...)
	job.Passes()
	for rank := range 3 {
		t.Logf("rank %d:\n%s", rank, job.Output(rank))
	}
}
