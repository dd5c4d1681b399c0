// Package nvml describes a node's GPUs, the links between them and the CPUs near them.
//
// It loads the driver's libnvidia-ml.so.1 at run time, and needs no cgo. With the build tag nocuda,
// [Query] returns an error that says so.
package nvml

import "fmt"

// Topology is what NVML knows of a node. NVML sees every GPU, whatever CUDA_VISIBLE_DEVICES says, and
// may order them differently from CUDA: match them by UUID.
type Topology struct {
	Driver string `json:"driver"` // the version, such as "550.54.15"
	GPUs   []GPU  `json:"gpus"`
	Links  []Link `json:"links"` // one for each pair of GPUs
}

// GPU is one physical GPU. What the driver does not tell, as in some virtual machines, is left empty.
type GPU struct {
	Index       int    `json:"index"` // as nvidia-smi numbers them
	Name        string `json:"name"`
	UUID        string `json:"uuid"`
	BusID       string `json:"bus_id,omitempty"`
	MemoryBytes uint64 `json:"memory_bytes,omitempty"`
	CPUs        string `json:"cpus,omitempty"` // the nearest ones, as taskset -c takes them: "0-15,32-47"
}

// Link is how two GPUs reach each other.
type Link struct {
	From    int  `json:"from"` // the lower index
	To      int  `json:"to"`
	NVLinks int  `json:"nvlinks"` // the active ones, direct or through an NVSwitch
	PCIe    Path `json:"pcie"`
}

// String gives the best connection, such as "12 x NVLink" or "PCIe (one switch)".
func (l Link) String() string {
	if l.NVLinks > 0 {
		return fmt.Sprintf("%d x NVLink", l.NVLinks)
	}
	return fmt.Sprintf("PCIe (%s)", l.PCIe)
}

// Path is the farthest point that PCIe traffic between two GPUs passes.
type Path string

// The paths, nearest first.
const (
	SameBoard       Path = "same board"
	OneSwitch       Path = "one switch"
	SeveralSwitches Path = "several switches"
	HostBridge      Path = "host bridge"
	SameNUMANode    Path = "same NUMA node"
	AcrossNUMANodes Path = "across NUMA nodes"
	UnknownPath     Path = "unknown"
)
