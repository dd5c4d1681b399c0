package main

import (
	"context"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/bench"
	"github.com/gpucomm/gpucomm/internal/testing/cudatest"
	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
)

func newLaunchContext(t *testing.T) context.Context {
	t.Helper()
	if testing.Short() {
		t.Skip("starts processes")
	}
	ctx, cancel := context.WithTimeout(t.Context(), 4*time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func execute(ctx context.Context, args ...string) (string, error) {
	var output strings.Builder
	cmd := newCommand()
	cmd.SetArgs(args)
	cmd.SetOut(&output)
	cmd.SetErr(&output)
	err := cmd.ExecuteContext(ctx)
	return output.String(), err
}

// runTimer has the C timer of a side run its share of the cells.
func runTimer(t *testing.T, s side, ranks int, selection bench.Selection) ([]bench.Cell, []bench.Result, error) {
	t.Helper()
	ctx := newLaunchContext(t)
	mpitest.Find(t, s.mpi)
	buildDirectory, err := os.MkdirTemp("", "sweep") // t.TempDir is too long for sockets
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(buildDirectory) })
	w := &launcher{buildDirectory: buildDirectory, time: time.Nanosecond, programs: map[string]string{}}
	if s.device {
		w.cuda = cudatest.Target(t)
	}
	selection.Modes = bench.Modes
	cells, err := selection.Cells(ranks)
	require.NoError(t, err)
	cells = s.selectCells(cells)
	require.NoError(t, w.build(ctx, s))
	results, err := w.run(ctx, s, ranks, cells)
	return cells, results, err
}

func requireTimed(t *testing.T, s side, ranks int, selection bench.Selection) int {
	t.Helper()
	cells, results, err := runTimer(t, s, ranks, selection)
	require.NoError(t, err)
	require.Len(t, results, len(cells))
	for i, r := range results {
		require.Equal(t, bench.Key{Side: s.name, Ranks: ranks, Cell: cells[i]}, r.Key())
	}
	return len(cells)
}

func findSide(name string) side {
	return listSides()[slices.IndexFunc(listSides(), func(s side) bool { return s.name == name })]
}

func splitWords(text string) []string { return strings.Fields(text) }

func TestTimerChecksEveryOperationUnderEveryPeer(t *testing.T) {
	everything := bench.Selection{Operations: splitWords("all Copy Idle"), Sizes: splitWords("5000"), Verbs: bench.Verbs, Memories: bench.Memories, Types: splitWords("float32"), InPlace: "both", Prepared: "both"}
	few := bench.Selection{Operations: splitWords("AllReduce"), Sizes: splitWords("40"), Verbs: splitWords("do"), Memories: splitWords("host"), Types: splitWords("all"), Unaligned: "yes"}
	for _, s := range listSides() {
		if !s.isGpucomm() && !s.device {
			t.Run(s.name, func(t *testing.T) {
				if s.name == "openmpi5-ob1" { // which yields on a loaded machine
					require.Greater(t, requireTimed(t, s, 3, everything), 100)
				} else {
					require.Equal(t, 12*len(bench.Modes), requireTimed(t, s, 1, few))
				}
			})
		}
	}
}

func TestTimerRunsThePersistentFormsThatTheLibraryHas(t *testing.T) {
	selection := bench.Selection{Operations: splitWords("Scan PingPong"), Sizes: splitWords("8"), Verbs: splitWords("do"),
		Memories: splitWords("slice"), Types: splitWords("int32"), Prepared: "yes"}
	listPersistent := func(results []bench.Result) (operations []string) {
		for _, r := range results {
			if r.Prepared {
				operations = append(operations, r.Operation)
			}
		}
		return bench.Unique(operations)
	}
	for name, expected := range map[string][]string{"mpich5": {"Scan", "PingPong"}, "openmpi4": {"PingPong"}} {
		t.Run(name, func(t *testing.T) {
			_, results, err := runTimer(t, findSide(name), 1, selection)
			require.NoError(t, err)
			require.Equal(t, expected, listPersistent(results))
		})
	}
	t.Run("wrong MPI_Scan_init", func(t *testing.T) {
		s := findSide("openmpi5-ob1")
		s.flags = []string{"-DMPI_Scan_init=MPI_Exscan_init"}
		_, results, err := runTimer(t, s, 2, selection)
		require.ErrorContains(t, err, "Scan,8,fresh,do,slice,int32,Sum,0,0,1 gave a wrong result")
		require.NotContains(t, err.Error(), ",0 gave a wrong result")
		require.Equal(t, []string{"PingPong"}, listPersistent(results))
	})
}

