package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/conformance"
)

func init() { commands = append(commands, newCheck) }

func newCheck() *cobra.Command {
	var (
		job    jobFlags
		asJSON bool
		seed   uint64
	)
	cmd := &cobra.Command{
		Use:   "check [-n N]",
		Short: "Run every operation on every route, and check the results",
		Long: `Check runs every operation through Do, Start and Enqueue, at three sizes, on Go
slices, AllocHost memory, device memory, and a mix of host and device, which is
staged. Each also runs prepared, and AllReduce with every type and operator.
Every byte of every buffer, and the bytes around it, are compared with a serial
computation.

It prints the devices and each route that was taken, and fails if anything is wrong.`,
		Example: `  gpucomm check -n 4
  srun -N 2 --ntasks-per-node 4 gpucomm check`,
		Args: noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var wrong error // which leaves the communicator whole, so that MPI ends cleanly
			err := job.run(cmd, func(ctx context.Context, c *comm.Comm) error {
				report, err := check(ctx, c, checkCases(c.Size(), job.hostOnly, seed))
				if c.Rank() != 0 {
					return err
				}
				wrong = report.verdict()
				return errors.Join(err, writeReport(cmd.OutOrStdout(), report, asJSON))
			})
			return errors.Join(err, wrong)
		},
	}
	job.addFlags(cmd, startsOrJoins)
	flags := cmd.Flags()
	flags.BoolVar(&job.hostOnly, "host-only", false, "leave out device memory, so that no GPU is needed")
	flags.BoolVar(&asJSON, "json", false, "print JSON")
	flags.Uint64Var(&seed, "seed", 0, "choose other values, types, roots and layouts")
	return cmd
}

type checkReport struct {
	OK bool `json:"ok"`
	layout
	// Backend and Device are rank 0's.
	Backend string       `json:"backend,omitempty"`
	Device  string       `json:"device,omitempty"`
	MPI     string       `json:"mpi,omitempty"`
	Cases   int          `json:"cases"`
	Seconds float64      `json:"seconds"`
	Routes  []routeTally `json:"routes"`
	// Wrong counts each rank's wrong results, of which Failures has the first few.
	Wrong    int      `json:"wrong"`
	Failures []string `json:"failures"`
}

// check runs the cases. The report is for rank 0, and after an error has only what that rank saw.
func check(ctx context.Context, c *comm.Comm, cases []conformance.Case) (*checkReport, error) {
	began := time.Now()
	mine := findings{Location: getLocation(c, slices.ContainsFunc(cases, usesDevice))}
	err := mine.run(ctx, c, cases)
	var all []findings
	if err == nil {
		all, err = gatherJSON(ctx, c, mine)
	}
	if all == nil {
		all = []findings{mine}
	}
	r := &checkReport{Backend: mine.Location.Backend, Device: mine.Location.Device, Cases: mine.Cases, Routes: []routeTally{}, Failures: []string{}}
	var locations []rankLocation
	for _, theirs := range all {
		r.add(theirs)
		locations = append(locations, theirs.Location)
	}
	if err != nil {
		r.Failures = append(r.Failures, err.Error())
	}
	if mpi := c.Info().MPI; mpi != nil {
		r.MPI = mpi.Name + " " + mpi.Version
	}
	slices.SortStableFunc(r.Routes, func(a, b routeTally) int {
		return cmp.Or(slices.Index(memoryNames, a.Memory)-slices.Index(memoryNames, b.Memory), cmp.Compare(a.Class, b.Class), b.Cases-a.Cases)
	})
	r.layout, r.OK, r.Seconds = newLayout(c, locations), len(r.Failures) == 0, time.Since(began).Seconds()
	return r, err
}

func (r *checkReport) add(f findings) {
	for _, theirs := range f.Routes {
		tally := tallyOf(&r.Routes, theirs.routeTaken)
		tally.Cases = max(tally.Cases, theirs.Cases) // ranks run the same cases
	}
	r.Wrong += f.Wrong
	r.Failures = append(r.Failures, f.Failures[:min(len(f.Failures), maxListed-len(r.Failures))]...)
}

func (r *checkReport) verdict() error {
	if r.Wrong == 0 {
		return nil
	}
	return errors.New(formatCount(r.Wrong, "wrong result"))
}

func (r *checkReport) print(w io.Writer) {
	r.layout.print(w)
	if r.MPI != "" {
		fmt.Fprintln(w, "MPI:", r.MPI)
	}
	if len(r.Routes) > 0 {
		fmt.Fprintln(w, "\nmemory\toperations\tcases\troute\treason")
	}
	for _, t := range r.Routes {
		fmt.Fprintf(w, "%s\t%s\t%d\t%s over %s\t%s\n", t.Memory, t.Class, t.Cases, t.Route, t.Transport, t.Reason)
	}
	fmt.Fprintln(w)
	for _, failure := range r.Failures {
		fmt.Fprintln(w, "FAILED:", failure)
	}
	if r.OK {
		on := map[string]string{"": "host memory only", comm.BackendSim: "the CPU simulation of a GPU"}[r.Backend]
		fmt.Fprintf(w, "ok: %d cases are right on every rank, on %s (%.1f s)\n", r.Cases, cmp.Or(on, r.Device), r.Seconds)
	}
}
