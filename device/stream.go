package device

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/outcome"
)

// Stream is an ordered queue of work on a Device.
type Stream struct {
	device *Device
	driver driver.Stream
	closed atomic.Pointer[error] // why the stream cannot be used; nil while it can

	outcomes outcome.Set

	mu    sync.Mutex
	event driver.Event // made by the first WaitFor, and reused
}

// Device returns the device that the stream belongs to.
func (s *Stream) Device() *Device { return s.device }

// Driver returns the back end's stream. Check [Stream.Err] before queueing work on it.
func (s *Stream) Driver() driver.Stream { return s.driver }

// Handle returns the back end's own name for the stream, such as a CUstream. It is valid until Close.
func (s *Stream) Handle() uintptr { return s.driver.Handle() }

// Err returns nil until the stream or its device is closed, and then an error that wraps [ErrClosed].
func (s *Stream) Err() error {
	if err := s.closed.Load(); err != nil {
		return *err
	}
	return nil
}

// Outcomes is for package comm, which records in it the operations that it enqueues on s.
func (s *Stream) Outcomes() *outcome.Set { return &s.outcomes }

// Sync waits for all queued work, and reports its failure. That includes an enqueued operation that s
// follows, until its communicator's Flush or Close has reported the failure.
func (s *Stream) Sync() error {
	if err := s.Err(); err != nil {
		return err
	}
	if err := s.driver.Sync(); err != nil {
		return err
	}
	return s.outcomes.GetFailure()
}

// WaitFor makes later work on s follow the work now queued on other. It returns at once, unless the
// two are in different contexts: then the host waits for other.
func (s *Stream) WaitFor(other *Stream) error {
	if other == nil {
		return errors.New("device: WaitFor of a nil stream")
	}
	if err := errors.Join(s.Err(), other.Err()); err != nil || s == other {
		return err
	}
	if a, b := &s.device.info, &other.device.info; a.Backend != b.Backend || a.Context != b.Context {
		return other.Sync()
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.Err(); err != nil { // after a racing Close, a new event would leak
		return err
	}
	if s.event == nil {
		event, err := s.device.driver.NewEvent()
		if err != nil {
			return err
		}
		s.event = event
	}
	if err := other.driver.Record(s.event); err != nil {
		return err
	}
	s.outcomes.Merge(&other.outcomes)
	return s.driver.Wait(s.event)
}

// Close releases the stream without waiting: queued work still runs. A second call does nothing.
func (s *Stream) Close() error {
	s.device.mu.Lock()
	delete(s.device.streams, s)
	s.device.mu.Unlock()
	return s.release(&errStreamClosed)
}

func (s *Stream) release(why *error) error {
	if !s.closed.CompareAndSwap(nil, why) {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	var err error
	if s.event != nil {
		err = s.event.Close()
	}
	return errors.Join(err, s.driver.Close())
}