func TestTimerLeavesOutAWrongResult(t *testing.T) {
	s := findSide("openmpi5-ob1")
	s.flags = []string{"-DMPI_Scan=MPI_Exscan"}
	_, results, err := runTimer(t, s, 3, bench.Selection{
		Operations: splitWords("Scan Reduce"), Sizes: splitWords("8"), Verbs: splitWords("do"), Memories: splitWords("slice"), Types: splitWords("int32"), Operators: splitWords("Sum Max"),
	})
	require.ErrorContains(t, err, "Scan,8,fresh,do,slice,int32,Sum,0,0,0 gave a wrong result")
	require.Len(t, results, 4)
	require.Equal(t, "Reduce", results[0].Operation)
}

// The stand-in for libcuda has no MPI that takes its pointers, so only the local operations run on it.
func TestTimerOnDeviceMemory(t *testing.T) {
	newLaunchContext(t)
	s := side{name: "cuda", mpi: mpitest.MPICH4, device: true, env: []string{"LD_LIBRARY_PATH=" + cudatest.Dir(t)}}
	require.Equal(t, 2, requireTimed(t, s, 1, bench.Selection{
		Operations: splitWords("Copy"), Sizes: splitWords("5000"), Verbs: splitWords("do"), Memories: bench.Memories, Types: splitWords("float32"),
	}))
}

func TestSweepKeepsPeersAndReportsAgain(t *testing.T) {
	ctx, dir := newLaunchContext(t), t.TempDir()
	mpitest.Find(t, mpitest.OpenMPI5)
	if _, err := exec.LookPath("go"); err != nil {
		testenv.Missing(t, "go")
	}
	peers, saved, plotPath := filepath.Join(dir, "peers.json"), filepath.Join(dir, "saved.json"), filepath.Join(dir, "a.pdf")
	known := result("openmpi5-ob1", "slice", 8, 12345)
	require.NoError(t, save(peers, []bench.Result{known}))
	report, err := execute(ctx, "-o", "AllReduce", "-s", "8,80", "--mode", "reused", "--rounds", "2", "--time", "1us",
		"--sides", "gpucomm,OpenMPI5_ob1", "--peers", peers, "--save", saved)
	require.NoError(t, err, report)
	require.Contains(t, report, "4 of 4 cells")
	require.Regexp(t, `12345 .* openmpi5-ob1 +AllReduce 8 B host reused`, report)

	cachedPeers, err := bench.Load(peers)
	require.NoError(t, err)
	require.Len(t, cachedPeers, 3)
	require.Equal(t, []int{8, 80, 80}, []int{cachedPeers[0].Bytes, cachedPeers[1].Bytes, cachedPeers[2].Bytes})
	again, err := execute(ctx, "report", saved, peers, "--plot", plotPath)
	require.NoError(t, err)
	require.Equal(t, report, again)
	require.FileExists(t, plotPath)
}

func TestPlanSplitsCellsBySizeAndSaysWhatIsLeftOut(t *testing.T) {
	t.Setenv("GPUCOMM_TEST_TOOLS", t.TempDir())
	var log strings.Builder
	s := sweep{ranks: []int{2}, sides: splitWords("usual"), log: &log, launcher: launcher{time: 6 * time.Millisecond}, selection: bench.Selection{
		Operations: splitWords("moves"), Sizes: splitWords("32M 8:64"), Modes: bench.Modes, Verbs: splitWords("do"), Memories: splitWords("slice"), Types: splitWords("float32"),
	}}
	jobs, err := s.plan()
	require.NoError(t, err)
	require.Regexp(t, `openmpi5-ucx is left out for 2 ranks: .*ci/install`, log.String())
	require.Len(t, jobs, 2)
	require.Equal(t, []int{66, 44}, []int{len(jobs[0].cells), len(jobs[1].cells)})

	for _, k := range slices.Concat(jobs[0].cells, jobs[1].cells) {
		s.results = append(s.results, bench.Result{Ranks: 2, Cell: k, Microseconds: float64(k.Bytes)})
	}
	s.dropLongCells(jobs)
	require.Equal(t, []int{66, 22}, []int{len(jobs[0].cells), len(jobs[1].cells)})
}

