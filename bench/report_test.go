package main

import (
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gpucomm/gpucomm/internal/bench"
)

// result makes up a run of float32 AllReduce on two ranks and reused buffers.
func result(side, memory string, bytes int, microseconds float64, changes ...func(*bench.Result)) bench.Result {
	r := bench.Result{Side: side, Ranks: 2, Microseconds: microseconds, Cell: bench.Cell{
		Operation: "AllReduce", Bytes: bytes, Mode: bench.Reused, Verb: "do", Memory: memory, Type: "float32", Operator: "Sum",
	}}
	for _, change := range changes {
		change(&r)
	}
	return r
}

func withDistance(least, most float64) func(*bench.Result) {
	return func(r *bench.Result) { r.Distance = bench.Distance{Least: least, Most: most} }
}

func floor(microseconds float64) func(*bench.Result) {
	return func(r *bench.Result) { r.Floor = microseconds }
}

// formatReport returns the report with single spaces between columns.
func formatReport(t require.TestingT, runs ...bench.Result) string {
	var text, squeezed strings.Builder
	require.NoError(t, compare(runs).report(&text, 0))
	for line := range strings.Lines(text.String()) {
		squeezed.WriteString(strings.Join(strings.Fields(line), " ") + "\n")
	}
	return squeezed.String()
}

func Example_report() {
	compare([]bench.Result{
		result("gpucomm", "host", 8, 0.4), result("gpucomm", "host", 8, 0.2), result("gpucomm", "host", 4000, 2),
		result("one", "slice", 8, 0.5), result("one", "slice", 4000, 1),
		result("another", "slice", 8, 0.3), result("another", "slice", 4000, 3),
	}).printCells(tabs{os.Stdout}, 0)
	// Output:
	// 2 of 2 cells, worst first. The lead is the fastest peer's time over gpucomm's.
	//
	// lead | µs | peer's | baseline's | floor | peer | cell
	// 0.50 | 2.00 | 1.00 | - | - | one | AllReduce 4000 B host reused, n=2
	// 1.50 | 0.200 | 0.300 | - | - | another | AllReduce 8 B host reused, n=2
}

type tabs struct{ *os.File }

func (t tabs) Write(p []byte) (int, error) {
	return t.WriteString(strings.ReplaceAll(string(p), "\t", " | "))
}

func TestTargetsTakeTheirOwnCells(t *testing.T) {
	text := formatReport(t,
		result("gpucomm", "host", 8, 2), result("gpucomm", "host", 16*kib, 4), result("gpucomm", "host", mib, 10), result("gpucomm", "slice", mib, 64),
		result("mpi", "slice", 8, 1), result("mpi", "slice", 16*kib, 8), result("mpi", "slice", mib, 80))
	require.Contains(t, text, "AllocHost, reused, 16 KiB to 64 MiB: lead mean ≥ 3 met 4.00 4.00 AllReduce host reused, n=2\n")
	require.Contains(t, text, "Go slices, reused, to 64 MiB: lead mean ≥ 1.4 MISSED 1/1 1.25")
	require.Contains(t, text, "Any host cell: lead each ≥ 0.9 MISSED 1/4 1.78 0.50 AllReduce 8 B host reused, n=2\n")
	require.Contains(t, text, "8 ranks, 8 B: lead each ≥ 2 not run")
	require.Contains(t, text, "AllReduce host reused, n=2 0.50 2.00 8.00 2.00\n")
}

func TestGrowthAndSwitchesNeedNoPeer(t *testing.T) {
	text := formatReport(t, result("gpucomm", "host", 400, 2, floor(1)), result("gpucomm", "host", 4000, 15, floor(5)), result("gpucomm", "host", 4004, 18))
	require.Contains(t, text, "floor's each ≤ 1.2 MISSED 1/1 1.50 1.50 AllReduce 4000 B")
	require.Contains(t, text, "before each ≤ 1.3 met 1.20 1.20 AllReduce 4004 B")
	require.Contains(t, text, "Any host cell: lead each ≥ 0.9 not run")
}

func TestBaselineIsComparedAndIsNoPeer(t *testing.T) {
	text := formatReport(t, result("gpucomm", "host", 8, 3), result("gpucomm@baseline", "host", 8, 2), result("gpucomm", "host", 80, 9),
		result("gpucomm+mpi", "host", 8, 6), result("gpucomm+mpi@baseline", "host", 8, 9), result("mpi", "slice", 8, 6))
	require.Contains(t, text, "3 of 3 cells")
	require.Contains(t, text, "2.00 3.00 6.00 2.00 - mpi AllReduce 8 B host reused, n=2\n")
	require.Contains(t, text, "time over the baseline's each ≤ 1.1 MISSED 1/2 1.00 1.50 AllReduce 8 B host reused, n=2\n")
}

func TestLaneIsComparedWithLane0AndWithThePeer(t *testing.T) {
	text := formatReport(t, result("gpucomm", "host", 8, 2), result("gpucomm", "host", 8, 8, func(r *bench.Result) { r.Lane = 5 }), result("mpi", "slice", 8, 4))
	require.Contains(t, text, "time over lane 0's each ≤ 1.2 MISSED 1/1 4.00 4.00 AllReduce 8 B host reused lane 5, n=2\n")
	require.Contains(t, text, "0.50 8.00 4.00 - - mpi AllReduce 8 B host reused lane 5")
}

