package main

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/internal/bench"
)

// A virtual machine's cores share a cache for a while and then do not, which changes any program's time
// up to threefold. So the sweep measures their distance around every launch, and compares runs at similar distances.

// distanceFactor is the factor from which two distances differ.
const distanceFactor = 2

// measureCoreDistance returns the nanoseconds in which a cache line passes between the first two cores, or zero
// if there is one.
func measureCoreDistance() float64 {
	var allowed unix.CPUSet
	if unix.SchedGetaffinity(0, &allowed) != nil || min(allowed.Count(), runtime.GOMAXPROCS(0)) < 2 {
		return 0
	}
	const batches, hops = 9, 400
	var line struct {
		_    [128]byte
		turn atomic.Int64
		_    [128]byte
	}
	var times []time.Duration
	var threads sync.WaitGroup
	for core, thread := 0, int64(0); thread < 2; core++ {
		if !allowed.IsSet(core) {
			continue
		}
		var only unix.CPUSet
		only.Set(core)
		first := thread
		thread++
		threads.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			_ = unix.SchedSetaffinity(0, &only)
			defer func() { _ = unix.SchedSetaffinity(0, &allowed) }()
			began := time.Now()
			for turn := first; turn < batches*hops; turn += 2 {
				for line.turn.Load() != turn {
				}
				if line.turn.Store(turn + 1); turn%hops == hops-2 {
					times, began = append(times, time.Since(began)), time.Now()
				}
			}
		})
	}
	threads.Wait()
	slices.Sort(times)
	return float64(times[batches/2] / hops)
}

// isSimilarDistance reports whether the cores were about as far apart throughout two runs, or either was not measured.
func isSimilarDistance(a, b bench.Distance) bool {
	return a.Least == 0 || b.Least == 0 || max(a.Most, b.Most) < distanceFactor*min(a.Least, b.Least)
}

// dropCloserCoreRuns drops the runs of a cell that may have had the cores closer than another side ever surely
// had. A side that has no others keeps them.
func dropCloserCoreRuns(runs []bench.Result) []bench.Result {
	closest := map[bench.Key]float64{}
	for _, r := range runs {
		if known, ok := closest[r.Key()]; !ok || r.Distance.Most < known {
			closest[r.Key()] = r.Distance.Most
		}
	}
	common := map[bench.Key]float64{}
	for key, distance := range closest {
		common[toComparisonKey(key)] = max(common[toComparisonKey(key)], distance)
	}
	hadCloserCores := func(r bench.Result) bool { return distanceFactor*r.Distance.Least < common[toComparisonKey(r.Key())] }
	hasOthers := map[bench.Key]bool{}
	for _, r := range runs {
		hasOthers[r.Key()] = hasOthers[r.Key()] || !hadCloserCores(r)
	}
	return slices.DeleteFunc(slices.Clone(runs), func(r bench.Result) bool { return hadCloserCores(r) && hasOthers[r.Key()] })
}

// toComparisonKey returns what all sides' keys for a cell have in common.
func toComparisonKey(key bench.Key) bench.Key {
	return bench.Key{Ranks: key.Ranks, Cell: toPeerCell(key.Cell)}
}
