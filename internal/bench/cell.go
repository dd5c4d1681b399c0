// Package bench times operations, checks their results, and prints and plots the figures.
//
// The method, which the C timer in bench/timer shares: ranks meet at a barrier and make a batch of calls
// on the same buffers, rotating the root. Each call builds its Op, and wraps its Go slices, inside the
// timing. A batch takes as long as its slowest rank. The batches that find how many calls fill a sixth
// of the cell's time are the warm-up, and the figure is the median of the next three to five. One more
// call, on known inputs, is then checked, and Stats gives its route.
package bench

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// The modes.
const (
	// Reused leaves the buffers untouched between calls, as OSU and nccl-tests do.
	Reused = "reused"
	// Fresh rewrites the input before each call and reads the output after it, inside the timing,
	// as a solver does.
	Fresh = "fresh"
)

// The operations beyond those of package conformance.
const (
	// PingPong passes one message around the ring of ranks. Its time is that of one hop.
	PingPong = "PingPong"
	// Ghosts is a Pull from the other ranks only, into copies that are in rank order. In the operation
	// Pull each copy comes from any rank.
	Ghosts = "Ghosts"
	// CombineValue is comm.Combine of one float64 with Sum.
	CombineValue = "CombineValue"
	// Copy is a floor: every rank copies a block of its own.
	Copy = "Copy"
	// Combine is the floor of reductions: every rank combines one block of its own into another.
	Combine = "Combine"
	// Download is the floor of the staged route: every rank copies a block from its GPU to pinned memory.
	Download = "Download"
	// Idle makes no call, so it times what the loop and fresh mode add to any other.
	Idle = "Idle"
)

// The values that the fields of a [Cell] take.
var (
	Operations = slices.Concat([]string{PingPong}, conformance.Operations, []string{Ghosts, CombineValue, Copy, Combine, Download, Idle})
	Modes      = []string{Reused, Fresh}
	Verbs      = []string{conformance.Do.String(), conformance.Start.String(), conformance.Enqueue.String()}
	Memories   = []string{conformance.Slice.String(), conformance.AllocHost.String(), conformance.Device.String()}
)

// Cell is one thing to time. Its JSON is a stored format, so the zero value of a new field keeps
// the meaning of a file without it.
type Cell struct {
	Operation string `json:"operation"`
	// Bytes is the length of a block: what one rank has for one other, as in OSU.
	Bytes     int    `json:"bytes"`
	Mode      string `json:"mode"`
	Verb      string `json:"verb"`
	Memory    string `json:"memory"`
	Type      string `json:"type"`
	Operator  string `json:"operator"`
	InPlace   bool   `json:"in_place,omitempty"`
	Unaligned bool   `json:"unaligned,omitempty"`
	// Strided makes the buffers tiles with rows of 4 KiB.
	Strided bool `json:"strided,omitempty"`
	Lane    int  `json:"lane,omitempty"`
	// Prepared times runs of the result of Comm.Prepare, or of a peer's persistent form.
	Prepared bool `json:"prepared,omitempty"`
}

const rowBytes = 4 << 10

// Variant describes the cell without its operation and size, and leaves out what is usual.
func (k Cell) Variant() string {
	var words []string
	add := func(unusual bool, word string) {
		if unusual {
			words = append(words, word)
		}
	}
	add(k.Memory != "", k.Memory)
	add(k.Mode != "", k.Mode)
	add(k.Verb != Verbs[0], k.Verb)
	add(k.Type != conformance.Types[0], k.Type)
	add(k.Reduces() && k.Operator != "Sum", k.Operator)
	add(k.InPlace, "in-place")
	add(k.Unaligned, "unaligned")
	add(k.Strided, "strided")
	add(k.Prepared, "prepared")
	add(k.Lane != 0, fmt.Sprint("lane ", k.Lane))
	return strings.Join(words, " ")
}

// String describes the cell.
func (k Cell) String() string { return fmt.Sprintf("%s %d B %s", k.Operation, k.Bytes, k.Variant()) }

// Check reports the first field that has no meaning.
func (k Cell) Check() error {
	for _, field := range []struct {
		name, value string
		choices     []string
	}{
		{"operation", k.Operation, Operations}, {"mode", k.Mode, Modes}, {"verb", k.Verb, Verbs}, {"memory", k.Memory, Memories},
		{"type", k.Type, conformance.Types}, {"operator", k.Operator, conformance.Operators(k.Type)},
	} {
		if !slices.Contains(field.choices, field.value) {
			return fmt.Errorf("the %s %q is not one of %s", field.name, field.value, strings.Join(field.choices, ", "))
		}
	}
	if k.Bytes < 0 || k.Bytes%conformance.ElementSize(k.Type) != 0 {
		return fmt.Errorf("%d bytes are no whole number of %s", k.Bytes, k.Type)
	}
	if err := checkLane(k.Lane); err != nil {
		return err
	}
	if k.Prepared && !k.canPrepare() {
		return fmt.Errorf("the operation %s cannot be prepared", k.Operation)
	}
	if k.Operation == CombineValue && k != k.toCombineValue() {
		return errors.New("the operation CombineValue takes only 8 bytes of float64 with Sum, on slice memory, with the verb do")
	}
	if k.Operation == Combine && !k.combinesLocally() {
		return errors.New("the floor Combine needs contiguous host memory and a built-in operator")
	}
	if k.Operation == Download && !k.OnDevice() {
		return errors.New("the floor Download needs device memory")
	}
	return nil
}

