package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device/nvml"
)

func init() { commands = append(commands, newInfo) }

func newInfo() *cobra.Command {
	var (
		job    jobFlags
		asJSON bool
	)
	cmd := &cobra.Command{
		Use:   "info [-n N]",
		Short: "Show the GPUs, the settings, and the route of each class of operation",
		Long: `Info shows this node's GPUs and the links between them, each setting and where it
came from, and the route that device memory takes in each class of operation, with
the reason. Started by mpirun or srun it describes that job, and what is
passed to its MPI library.`,
		Example: `  gpucomm info
  gpucomm info -n 2
  mpirun -n 2 gpucomm info --json`,
		Args: noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			// Tracing here would replace the trace of the user's last job.
			return job.run(cmd, func(ctx context.Context, c *comm.Comm) error {
				locations, err := gatherJSON(ctx, c, getLocation(c, true))
				if err != nil || c.Rank() != 0 {
					return err
				}
				return writeReport(cmd.OutOrStdout(), newInfoReport(c, locations), asJSON)
			}, comm.WithTrace(""))
		},
	}
	job.addFlags(cmd, startsOrJoins)
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

type infoReport struct {
	build
	layout
	Topology   *nvml.Topology    `json:"topology,omitempty"`
	NoTopology string            `json:"no_topology,omitempty"`
	Settings   []comm.Setting    `json:"settings"`
	Routes     []comm.ClassRoute `json:"routes"`
	MPI        *comm.MPIInfo     `json:"mpi,omitempty"`
}

const envTrace = "GPUCOMM_TRACE"

func newInfoReport(c *comm.Comm, locations []rankLocation) *infoReport {
	info := c.Info()
	r := &infoReport{build: thisBuild(), layout: newLayout(c, locations), Settings: info.Settings, Routes: info.Routes, MPI: info.MPI}
	trace := &r.Settings[settingIndex(r.Settings, envTrace)]
	if trace.Value, trace.Source = strings.TrimSpace(os.Getenv(envTrace)), "default"; trace.Value != "" {
		trace.Source = "environment"
	}
	if topology, err := nvml.Query(); err != nil {
		r.NoTopology = err.Error()
	} else {
		r.Topology = &topology
	}
	return r
}

func (r *infoReport) print(w io.Writer) {
	fmt.Fprintf(w, "gpucomm %s\n\n", r.describe())
	r.layout.print(w)
	r.printTopology(w)
	fmt.Fprintln(w, "\nSettings")
	for _, s := range r.Settings {
		fmt.Fprintf(w, "  %s\t%s\t%s\n", s.Name, quoteCell(cmp.Or(s.Value, "-")), s.Source)
	}
	fmt.Fprintln(w, "\nRoutes of device memory")
	for _, class := range r.Routes {
		fmt.Fprintf(w, "  %s\t%v\n", class.Class, class.Route)
	}
	r.printMPI(w)
}

// quoteCell keeps a user's text from breaking a table.
func quoteCell(text string) string {
	if quoted := fmt.Sprintf("%q", text); quoted != `"`+text+`"` {
		return quoted
	}
	return text
}

func (r *infoReport) printTopology(w io.Writer) {
	if r.Topology == nil {
		fmt.Fprintf(w, "\nGPUs: not listed (%s)\n", r.NoTopology)
		return
	}
	fmt.Fprintf(w, "\nGPUs of %s (driver %s)\n", r.Locations[0].Host, r.Topology.Driver)
	for _, g := range r.Topology.GPUs {
		fmt.Fprintf(w, "  %d\t%s\t%.0f GiB\t%s\tCPUs %s\t%s\n", g.Index, g.Name, float64(g.MemoryBytes)/(1<<30), g.BusID, cmp.Or(g.CPUs, "unknown"), g.UUID)
	}
	pairs := map[string][]string{}
	for _, link := range r.Topology.Links {
		pairs[link.String()] = append(pairs[link.String()], fmt.Sprintf("%d-%d", link.From, link.To))
	}
	if len(pairs) > 0 {
		fmt.Fprintln(w, "\nLinks")
	}
	for _, link := range slices.Sorted(maps.Keys(pairs)) {
		if len(pairs) == 1 {
			pairs[link] = []string{"between all"}
		}
		fmt.Fprintf(w, "  %s\t%s\n", link, strings.Join(pairs[link], " "))
	}
}

func (r *infoReport) printMPI(w io.Writer) {
	if r.MPI == nil {
		fmt.Fprintln(w, "\nMPI: not loaded (start gpucomm info with mpirun or srun to see what their library supports)")
		return
	}
	fmt.Fprintf(w, "\nMPI: %s %s (%s)\n", r.MPI.Name, r.MPI.Version, quoteCell(r.MPI.Path))
	for _, class := range slices.Sorted(maps.Keys(r.MPI.Evidence)) {
		fmt.Fprintf(w, "  %s\t%s\n", class, r.MPI.Evidence[class])
	}
	fmt.Fprintln(w, "\nReductions of device memory left to MPI (gpucomm computes the others)")
	if len(r.MPI.Runs) == 0 {
		fmt.Fprintln(w, "  none")
	}
	for _, operator := range slices.Sorted(maps.Keys(r.MPI.Runs)) {
		fmt.Fprintf(w, "  %s\t%s\n", operator, strings.Join(r.MPI.Runs[operator], " "))
	}
}
