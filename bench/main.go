// Bench times gpucomm beside MPI, lists the cells worst first, and holds them against the targets.
//
//	go run ./bench                                     all that MPI has too, on 2 ranks, 8 B to 40 MB
//	go run ./bench -o AllReduce -s 8:64MiB:8 --peers peers.json
//	go run ./bench -n 3,4,8 --verb do,start --save all.json
//	go run ./bench --baseline old/gpucomm --lane 0,1   also against an older build, and lane 1 against lane 0
//	go run ./bench --prepared --mode fresh             against the faster of blocking and persistent MPI
//	go run ./bench -s switches --sides gpucomm         each side of every change of algorithm
//	go run ./bench -o AllReduce,PingPong --sides gpucomm+openmpi5-ob1,openmpi5-ob1
//	go run ./bench -m host,device --cuda /usr/local/cuda --sides usual,gpucomm-staged
//	go run ./bench report all.json more.json --plot all.png
//
// It builds gpucomm and the C timer in the directory timer, runs each side once a round, and compares best
// with best. Open MPI 5 and MPICH 5 come from $GPUCOMM_TEST_TOOLS, which ci/install fills.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpucomm/gpucomm/internal/bench"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := newCommand().ExecuteContext(ctx)
	if stop(); err != nil {
		os.Exit(1)
	}
}

// output holds the flags that say how results are printed, saved and plotted.
type output struct {
	worst      int
	save, plot string
}

func newCommand() *cobra.Command {
	var out output
	var peersFile, gpucomm string
	s := &sweep{selection: bench.Selection{
		Operations: []string{"Barrier", "moves", "reductions", bench.CombineValue}, Sizes: []string{"8", "400:40000000:10"}, Modes: bench.Modes, Verbs: []string{"do"},
		Memories: []string{"slice", "host"}, Types: []string{"float32"},
	}}
	cmd := &cobra.Command{
		Use: "bench", Short: "Time gpucomm beside MPI", Args: cobra.NoArgs, SilenceUsage: true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		RunE: func(cmd *cobra.Command, _ []string) error {
			s.log, s.programs = cmd.ErrOrStderr(), map[string]string{bench.Side: gpucomm}
			return s.runAndReport(cmd, peersFile, out)
		},
	}
	var names []string
	for i, side := range listSides() {
		names = append(names, []string{"\n", " ", " ", " "}[i%4]+side.name)
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.IntSliceVarP(&s.ranks, "ranks", "n", []int{2}, "a `list` of numbers of ranks")
	s.selection.AddFlags(flags)
	flags.StringSliceVar(&s.sides, "sides", []string{"usual"}, "a `list` of usual (gpucomm, Open MPI 5, MPICH 5), debian, all, or:"+strings.Join(names, ",")+
		"\ngpucomm+X sends everything through X, and is compared with X alone")
	flags.IntVar(&s.rounds, "rounds", 4, "how often each side runs; the longest cells run at most twice")
	flags.DurationVar(&s.time, "time", 6*time.Millisecond, "how long to time a cell in each round")
	flags.StringVar(&peersFile, "peers", "", "keep the peers' results in this `file`, and time only those that it lacks")
	flags.StringVar(&gpucomm, "gpucomm", "", "time this `program`, in place of building cmd/gpucomm")
	flags.StringVar(&s.baseline, "baseline", "", "also time this older gpucomm `program`, in turn with the new one, and compare them")
	flags.StringVar(&s.cuda, "cuda", "", "the CUDA toolkit's `directory`, for the peers on device memory")
	shared := cmd.PersistentFlags()
	shared.IntVar(&out.worst, "worst", 40, "how many cells to list; 0 for all")
	shared.StringVar(&out.save, "save", "", "write every run of every side to this JSON `file`")
	shared.StringVar(&out.plot, "plot", "", "draw latency and bandwidth in this `file` (.png, .svg or .pdf)")

	cmd.AddCommand(&cobra.Command{
		Use: "report FILE...", Short: "Merge saved results, best with best, and report them", Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, files []string) error {
			results, err := bench.Load(files...)
			if err != nil {
				return err
			}
			return out.write(cmd, results)
		},
	})
	return cmd
}

// runAndReport also reports a sweep that was interrupted, as far as it got.
func (s *sweep) runAndReport(cmd *cobra.Command, peersFile string, out output) (err error) {
	if err := s.check(peersFile, out); err != nil {
		return err
	}
	var cachedPeers []bench.Result
	if peersFile != "" {
		if cachedPeers, err = bench.Load(peersFile); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		s.known = slices.DeleteFunc(slices.Clone(cachedPeers), bench.Result.Ours)
	}
	if err = s.run(cmd.Context()); len(s.results) == 0 {
		return cmp.Or(errors.Join(append(s.failures, err)...), errors.New("no side is left to time these cells"))
	}
	if timed := slices.DeleteFunc(slices.Clone(s.results), bench.Result.Ours); peersFile != "" && len(timed) > 0 {
		err = errors.Join(err, save(peersFile, append(cachedPeers, timed...)))
	}
	if slices.ContainsFunc(s.results, func(r bench.Result) bool { return r.Simulated }) {
		fmt.Fprintln(s.log, "Device memory was simulated, so those cells were checked and are not compared.")
	}
	return errors.Join(append(s.failures, err, out.write(cmd, slices.Concat(s.results, s.known)))...)
}

// check validates the flags before any cell runs.
func (s *sweep) check(peersFile string, out output) error {
	if s.rounds < 1 || s.time <= 0 || len(s.ranks) == 0 || slices.Min(s.ranks) < 1 {
		return errors.New("--ranks, --rounds and --time must be more than zero")
	}
	for _, path := range []string{peersFile, out.save} {
		if _, err := os.Stat(filepath.Dir(path)); err != nil {
			return err
		}
	}
	if s.baseline != "" {
		path, err := exec.LookPath(s.baseline)
		if err == nil {
			s.baseline, err = filepath.Abs(path) // mpirun starts in another directory
		}
		if err != nil {
			return fmt.Errorf("--baseline: %w", err)
		}
	}
	cells, err := s.selection.Cells(s.ranks[0])
	if err != nil || out.plot == "" {
		return err
	}
	return bench.CheckPlot(out.plot, cells)
}

// write prints last, so that a closed pipe loses no results.
func (o output) write(cmd *cobra.Command, results []bench.Result) (err error) {
	if o.save != "" {
		err = save(o.save, results)
	}
	if o.plot != "" {
		err = errors.Join(err, bench.Plot(o.plot, dropCloserCoreRuns(results)))
	}
	return errors.Join(err, compare(results).report(cmd.OutOrStdout(), o.worst))
}

func save(path string, results []bench.Result) error {
	var text strings.Builder
	encoder := bench.Encoder{To: &text}
	for _, r := range results {
		if err := encoder.Add(r); err != nil {
			return err
		}
	}
	if err := encoder.Close(); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(text.String()), 0o644)
}