func TestNoPeerSpinsWhereRanksShareCores(t *testing.T) {
	for ranks, expected := range map[int]string{1: "mpich5-spin", runtime.NumCPU() + 1: "mpich5"} {
		sides, err := (&sweep{sides: splitWords("mpich5-spin")}).selectSides(ranks)
		require.NoError(t, err)
		require.Equal(t, []side{findSide(expected)}, sides)
	}
}

func TestAStoppedSideKeepsWhatItPrinted(t *testing.T) {
	ctx, dir := newLaunchContext(t), t.TempDir()
	require.NoError(t, save(filepath.Join(dir, "results"), []bench.Result{result("x", "slice", 8, 1), result("x", "slice", 16, 1)}))
	program := filepath.Join(dir, "program")
	require.NoError(t, os.WriteFile(program, []byte("#!/bin/sh\nhead -n 2 \"${0%/*}/results\"\necho injected failure >&2\nexit 3\n"), 0o700))
	s := sweep{ranks: []int{2}, rounds: 3, sides: splitWords("gpucomm"), log: io.Discard, launcher: launcher{time: time.Second, programs: map[string]string{bench.Side: program}},
		selection: bench.Selection{Operations: splitWords("AllReduce"), Sizes: splitWords("8 16"), Modes: bench.Modes, Verbs: splitWords("do"), Memories: splitWords("slice"), Types: splitWords("float32")}}
	require.NoError(t, s.run(ctx))
	require.Len(t, s.results, 1)
	require.Len(t, s.failures, 1)
	require.EqualError(t, s.failures[0], "gpucomm on 2 ranks: exit status 3\ninjected failure")
}

func TestBaselineRunsInTurnOnTheCellsThatItKnows(t *testing.T) {
	ctx, dir := newLaunchContext(t), t.TempDir()
	for name, microseconds := range map[string]float64{"new": 3, "old": 2} {
		program := filepath.Join(dir, name)
		require.NoError(t, save(program+".results", []bench.Result{result(bench.Side, "slice", 8, microseconds)}))
		script := "#!/bin/sh\necho \"${0##*/}\" >>\"${0%/*}/order\"\ncp \"$4\" \"$0.cells\"\ncat \"$0.results\"\n"
		require.NoError(t, os.WriteFile(program, []byte(script), 0o700))
	}
	report, err := execute(ctx, "--gpucomm", dir+"/new", "--baseline", dir+"/old", "--sides", "gpucomm", "--rounds", "2",
		"-o", "AllReduce,CombineValue", "-s", "8", "-m", "slice", "--mode", "reused", "--lane", "0,1", "--prepared=both")
	require.NoError(t, err, report)
	require.Regexp(t, `time over the baseline's .* 1\.50 +AllReduce 8 B slice reused`, report)
	order, err := os.ReadFile(dir + "/order")
	require.NoError(t, err)
	require.Equal(t, splitWords("new old new old"), splitWords(string(order)))
	cells, err := os.ReadFile(dir + "/old.cells")
	require.NoError(t, err)
	require.JSONEq(t, `[{"operation":"AllReduce","bytes":8,"mode":"reused","verb":"do","memory":"slice","type":"float32","operator":"Sum"}]`, string(cells))
}

func TestSweepRejectsInvalidArguments(t *testing.T) {
	for line, expected := range map[string]string{
		"--sides mvapich":      `--sides has "mvapich": it must be one of gpucomm,`,
		"--baseline ./absent":  `--baseline: exec: "./absent"`,
		"-n 2,0":               "must be more than zero",
		"-s big":               `--sizes has "big"`,
		"--save absent/a.json": "absent",
		"--plot a.txt":         ".png",
		"--peers main.go":      "main.go: this is no JSON array",
		"report absent.json":   "absent.json",
	} {
		_, err := execute(t.Context(), splitWords(line)...)
		require.ErrorContains(t, err, expected)
	}
}
