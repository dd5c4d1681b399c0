// Package coll chooses the algorithm of an operation, and separates its set-up from its runs.
//
// A plain call is a header exchange, [Init] and one run; a cache makes Init free for a repeated call
// on device memory. Prepare is Init alone, and its runs exchange no header.
package coll

import (
	"github.com/gpucomm/gpucomm/internal/coll/ipc"
	"github.com/gpucomm/gpucomm/internal/gpu"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
	"github.com/gpucomm/gpucomm/staging"
)

// Query is what all ranks of an operation have in common.
type Query struct {
	transport.Signature
	Size  int
	Flags transport.Flags // the union of all ranks'
	Caps  *transport.Capabilities
}

// Algorithm is one way to run some operations.
type Algorithm interface {
	// Check returns "", or the reason why it cannot run the operation. It is pure.
	Check(q Query) (refusal string)
	// Init does all the set-up, and may wait for peers. If some rank cannot set up, it returns nil on all.
	Init(r *Run) (Executable, error)
}

// Executable runs an operation any number of times, and allocates nothing. It is a [Runner] or a [Poller].
type Executable interface {
	// Release undoes Init, once the runs that have begun have ended.
	Release() error
}

// Runner is an [Executable] whose run takes a goroutine or a stream.
type Runner interface {
	Executable
	// Post returns the run as work for the buffers' stream, or nil if this rank has to call Run.
	Post(r *Run) (transport.StreamOp, error)
	// Run runs on the host, after the work on the buffers' streams, until this rank's buffers are complete.
	Run(r *Run) error
}

// Poller is an [Executable] that runs without blocking, so that one goroutine advances many.
type Poller interface {
	Executable
	// Start begins a run, after the previous one has ended.
	Start()
	// Progress does what needs no waiting, and reports whether the run has ended and whether it advanced.
	Progress() (done, advanced bool)
	// AppendAwaited appends the job ranks that the run waits for.
	AppendAwaited(ranks []int) []int
}

// Team is the ranks of an operation, and what connects them.
type Team struct {
	transport.Team
	// Proxy is a second team of the same ranks. An enqueued operation's host work waits for the
	// GPU, and the next call must not wait behind it.
	Proxy transport.Team
	Ranks []int // in the job
	Caps  *transport.Capabilities
	*Resources
}

// Resources is what all teams of a communicator share.
type Resources struct {
	Context uint64 // identifies the communicator
	Node    *shm.Node
	Segment *shm.CommSegment
	Owner   Owner
}

// Owner has the resources that a rank creates late.
type Owner interface {
	// GetPool returns the rank's pinned memory.
	GetPool() *staging.Pool
	// GetGPU opens the rank's device if need be.
	GetGPU() (*GPU, error)
}

// GPU is the library's state on a rank's device.
type GPU struct {
	gpu.GPU
	Registrations *ipc.RegistrationCache
	executables   executableCache
}

// hostOnly is embedded in executables that never post on a stream.
type hostOnly struct{}

func (hostOnly) Post(*Run) (transport.StreamOp, error) { return nil, nil }

// stateless is embedded in executables whose Init holds nothing.
type stateless struct{}

func (stateless) Release() error { return nil }
