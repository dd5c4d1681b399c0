package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/gpucomm/gpucomm/internal/bench"
	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
)

const (
	// An oversubscribed peer's timeout is peerTimeoutFactor times gpucomm's time, plus peerTimeoutMargin.
	peerTimeoutFactor = 4
	peerTimeoutMargin = 5 * time.Second
	// maxLongCellRounds is the most rounds of a cell whose batches are single calls. Such cells take most of
	// a round's time, and vary the least.
	maxLongCellRounds = 2
	// minCellsPerLaunch take about as long as it takes to start MPI.
	minCellsPerLaunch = 50
)

var errPeerTimeout = errors.New("timed out after several times gpucomm's time for the same cells")

// sweep times all sides in turn, round after round, so that a change in the machine's load affects all.
type sweep struct {
	launcher
	selection bench.Selection
	ranks     []int
	rounds    int
	sides     []string
	log       io.Writer
	known     []bench.Result // peers' results that need not be timed again
	results   []bench.Result
	failures  []error
}

// job is a side's part in a sweep.
type job struct {
	side
	ranks int
	cells []bench.Cell
}

func (s *sweep) selectSides(ranks int) ([]side, error) {
	all := listSides()
	var names, isDefault []string
	for _, side := range all {
		if names = append(names, side.name); side.isDefault {
			isDefault = append(isDefault, side.name)
		}
	}
	chosen, err := bench.Words("sides", s.sides, names, map[string][]string{"usual": isDefault, "debian": {"openmpi4", "mpich4"}})
	if err != nil {
		return nil, err
	}
	for i := 0; i < len(chosen) && isOversubscribed(ranks); i++ {
		chosen[i] = strings.TrimSuffix(chosen[i], spinSuffix)
	}
	var sides []side
	for _, side := range all {
		if !slices.Contains(chosen, side.name) {
			continue
		}
		sides = append(sides, side)
		if side.isGpucomm() && s.baseline != "" {
			side.name += baselineSuffix
			sides = append(sides, side)
		}
	}
	return sides, nil
}

// plan returns the jobs of a round, gpucomm's first for each set of cells.
func (s *sweep) plan() (jobs []job, err error) {
	known, logged, distance := map[bench.Key]bool{}, map[string]bool{}, measureCoreDistance()
	for _, r := range s.known {
		known[r.Key()] = known[r.Key()] || isSimilarDistance(r.Distance, bench.Distance{Least: distance, Most: distance})
	}
	for _, ranks := range bench.Unique(s.ranks) {
		sides, err := s.selectSides(ranks)
		if err != nil {
			return nil, err
		}
		cells, err := s.selection.Cells(ranks)
		if err != nil {
			return nil, err
		}
		for _, partition := range partitionCells(cells) {
			for _, side := range sides {
				j := job{side, ranks, slices.DeleteFunc(side.selectCells(partition), func(k bench.Cell) bool {
					return known[bench.Key{Side: side.name, Ranks: ranks, Cell: k}]
				})}
				if len(j.cells) == 0 {
					continue
				}
				if reason := s.getSkipReason(j); reason == "" {
					jobs = append(jobs, j)
				} else if line := fmt.Sprintf("%s is left out for %d ranks: %s", j.name, ranks, reason); !logged[line] {
					logged[line] = true
					fmt.Fprintln(s.log, line)
				}
			}
		}
	}
	return jobs, nil
}

// partitionCells splits the cells into short launches, by size. The cores' distance seldom changes within one, or
// between the sides' launches of it. Small cells go first, so that a peer that has to be stopped has done the most.
func partitionCells(cells []bench.Cell) (all [][]bench.Cell) {
	slices.SortStableFunc(cells, func(a, b bench.Cell) int { return cmp.Compare(a.Bytes, b.Bytes) })
	for len(cells) > 0 {
		n := min(minCellsPerLaunch, len(cells))
		for n < len(cells) && cells[n].Bytes == cells[n-1].Bytes {
			n++
		}
		all, cells = append(all, cells[:n]), cells[n:]
	}
	return all
}

