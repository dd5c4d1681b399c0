package main

import (
	"bytes"
	"context"
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/gpucomm/gpucomm/internal/bench"
	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
)

//go:embed timer
var timerSource embed.FS

// side is a program and the way to start it.
type side struct {
	name      string
	mpi       string   // whose launcher starts it; gpucomm's own if empty
	env       []string // beyond mpitest's
	flags     []string // for gpucomm bench, or for the compiler of the C timer
	isDefault bool     // it runs unless the sides are named
	device    bool     // it takes the cells on device memory, and no others
}

// transportSeparator joins gpucomm's name to that of the MPI which carries all its traffic.
const transportSeparator = "+"

// spinSuffix ends the name of a peer that is kept from yielding. The side without the suffix replaces it where
// ranks share cores.
const spinSuffix = "-spin"

// baselineSuffix ends the name of a side of gpucomm that runs the program of --baseline.
const baselineSuffix = "@baseline"

func isBaseline(sideName string) bool { return strings.HasSuffix(sideName, baselineSuffix) }

// isInBaseline reports whether every release can time the cell. An old one would ignore a field that it
// does not know, and time another cell.
func isInBaseline(k bench.Cell) bool {
	return k.Lane == 0 && !k.Prepared && k.Operation != bench.CombineValue
}

func listSides() []side {
	ucx := []string{"OMPI_MCA_pml=ucx", "OMPI_MCA_btl=self", "OMPI_MCA_pml_ucx_tls=any", "OMPI_MCA_pml_ucx_devices=any"}
	aware := "OMPI_MCA_opal_cuda_support=1"
	ucxCUDA := slices.Concat(ucx, []string{aware, "UCX_TLS=self,sm,cuda_copy,cuda_ipc"})
	peers := []side{
		{name: "openmpi5-ob1", mpi: mpitest.OpenMPI5, isDefault: true},
		{name: "openmpi5-ucx", mpi: mpitest.OpenMPI5, isDefault: true, env: ucx},
		{name: "mpich5", mpi: mpitest.MPICH5},
		{name: "mpich5" + spinSuffix, mpi: mpitest.MPICH5, isDefault: true, flags: []string{"-DSPIN"}},
		{name: "openmpi4", mpi: mpitest.OpenMPI4},
		{name: "mpich4", mpi: mpitest.MPICH4},
		{name: "openmpi5-smcuda", mpi: mpitest.OpenMPI5, isDefault: true, device: true, env: []string{aware, "OMPI_MCA_btl=self,smcuda"}},
		{name: "openmpi5-ucx-cuda", mpi: mpitest.OpenMPI5, isDefault: true, device: true, env: ucxCUDA},
		{name: "openmpi5-ucc", mpi: mpitest.OpenMPI5, isDefault: true, device: true, env: slices.Concat(ucxCUDA,
			[]string{"OMPI_MCA_coll_ucc_enable=1", "OMPI_MCA_coll_ucc_priority=100", "UCC_TLS=ucp,self,cuda"})},
	}
	all := []side{
		{name: bench.Side, isDefault: true},
		{name: bench.Side + "-goroutines", flags: []string{"--goroutines"}},
		{name: bench.Side + "-staged", device: true, env: []string{"GPUCOMM_GPU_AWARE=no"}},
	}
	for _, p := range peers {
		if p.flags == nil {
			all = append(all, side{name: bench.Side + transportSeparator + p.name, mpi: p.mpi, device: p.device, env: slices.Concat(p.env, []string{"GPUCOMM_TRANSPORT=mpi"})})
		}
	}
	return append(all, peers...)
}

func (s side) isGpucomm() bool { return bench.Result{Side: s.name}.Ours() }

// toPeerCell returns the cell that a peer times for comparison with k. MPI has one kind of host memory and no
// lanes, and blocks where gpucomm enqueues.
func toPeerCell(k bench.Cell) bench.Cell {
	k.Lane = 0
	if k.Operation == bench.CombineValue {
		k.Operation = "AllReduce"
	}
	if !k.OnDevice() {
		k.Memory = "slice"
	}
	if k.Verb == "enqueue" || k.Prepared {
		k.Verb, k.Prepared = "do", false
	}
	return k
}

// listPeerCells returns the cells of a peer that k is compared with. For a prepared k they are the
// blocking and the persistent form.
func listPeerCells(k bench.Cell) []bench.Cell {
	cells := []bench.Cell{toPeerCell(k)}
	if k.Prepared {
		cells = append(cells, cells[0])
		cells[1].Prepared = true
	}
	return cells
}

// isInTimer reports whether the tables of timer/operations.h have the cell.
func isInTimer(k bench.Cell) bool {
	tables, _ := timerSource.ReadFile("timer/operations.h")
	has := func(text string) bool { return bytes.Contains(tables, []byte(text)) }
	return !k.Strided && (!k.Sparse() || !k.OnDevice()) && has(`{"`+k.Operation+`",`) && has(`{"`+k.Operator+`",`) && has("X("+k.Type+",")
}

