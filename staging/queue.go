package staging

import (
	"math"
	"sync/atomic"
	"unsafe"

	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/trace"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// An enqueued pipeline has all its copies on the user's stream from the start, around two words at
// the head of the lease. The stream counts downloaded windows in one, and then adds one for having
// finished. The host counts communicated windows in the other. The stream downloads window k+depth
// only after it has uploaded window k, so the first count also frees a place for the host's result.
const (
	streamWord = 0
	hostWord   = alignment / 2
)

func (p *Pipeline) word(at int) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Add(p.lease.Ptr, at)) }

func (p *Pipeline) wordAddress(at int) uintptr {
	return p.lease.slab.address + uintptr(p.lease.offset+at)
}

// CanQueue reports whether this rank could leave the operation to its stream.
func (p *Pipeline) CanQueue() (bool, error) {
	if p.gpu == nil {
		return false, nil
	}
	p.pool.reserve(p.gpu.Device.Driver())
	err := p.borrow()
	return p.lease.pinned(), err
}

// Arm makes the pipeline a [transport.StreamOp], whose windows will run on group.
func (p *Pipeline) Arm(group transport.Team) {
	p.group = group
	p.word(streamWord).Store(0)
	p.word(hostWord).Store(0)
}

// Queue implements [transport.StreamOp].
func (p *Pipeline) Queue(s driver.Stream, phase int) (err error) {
	switch phase {
	case 0:
		for k := 0; k < min(depth, p.windows) && err == nil; k++ {
			err = p.queueDownload(s, k)
		}
	case transport.Phases - 1:
		for k := 0; k < p.windows && err == nil; k++ {
			if err = s.WaitWord(p.wordAddress(hostWord), uint64(k+1)); err == nil {
				err = p.upload(s, k)
			}
			if err == nil && k+depth < p.windows {
				err = p.queueDownload(s, k+depth)
			}
		}
		if err == nil {
			err = s.WriteWord(p.wordAddress(streamWord), uint64(p.windows+1))
		}
	}
	return err
}

func (p *Pipeline) queueDownload(s driver.Stream, k int) error {
	if err := p.download(s, k); err != nil {
		return err
	}
	return s.WriteWord(p.wordAddress(streamWord), uint64(k+1))
}

// Serve implements [transport.StreamOp].
func (p *Pipeline) Serve(w *transport.Waiter) error {
	for k := 0; ; k++ {
		start, row := w.Track.Now(), trace.Download
		if err := w.WaitUntil(func() (bool, error) { return p.word(streamWord).Load() > uint64(k), nil }, nil); err != nil {
			return err
		}
		if k == p.windows {
			row = trace.Upload
		}
		if w.Track.Record(row, row.String(), start, nil); k == p.windows {
			return nil
		}
		if err := p.communicate(w, k); err != nil {
			return err
		}
		p.word(hostWord).Store(uint64(k + 1))
	}
}

// MarkReady reports true, as the peers' progress shows only in the windows that RunOnHost exchanges.
func (*Pipeline) MarkReady() bool { return true }

// RunOnHost does what Queue and Serve would, without the user's stream, whose work must have ended.
func (p *Pipeline) RunOnHost(w *transport.Waiter) error { return p.Run(w, p.group) }

// UnblockStream implements [transport.StreamOp].
func (p *Pipeline) UnblockStream() { p.word(hostWord).Store(math.MaxInt64) }
