package core

import (
	"errors"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// sides returns the plan's sides for the operation's src and dst.
func (o *operation) sides() (out, in *side) {
	if o.call.Kind == transport.Pull {
		return &o.plan.asked, &o.plan.wanted
	}
	return &o.plan.wanted, &o.plan.asked
}

func (o *operation) describeSparse(op *Op) error {
	c := &o.call
	c.Src, c.Dst = op.src, op.dst
	switch {
	case o.plan == nil:
		return errors.New("the plan is nil")
	case o.plan.comm != o.comm:
		return errors.New("the plan was made on another communicator")
	}
	c.Count, c.Root = o.plan.wanted.length, o.plan.number
	out, in := o.sides()
	for r, s := range [...]*side{out, in} {
		region := [...]*memory.Region{&c.Src, &c.Dst}[r]
		if n := c.Elements(region.Bytes); n != s.length {
			return o.lengthError("%s has %d elements, but the plan has %d", o.getArgumentName(region), n, s.length)
		}
	}
	return nil
}

// exchange is one run of a Pull or a Push.
type exchange struct {
	*operation
	neighborExchange
	kernels kernels
}

func (o *operation) runSparse() error {
	c := &o.call
	x := exchange{operation: o}
	x.out.array, x.in.array, x.progress, o.begun = c.Src, c.Dst, o.begun, progress{}
	x.out.side, x.in.side = o.sides()
	if o.task.preparing != nil {
		o.member = &member{edges: &edges{make([]*member, len(x.out.neighbours)), make([]*member, len(x.in.neighbours))}}
		x.copiedOwn = true
	} else if o.member != nil {
		x.out.edges, x.in.edges = o.member.edges.out, o.member.edges.in
	}
	if c.Kind == transport.Pull && c.Flags&transport.OnDevice == 0 {
		return x.pass()
	}
	return x.runPacked()
}

func (x *exchange) runPacked() (err error) {
	c := &x.call
	if c.Flags&transport.OnDevice != 0 {
		defer func() { err = x.endOnDevice(err) }()
		if err := x.packOnDevice(); err != nil {
			return err
		}
	}
	n := len(x.in.index) * int(c.ElemSize)
	if n == 0 || c.Kind == transport.Pull || x.in.packed.Bytes > 0 {
		if err := x.pass(); err != nil || x.in.packed.Bytes == 0 || x.task.preparing != nil {
			return err
		}
		return x.unpackOnDevice()
	}

	// A Push that combines on the host. Targets from the device lie after what is delivered.
	pool, room := &x.comm.job.scratch, n
	if c.Dst.OnDevice() {
		room *= 2
	}
	scratch, err := pool.Get(room)
	if err != nil {
		return err
	}
	defer func() { pool.Return(&x.waiter, scratch, err) }()
	x.in.packed = scratch.Window(0, n)
	if err := x.pass(); err != nil || x.task.preparing != nil {
		return err
	}
	return x.recoverPanic(func() error {
		if c.Dst.OnDevice() {
			return x.combineThroughHost(scratch.Window(n, n))
		}
		x.combine(&c.Dst, x.plan.pushGroups().targets)
		return nil
	})
}

// pass sends and receives the messages. What this rank wants of itself is copied meanwhile, unless it
// changes between host and device.
func (x *exchange) pass() error {
	x.copiesOwn = x.in.own != nil && x.in.onDevice() == x.out.onDevice()
	switch {
	case x.call.Flags&transport.OnDevice == 0 && x.task.preparing == nil && x.tryEager(x.comm, x.task.lane, &x.call.Signature):
		return nil
	case x.next(&x.out, &x.sent) == nil && x.next(&x.in, &x.received) == nil:
		return x.copyOwn(x.kernels.stream, int(x.call.ElemSize))
	}
	return x.passAsTask()
}

// passAsTask runs the rest of the messages as a call of their own.
func (x *exchange) passAsTask() error {
	x.comm.pending.Add(1)
	t := x.comm.newTask(x.task.ctx, x.task.lane)
	t.sparse, t.preparing = true, x.task.preparing
	// Sends go first, so that nothing delays what a peer waits for.
	err := x.addMessages(t, &x.out, &x.sent)
	if err == nil {
		err = x.addMessages(t, &x.in, &x.received)
	}
	if err != nil {
		t.fail(x.operation, err)
	} else if t.launch(x.kernels.onUsersStream) {
		if err := x.copyOwn(x.kernels.stream, int(x.call.ElemSize)); err != nil {
			t.fail(x.operation, err)
		}
		t.awaitMessages(t.operations)
	}
	for _, part := range t.operations {
		x.blocked = x.blocked || part.call.Src.Bytes > 0 && !part.isQueued()
		if part.getRoute() > x.getRoute() {
			x.choice = part.choice
		}
		if t.preparing != nil {
			x.member.edges.set(part)
		}
		if !t.mayQueue { // or else the proxy has the waiters now
			x.waiter.Waited += part.waiter.Waited
		}
	}
	if err := t.end(); err != nil {
		return formattedError{err}
	}
	return nil
}

func (x *exchange) addMessages(t *task, e *end, done *int) error {
	for n := x.next(e, done); n != nil; n = x.next(e, done) {
		o := t.add()
		if o.edgeIndex = *done; e.edges != nil {
			o.member = e.edges[*done]
		}
		*done++
		c, m := &o.call, &o.message
		c.Signature, o.peer = x.call.Signature, n.rank
		if c.Count = len(n.picks.Index); o.member != nil {
			c.PreparedID = o.member.id
		}
		m.Address = x.comm.planAddress(t.lane, &c.Signature)
		data, picks := e.part(&m.Data, n, int(c.ElemSize))
		m.Send, m.AbortChecker, m.Data, m.IndexList = e == &x.out, o, *data, picks
		if m.Data.OnDevice() {
			m.Data.Stream = x.kernels.stream
		}
		c.Src = m.Data
		if c.SetFlags(); m.Data.OnDevice() {
			m.Data.Mem.Retain()
			o.held++
			if err := o.fence(); err != nil {
				return err
			}
		}
	}
	return nil
}

// combine reduces what a Push has delivered to the host into dst: at targets, or without any in order.
func (x *exchange) combine(dst *memory.Region, targets []uint32) {
	c, g, size := &x.call, x.plan.pushGroups(), int(x.call.ElemSize)
	if targets != nil && !dst.Strided() {
		c.Reduction.CombineGroups(dst.Ptr, x.in.packed.Ptr, targets, g.starts, g.members)
		return
	}
	for i := range g.targets {
		at := i
		if targets != nil {
			at = int(targets[i])
		}
		c.Reduction.CombineGroups(dst.Window(at*size, size).Ptr, x.in.packed.Ptr, firstTarget, g.starts[i:i+2], g.members)
	}
}

var firstTarget = []uint32{0}

// runIndexedPair gives a host message of scattered elements contiguous memory, because the other end
// has turned out to be on a device.
func (o *operation) runIndexedPair() error {
	m, pool := &o.message, &o.comm.job.scratch
	array, size, n := m.Data, int(m.Call.ElemSize), m.Call.BlockBytes()
	flat, err := pool.Get(n)
	if err != nil {
		return err
	}
	if m.Data = flat.Window(0, n); m.Send {
		m.IndexList.Gather(flat.Ptr, &array, size, 0, n)
	}
	if err = o.runPair(); err == nil && !m.Send {
		m.IndexList.Scatter(flat.Ptr, &array, size, 0, n)
	}
	pool.Return(&o.waiter, flat, err)
	return err
}
