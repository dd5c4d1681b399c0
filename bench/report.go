package main

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/gpucomm/gpucomm/internal/bench"
)

// row is one of gpucomm's results, with those of the fastest peer and of the baseline, which are zero if
// there is none.
type row struct {
	bench.Result
	peer, baseline bench.Result
}

// lead is how many times as fast as the peer gpucomm is.
func (r row) lead() float64 { return r.peer.Microseconds / r.Microseconds }

// showsSizes marks a lead that may come from the machine.
func (r row) formatLead() string {
	if isSimilarDistance(r.Distance, r.peer.Distance) {
		return formatRatio(r.lead())
	}
	return formatRatio(r.lead()) + "?"
}

func (r row) describePeer() string {
	if r.peer.Prepared {
		return r.peer.Side + " persistent"
	}
	return cmp.Or(r.peer.Side, "-")
}

func (r row) String() string { return r.describe(r.Cell.String()) }

// series describes the row without its size.
func (r row) series() string { return r.describe(r.Operation + " " + r.Variant()) }

func (r row) describe(cell string) string {
	text := fmt.Sprintf("%s, n=%d", cell, r.Ranks)
	if r.Side != bench.Side {
		text += ", " + r.Side
	}
	return text
}

// comparison is the best runs of all sides. It leaves out the simulation, whose times mean nothing.
type comparison struct {
	rows  []row
	index map[bench.Key]row
}

func compare(runs []bench.Result) *comparison {
	best := slices.DeleteFunc(bench.Best(dropCloserCoreRuns(runs)), func(r bench.Result) bool { return r.Simulated })
	peers := map[bench.Key][]bench.Result{}
	byKey := map[bench.Key]bench.Result{}
	for _, r := range best {
		byKey[r.Key()] = r
		if key := (bench.Key{Ranks: r.Ranks, Cell: r.Cell}); !r.Ours() {
			peers[key] = append(peers[key], r)
		}
	}
	c := &comparison{index: map[bench.Key]row{}}
	for _, r := range best {
		if !r.Ours() || isBaseline(r.Side) {
			continue
		}
		one := row{Result: r, baseline: byKey[bench.Key{Side: r.Side + baselineSuffix, Ranks: r.Ranks, Cell: r.Cell}]}
		_, transportName, usesMPI := strings.Cut(r.Side, transportSeparator)
		for _, k := range listPeerCells(r.Cell) {
			for _, p := range peers[bench.Key{Ranks: r.Ranks, Cell: k}] {
				if (!usesMPI || p.Side == transportName) && (one.peer.Side == "" || p.Microseconds < one.peer.Microseconds) {
					one.peer = p
				}
			}
		}
		c.rows, c.index[r.Key()] = append(c.rows, one), one
	}
	return c
}

// findRow returns the row whose cell differs from r's by change, or a zero one.
func (c *comparison) findRow(r row, change func(*bench.Cell)) row {
	key := r.Key()
	change(&key.Cell)
	return c.index[key]
}

// report prints the worst cells, every series by size, and the targets.
func (c *comparison) report(to io.Writer, worst int) error {
	w := tabwriter.NewWriter(to, 0, 0, 2, ' ', 0)
	c.printCells(w, worst)
	c.printSeries(w)
	c.printTargets(w)
	return w.Flush()
}

func (c *comparison) printCells(w io.Writer, worst int) {
	rows := slices.Clone(c.rows)
	rank := func(r row) float64 { return cmp.Or(r.lead(), math.Inf(1)) }
	slices.SortStableFunc(rows, func(a, b row) int { return cmp.Compare(rank(a), rank(b)) })
	if worst > 0 {
		rows = rows[:min(worst, len(rows))]
	}
	fmt.Fprintf(w, "%d of %d cells, worst first. The lead is the fastest peer's time over gpucomm's.\n", len(rows), len(c.rows))
	c.printDistance(w)
	fmt.Fprintln(w, "\nlead\tµs\tpeer's\tbaseline's\tfloor\tpeer\tcell")
	for _, r := range rows {
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\t%s\t%v\n", r.formatLead(), bench.Figure(r.Microseconds), bench.Figure(r.peer.Microseconds),
			bench.Figure(r.baseline.Microseconds), bench.Figure(r.Floor), r.describePeer(), r)
	}
}

func (c *comparison) printDistance(w io.Writer) {
	var distances []float64
	uncertain := 0
	for _, r := range c.rows {
		if r.Distance.Least > 0 {
			distances = append(distances, r.Distance.Least, r.Distance.Most)
		}
		if !isSimilarDistance(r.Distance, r.peer.Distance) {
			uncertain++
		}
	}
	if distances != nil {
		fmt.Fprintf(w, "A cache line took %.0f to %.0f ns between two cores.\n", slices.Min(distances), slices.Max(distances))
	}
	if uncertain > 0 {
		fmt.Fprintf(w, "That time changed between or during the runs of the %d cells marked ?. More rounds settle them.\n", uncertain)
	}
}

// maxColumns is the most sizes that fit side by side.
const maxColumns = 14

func (c *comparison) printSeries(w io.Writer) {
	var sizes []int
	var series []row
	for _, r := range c.rows {
		if r.lead() > 0 && r.Bytes > 0 {
			sizes = append(sizes, r.Bytes)
			r.Bytes = 0
			series = append(series, row{Result: bench.Result{Side: r.Side, Ranks: r.Ranks, Cell: r.Cell}})
		}
	}
	sizes, series = slices.Sorted(slices.Values(bench.Unique(sizes))), bench.Unique(series)
	if len(sizes) < 2 {
		return
	}
	slices.SortStableFunc(series, func(a, b row) int {
		return cmp.Or(cmp.Compare(a.Ranks, b.Ranks), cmp.Compare(a.Side, b.Side), cmp.Compare(a.Variant(), b.Variant()))
	})
	showsSizes := len(sizes) <= maxColumns
	fmt.Fprint(w, "\nThe lead by size, and its geometric mean.\n\nseries")
	for i := 0; showsSizes && i < len(sizes); i++ {
		fmt.Fprintf(w, "\t%d", sizes[i])
	}
	fmt.Fprintln(w, "\tmean")
	for _, s := range series {
		fmt.Fprint(w, s.series())
		var leads []float64
		for _, size := range sizes {
			r := c.findRow(s, func(k *bench.Cell) { k.Bytes = size })
			if r.lead() > 0 {
				leads = append(leads, r.lead())
			}
			if showsSizes {
				fmt.Fprint(w, "\t", r.formatLead())
			}
		}
		fmt.Fprintf(w, "\t%s\n", formatRatio(geometricMean(leads)))
	}
}

func formatRatio(x float64) string {
	if !(x > 0) {
		return "-"
	}
	return fmt.Sprintf("%.2f", x)
}

func geometricMean(xs []float64) float64 {
	sum := 0.0
	for _, x := range xs {
		sum += math.Log(x)
	}
	return math.Exp(sum / float64(len(xs)))
}
