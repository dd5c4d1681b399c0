package main

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"

	"github.com/gpucomm/gpucomm/internal/bench"
	"github.com/gpucomm/gpucomm/internal/conformance"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

// target is a limit on a figure of some cells.
type target struct {
	name   string
	cells  []filter
	figure func(*comparison, row) float64 // zero, infinite or NaN where it lacks another result
	rule   rule
	limit  float64
}

// rule says what has to reach the limit.
type rule int

const (
	meanAtLeast rule = iota // the geometric mean over the sizes of each series
	eachAtLeast
	eachAtMost
)

type filter func(row) bool

func operation(names ...string) filter {
	return func(r row) bool { return slices.Contains(names, r.Operation) }
}
func sizes(least, most int) filter {
	return func(r row) bool { return least <= r.Bytes && r.Bytes <= most }
}
func from(least int) filter { return sizes(least, math.MaxInt) }
func ranks(n int) filter    { return func(r row) bool { return r.Ranks == n } }

// variant selects cells by [bench.Cell.Variant], which is a memory and a mode for plain ones.
func variant(names ...string) filter {
	return func(r row) bool { return slices.Contains(names, r.Variant()) }
}

func overMPI(r row) bool    { return strings.Contains(r.Side, transportSeparator) }
func overSHM(r row) bool    { return !overMPI(r) && !r.IsFloor() }
func onHost(r row) bool     { return !r.OnDevice() }
func plainDo(r row) bool    { return r.Verb == "do" && r.Lane == 0 && !r.Prepared }
func direct(r row) bool     { return r.Route.Direct }
func staged(r row) bool     { return r.Route.Staged }
func moves(r row) bool      { return r.Moves() }
func collective(r row) bool { return r.Collective() }
func pull(r row) bool       { return r.Sparse() && r.Operation != "Push" && r.Type == "float64" }
func reduction(r row) bool  { return r.Collective() && r.Reduces() }

func lead(_ *comparison, r row) float64      { return r.lead() }
func overPeer(_ *comparison, r row) float64  { return 1 / r.lead() }
func overFloor(_ *comparison, r row) float64 { return r.Microseconds / r.Floor }

func overBaseline(_ *comparison, r row) float64 { return r.Microseconds / r.baseline.Microseconds }

func extraTime(_ *comparison, r row) float64 {
	if r.peer.Side == "" {
		return 0
	}
	return r.Microseconds - r.peer.Microseconds
}

// timeOver returns the figure that divides a row's time by that of a changed cell.
func timeOver(change func(*bench.Cell)) func(*comparison, row) float64 {
	return func(c *comparison, r row) float64 { return r.Microseconds / c.findRow(r, change).Microseconds }
}

// shareOfStages divides a staged cell's rate by the lower of its download's and the host path's.
func shareOfStages(c *comparison, r row) float64 {
	r.Side = bench.Side
	host := c.findRow(r, func(k *bench.Cell) { k.Memory = "host" })
	if host.Microseconds == 0 || r.Floor == 0 {
		return 0
	}
	return max(host.Microseconds, r.Floor) / r.Microseconds
}

// growth divides the growth of a cell's time since a tenth of its size by that of its floor.
func growth(c *comparison, r row) float64 {
	if r.Bytes%10 != 0 {
		return 0
	}
	return overFloor(c, r) / overFloor(c, c.findRow(r, func(k *bench.Cell) { k.Bytes /= 10 }))
}

