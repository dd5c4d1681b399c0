package core

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpucomm/gpucomm/internal/coll"
	"github.com/gpucomm/gpucomm/internal/coll/p2pcoll"
	"github.com/gpucomm/gpucomm/internal/freelist"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/p2p"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
	"github.com/gpucomm/gpucomm/internal/wait"
)

// Lane is comm.Comm.Lane.
func (c *Comm) Lane(k int) *Comm { return &Comm{communicator: c.communicator, lane: k, view: true} }

// The library's own messages have tags and lanes beyond the user's.
const (
	tagCollective = MaxTag + 1 + iota
	tagLeaders
	tagLargeElements
	tagFinalize
	tagPlans = p2p.FirstPlanTag // and up, one for each plan

	// A token, which names a matched message or a prepared operation, is a tag in this range.
	firstTokenTag, tokenCount = MaxTag + 1 + 1<<29, 1 << 29

	// laneMatching is added to a lane for the messages of Prepare, which have no tag of the library's.
	laneMatching = MaxLane + 1
	laneEnqueued = MaxLane + 1 // for the windows of staged operations that were left to a stream
	lanePairs    = MaxLane + 2 // and the next, for the two directions of a matched message
	// The teams of prepared operations.
	lanePreparedPairs       = MaxLane + 4 // and the next
	lanePreparedMessages    = MaxLane + 6
	lanePreparedCollectives = MaxLane + 7
)

func getTokenTag(token uint32) uint32 { return firstTokenTag + token%tokenCount }

// link is a portable group on a channel of its own.
type link struct {
	p2pcoll.Team
	channel p2p.Channel
}

func (c *communicator) connect(l *link, ranks []int, lane, tag uint32) transport.Team {
	address := p2p.Address{Context: c.context, Lane: lane, Tag: tag}
	l.channel.Engine, l.channel.In, l.channel.Out, l.channel.Ranks = c.job.engine, address, address, ranks
	l.Exchanger, l.Ranks, l.Scratch = &l.channel, ranks, &c.job.scratch
	return &l.Team
}

// newTeam returns the team of ranks, whose collectives run on host and the enqueued ones on proxy.
func (c *communicator) newTeam(host, proxy transport.Team, ranks []int, caps *transport.Capabilities) coll.Team {
	return coll.Team{Team: host, Proxy: proxy, Ranks: ranks, Caps: caps, Resources: &c.resources}
}

// lane runs its tasks one at a time, in the order of their calls.
type lane struct {
	coll.Team
	index   int
	flat    link
	shmTeam *shm.Team // the team, if that is one
	// fastPathTask is for a call that is alone. Only a resident lane, which is never closed, has one.
	fastPathTask *task
	// tasks counts the running one and those in the queue. It changes under the lanes' mutex, except
	// that a lone task on a resident lane comes and goes without it.
	tasks       atomic.Int32
	first, last *task
}

// lanes has lane 0, the lanes that have a team in shared memory, and each other lane while it has tasks.
type lanes struct {
	zero     lane
	resident atomic.Pointer[[]*lane] // apart from zero; replaced under mu
	mu       sync.Mutex
	busy     map[int]*lane
	idle     freelist.List[*lane]
}

// findResident returns lane k, or nil unless it is resident.
func (ls *lanes) findResident(k int) *lane {
	if k == 0 {
		return &ls.zero
	}
	if resident := ls.resident.Load(); resident != nil {
		for _, l := range *resident {
			if l.index == k {
				return l
			}
		}
	}
	return nil
}

func (l *lane) makeResident(c *communicator) {
	l.fastPathTask = &task{comm: c, lane: l.index, turn: l}
	l.fastPathTask.add()
	l.shmTeam, _ = l.Team.Team.(*shm.Team)
}

func (ls *lanes) join(t *task) {
	if t.turn = ls.findResident(t.lane); t.turn != nil && t.turn.tasks.CompareAndSwap(0, 1) {
		return
	}
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if t.turn = cmp.Or(ls.findResident(t.lane), ls.busy[t.lane]); t.turn == nil {
		t.turn = ls.open(t.comm, t.lane)
	}
	l := t.turn
	if t.waiting = l.tasks.Add(1) > 1; !t.waiting {
		return
	}
	if l.first == nil {
		l.first = t
	} else {
		l.last.behind = t
	}
	l.last = t
}

func (ls *lanes) open(c *communicator, k int) *lane {
	l := freelist.GetOrNew(&ls.idle)
	l.index, l.Team = k, c.newTeam(c.connect(&l.flat, c.ranks, uint32(k), tagCollective), ls.zero.Proxy, c.ranks, &c.laneCaps)
	if c.inMemory() {
		if shmTeam := c.segment.NewLaneTeam(uint32(k), l.Team.Team); shmTeam != nil {
			l.Team.Team = shmTeam
			l.makeResident(c)
			resident := []*lane{l}
			if earlier := ls.resident.Load(); earlier != nil {
				resident = slices.Concat(*earlier, resident)
			}
			ls.resident.Store(&resident)
			return l
		}
	}
	if ls.busy == nil {
		ls.busy = map[int]*lane{}
	}
	ls.busy[k] = l
	return l
}

func (ls *lanes) leave(t *task) {
	const maxIdle = 16
	l := t.turn
	if l.fastPathTask != nil && l.tasks.CompareAndSwap(1, 0) {
		return
	}
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if l.tasks.Add(-1) > 0 {
		next := l.first
		l.first, next.behind = next.behind, nil
		next.wake <- struct{}{}
	} else if l.fastPathTask == nil {
		delete(ls.busy, t.lane)
		ls.idle.Put(l, maxIdle)
	}
}

// awaitTurn ends with the context too: that breaks the communicator, and so ends the tasks ahead.
func (t *task) awaitTurn() {
	defer t.addLaneWait(wait.Now())
	t.comm.job.progressTimer.startAsyncProgress()
	select {
	case <-t.wake:
	case <-t.ctx.Done():
		t.fail(t.operations[0], t.operations[0].newLaneTimeoutError())
		<-t.wake
	}
}