func checkLane(lane int) error {
	if lane < 0 || lane > comm.MaxLane {
		return fmt.Errorf("lane %d is out of range [0, %d]", lane, comm.MaxLane)
	}
	return nil
}

// toCombineValue returns the CombineValue cell with k's mode and lane, which are all that can vary.
func (k Cell) toCombineValue() Cell {
	return Cell{Operation: CombineValue, Bytes: 8, Mode: k.Mode, Verb: Verbs[0], Memory: Memories[0], Type: "float64", Operator: "Sum", Lane: k.Lane}
}

// OnDevice reports whether the buffers are device memory.
func (k Cell) OnDevice() bool { return k.Memory == conformance.Device.String() }

// Reduces reports whether the operation takes an operator.
func (k Cell) Reduces() bool { return k.Operation == Combine || conformance.Reduces(k.Operation) }

// Sparse reports whether the operation follows a plan.
func (k Cell) Sparse() bool {
	return k.Operation == "Pull" || k.Operation == "Push" || k.Operation == Ghosts
}

// IsFloor reports whether the ranks work alone.
func (k Cell) IsFloor() bool {
	return k.Operation == Copy || k.Operation == Combine || k.Operation == Download || k.Operation == Idle
}

// Collective reports whether the operation is a collective on whole blocks.
func (k Cell) Collective() bool { return k.kind().Collective() }

// Moves reports whether the operation passes whole blocks between ranks, and combines nothing.
func (k Cell) Moves() bool {
	return k.Operation == PingPong || k.Operation == "SendRecv" || k.Collective() && !k.Reduces() && k.kind() != transport.Barrier
}

func (k Cell) kind() transport.Kind {
	for kind := range transport.Kinds {
		if kind.Shape().Name == k.Operation {
			return kind
		}
	}
	return transport.Send
}

func (k Cell) hasInPlaceForm() bool {
	s := k.kind().Shape()
	return k.Collective() && (s.Reduces || s.SrcSplit != s.DstSplit)
}

func (k Cell) canPrepare() bool {
	return !k.IsFloor() && k.Operation != CombineValue && conformance.CanPrepare(k.Operation)
}

func (k Cell) combinesLocally() bool { return !k.OnDevice() && k.Operator != "Func" && !k.Strided }

// floor returns the local work that stands beside the cell: a block combined or copied, or a block
// for each rank where every rank receives as many. If the cell is staged, those bytes cross PCIe.
func (r Result) floor() Cell {
	k := r.Cell
	f := Cell{Operation: Copy, Bytes: k.Bytes, Mode: k.Mode, Verb: Verbs[0], Memory: k.Memory, Type: k.Type, Operator: k.Operator}
	if s := k.kind().Shape(); s.DstSplit && !s.ToRoot {
		f.Bytes *= r.Ranks
	} else if k.Reduces() && f.combinesLocally() {
		f.Operation = Combine
	}
	if r.Route.Staged {
		f.Operation = Download
	}
	return f
}

// busBytes returns the bytes from which nccl-tests derives the algorithm's bandwidth, and the factor
// that makes it the bus bandwidth.
func (k Cell) busBytes(ranks int) (bytes, factor float64) {
	n := float64(ranks)
	switch s := k.kind().Shape(); {
	case s.SrcSplit || s.DstSplit:
		return float64(k.Bytes) * n, (n - 1) / n
	case k.kind() == transport.AllReduce:
		return float64(k.Bytes), 2 * (n - 1) / n
	}
	return float64(k.Bytes), 1
}

// trial returns the case whose buffers and check serve the cell.
func (k Cell) trial(ranks int) conformance.Case {
	size := conformance.ElementSize(k.Type)
	c := conformance.Case{
		Operation: k.Operation, Type: k.Type, Operator: k.Operator, Count: k.Bytes / size, Root: ranks - 1, Even: true,
		Memory:  []conformance.Memory{conformance.Memory(slices.Index(Memories, k.Memory))},
		Verb:    conformance.Verb(slices.Index(Verbs, k.Verb)),
		Strided: k.Strided, Width: rowBytes / size, InPlace: k.InPlace, Unaligned: k.Unaligned, Prepared: k.Prepared,
	}
	switch {
	case k.Operation == PingPong || k.IsFloor():
		c.Operation, c.PingPong = "SendRecv", k.Operation == PingPong
	case k.Operation == Ghosts:
		c.Operation, c.Ghosts = "Pull", true
	case k.Operation == CombineValue:
		c.Operation = "AllReduce"
	}
	return c
}