var (
	allReduce = operation("AllReduce")

	targets = []target{
		{"AllReduce, AllocHost, reused, 16 KiB to 64 MiB: lead", []filter{overSHM, allReduce, ranks(2), variant("host reused"), sizes(16*kib, 64*mib)}, lead, meanAtLeast, 3},
		{"AllReduce, Go slices, reused, to 64 MiB: lead", []filter{overSHM, allReduce, ranks(2), variant("slice reused"), sizes(8, 64*mib)}, lead, meanAtLeast, 1.4},
		{"AllReduce, Go slices, reused, every size: lead", []filter{overSHM, allReduce, ranks(2), variant("slice reused"), sizes(8, 64*mib)}, lead, eachAtLeast, 0.9},
		{"AllReduce, 8 ranks, 8 B: lead", []filter{overSHM, allReduce, ranks(8), variant("slice reused", "host reused"), sizes(8, 8)}, lead, eachAtLeast, 2},
		{"AllReduce, Start and Wait, 8 B: lead", []filter{overSHM, allReduce, variant("slice reused start", "host reused start"), sizes(8, 8)}, lead, eachAtLeast, 1},
		{"Reductions, AllocHost, reused, from 16 KiB: lead", []filter{overSHM, reduction, variant("host reused"), from(16 * kib)}, lead, meanAtLeast, 3},
		{"Reductions, AllocHost, fresh, from 16 KiB: lead", []filter{overSHM, reduction, variant("host fresh"), from(16 * kib)}, lead, meanAtLeast, 1.7},
		{"Moves, AllocHost, fresh: lead", []filter{overSHM, moves, variant("host fresh")}, lead, meanAtLeast, 1.5},
		{"Moves and reductions, Go slices, fresh: lead", []filter{overSHM, func(r row) bool { return moves(r) || reduction(r) }, variant("slice fresh")}, lead, meanAtLeast, 1.2},
		{"Pull of float64, 100 to 10⁶ elements: lead", []filter{overSHM, pull, sizes(800, 8e6)}, lead, meanAtLeast, 1.5},
		{"AllReduce, Broadcast, SendRecv, CombineValue, 8 B: lead", []filter{overSHM, operation("AllReduce", "Broadcast", "SendRecv", bench.CombineValue), onHost, plainDo, sizes(8, 8)}, lead, eachAtLeast, 1},
		{"Prepared, host memory, fresh: lead", []filter{overSHM, onHost, func(r row) bool { return r.Prepared && r.Mode == bench.Fresh }}, lead, eachAtLeast, 1},
		{"Prepared, AllocHost, fresh: lead", []filter{overSHM, variant("host fresh prepared")}, lead, meanAtLeast, 2},
		{"Any cell: time over the baseline's", nil, overBaseline, eachAtMost, 1.1},
		{"Any lane: time over lane 0's", []filter{func(r row) bool { return r.Lane != 0 }}, timeOver(func(k *bench.Cell) { k.Lane = 0 }), eachAtMost, 1.2},
		{"Any host cell: lead", []filter{overSHM, onHost}, lead, eachAtLeast, 0.9},
		{"Ten times the size: growth over the floor's", []filter{overSHM}, growth, eachAtMost, 1.2},
		{"One element more: time over the size before", []filter{func(r row) bool { return !r.IsFloor() }},
			timeOver(func(k *bench.Cell) { k.Bytes -= conformance.ElementSize(k.Type) }), eachAtMost, 1.3},
		{"Strided 2 MiB tile: time over contiguous", []filter{overSHM, sizes(2*mib, 2*mib), func(r row) bool { return r.Strided }},
			timeOver(func(k *bench.Cell) { k.Strided = false }), eachAtMost, 1.3},
		{"CPU kernels, 1 MiB: time over float32 Sum", []filter{operation(bench.Combine), sizes(mib, mib), tunedKernel},
			timeOver(func(k *bench.Cell) { k.Type, k.Operator = "float32", "Sum" }), eachAtMost, 2},

		{"Over MPI, AllocHost, from 256 KiB: time over C's", []filter{overMPI, operation("AllReduce", bench.PingPong), variant("host reused", "host fresh"), from(256 * kib)}, overPeer, eachAtMost, 1.2},
		{"Over MPI, 8 B: µs more than C", []filter{overMPI, operation("AllReduce", bench.PingPong), variant("host reused", "host fresh"), sizes(8, 8)}, extraTime, eachAtMost, 2},
		{"Over MPI, staged AllReduce, from 16 MiB: lead", []filter{overMPI, allReduce, staged, from(16 * mib)}, lead, eachAtLeast, 4},

		{"Device AllReduce, direct, reused: lead", []filter{overSHM, allReduce, direct, ranks(2), variant("device reused")}, lead, eachAtLeast, 10},
		{"Device AllReduce, direct, 256 MiB: time over a copy's", []filter{overSHM, allReduce, direct, ranks(2), variant("device reused"), sizes(256*mib, 256*mib)}, overFloor, eachAtMost, 2.5},
		{"Device AllReduce, staged, reused: lead", []filter{overSHM, allReduce, staged, ranks(2), variant("device reused")}, lead, meanAtLeast, 2},
		{"Device AllReduce, staged, from 16 MiB: lead", []filter{overSHM, allReduce, staged, ranks(2), variant("device reused"), from(16 * mib)}, lead, eachAtLeast, 10},
		{"Staged, from 16 MiB: rate over the slower of host and PCIe", []filter{overSHM, staged, from(16 * mib)}, shareOfStages, eachAtLeast, 0.7},
		{"Device collectives, direct: lead", []filter{overSHM, collective, direct}, lead, meanAtLeast, 2},
		{"Device collectives, direct, every size: lead", []filter{overSHM, collective, direct}, lead, eachAtLeast, 0.9},
	}
)

