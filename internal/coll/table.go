package coll

import (
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/reduceops"
)

// Route is the memory and the engine that an operation's data goes through.
type Route uint8

// The routes.
const (
	Host Route = iota
	Direct
	Staged
	NCCL
	// RouteCount bounds the routes.
	RouteCount
)

// String returns host, direct, staged or nccl.
func (r Route) String() string { return [RouteCount]string{"host", "direct", "staged", "nccl"}[r] }

// Entry is a row of the table of algorithms.
type Entry struct {
	Algorithm
	Name  string
	Route Route
	// Reason says why it is chosen. Without one, that is the last refusal of an earlier row.
	Reason string
	// Blocks is true if it never posts on a stream.
	Blocks bool
	// NeedsHeaders is true if each run follows a header exchange in its lane, even when it is prepared.
	NeedsHeaders bool
}

const (
	allOnHost    = "all buffers are on the host"
	takesPointer = "the transport takes device pointers"
	// notApplicable is a refusal that explains nothing to a user.
	notApplicable = "not applicable"
)

// table is the only place where a route is chosen: the first row whose Check passes runs.
var table = [...]Entry{
	{Algorithm: ringAlgorithm{}, Name: "ring", Route: Host, Reason: allOnHost, Blocks: true},
	{Algorithm: p2pAlgorithm{}, Name: "p2p", Route: Host, Reason: allOnHost, Blocks: true},
	{Algorithm: hostAlgorithm{}, Name: "host", Route: Host, Reason: allOnHost, Blocks: true, NeedsHeaders: true},
	{Algorithm: ncclAlgorithm{}, Name: "nccl", Route: NCCL, Reason: takesPointer, NeedsHeaders: true},
	{Algorithm: ipcAlgorithm{}, Name: "ipc", Route: Direct, Reason: "ranks map each other's device memory"},
	{Algorithm: mpiAlgorithm{}, Name: "mpi", Route: Direct, Reason: takesPointer, Blocks: true, NeedsHeaders: true},
	{Algorithm: stagedAlgorithm{}, Name: "staged", Route: Staged},
}

// Choice is the row that runs an operation, and why.
type Choice struct {
	*Entry
	Why string
}

// Choose returns the first row whose Check passes. The last row takes everything.
func Choose(q Query) Choice {
	var why string
	for i := 0; ; i++ {
		switch entry, refusal := &table[i], table[i].Check(q); {
		case refusal == "" && entry.Reason != "":
			return Choice{entry, entry.Reason}
		case refusal == "":
			return Choice{entry, why}
		case refusal != notApplicable:
			why = refusal
		}
	}
}

// Init sets up the run's call, whose flags the ranks have combined. If preparing is true and the chosen
// row needs headers, it returns no executable.
func Init(r *Run, preparing bool) (Choice, Executable, error) {
	q := Query{Signature: *r.Call.Header(), Size: r.Call.Size, Flags: r.Call.All, Caps: r.Team.Caps}
	q.Count = r.Call.Count // which the header of a vector collective leaves out
	if !preparing {        // a prepared run that has exchanged headers is a plain call from here on
		q.PreparedID = 0
	}
	for {
		choice := Choose(q)
		if preparing && choice.NeedsHeaders {
			return choice, nil, nil
		}
		if executable, err := choice.Init(r); executable != nil || err != nil {
			return choice, executable, err
		}
		q.Flags |= transport.Unexportable // mapping is the only set-up that may fail without an error
	}
}

// checkDevicePointers returns why no algorithm on caps may be given the operation's device pointers.
func checkDevicePointers(q Query, caps *transport.Capabilities) (refusal string) {
	switch why := caps.Refuses[q.Kind.Class()]; {
	case why != "":
		return why
	case q.Flags&transport.OnHost != 0:
		return "some buffers are on the host and some on a device"
	case q.Operator == reduceops.OpUser:
		return "a user's operator runs on the host"
	}
	return ""
}

// checkLibrary is checkDevicePointers for a library that moves and reduces the data itself.
func checkLibrary(q Query, caps *transport.Capabilities) (refusal string) {
	switch why := checkDevicePointers(q, caps); {
	case why != "":
		return why
	case caps.NeedsExportable && q.Flags&transport.Unexportable != 0:
		return "some device memory is pool, virtual or managed memory, on which MPI libraries can fail"
	case q.Flags&transport.Strided != 0:
		return "the transport takes only contiguous device memory"
	case q.isReduction() && (caps.Reduces == nil || !caps.Reduces(q.Kind, q.Type, q.Operator)):
		return "the transport is not trusted with this reduction on a device"
	}
	return ""
}

func (q *Query) isReduction() bool { return q.Kind.Collective() && q.Kind.Shape().Reduces }
func (q *Query) isOnHost() bool    { return q.Flags&transport.OnDevice == 0 }
