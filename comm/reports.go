package comm

import (
	"time"

	"github.com/gpucomm/gpucomm/internal/core"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// Route is the data path of an operation.
type Route struct {
	// Transport is shm, mpi, tiered (shm inside nodes and MPI between them) or nccl.
	Transport string `json:"transport"`
	// Direct is true if device pointers go to the transport.
	Direct bool `json:"direct"`
	// Staged is true if device memory goes through pinned host memory.
	Staged bool `json:"staged"`
	// Blocks is true if [Comm.Enqueue] has to wait for the operation, as Do does.
	Blocks bool `json:"blocks"`
	// Reason says why.
	Reason string `json:"reason"`
}

// String formats the route, as in "staged over mpi (NO_GPU_REDUCE_OPS: ...)".
func (r Route) String() string { return core.Route(r).String() }

// Explain returns the route that op would take if all ranks passed the same kinds of memory. It is
// local. For an op with bad arguments the route has only a Reason.
//
// An operation is staged after all if a rank then fails to map a peer's memory. [Comm.Stats] has the
// routes that were taken.
func (c *Comm) Explain(op Op) Route { return Route(c.mustGetCore().Explain(op.inner)) }

// Stats is what this rank has done on a communicator and its lanes.
type Stats struct {
	// Operations has an entry for each operation and route that has succeeded.
	Operations []OperationStats `json:"operations"`
	// PinnedPeak is the most memory that the rank has pinned for staging, on any communicator.
	PinnedPeak int `json:"pinned_peak"`
}

// OperationStats adds up the runs of one operation on one route.
type OperationStats struct {
	Operation string `json:"operation"`
	// Route is host, direct, staged or nccl: the route taken, even where [Comm.Explain] predicted another.
	Route string `json:"route"`
	Calls int    `json:"calls"`
	// Bytes adds up the larger of each call's src and dst.
	Bytes int `json:"bytes"`
	// Time runs from each call to its end. Reading the clock would slow host operations under 16 KiB,
	// so for those it adds every long wait, and estimates the rest from a sample of the calls.
	Time time.Duration `json:"time"`
	// Blocked counts those of Calls that [Comm.Enqueue] did not leave to a stream, but waited for as Do does.
	Blocked int `json:"blocked"`
}

// Stats returns the counts so far.
func (c *Comm) Stats() Stats {
	stats := Stats{PinnedPeak: c.mustGetCore().GetPinnedPeak()}
	for row := range c.toCore().OperationStats {
		stats.Operations = append(stats.Operations, OperationStats(row))
	}
	return stats
}

// Setting is the value of a setting, and where it came from. In order of precedence that is another rank
// (whose more cautious value holds), option, environment, build tag or build (a linker flag), or default.
type Setting struct {
	Name   string `json:"name"`
	Value  string `json:"value"`
	Source string `json:"source"`
}

// Info describes how a rank has joined its job.
type Info struct {
	Launcher string    `json:"launcher"`
	Settings []Setting `json:"settings"`
	// MPI is nil if none was loaded.
	MPI *MPIInfo `json:"mpi,omitempty"`
	// Routes has the route of contiguous device memory for each class of operation.
	Routes []ClassRoute `json:"routes"`
}

// MPIInfo describes the MPI library that was loaded, and what gpucomm passes to it.
type MPIInfo struct {
	Name    string `json:"name"`
	Version string `json:"version"`
	Path    string `json:"path"`
	// Evidence says, for each class of operation, why the library is or is not given device pointers.
	Evidence map[string]string `json:"evidence"`
	// Computes lists, for each operator, the types that the library reduces correctly.
	Computes map[string][]string `json:"computes"`
	// Runs is the part of Computes that an AllReduce of device memory leaves to the library under the
	// current settings. It is empty unless GPUCOMM_GPU_AWARE is all.
	Runs map[string][]string `json:"runs"`
}

// ClassRoute is the route of a class of operations.
type ClassRoute struct {
	Class string `json:"class"`
	Route Route  `json:"route"`
}

// Info returns the settings and routes. It is local, and opens no device.
func (c *Comm) Info() Info {
	inner := c.mustGetCore().Info()
	info := Info{Launcher: inner.Launcher, MPI: (*MPIInfo)(inner.MPI)}
	for _, s := range inner.Settings {
		info.Settings = append(info.Settings, Setting(s))
	}
	for class, route := range inner.Routes {
		info.Routes = append(info.Routes, ClassRoute{transport.Class(class).String(), Route(route)})
	}
	return info
}
