package core

import (
	"errors"
	"maps"
	"math"
	"slices"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/coll"
	"github.com/gpucomm/gpucomm/internal/freelist"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// deviceTables is a plan's indices on the device.
type deviceTables struct {
	memory        memory.Region
	asked, wanted uintptr
	groups        driver.Groups
}

// deviceScratch holds the packed arrays of one exchange at a time.
type deviceScratch struct {
	memory.Region
	gpu      *coll.GPU
	lastUsed driver.Event // nil unless an enqueued exchange may still be at work on it
}

// kernels is where an exchange gathers and scatters.
type kernels struct {
	stream        *device.Stream
	onUsersStream bool
	tables        *deviceTables
	scratch       *deviceScratch
}

// Close is comm.Plan.Close.
func (p *Plan) Close() (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.tables != nil {
		err, p.tables = p.tables.memory.Mem.Free(), nil
	}
	for _, s := range p.scratches.Drain() {
		err = errors.Join(err, s.free())
	}
	// Last, so that closing the communicator waits for the releases above.
	p.comm.mu.Lock()
	defer p.comm.mu.Unlock()
	delete(p.comm.plans, p)
	return err
}

func (c *communicator) closePlans() (err error) {
	c.mu.Lock()
	plans := slices.Collect(maps.Keys(c.plans))
	c.mu.Unlock()
	for _, plan := range plans {
		err = errors.Join(err, plan.Close())
	}
	return err
}

// putScratch keeps s for the next exchange, unless p was closed after it returned tables.
func (p *Plan) putScratch(s *deviceScratch, tables *deviceTables) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.tables != tables {
		return s.free()
	}
	p.scratches.Put(s, math.MaxInt) // there are as many as have ever run at once
	return nil
}

func (s *deviceScratch) free() error {
	s.gpu.Unmark(&s.lastUsed)
	return s.Mem.Free()
}

// deviceTables returns the tables with their memory held.
func (p *Plan) deviceTables(w *transport.Waiter, g *coll.GPU) (_ *deviceTables, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.tables != nil {
		return p.tables, p.tables.memory.Mem.Hold()
	}
	groups, t := p.pushGroups(), new(deviceTables)
	parts := [...][]uint32{p.asked.index, p.wanted.index, groups.targets, groups.starts, groups.members}
	var all []uint32
	for _, part := range parts {
		all = append(all, part...)
	}
	s, err := g.Stream()
	if err != nil {
		return nil, err
	}
	defer func() { g.Return(w, s, err) }()
	host := memory.Of(all)
	if t.memory, err = memory.AllocDevice(s, host.Bytes); err != nil {
		return nil, err
	}
	if err := memory.Copy(&t.memory, &host); err != nil {
		return nil, errors.Join(err, t.memory.Mem.Free())
	}
	at := uintptr(t.memory.Ptr)
	for i, address := range [...]*uintptr{&t.asked, &t.wanted, &t.groups.Targets, &t.groups.Starts, &t.groups.Members} {
		*address, at = at, at+uintptr(4*len(parts[i]))
	}
	t.groups.Count, p.tables = len(groups.targets), t
	p.comm.mu.Lock()
	defer p.comm.mu.Unlock()
	p.comm.plans[p] = true
	return t, t.memory.Mem.Hold()
}

func (t *deviceTables) index(p *Plan, s *side) uintptr {
	if s == &p.asked {
		return t.asked
	}
	return t.wanted
}

// packOnDevice gathers what goes out, if that is on the device, and makes room for what comes in.
func (x *exchange) packOnDevice() (err error) {
	c, d, k, w := &x.call, x.execution, &x.kernels, &x.waiter
	if k.tables, err = x.plan.deviceTables(w, d.GPU); err != nil {
		return err
	}
	if k.onUsersStream = x.task.mayQueue && c.Operator != userOperator; k.onUsersStream {
		k.stream, err = d.Fence.Stream(), d.Fence.JoinStreams()
	} else if err = d.Fence.Wait(w); err == nil {
		k.stream, err = d.GPU.Stream()
	}
	if err != nil {
		return err
	}
	size, outBytes, inBytes := int(c.ElemSize), 0, 0
	if x.out.needsKernel() {
		outBytes = len(x.out.index) * size
	}
	if x.in.needsKernel() || c.Kind == transport.Push && c.Dst.OnDevice() {
		inBytes = len(x.in.index) * size
	}
	if outBytes+inBytes == 0 {
		return nil
	}
	if err := x.takeScratch(outBytes + inBytes); err != nil {
		return err
	}
	if inBytes > 0 && c.Operator != userOperator {
		x.in.packed = k.scratch.Window(outBytes, inBytes)
	}
	if outBytes == 0 {
		return nil
	}
	x.out.packed = k.scratch.Window(0, outBytes)
	return k.stream.Driver().Permute(x.out.packed.View(), 0, c.Src.View(), k.tables.index(x.plan, x.out.side), size, len(x.out.index))
}