// selectCells returns the cells that the side times.
func (s side) selectCells(cells []bench.Cell) (selected []bench.Cell) {
	for _, k := range cells {
		switch {
		case k.OnDevice() != s.device && (s.device || s.mpi != ""):
		case isBaseline(s.name) && !isInBaseline(k):
		case s.isGpucomm():
			selected = append(selected, k)
		case isInTimer(toPeerCell(k)):
			selected = append(selected, listPeerCells(k)...)
		}
	}
	return bench.Unique(selected)
}

// launcher builds and starts the sides' programs in buildDirectory.
type launcher struct {
	buildDirectory string
	cuda           string
	baseline       string // the path of an older gpucomm, or empty
	time           time.Duration
	programs       map[string]string // by side, and gpucomm's under its plain name
}

func (w *launcher) getProgram(s side) string {
	if isBaseline(s.name) {
		return w.baseline
	}
	if s.isGpucomm() {
		return w.programs[bench.Side]
	}
	return w.programs[s.name]
}

func (w *launcher) build(ctx context.Context, s side) error {
	if w.getProgram(s) != "" {
		return nil
	}
	name, argv := bench.Side, []string{"go", "build", "-o", filepath.Join(w.buildDirectory, bench.Side), "github.com/gpucomm/gpucomm/cmd/gpucomm"}
	if !s.isGpucomm() {
		m, err := mpitest.Lookup(s.mpi)
		if err != nil {
			return err
		}
		if err := os.CopyFS(w.buildDirectory, timerSource); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		name = s.name
		argv = slices.Concat([]string{"gcc", "-O2", "-I", m.Include, "-o", filepath.Join(w.buildDirectory, name), filepath.Join(w.buildDirectory, "timer", "timer.c")}, s.flags, m.LinkFlags())
		if s.device {
			argv = append(argv, "-DWITH_CUDA", "-I", w.cuda+"/include", "-L", w.cuda+"/lib64/stubs", "-L", w.cuda+"/lib/stubs", "-lcuda")
		}
	}
	if output, err := exec.CommandContext(ctx, argv[0], argv[1:]...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", strings.Join(argv, " "), err, output)
	}
	w.programs[name] = filepath.Join(w.buildDirectory, name)
	return nil
}

func (w *launcher) buildArguments(s side, cells []bench.Cell) ([]string, error) {
	if s.isGpucomm() {
		path := filepath.Join(w.buildDirectory, "cells.json")
		text, err := json.Marshal(cells)
		return slices.Concat([]string{"bench", "--json", "--cells", path, "--time", w.time.String()}, s.flags), errors.Join(err, os.WriteFile(path, text, 0o600))
	}
	args, digit := []string{fmt.Sprint(w.time.Seconds())}, map[bool]int{true: 1}
	for _, k := range cells {
		args = append(args, fmt.Sprintf("%s,%d,%s,%s,%s,%s,%s,%d,%d,%d",
			k.Operation, k.Bytes, k.Mode, k.Verb, k.Memory, k.Type, k.Operator, digit[k.InPlace], digit[k.Unaligned], digit[k.Prepared]))
	}
	return args, nil
}

func isOversubscribed(ranks int) bool { return ranks > runtime.NumCPU() }

// buildCommand gives each rank a core, or has the ranks yield where there are too few.
func (w *launcher) buildCommand(ctx context.Context, s side, ranks int, args []string) (*exec.Cmd, error) {
	if s.mpi == "" {
		cmd := exec.CommandContext(ctx, w.getProgram(s), append(args, "-n", strconv.Itoa(ranks))...)
		cmd.Env, cmd.Cancel = append(os.Environ(), s.env...), func() error { return cmd.Process.Signal(syscall.SIGTERM) }
		return cmd, nil
	}
	m, err := mpitest.Lookup(s.mpi)
	if err != nil {
		return nil, err
	}
	cmd := m.CommandIn(ctx, w.buildDirectory, ranks, w.getProgram(s), args...)
	cmd.Env = slices.Concat(cmd.Env, s.env, []string{"UCX_LOG_FILE=stderr", "UCC_LOG_FILE=stderr"})
	if isOversubscribed(ranks) {
		// MPICH 5 yields while it waits for a message, but not in its shared-memory collectives.
		cmd.Env = append(cmd.Env, "OMPI_MCA_mpi_yield_when_idle=1", "MPIR_CVAR_DEVICE_COLLECTIVES=none")
	} else {
		cmd.Args = slices.Insert(cmd.Args, 1, "--bind-to", "core")
	}
	return cmd, nil
}

// run times cells in one launch. With an error it returns the results that came before it.
func (w *launcher) run(ctx context.Context, s side, ranks int, cells []bench.Cell) ([]bench.Result, error) {
	args, err := w.buildArguments(s, cells)
	if err != nil {
		return nil, err
	}
	cmd, err := w.buildCommand(ctx, s, ranks, args)
	if err != nil {
		return nil, err
	}
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	output, failure := cmd.Output()
	results, err := bench.Decode(bytes.NewReader(output))
	for i := range results {
		results[i].Side = s.name
	}
	if ctx.Err() != nil {
		return results, context.Cause(ctx)
	}
	if failure != nil {
		return results, fmt.Errorf("%w\n%s", failure, bytes.TrimSpace(stderr.Bytes()))
	}
	return results, err
}
