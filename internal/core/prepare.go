package core

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/gpucomm/gpucomm/internal/coll"
	"github.com/gpucomm/gpucomm/internal/freelist"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/outcome"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/p2p"
)

// member is one operation of a [Prepared], or one message of a prepared sparse exchange.
type member struct {
	op    Op
	id    uint32 // the same on all its ranks
	count int    // of a vector collective: the most elements in any rank's block
	bytes int    // for Stats

	choice coll.Choice
	flags  transport.Flags // of all its ranks
	team   coll.Team       // which nothing else uses
	link   link
	// With neither of these it runs as a plain call does: a message at address, and a collective in its lane.
	runner  coll.Runner
	poller  coll.Poller
	address p2p.Address

	counter *runCounter // of a collective
	// Of the run in the fast path.
	position position
	sampled  time.Duration

	edges     *edges // of a sparse exchange
	scratches freelist.List[*deviceScratch]
}

// edges has a member for each neighbour of a sparse exchange that gets a message.
type edges struct{ out, in []*member }

func (e *edges) set(message *operation) {
	if message.message.Send {
		e.out[message.edgeIndex] = message.member
	} else {
		e.in[message.edgeIndex] = message.member
	}
}

// Prepare is comm.Comm.Prepare. It is a call whose operations are matched and initialized, but not run.
func (c *Comm) Prepare(ctx context.Context, ops []Op) (*Prepared, error) {
	if err := c.enter(); err != nil {
		return nil, err
	}
	p, t := &Prepared{comm: c.communicator, lane: c.lane}, c.newTask(ctx, c.lane)
	t.preparing = p
	if _, err := t.begin(ops, 0, false); err != nil {
		return nil, err
	}
	if len(ops) > 0 {
		t.await()
		for i, o := range t.operations {
			p.addMember(o, &ops[i])
		}
		c.prepared.add(p) // before the call ends, so that Close finds it
		if err := t.end(); err != nil {
			return nil, errors.Join(err, p.Close())
		}
	}
	return p, nil
}

// describePrepared completes the description of an operation in Prepare, or in a prepared run.
func (o *operation) describePrepared() error {
	c := &o.call
	switch {
	case o.member != nil:
		c.PreparedID = o.member.id
	case c.Kind == transport.RecvUpTo:
		return errors.New("RecvUpTo cannot be prepared, as its length is not fixed; use Recv")
	case c.Kind == transport.Recv && o.peer == AnySource:
		return errors.New("a receive from AnySource cannot be prepared, as its peer is not fixed")
	default:
		c.PreparedID, o.counted = transport.Preparing, true
	}
	o.label.PreparedID = c.PreparedID
	return nil
}

// initMember gives the execution's call an ID, a team of its own and, where it can, an executable.
func (o *operation) initMember() (err error) {
	c, x, m := o.comm, o.execution, new(member)
	o.member = m
	call, flags := x.Call, x.Call.Flags&^transport.Lengthy
	if x.GPU != nil && (!c.job.mayStall.Load() || x.GPU.Device.Info().NoStreamMemOps) {
		flags |= transport.Blocking
	}
	if call.All, err = x.AllReduceFlags(flags); err != nil {
		return err
	}
	id := []uint32{c.job.lastPreparedID.Add(1)%(tokenCount-1) + 1}
	if err := x.Broadcast(memory.Of(id)); err != nil {
		return err
	}
	m.id, m.flags, m.count = id[0], call.All, call.Count
	call.PreparedID, call.Header().PreparedID = m.id, m.id
	if ranks := slices.Clone(x.Team.Ranks); o.call.Kind.Collective() {
		team := c.connect(&m.link, ranks, lanePreparedCollectives, getTokenTag(m.id))
		m.team = c.newTeam(team, team, ranks, x.Team.Caps)
	} else {
		m.team = c.connectPair(&m.link, ranks, call.Rank, lanePreparedPairs, m.id)
		m.address = p2p.Address{Context: c.context, Lane: lanePreparedMessages, Tag: getTokenTag(m.id)}
	}
	if o.task.sparse && call.All&transport.OnHost != 0 { // whose elements the engine gathers and scatters
		return nil
	}
	x.Team = &m.team
	choice, executable, err := coll.Init(&x.Run, true)
	m.choice, o.choice = choice, choice
	m.runner, _ = executable.(coll.Runner)
	m.poller, _ = executable.(coll.Poller)
	return err
}

// addMember takes over what Prepare has made of op, and holds its buffers.
func (p *Prepared) addMember(o *operation, op *Op) {
	m, c := o.member, &o.call
	if m == nil { // its peer is NoRank, or the call has failed
		m = new(member)
	}
	m.op, m.bytes = *op, o.bytes()
	if shape := c.Kind.Shape(); shape.IsVector { // the caller may reuse its lists
		if shape.SrcSplit {
			m.op.src = NewViewList(slices.Clone(c.Srcs))
		}
		if shape.DstSplit {
			m.op.dst = NewViewList(slices.Clone(c.Dsts))
		}
	}
	if c.Kind.Collective() {
		m.counter = p.comm.prepared.getSequence(p.lane).addCounter(m.id)
	}
	for r := range c.Regions {
		r.Mem.Retain()
		p.held = append(p.held, r.Mem)
		if r.OnDevice() && o.getRoute() == coll.Direct {
			p.comm.prepared.isMapped.Store(true)
			r.Stream.Outcomes().Add(outcome.Mark{Log: &p.comm.prepared})
		}
		p.onDevice = p.onDevice || r.OnDevice()
	}
	if p.members = append(p.members, m); len(p.members) == 1 {
		p.signature = c.Signature
	}
	if m.poller != nil && c.Operator != userOperator {
		p.pollerCount++
	}
}

func (m *member) release() (err error) {
	if m == nil {
		return nil
	}
	if m.runner != nil {
		err = m.runner.Release()
	} else if m.poller != nil {
		err = m.poller.Release()
	}
	if m.edges != nil {
		for _, edge := range slices.Concat(m.edges.out, m.edges.in) {
			err = errors.Join(err, edge.release())
		}
	}
	for _, s := range m.scratches.Drain() {
		err = errors.Join(err, s.free())
	}
	m.counter.remove()
	return err
}