// needsKernel reports whether the array is on the device and its parts cannot move as they lie.
func (e *end) needsKernel() bool {
	return e.array.OnDevice() && (e.scattered || transport.FlagsOf(&e.array)&(transport.Strided|transport.Unexportable) != 0)
}

// getScratches gives a prepared exchange memory of its own, which its neighbours have mapped.
func (x *exchange) getScratches() *freelist.List[*deviceScratch] {
	if x.member != nil {
		return &x.member.scratches
	}
	return &x.plan.scratches
}

func (x *exchange) takeScratch(n int) error {
	k := &x.kernels
	s, ok := x.getScratches().Get()
	if ok && s.Bytes < n {
		if err := s.free(); err != nil {
			return err
		}
	}
	if !ok || s.Bytes < n {
		region, err := memory.AllocDevice(k.stream, n)
		if err != nil {
			return err
		}
		s = &deviceScratch{Region: region, gpu: x.execution.GPU}
	}
	if k.scratch, s.Stream = s, k.stream; s.lastUsed == nil || !k.onUsersStream {
		return s.gpu.Await(&x.waiter, &s.lastUsed)
	}
	defer s.gpu.Unmark(&s.lastUsed)
	return k.stream.Driver().Wait(s.lastUsed)
}

func (x *exchange) unpackOnDevice() error {
	c, k := &x.call, &x.kernels
	if c.Kind == transport.Pull {
		return k.stream.Driver().Permute(c.Dst.View(), k.tables.wanted, x.in.packed.View(), 0, int(c.ElemSize), len(x.in.index))
	}
	return k.stream.Driver().Accumulate(c.Type, c.Operator, c.Dst.View(), uintptr(x.in.packed.Ptr), k.tables.groups)
}

// combineThroughHost brings a Push's targets to the host, where a user's operator runs. There are no
// more of them than of the delivered elements, so they fit in room and in the device's scratch.
func (x *exchange) combineThroughHost(room memory.Region) error {
	c, k := &x.call, &x.kernels
	s, size, groups := k.stream.Driver(), int(c.ElemSize), &k.tables.groups
	onDevice, onHost := k.scratch.Window(0, groups.Count*size), room.Window(0, groups.Count*size)
	if err := s.Permute(onDevice.View(), 0, c.Dst.View(), groups.Targets, size, groups.Count); err != nil {
		return err
	}
	if err := memory.Copy(&onHost, &onDevice); err != nil {
		return err
	}
	x.combine(&onHost, nil)
	if err := memory.Copy(&onDevice, &onHost); err != nil {
		return err
	}
	return s.Permute(c.Dst.View(), groups.Targets, onDevice.View(), 0, size, groups.Count)
}

// endOnDevice waits for the kernels, or leaves them to the user's stream, and gives back the rest.
func (x *exchange) endOnDevice(err error) error {
	c, d, k := &x.call, x.execution, &x.kernels
	if x.getRoute() == coll.Host || c.Operator == userOperator { // no message has taken a route, or none that counts
		x.choice = coll.Choose(coll.Query{Signature: c.Signature, Size: c.Size, Flags: c.Flags & (transport.OnHost | transport.OnDevice), Caps: x.task.turn.Caps})
	}
	switch {
	case k.onUsersStream && err == nil:
		if k.scratch != nil {
			k.scratch.lastUsed, err = d.GPU.Mark(k.stream.Driver())
		}
		if err == nil {
			err = x.postMarker()
		}
	case !k.onUsersStream && k.stream != nil:
		if err == nil {
			err = d.GPU.Finish(&x.waiter, k.stream)
		}
		d.GPU.Return(&x.waiter, k.stream, err)
	}
	switch scratch := k.scratch; {
	case scratch == nil:
	case err == nil && x.member != nil:
		x.member.scratches.Put(scratch, 1)
	case err == nil:
		err = x.plan.putScratch(scratch, k.tables)
	default:
		x.DeferRelease(func() { _ = scratch.free() }) // the call has its own error
	}
	if k.tables != nil {
		d.tables = k.tables.memory.Mem
	}
	return err
}

// postMarker keeps an enqueued exchange pending until its last kernel has run, for Flush and for Free.
func (x *exchange) postMarker() error {
	d := x.execution
	if d.marker.Begin(d.GPU.Registrations) {
		d.Held, d.queued = &d.marker, &d.marker
		return nil
	}
	return d.GPU.Finish(&x.waiter, x.kernels.stream)
}
