package core

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/internal/coll"
	"github.com/gpucomm/gpucomm/internal/coll/hier"
	"github.com/gpucomm/gpucomm/internal/coll/mpicoll"
	"github.com/gpucomm/gpucomm/internal/config"
	"github.com/gpucomm/gpucomm/internal/freelist"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
)

// Comm is a set of ranks that communicate. It is safe for concurrent use.
type Comm struct {
	*communicator
	lane int
	view bool // made by Lane
}

// communicator is what all lanes of a Comm share.
type communicator struct {
	job       *job
	context   uint64
	name      string // the same on all its ranks
	rank      int
	ranks     []int       // in the job, by rank
	index     map[int]int // the inverse; nil where it is the same
	locations []hier.RankLocation
	near      []int // the job ranks that are on this node
	far       []int // and those that are not
	segment   *shm.CommSegment

	resources      coll.Resources
	prepared       preparedSet
	caps, laneCaps transport.Capabilities // of lane 0, and of the others
	lanes          lanes
	idleTask       atomic.Pointer[task]
	idleTasks      freelist.List[*task]
	stats          counters
	lastPlan       atomic.Uint32
	splitCount     atomic.Uint32
	nccl           ncclState
	proxy          proxy

	// pending counts the calls under way, and has closing added once Close has begun.
	pending   atomic.Int64
	closed    atomic.Bool // pending operations must end
	enqueued  enqueueLog
	closeOnce sync.Once

	mu               sync.Mutex
	cause            error
	leftFar          map[int]bool
	deferredReleases []func()
	plans            map[*Plan]bool // those that hold device memory
}

const closing = 1 << 40

// Rank is comm.Comm.Rank.
func (c *Comm) Rank() int { return c.rank }

// Size is comm.Comm.Size.
func (c *Comm) Size() int { return len(c.ranks) }

// Node is comm.Comm.Node.
func (c *Comm) Node() int { return c.locations[c.rank].Node }

// LocalRank is comm.Comm.LocalRank.
func (c *Comm) LocalRank() int { return c.locations[c.rank].Local }

// Device is comm.Comm.Device.
func (c *Comm) Device() (*device.Device, error) {
	d, err := c.job.device()
	if err != nil {
		return nil, fmt.Errorf("gpucomm: %w", err)
	}
	return d, nil
}

// newCommunicator makes the communicator of the given job ranks, whose room on this node is at offset.
func (j *job) newCommunicator(name string, context uint64, ranks []int, offset int) (*Comm, error) {
	c := &communicator{job: j, name: name, context: context, ranks: ranks, leftFar: map[int]bool{}, plans: map[*Plan]bool{}}
	if context != worldContext {
		c.index = make(map[int]int, len(ranks))
	}
	nodes := map[int]*hier.RankLocation{} // the next free place on each
	for i, rank := range ranks {
		next := nodes[j.NodeOf[rank]]
		if next == nil {
			next = &hier.RankLocation{Node: len(nodes)}
			nodes[j.NodeOf[rank]] = next
		}
		c.locations = append(c.locations, *next)
		if next.Local++; c.index != nil {
			c.index[rank] = i
		}
		if j.Node.Has(rank) {
			c.near = append(c.near, rank)
		} else {
			c.far = append(c.far, rank)
		}
	}
	c.rank, c.enqueued.comm, c.prepared.comm = c.rankOf(j.Rank), c, c
	var err error
	if c.segment, err = j.Node.OpenCommSegment(offset, c.near); err != nil {
		return nil, err
	}
	zero := &c.lanes.zero
	c.resources = coll.Resources{Context: context, Node: j.Node, Segment: c.segment, Owner: j}
	zero.Team = c.newTeam(c.newHostTeam(0, 0, &zero.flat), c.newHostTeam(1, laneEnqueued, new(link)), ranks, &c.caps)
	if context == worldContext && j.MPI != nil && !c.inMemory() {
		zero.Team.Team = &mpicoll.Team{Team: zero.Team.Team, Engine: j.MPI, Poll: j.engine.Poll, Abandon: j.engine.Abandon, Context: context}
	}
	zero.makeResident(c)
	c.setCapabilities()
	j.register(c)
	return &Comm{communicator: c}, nil
}

// inMemory reports whether all the communicator's data moves through shared memory.
func (c *communicator) inMemory() bool {
	return len(c.far) == 0 && c.job.settings.Transport != config.TransportMPI
}

func (c *communicator) isTiered() bool {
	for _, place := range c.locations {
		if place.Local > 0 {
			return len(c.far) > 0 && c.job.settings.Transport != config.TransportMPI
		}
	}
	return false
}

func (c *communicator) newHostTeam(shmTeam int, lane uint32, flat *link) transport.Team {
	all := c.connect(flat, c.ranks, lane, tagCollective)
	if !c.inMemory() && !c.isTiered() {
		return all
	}
	node := c.segment.NewTeam(shmTeam, c.connect(new(link), c.near, lane, tagLargeElements))
	if c.inMemory() {
		return node
	}
	return hier.New(hier.Config{
		Ranks: c.ranks, Places: c.locations, Rank: c.rank, Node: node, Flat: all,
		Across:  func(ranks []int) transport.Team { return c.connect(new(link), ranks, lane, tagLeaders) },
		Scratch: &c.job.scratch, Reproducible: &c.job.settings.Reproducible,
	})
}

func (c *communicator) setCapabilities() {
	j := c.job
	if j.nccl != nil {
		defer func() { c.caps.NCCL = &j.ncclCaps }()
	}
	if c.inMemory() {
		c.caps, c.laneCaps = j.nearCaps, j.nearCaps
		return
	}
	c.caps, c.laneCaps = j.farCaps, j.farCaps
	c.laneCaps.Reduces = nil // MPI's own collectives have one order, and span the job
	if c.context != worldContext {
		c.caps.Reduces = nil
	}
	if c.isTiered() {
		c.caps.Name, c.laneCaps.Name = "tiered", "tiered"
	}
}

// rankOf returns the rank of one of the communicator's job ranks.
func (c *communicator) rankOf(jobRank int) int {
	if c.index == nil || jobRank < 0 {
		return jobRank
	}
	return c.index[jobRank]
}

// jobRank is the inverse of rankOf.
func (c *communicator) jobRank(rank int) int {
	if rank < 0 {
		return rank
	}
	return c.ranks[rank]
}

// enter counts a call, which keeps the communicator's memory mapped until exit.
func (c *communicator) enter() error {
	if n := c.pending.Add(1); n > MaxPending {
		return c.refuse(n)
	}
	return nil
}

func (c *communicator) refuse(n int64) error {
	defer c.exit()
	if n >= closing {
		return fmt.Errorf("gpucomm: %w", ErrClosed)
	}
	err := fmt.Errorf("rank %d has passed the limit of %d pending calls on a communicator", c.rank, MaxPending)
	c.abort(err)
	return fmt.Errorf("gpucomm: %w", err)
}

func (c *communicator) exit() { c.pending.Add(-1) }
