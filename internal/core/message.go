package core

import (
	"errors"
	"slices"

	"github.com/gpucomm/gpucomm/internal/coll"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/p2p"
	"github.com/gpucomm/gpucomm/internal/wait"
)

// post hands a send or a receive to the engine.
func (o *operation) post() {
	c, t, m := &o.call, o.task, &o.message
	if o.peer == NoRank {
		o.status.set(NoRank, 0)
		return
	}
	if !t.sparse { // which has filled these in
		m.Address, m.AbortChecker = p2p.Address{Context: o.comm.context, Lane: uint32(t.lane), Tag: uint32(o.tag)}, o
		if m.Send, m.Data = c.Kind == transport.Send, c.Dst; m.Send {
			m.Data = c.Src
		}
	}
	m.Peer, m.UpTo, m.Call, m.Owner = o.comm.jobRank(o.peer), c.Kind == transport.RecvUpTo, c.Signature, o
	t.messages++
	switch m.MatchOnly = t.preparing != nil; {
	case m.MatchOnly:
		m.Lane += laneMatching
	case o.member != nil && o.member.runner != nil:
		o.postPrepared()
		return
	case o.member != nil:
		m.Address = o.member.address
	}
	o.postTraceTime = o.waiter.Track.Now()
	o.comm.job.engine.Post(&t.batch, m)
}

// traceMatch records the wait for a message's peer. It ends before the message's goroutine starts, whose
// spans are on the same track.
func (o *operation) traceMatch() {
	if o.postTraceTime != 0 {
		o.waiter.Track.Span("waiting for peers", o.postTraceTime)
		o.postTraceTime = 0
	}
}

// postPrepared starts a prepared message that has an executable, and so needs no match.
func (o *operation) postPrepared() {
	if m := o.member; o.task.mayQueue {
		x, c := o.execution, o.describePair()
		x.Call, x.Team, o.choice, c.All = c, &m.team, m.choice, m.flags|c.Flags
		if posted, err := o.tryPost(m.runner); err != nil {
			o.task.fail(o, err)
			return
		} else if posted {
			return
		}
	}
	o.spawnPair(0, nil)
}

// firstMessage returns the operation that the wait for all of the task's messages is put down to.
func (t *task) firstMessage() *operation {
	return t.operations[slices.IndexFunc(t.operations, func(o *operation) bool { return o.message.AbortChecker != nil })]
}

// awaitMessages waits for the task's messages, all of which are among ops, and issues those left to a stream.
func (t *task) awaitMessages(ops []*operation) {
	first := t.firstMessage()
	t.waiter.AbortChecker, t.waiter.Waited, t.waiter.Depth = first, 0, 0
	if err := t.comm.job.engine.Wait(&t.waiter, &t.batch); err != nil {
		culprit := first
		for _, o := range t.operations {
			if &o.message == t.batch.Culprit() {
				culprit = o
			}
		}
		ended := t.ctx.Err() != nil && errors.Is(err, t.ctx.Err())
		t.report(culprit, err, t.onlyReceives && t.batch.Harmless() && (ended || errors.Is(err, ErrClosed)))
	}
	if t.waiter.Waited != 0 {
		first.traceMatch()
	}
	t.workers.Wait()
	first.waiter.Waited += t.waiter.Waited
	if t.failure.Load() == nil {
		t.noteLengths()
	}
	if t.mayQueue {
		t.issue(ops)
	}
}

// noteLengths records what the receives got.
func (t *task) noteLengths() {
	for _, o := range t.operations {
		if m := &o.message; m.AbortChecker != nil && !m.Send {
			o.call.Count = m.Call.Count
			o.status.set(o.comm.rankOf(m.Peer), m.Call.Count)
		}
	}
}

// pair finishes a matched message that has device memory at either end, as a broadcast between its
// two ranks. So messages take the routes of collectives, and need no pipeline of their own.
type pair struct {
	team    coll.Team
	call    transport.Call
	label   transport.Signature
	members [2]int
	now     link
	token   uint32
	payload []byte
	work    func()

	isDescribed bool // call refers to the message's memory
}

func (o *operation) getPair() *pair {
	if o.pair == nil {
		o.pair = &pair{work: func() {
			run := o.runPair
			if o.pair.payload != nil {
				run = o.upload
			} else if o.message.IndexList != nil && o.task.preparing == nil {
				run = o.runIndexedPair
			}
			if err := run(); err != nil {
				o.task.fail(o, err)
			}
			o.task.workers.Done()
		}}
	}
	return o.pair
}

func (o *operation) spawnPair(token uint32, payload []byte) {
	o.traceMatch()
	o.getPair()
	o.pair.token, o.pair.payload = token, payload
	o.task.workers.Add(1)
	go o.pair.work()
}

// StartDeviceTransfer implements [p2p.DeviceHandler].
func (o *operation) StartDeviceTransfer(token uint32) { o.spawnPair(token, nil) }

// Upload implements [p2p.DeviceHandler].
func (o *operation) Upload(payload []byte) { o.spawnPair(0, payload) }

func (o *operation) runPair() error {
	p, job := o.pair, o.comm.job
	if len(o.task.operations) > 1 {
		o.waiter.Policy = &yieldingPolicy
		defer func() { o.waiter.Policy = &job.Node.Policy }()
	}
	c := o.describePair()
	p.members[c.Rank], p.members[1-c.Rank] = job.Rank, o.message.Peer
	p.team = o.comm.connectPair(&p.now, p.members[:], c.Rank, lanePairs, p.token)
	return o.collective(c, &p.team)
}

// connectPair returns the team of a message's sender and receiver, of which this rank has the given role.
// It needs no second team for the proxy, as a message's set-up has ended before its stream begins.
func (c *communicator) connectPair(l *link, ranks []int, role int, firstLane, token uint32) coll.Team {
	team := c.connect(l, ranks, firstLane+uint32(role), getTokenTag(token))
	l.channel.In.Lane = firstLane + uint32(1-role)
	return c.newTeam(team, team, ranks, c.job.capsFor(ranks[1-role]))
}

// describePair returns the message as a broadcast from its sender.
func (o *operation) describePair() *transport.Call {
	p, m := o.getPair(), &o.message
	if p.label = m.Call; o.call.Kind.Message() {
		p.label.Kind = transport.Send
	}
	p.call = transport.Call{Signature: m.Call, Label: &p.label, Rank: 1, Size: 2, Dst: m.Data}
	p.call.Kind, p.call.Operator, p.call.Root, p.isDescribed = transport.Broadcast, 0, 0, true
	if m.Send {
		p.call.Rank, p.call.Src = 0, m.Data
	}
	p.call.SetFlags()
	if len(o.task.operations) > 1 && p.call.Flags&transport.OnDevice != 0 && !o.comm.job.pool.Overlaps(&p.call) {
		p.call.Flags |= transport.Lengthy
	}
	return &p.call
}

// upload finishes a receive into device memory of a short message that has come from a host.
func (o *operation) upload() error {
	x := o.execution
	o.choice = coll.Choose(coll.Query{Signature: o.call.Signature, Size: 2, Flags: transport.OnHost | transport.OnDevice, Caps: &o.comm.laneCaps})
	if err := x.Fence.Wait(&o.waiter); err != nil {
		return err
	}
	return x.Copy(&o.message.Data, new(memory.Of(o.pair.payload)))
}

// yieldingPolicy never spins: the pairs of one call may have a single core between them.
var yieldingPolicy = wait.NewPolicy(2, 1, true)
