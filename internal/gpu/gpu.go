// Package gpu holds the streams and events that the library itself uses on a rank's device.
package gpu

import (
	"errors"
	"math"
	"sync"
	"unsafe"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/freelist"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// GPU lends out streams and events. Giving them back makes no driver call.
type GPU struct {
	Device *device.Device

	events  freelist.List[driver.Event]
	streams freelist.List[*device.Stream]

	claim     sync.Once
	exclusive bool
}

// claimed holds the contexts that ranks of this process use.
var claimed sync.Map

func (g *GPU) context() any {
	type key struct {
		backend string
		context uintptr
	}
	return key{g.Device.Info().Backend, g.Device.Info().Context}
}

// Exclusive reports whether no other rank of this process was using the context when g first asked.
func (g *GPU) Exclusive() bool {
	g.claim.Do(func() {
		_, shared := claimed.LoadOrStore(g.context(), g)
		g.exclusive = !shared
	})
	return g.exclusive
}

// Mark returns an event at the current end of s.
func (g *GPU) Mark(s driver.Stream) (event driver.Event, err error) {
	event, ok := g.events.Get()
	if !ok {
		if event, err = g.Device.Driver().NewEvent(); err != nil {
			return nil, err
		}
	}
	if err := s.Record(event); err != nil {
		g.Unmark(&event)
		return nil, err
	}
	return event, nil
}

// Unmark takes back the event, if any, and sets it to nil.
func (g *GPU) Unmark(event *driver.Event) {
	if *event != nil {
		g.events.Put(*event, math.MaxInt)
		*event = nil
	}
}

// Await waits for the event, if any, and then takes it back.
func (g *GPU) Await(w *transport.Waiter, event *driver.Event) error {
	if *event == nil {
		return nil
	}
	defer g.Unmark(event)
	return w.WaitUntil((*event).Done, nil)
}

// Finish waits for the work on s.
func (g *GPU) Finish(w *transport.Waiter, s *device.Stream) error {
	event, err := g.Mark(s.Driver())
	if err != nil {
		return err
	}
	return g.Await(w, &event)
}

// Stream returns an idle stream. It never waits for a user's, so no lane holds up another.
func (g *GPU) Stream() (*device.Stream, error) {
	if s, ok := g.streams.Get(); ok {
		return s, nil
	}
	return g.Device.NewStream()
}

// Return takes back a stream, if any, from an operation that ended with err.
func (g *GPU) Return(w *transport.Waiter, s *device.Stream, err error) {
	switch {
	case s == nil:
	case err == nil:
		g.streams.Put(s, math.MaxInt)
	default:
		// What the operation quarantines later is released only after this.
		w.AbortChecker.DeferRelease(func() { _, _ = s.Sync(), s.Close() })
	}
}

// Unregister unpins host memory, unless closing d has done so.
func Unregister(d driver.Device, host unsafe.Pointer) error {
	if err := d.Unregister(host); !errors.Is(err, device.ErrClosed) {
		return err
	}
	return nil
}

// Close closes all that has been given back. The device stays open.
func (g *GPU) Close() (err error) {
	claimed.CompareAndDelete(g.context(), g)
	for _, event := range g.events.Drain() {
		err = errors.Join(err, event.Close())
	}
	for _, s := range g.streams.Drain() {
		err = errors.Join(err, s.Close())
	}
	return err
}
