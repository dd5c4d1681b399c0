package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime/pprof"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/bench"
)

func init() { commands = append(commands, newBench) }

type benchCommand struct {
	job                      jobFlags
	selection                bench.Selection
	time                     time.Duration
	goroutines, json         bool
	cellsFile, plot, profile string
	peerFiles                []string
	peers                    []bench.Result
}

func newBench() *cobra.Command {
	b := &benchCommand{time: 50 * time.Millisecond, selection: bench.Selection{
		Operations: []string{"AllReduce"}, Sizes: []string{"8:32MiB:4"}, Modes: bench.Modes, Verbs: []string{"do"},
		Memories: []string{"slice", "host"}, Types: []string{"float32"},
	}}
	cmd := &cobra.Command{
		Use:   "bench [-n N]",
		Short: "Time operations: latency and bus bandwidth, with checked results",
		Long: `Time operations, and check their results.

A size is the bytes that one rank has for one other, as in OSU. The time is that of a call on the slowest
rank, as the median of several batches in which the root rotates; for PingPong it is that of one hop.
algbw and busbw are as nccl-tests defines them. The floor is the same bytes copied, or for a reduction
combined, by every rank on its own; on the staged route it is their download to pinned memory.`,
		Example: `  gpucomm bench -n 2
  gpucomm bench -n 4 --ops Broadcast,PingPong --sizes 1200,16KiB:1MiB --memory device --verb all
  mpirun gpucomm bench --ops all --json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return b.run(cmd) },
	}
	b.job.addFlags(cmd, startsOrJoins)
	flags := cmd.Flags()
	flags.SortFlags = false
	b.selection.AddFlags(flags)
	flags.StringVar(&b.cellsFile, "cells", "", "time the cells in this JSON `file`, such as earlier results, in place of the flags' choice")
	flags.Var((*duration)(&b.time), "time", "how long to time each cell")
	flags.BoolVar(&b.goroutines, "goroutines", false, "make the ranks of -n goroutines of one process")
	flags.BoolVar(&b.json, "json", false, "print the results as JSON")
	flags.StringVar(&b.plot, "plot", "", "draw latency and bandwidth against size in this `file` (.png, .svg or .pdf)")
	flags.StringArrayVar(&b.peerFiles, "peers", nil, "a JSON `file` of other libraries' results, for --plot to draw on the same axes")
	flags.StringVar(&b.profile, "cpuprofile", "", "write a CPU profile of rank 0's process to this `file`")
	return cmd
}

func (b *benchCommand) cells(ranks int) (cells []bench.Cell, err error) {
	if b.cellsFile == "" {
		return b.selection.Cells(ranks)
	}
	text, err := os.ReadFile(b.cellsFile)
	if err != nil {
		return nil, err
	}
	if err = json.Unmarshal(text, &cells); err == nil && len(cells) == 0 {
		err = errors.New("it has no cells")
	}
	for i := 0; i < len(cells) && err == nil; i++ {
		err = cells[i].Check()
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", b.cellsFile, err)
	}
	return bench.Unique(cells), nil
}

// prepare finds the mistakes in the command line before any time is spent.
func (b *benchCommand) prepare() error {
	cells, err := b.cells(max(b.job.Ranks, 1))
	switch {
	case err != nil:
		return err
	case b.time <= 0:
		return errors.New("--time must be more than zero")
	case b.goroutines && b.job.Ranks == 0:
		return errors.New("--goroutines needs -n")
	case b.plot == "" && b.peerFiles != nil:
		return errors.New("--peers needs --plot")
	}
	b.job.hostOnly = !slices.ContainsFunc(cells, bench.Cell.OnDevice)
	if b.plot == "" {
		return nil
	}
	if err := bench.CheckPlot(b.plot, cells); err != nil {
		return err
	}
	b.peers, err = bench.Load(b.peerFiles...)
	return err
}

func (b *benchCommand) run(cmd *cobra.Command) error {
	if err := b.prepare(); err != nil {
		return usageError{err}
	}
	rank := func(ctx context.Context, c *comm.Comm) error { return b.rank(ctx, cmd, c) }
	if !b.goroutines {
		return b.job.run(cmd, rank)
	}
	ranks := b.job.Ranks
	b.job.Ranks = 1
	return b.job.run(cmd, func(ctx context.Context, _ *comm.Comm) error { return comm.Run(ctx, ranks, rank) })
}

func (b *benchCommand) rank(ctx context.Context, cmd *cobra.Command, c *comm.Comm) error {
	cells, err := b.cells(c.Size())
	if err != nil {
		return err
	}
	runner := bench.Runner{Time: b.time, Floors: true}
	if c.Rank() > 0 {
		return runner.Run(ctx, c, cells)
	}

	var results []bench.Result
	table, encoder := bench.Table{To: cmd.OutOrStdout()}, bench.Encoder{To: cmd.OutOrStdout()}
	progress := bench.NewProgress(cmd.ErrOrStderr())
	runner.Starting = func(k bench.Cell) {
		if !b.json || !bench.NewProgress(encoder.To).Visible() { // JSON leaves its last line open
			progress.Show(len(results), len(cells), k.String())
		}
	}
	runner.Report = func(r bench.Result) error {
		if results = append(results, r); b.json {
			return encoder.Add(r)
		}
		progress.Clear()
		var next bench.Cell
		if len(results) < len(cells) {
			next = cells[len(results)]
		}
		return table.Add(r, next)
	}
	err = profiled(b.profile, func() error { return runner.Run(ctx, c, cells) })
	if b.json {
		err = errors.Join(err, encoder.Close())
	}
	if progress.Clear(); err != nil || b.plot == "" {
		return err
	}
	return bench.Plot(b.plot, append(results, slices.DeleteFunc(b.peers, bench.Result.Ours)...))
}

// profiled runs f, under the CPU profiler if there is a path.
func profiled(path string, f func() error) error {
	if path == "" {
		return f()
	}
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	if err = pprof.StartCPUProfile(file); err == nil {
		err = f()
		pprof.StopCPUProfile()
	}
	return errors.Join(err, file.Close())
}
