package gpu

import (
	"slices"
	"time"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/outcome"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// Fence is the work that was on the streams of an operation's buffers when it was called.
// The zero value has none.
type Fence struct {
	gpu     *GPU
	streams []*device.Stream
	events  []driver.Event
	end     driver.Event
	earlier outcome.Set // the enqueued operations among that work
}

// Add includes the work now on s.
func (f *Fence) Add(g *GPU, s *device.Stream) error {
	if slices.Contains(f.streams, s) {
		return nil
	}
	event, err := g.Mark(s.Driver())
	if err == nil {
		f.gpu, f.streams, f.events = g, append(f.streams, s), append(f.events, event)
		f.earlier.Merge(s.Outcomes())
	}
	return err
}

// Wait waits on the host for that work.
func (f *Fence) Wait(w *transport.Waiter) error {
	if len(f.events) == 0 {
		return nil
	}
	defer w.Track.Span("waiting for the stream", w.Track.Now())
	for i := range f.events {
		if err := f.gpu.Await(w, &f.events[i]); err != nil {
			return err
		}
	}
	return f.GetFailure()
}

// GetFailure returns the unreported failure of an enqueued operation among that work, which has ended.
func (f *Fence) GetFailure() error { return f.earlier.GetFailure() }

// Reached reports whether that work has ended.
func (f *Fence) Reached() (bool, error) {
	for _, event := range f.events {
		if event == nil {
			continue
		}
		if done, err := event.Done(); !done {
			return false, err
		}
	}
	return true, nil
}

// Stream returns the first of the streams, which is the one that an enqueued operation runs on.
func (f *Fence) Stream() *device.Stream { return f.streams[0] }

// JoinStreams makes that stream follow the others.
func (f *Fence) JoinStreams() error {
	for _, event := range f.events[1:] {
		if event == nil {
			continue
		}
		if err := f.Stream().Driver().Wait(event); err != nil {
			return err
		}
	}
	return nil
}

// ForkStreams makes the other streams follow what has been queued since JoinStreams, whose outcome is that of mark.
func (f *Fence) ForkStreams(mark outcome.Mark) (err error) {
	for _, s := range f.streams {
		s.Outcomes().Merge(&f.earlier)
		s.Outcomes().Add(mark)
	}
	if f.end, err = f.gpu.Mark(f.Stream().Driver()); err != nil {
		return err
	}
	for _, s := range f.streams[1:] {
		if err := s.Driver().Wait(f.end); err != nil {
			return err
		}
	}
	return nil
}

// Passed reports whether the stream has got as far as ForkStreams, or how it failed.
func (f *Fence) Passed() (bool, error) {
	if f.end == nil { // queueing failed before ForkStreams
		var err error
		if f.end, err = f.gpu.Mark(f.Stream().Driver()); err != nil {
			return true, f.Stream().Driver().Sync()
		}
	}
	return f.end.Done()
}

// Drain waits until the stream has passed or failed, and calls unblock between its polls.
func (f *Fence) Drain(unblock func()) {
	for passed, err := f.Passed(); !passed && err == nil; passed, err = f.Passed() {
		unblock()
		time.Sleep(time.Millisecond)
	}
}

// Reset empties the fence.
func (f *Fence) Reset() {
	if f.gpu == nil {
		return
	}
	for i := range f.events {
		f.gpu.Unmark(&f.events[i])
	}
	f.gpu.Unmark(&f.end)
	clear(f.streams)
	f.earlier.Clear()
	f.gpu, f.streams, f.events = nil, f.streams[:0], f.events[:0]
}
