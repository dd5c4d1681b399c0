package staging

import (
	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/trace"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// copier is one direction of a blocking run: a stream of its own, and the copies under way on it.
type copier struct {
	stream *device.Stream
	events [depth]driver.Event
	began  [depth]int64
	seen   int // windows known to have arrived
	row    trace.Row
}

// Run moves the operation through group, and returns when the result is in place. The work on the
// buffers' streams must have ended.
func (p *Pipeline) Run(w *transport.Waiter, group transport.Team) (err error) {
	p.group = group
	if p.gpu == nil {
		for k := 0; k < p.windows && err == nil; k++ {
			err = p.communicate(w, k)
		}
		return err
	}
	if err = p.borrow(); err == nil && p.lease.Bytes == 0 {
		p.lease.Region, err = memory.AllocHost(p.leaseBytes())
	}
	if err != nil {
		return err
	}
	down, up := copier{row: trace.Download}, copier{row: trace.Upload}
	defer func() {
		p.retire(w, &down, err)
		p.retire(w, &up, err)
	}()
	if down.stream, err = p.gpu.Stream(); err != nil {
		return err
	}
	if up.stream, err = p.gpu.Stream(); err != nil {
		return err
	}
	for k := range min(depth, p.windows) {
		if err := p.start(w, &down, k); err != nil {
			return err
		}
	}
	for k := range p.windows {
		if err := p.step(w, &down, &up, k); err != nil {
			return err
		}
	}
	return p.await(w, &up, p.windows-1)
}

func (p *Pipeline) step(w *transport.Waiter, down, up *copier, k int) error {
	if err := p.await(w, up, k-depth); err != nil {
		return err
	}
	if err := p.await(w, down, k); err != nil {
		return err
	}
	if err := p.communicate(w, k); err != nil {
		return err
	}
	if k+depth < p.windows {
		if err := p.start(w, down, k+depth); err != nil {
			return err
		}
	}
	return p.start(w, up, k)
}

func (p *Pipeline) start(w *transport.Waiter, c *copier, k int) (err error) {
	c.began[k%depth] = w.Track.Now()
	if c.row == trace.Download {
		err = p.download(c.stream.Driver(), k)
	} else {
		err = p.upload(c.stream.Driver(), k)
	}
	if err == nil {
		c.events[k%depth], err = p.gpu.Mark(c.stream.Driver())
	}
	return err
}

// await waits for the copies of all windows up to k. In a trace, a copy runs from when it could
// begin to when it was seen to have ended.
func (p *Pipeline) await(w *transport.Waiter, c *copier, k int) error {
	for ; c.seen <= k; c.seen++ {
		if err := p.gpu.Await(w, &c.events[c.seen%depth]); err != nil {
			return err
		}
		if w.Track != nil {
			w.Track.Record(c.row, c.row.String(), c.began[c.seen%depth], map[string]any{"window": c.seen})
			c.began[(c.seen+1)%depth] = w.Track.Now()
		}
	}
	return nil
}

func (p *Pipeline) retire(w *transport.Waiter, c *copier, err error) {
	for i := range c.events {
		p.gpu.Unmark(&c.events[i])
	}
	p.gpu.Return(w, c.stream, err)
}
