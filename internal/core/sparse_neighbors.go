package core

import (
	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/internal/coll"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/p2p"
)

// neighborExchange is the messages of one Pull or Push.
type neighborExchange struct {
	out, in   end
	copiesOwn bool // what the rank wants of itself needs no message
	progress
}

// progress is how far a neighborExchange has got.
type progress struct {
	sent, received int // neighbours
	copiedOwn      bool
}

// end is the array that is read, or the one that is written. Scattered device elements, and all that a
// Push delivers, go through packed. Others move straight between the array and the transport.
type end struct {
	*side
	array  memory.Region
	packed memory.Region
	edges  []*member // by neighbour, in a prepared run
}

// part finds the elements that are shared with one neighbour, perhaps with the help of window.
func (e *end) part(window *memory.Region, n *neighbour, size int) (*memory.Region, *memory.IndexList) {
	switch index := n.picks.Index; {
	case len(index) == 0:
		*window = memory.Region{}
	case e.packed.Bytes > 0:
		*window = e.packed
		window.Narrow(n.first*size, len(index)*size)
	case n.picks.Run():
		*window = e.array
		window.Narrow(int(index[0])*size, len(index)*size)
	default:
		return &e.array, n.picks
	}
	return window, nil
}

func (e *end) onDevice() bool {
	return e.packed.OnDevice() || e.packed.Bytes == 0 && e.array.OnDevice()
}

// next returns the first neighbour that needs a message after those that are done, or nil. A prepared
// run needs no empty message, as Prepare has compared the calls.
func (p *neighborExchange) next(e *end, done *int) *neighbour {
	for ; *done < len(e.neighbours); *done++ {
		if n := &e.neighbours[*done]; (n != e.own || !p.copiesOwn) && (e.edges == nil || len(n.picks.Index) > 0) {
			return n
		}
	}
	return nil
}

func (c *communicator) planAddress(lane int, call *transport.Signature) p2p.Address {
	return p2p.Address{Context: c.context, Lane: uint32(lane), Tag: tagPlans + uint32(call.Root)}
}

// copyOwn copies what the rank wants of itself, once. Device memory needs a stream.
func (p *neighborExchange) copyOwn(s *device.Stream, size int) error {
	if !p.copiesOwn || p.copiedOwn {
		return nil
	}
	p.copiedOwn = true
	var windows [2]memory.Region
	dst, to := p.in.part(&windows[0], p.in.own, size)
	src, from := p.out.part(&windows[1], p.out.own, size)
	if dst.OnDevice() {
		return memory.QueueCopy(s.Driver(), dst, src)
	}
	memory.CopyPicked(dst, to, src, from, size)
	return nil
}

// setAddress gives m the address of its edge, in a prepared run.
func (e *end) setAddress(m *p2p.EagerMessage, index int) {
	if e.edges != nil {
		m.Address = e.edges[index].address
	}
}

// tryEager moves host messages for as long as they need no waiting beyond a spin, and reports whether
// that was all of them. It copies call by fields: reading whole what was just written in parts stalls.
func (p *neighborExchange) tryEager(c *communicator, lane int, call *transport.Signature) bool {
	var window memory.Region
	var picks *memory.IndexList
	var m p2p.EagerMessage
	m.Address, m.Call.Root, m.Call.ElemSize = c.planAddress(lane, call), call.Root, call.ElemSize
	m.Call.Kind, m.Call.Type, m.Call.Operator = call.Kind, call.Type, call.Operator
	size := int(call.ElemSize)
	for n := p.next(&p.out, &p.sent); n != nil; n = p.next(&p.out, &p.sent) {
		m.Peer, m.Call.Count = c.ranks[n.rank], len(n.picks.Index)
		p.out.setAddress(&m, p.sent)
		if m.Data, picks = p.out.part(&window, n, size); !c.job.engine.TrySend(&m, picks) {
			return false
		}
		p.sent++
	}
	_ = p.copyOwn(nil, size) // which cannot fail on the host
	for n := p.next(&p.in, &p.received); n != nil; n = p.next(&p.in, &p.received) {
		m.Peer, m.Call.Count = c.ranks[n.rank], len(n.picks.Index)
		p.in.setAddress(&m, p.received)
		m.Data, picks = p.in.part(&window, n, size)
		if m.Call.BlockBytes() > transport.EagerBytes || !c.job.engine.TryReceive(&m, picks, &c.job.Node.Policy) {
			return false
		}
		p.received++
	}
	return true
}

// tryPull runs a short and valid Pull of host memory for whoever has the lane, with no operation. If it
// cannot finish, it leaves in begun how far it got.
func (c *communicator) tryPull(op *Op, lane int, prepared *member, begun *progress) (done bool) {
	plan, _ := op.extra.(*Plan)
	dst, src, size := &op.dst, &op.src, int(op.elemSize)
	if plan == nil || plan.comm != c || size == 0 || dst.Bytes != plan.wanted.length*size || src.Bytes != plan.asked.length*size ||
		max(dst.Bytes, len(plan.asked.index)*size) >= timedBytes || dst.OnDevice() || src.OnDevice() || memory.Overlap(dst, src) || src.Mem.Hold() != nil {
		return false
	}
	if dst.Mem.Hold() == nil {
		var p neighborExchange
		var call transport.Signature
		p.out.array = *src
		p.in.array = *dst
		p.out.side, p.in.side, p.copiesOwn = &plan.asked, &plan.wanted, plan.wanted.own != nil
		if prepared != nil {
			p.out.edges, p.in.edges = prepared.edges.out, prepared.edges.in
		}
		call.Count, call.ElemSize, call.Root, call.Kind, call.Type = plan.wanted.length, op.elemSize, plan.number, op.kind, op.elemType
		row := &c.stats[op.kind][coll.Host]
		sampled := row.sample()
		if done = p.tryEager(c, lane, &call); done {
			c.job.status.Called(&call, 0, 0)
			row.add(max(dst.Bytes, src.Bytes), 0, 0, sampled)
		} else {
			*begun = p.progress
		}
		dst.Mem.Release()
	}
	src.Mem.Release()
	return done
}