func (s *sweep) getSkipReason(j job) string {
	if j.mpi == "" {
		return ""
	}
	switch _, err := mpitest.Lookup(j.mpi); {
	case err != nil:
		return fmt.Sprintf("%v; ci/install puts it in $GPUCOMM_TEST_TOOLS", err)
	case j.device && !j.isGpucomm() && s.cuda == "":
		return "device memory needs --cuda"
	}
	return ""
}

// run records a side that fails in s.failures, keeps what it did, and goes on without it.
func (s *sweep) run(ctx context.Context) error {
	jobs, err := s.plan()
	if err != nil {
		return err
	}
	if s.buildDirectory, err = os.MkdirTemp("", "sweep"); err != nil {
		return err
	}
	defer os.RemoveAll(s.buildDirectory)
	progress := bench.NewProgress(s.log)
	defer progress.Clear()
	for _, j := range jobs {
		progress.Show(0, s.rounds*len(jobs), "building "+j.name)
		if err := s.build(ctx, j.side); err != nil {
			return err
		}
	}
	for round := range s.rounds {
		var gpucommTime time.Duration
		for i, j := range jobs {
			if len(j.cells) == 0 || ctx.Err() != nil {
				continue
			}
			progress.Show(round*len(jobs)+i, s.rounds*len(jobs), fmt.Sprintf("%s, %d cells on %d ranks", j.name, len(j.cells), j.ranks))
			began := time.Now()
			err := s.launch(ctx, j, gpucommTime)
			if j.isGpucomm() {
				gpucommTime = max(gpucommTime, time.Since(began))
			}
			if err == nil || ctx.Err() != nil {
				continue
			}
			for other := range jobs {
				if jobs[other].name == j.name && jobs[other].ranks == j.ranks {
					jobs[other].cells = nil
				}
			}
			if err = fmt.Errorf("%s on %d ranks: %w", j.name, j.ranks, err); errors.Is(err, errPeerTimeout) {
				progress.Clear()
				fmt.Fprintln(s.log, err)
			} else {
				s.failures = append(s.failures, err)
			}
		}
		if round+1 == maxLongCellRounds {
			s.dropLongCells(jobs)
		}
	}
	return context.Cause(ctx)
}

// launch sets a timeout for a peer on too few cores, where one that spins needs a time slice for every step.
func (s *sweep) launch(ctx context.Context, j job, gpucommTime time.Duration) error {
	if !j.isGpucomm() && isOversubscribed(j.ranks) {
		var cancel func()
		ctx, cancel = context.WithTimeoutCause(ctx, peerTimeoutFactor*max(gpucommTime, time.Duration(len(j.cells))*s.time)+peerTimeoutMargin, errPeerTimeout)
		defer cancel()
	}
	before := measureCoreDistance()
	results, err := s.launcher.run(ctx, j.side, j.ranks, j.cells)
	after := measureCoreDistance()
	for i := range results {
		results[i].Distance = bench.Distance{Least: min(before, after), Most: max(before, after)}
	}
	s.results = append(s.results, results...)
	return err
}

// dropLongCells takes the cells that are long for every side from all jobs alike, so that every
// side's best is of the same number of runs.
func (s *sweep) dropLongCells(jobs []job) {
	isShort := map[bench.Key]bool{}
	for _, r := range slices.Concat(s.known, s.results) {
		if r.Microseconds < float64(s.time.Microseconds())/6 {
			isShort[toComparisonKey(r.Key())] = true
		}
	}
	for i, j := range jobs {
		jobs[i].cells = slices.DeleteFunc(j.cells, func(k bench.Cell) bool { return !isShort[toComparisonKey(bench.Key{Ranks: j.ranks, Cell: k})] })
	}
}