func TestPreparedIsComparedWithTheFasterOfBlockingAndPersistent(t *testing.T) {
	fresh, prepared := func(r *bench.Result) { r.Mode = bench.Fresh }, func(r *bench.Result) { r.Prepared = true }
	text := formatReport(t,
		result("gpucomm", "host", 8, 2, fresh, prepared), result("mpi", "slice", 8, 1, fresh), result("mpi", "slice", 8, 5, fresh, prepared),
		result("gpucomm", "host", 80, 1, fresh, prepared), result("mpi", "slice", 80, 20, fresh), result("mpi", "slice", 80, 18, fresh, prepared),
		result("gpucomm", "host", 80, 10, fresh))
	require.Contains(t, text, "18.00 1.00 18.0 - - mpi persistent AllReduce 80 B host fresh prepared, n=2\n")
	require.Contains(t, text, "2.00 10.0 20.0 - - mpi AllReduce 80 B host fresh, n=2\n")
	require.Contains(t, text, "Prepared, host memory, fresh: lead each ≥ 1 MISSED 1/2 3.00 0.50 AllReduce 8 B host fresh prepared, n=2\n")
	require.Contains(t, text, "Prepared, AllocHost, fresh: lead mean ≥ 2 met 3.00")
}

func TestCombineValueIsComparedWithAllReduce(t *testing.T) {
	setFloat64 := func(r *bench.Result) { r.Type = "float64" }
	text := formatReport(t, result("gpucomm", "slice", 8, 2, setFloat64, func(r *bench.Result) { r.Operation = bench.CombineValue }), result("mpi", "slice", 8, 3, setFloat64))
	require.Contains(t, text, "CombineValue, 8 B: lead each ≥ 1 met 1.50 1.50 CombineValue 8 B")
}

func TestOverMPIIsComparedWithItsOwnLibrary(t *testing.T) {
	text := formatReport(t, result("gpucomm+slow", "host", 8, 4), result("gpucomm+slow", "host", mib, 130),
		result("slow", "slice", 8, 3), result("slow", "slice", mib, 100), result("fast", "slice", 8, 1), result("fast", "slice", mib, 10))
	require.Contains(t, text, "time over C's each ≤ 1.2 MISSED 1/1 1.30")
	require.Contains(t, text, "µs more than C each ≤ 2 met 1.00")
	require.Contains(t, text, "Any host cell: lead each ≥ 0.9 not run")
}

func TestTheSimulationMeetsNoTarget(t *testing.T) {
	onGPU := result("gpucomm", "device", mib, 1, func(r *bench.Result) { r.Route.Direct = true })
	peer, simulated := result("mpi", "device", mib, 100), onGPU
	simulated.Simulated = true
	require.Contains(t, formatReport(t, onGPU, peer), "direct, reused: lead each ≥ 10 met")
	require.NotContains(t, formatReport(t, simulated, peer), " met ")
}

func TestStagingIsComparedWithItsSlowerStage(t *testing.T) {
	staged := func(download float64) bench.Result {
		return result("gpucomm-staged", "device", 16*mib, 1000, floor(download), func(r *bench.Result) { r.Route.Staged = true })
	}
	host := result("gpucomm", "host", 16*mib, 600)
	require.Contains(t, formatReport(t, staged(300), host), "host and PCIe each ≥ 0.7 MISSED 1/1 0.60")
	require.Contains(t, formatReport(t, staged(800), host), "host and PCIe each ≥ 0.7 met 0.80")
	require.Contains(t, formatReport(t, staged(800)), "host and PCIe each ≥ 0.7 not run")
}

func TestRunsAreComparedAtSimilarCoreDistance(t *testing.T) {
	near, far, moving := withDistance(50, 55), withDistance(200, 220), withDistance(50, 210)
	newRun := func(time float64, at func(*bench.Result)) bench.Result { return result("gpucomm", "host", 8, time, at) }
	peer := func(time float64, at func(*bench.Result)) bench.Result { return result("mpi", "slice", 8, time, at) }
	for expected, runs := range map[string][]bench.Result{
		"1.50":  {newRun(1, near), newRun(4, far), peer(6, far)},
		"1.25":  {newRun(4, far), peer(1, moving), peer(5, far)},
		"2.00":  {newRun(1, near), newRun(4, far), peer(2, near), peer(6, far)},
		"6.00?": {newRun(1, near), peer(6, far)},
	} {
		require.Equal(t, expected, compare(runs).rows[0].formatLead())
	}
}

func TestMergingIgnoresOrderAndRepeats(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		runs := make([]bench.Result, 30)
		for i := range runs {
			distance := float64(50 + 150*rng.IntN(2))
			runs[i] = result([]string{"gpucomm", "a", "b"}[rng.IntN(3)], "slice", 8<<rng.IntN(3), 1+rng.Float64(), withDistance(distance, distance))
		}
		merged := slices.Concat(runs, runs[:10])
		rng.Shuffle(len(merged), func(i, j int) { merged[i], merged[j] = merged[j], merged[i] })
		require.Equal(t, compare(runs).index, compare(merged).index)
	})
}