// tunedKernel is Sum on the other types, and Min and Max but on 8- and 16-bit integers.
func tunedKernel(r row) bool {
	if r.Operator == "Sum" {
		return r.Type != "float32"
	}
	return (r.Operator == "Min" || r.Operator == "Max") && (strings.Contains(r.Type, "float") || conformance.ElementSize(r.Type) >= 4)
}

// score is a figure and what it belongs to.
type score struct {
	figure float64
	of     string
}

// computeScores returns the figures that the limit applies to, worst first.
func (t target) computeScores(c *comparison) (scores []score) {
	var names []string
	figures, uncertain := map[string][]float64{}, map[string]string{}
	for _, r := range c.rows {
		figure := t.figure(c, r)
		if figure == 0 || math.IsNaN(figure) || math.IsInf(figure, 0) || slices.ContainsFunc(t.cells, func(f filter) bool { return !f(r) }) {
			continue
		}
		name := r.String()
		if t.rule == meanAtLeast {
			name = r.series()
		}
		if !isSimilarDistance(r.Distance, r.peer.Distance) || !isSimilarDistance(r.Distance, r.baseline.Distance) {
			uncertain[name] = " ?"
		}
		names, figures[name] = append(names, name), append(figures[name], figure)
	}
	for _, name := range bench.Unique(names) {
		s := score{figures[name][0], name + uncertain[name]}
		if t.rule == meanAtLeast {
			s.figure = geometricMean(figures[name])
		}
		scores = append(scores, s)
	}
	slices.SortStableFunc(scores, func(a, b score) int { return cmp.Compare(t.getMargin(a), t.getMargin(b)) })
	return scores
}

// getMargin is negative for a miss.
func (t target) getMargin(s score) float64 {
	if t.rule == eachAtMost {
		return t.limit - s.figure
	}
	return s.figure - t.limit
}

// maxListedMisses is how many of a target's misses are listed.
const maxListedMisses = 12

func (c *comparison) printTargets(w io.Writer) {
	fmt.Fprintln(w, "\nTargets, on the cells that were run.\n\ntarget\tlimit\tverdict\tmean\tworst\tat")
	for _, t := range targets {
		fmt.Fprintf(w, "%s\t%s %v\t", t.name, [...]string{"mean ≥", "each ≥", "each ≤"}[t.rule], t.limit)
		scores := t.computeScores(c)
		if scores == nil {
			fmt.Fprintln(w, "not run\t-\t-\t-")
			continue
		}
		var figures []float64
		misses, verdict := 0, "met"
		for _, s := range scores {
			if figures = append(figures, s.figure); t.getMargin(s) < 0 {
				misses++
				verdict = fmt.Sprintf("MISSED %d/%d", misses, len(scores))
			}
		}
		fmt.Fprintf(w, "%s\t%s\t%.2f\t%s\n", verdict, formatRatio(geometricMean(figures)), scores[0].figure, scores[0].of)
		for i := 1; i < min(misses, maxListedMisses); i++ {
			fmt.Fprintf(w, "\t\t\t\t%.2f\t%s\n", scores[i].figure, scores[i].of)
		}
	}
}
