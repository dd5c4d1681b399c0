package core

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/cuda"
	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/internal/bootstrap"
	"github.com/gpucomm/gpucomm/internal/coll"
	"github.com/gpucomm/gpucomm/internal/coll/ipc"
	"github.com/gpucomm/gpucomm/internal/coll/p2pcoll"
	"github.com/gpucomm/gpucomm/internal/config"
	"github.com/gpucomm/gpucomm/internal/freelist"
	"github.com/gpucomm/gpucomm/internal/gpu"
	"github.com/gpucomm/gpucomm/internal/trace"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/p2p"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
	"github.com/gpucomm/gpucomm/staging"
)

// job is what all of a rank's communicators share.
type job struct {
	bootstrap.Membership
	settings config.Settings

	status        *shm.Status
	nccl          *ncclJob // nil without it
	engine        *p2p.Engine
	scratch       p2pcoll.Scratch
	pool          *staging.Pool
	trace         *trace.Recorder
	progressTimer progressTimer

	nearCaps, farCaps, ncclCaps transport.Capabilities
	// mayStall is false where a stream that waits for a peer could hold up that peer.
	mayStall atomic.Bool

	opening sync.Mutex
	opened  *device.Device
	gpu     atomic.Pointer[coll.GPU]

	mu        sync.Mutex
	contexts  map[uint64]*communicator
	splitting int               // how many Splits are under way
	early     map[uint64][]byte // causes for communicators that those are about to make
	splits    uint32
	users     int // communicators that have not released it
	reapers   sync.WaitGroup
	ended     atomic.Bool

	lastPreparedID atomic.Uint32

	closeBarrier sync.Once
	allClosing   bool        // the result of closeBarrier
	leaveNow     atomic.Bool // ends the leaveDelay of every Close in the background
}

const worldContext = 0

// abandoned keeps alive the memory that MPI may still write to.
var abandoned freelist.List[*communicator]

// GetPool implements [coll.Owner].
func (j *job) GetPool() *staging.Pool { return j.pool }

// GetGPU implements [coll.Owner].
func (j *job) GetGPU() (*coll.GPU, error) { return j.gpuFor(nil) }

func (j *job) capsFor(peer int) *transport.Capabilities {
	if j.Node.Has(peer) && (j.settings.Transport != config.TransportMPI || peer == j.Rank) {
		return &j.nearCaps
	}
	return &j.farCaps
}

func (j *job) device() (*device.Device, error) { return j.adopt(nil) }

// adopt returns the rank's device. If it has none yet and no option gives one, that is d, if given.
func (j *job) adopt(d *device.Device) (_ *device.Device, err error) {
	j.opening.Lock()
	defer j.opening.Unlock()
	switch {
	case j.opened != nil:
	case j.settings.OpenDevice != nil:
		if d, err = j.settings.OpenDevice(j.LocalRank); d == nil && err == nil {
			err = errors.New("the option that gives this rank's device gave nil")
		}
	case d == nil:
		d, err = openDevice(j.settings.Backend, j.LocalRank)
	}
	if j.opened == nil && err == nil {
		j.opened = d
	}
	return j.opened, err
}

func openDevice(backend string, localRank int) (*device.Device, error) {
	if backend == config.BackendSim {
		machine, err := sim.FromEnv()
		if err != nil {
			return nil, err
		}
		return machine.Open(localRank % machine.GPUs())
	}
	count, err := cuda.Count()
	if err != nil {
		return nil, err
	}
	return cuda.Open(localRank % max(count, 1))
}

// gpuFor returns the state on the rank's device, which must be able to stand in for d unless that is nil.
func (j *job) gpuFor(d *device.Device) (*coll.GPU, error) {
	g := j.gpu.Load()
	if g == nil {
		own, err := j.adopt(d)
		if err != nil {
			return nil, err
		}
		g = &coll.GPU{GPU: gpu.GPU{Device: own}}
		g.Registrations = ipc.NewRegistrationCache(&g.GPU, j.Node)
		if j.Goroutines && !own.Info().Isolated {
			j.mayStall.Store(false)
		}
		if !j.gpu.CompareAndSwap(nil, g) {
			g = j.gpu.Load()
		}
	}
	if d != nil && d != g.Device && d.Info().Context != g.Device.Info().Context {
		return nil, fmt.Errorf("a buffer is on %v, in another context than this rank's %v; give Join that device with WithDevice", d, g.Device)
	}
	return g, nil
}

func (j *job) register(c *communicator) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.contexts[c.context] = c
	j.users++
	if cause, ok := j.early[c.context]; ok {
		c.abortSegment(nil, cause)
	}
}

func (j *job) unregister(c *communicator) {
	j.mu.Lock()
	delete(j.contexts, c.context)
	j.mu.Unlock()
	j.engine.Forget()
}

func (j *job) communicators() []*communicator {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Collect(maps.Values(j.contexts))
}

// release frees the job's resources once its last communicator has let go.
func (j *job) release() (err error) {
	j.mu.Lock()
	j.users--
	last := j.users == 0
	j.mu.Unlock()
	if !last {
		return nil
	}
	if g := j.gpu.Load(); g != nil {
		err = errors.Join(g.Registrations.Close(), g.Close())
	}
	return errors.Join(err, j.pool.Close(), j.scratch.Close(), j.Node.Close())
}

// Aborted implements [p2p.Control].
func (j *job) Aborted(context uint64, cause []byte) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if c := j.contexts[context]; c != nil {
		c.abortSegment(nil, cause)
	} else if j.splitting > 0 {
		j.early[context] = cause
	}
}

// Closed implements [p2p.Control].
func (j *job) Closed(context uint64, rank int) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if c := j.contexts[context]; c != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.leftFar[rank] = true
	}
}

// FindOpenRank implements [p2p.Control].
func (j *job) FindOpenRank(context uint64) int {
	j.mu.Lock()
	defer j.mu.Unlock()
	if c := j.contexts[context]; c != nil {
		for _, rank := range c.far {
			if !c.hasLeft(rank) {
				return rank
			}
		}
	}
	return -1
}

// CheckNotAborted implements [p2p.Control].
func (j *job) CheckNotAborted(context uint64) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.contexts[context].segment.CheckNotAborted()
}

// Expects implements [p2p.Control]. A peer may use a new communicator before this rank's Split has made it.
func (j *job) Expects(context uint64) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.splitting > 0 || j.contexts[context] != nil
}

// State implements [p2p.Control].
func (j *job) State(context uint64) (isClosed bool, cause []byte) {
	j.mu.Lock()
	defer j.mu.Unlock()
	switch c := j.contexts[context]; {
	case c == nil:
		return j.splitting == 0, nil
	case c.segment.Broken():
		return false, c.segment.Cause()
	default:
		return c.segment.Left(c.locations[c.rank].Local), nil
	}
}
