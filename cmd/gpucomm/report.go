package main

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"text/tabwriter"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
)

// rankLocation is where a rank runs.
type rankLocation struct {
	Rank    int    `json:"rank"`
	Node    int    `json:"node"`
	Host    string `json:"host"`
	Backend string `json:"backend,omitempty"`
	Device  string `json:"device,omitempty"`
	// NoDevice says why there is none.
	NoDevice string `json:"no_device,omitempty"`
}

func getLocation(c *comm.Comm, withDevice bool) rankLocation {
	p := rankLocation{Rank: c.Rank(), Node: c.Node()}
	p.Host, _ = os.Hostname() // a report can do without
	if !withDevice {
		return p
	}
	if d, err := c.Device(); err != nil {
		p.NoDevice = err.Error()
	} else {
		p.Backend, p.Device = d.Info().Backend, d.String()
	}
	return p
}

// layout is the shape of a job.
type layout struct {
	Launcher  string         `json:"launcher"`
	Ranks     int            `json:"ranks"`
	Nodes     int            `json:"nodes"`
	Locations []rankLocation `json:"places"`
}

func newLayout(c *comm.Comm, locations []rankLocation) layout {
	last := slices.MaxFunc(locations, func(a, b rankLocation) int { return a.Node - b.Node })
	return layout{c.Info().Launcher, c.Size(), last.Node + 1, locations}
}

// maxListed keeps the text for a large job on a screen. The JSON has everything.
const maxListed = 16

func (l layout) print(w io.Writer) {
	fmt.Fprintf(w, "Job: %s on %s (launcher: %s)\n", formatCount(l.Ranks, "rank"), formatCount(l.Nodes, "node"), l.Launcher)
	for _, p := range l.Locations[:min(len(l.Locations), maxListed)] {
		device := p.Device + p.NoDevice
		if device == "" {
			device = "no device asked for"
		}
		fmt.Fprintf(w, "  rank %d\t%s\t%s\n", p.Rank, p.Host, device)
	}
	if len(l.Locations) > maxListed {
		fmt.Fprintf(w, "  and %d more, which --json lists\n", len(l.Locations)-maxListed)
	}
}

func formatCount(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

// printer is a report, whose text has tabs between columns.
type printer interface{ print(io.Writer) }

func writeReport(w io.Writer, report printer, asJSON bool) error {
	if asJSON {
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		return encoder.Encode(report)
	}
	text := bufio.NewWriter(w) // which remembers a failure to write
	table := tabwriter.NewWriter(text, 0, 0, 2, ' ', 0)
	report.print(table)
	return cmp.Or(table.Flush(), text.Flush())
}

// gatherJSON gives rank 0 every rank's value, and the others nil.
func gatherJSON[T any](ctx context.Context, c *comm.Comm, mine T) ([]T, error) {
	text, err := json.Marshal(mine)
	if err != nil {
		return nil, err
	}
	lengths := make([]int, c.Size())
	if err := c.Do(ctx, comm.Gather(buffer.Of(lengths), buffer.Of([]int{len(text)}), 0)); err != nil {
		return nil, err
	}
	texts := make([]buffer.Buffer[byte], c.Size())
	for rank, length := range lengths {
		texts[rank] = buffer.Of(make([]byte, length))
	}
	if err := c.Do(ctx, comm.GatherV(texts, buffer.Of(text), 0)); err != nil || c.Rank() != 0 {
		return nil, err
	}
	all := make([]T, c.Size())
	for rank := range all {
		if err := json.Unmarshal(texts[rank].Host(), &all[rank]); err != nil {
			return nil, fmt.Errorf("the report of rank %d is not valid JSON: %w", rank, err)
		}
	}
	return all, nil
}
