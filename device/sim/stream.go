package sim

import (
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"unsafe"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/driver"
)

var (
	errStreamClosed = fmt.Errorf("the stream is %w", device.ErrClosed)
	errEventClosed  = fmt.Errorf("the event is %w", device.ErrClosed)
)

// stream is the simulation's driver.Stream.
type stream struct {
	context *context
	handle  uintptr
	end     mark // after its latest work
	closed  bool
	capture *capture // nil unless one is open
}

func (s *stream) Handle() uintptr { return s.handle }

// do is context.do for a call that needs the stream open.
func (s *stream) do(call Call, body func() error) error {
	return s.context.do(call, func() error {
		if s.closed {
			return errStreamClosed
		}
		return body()
	})
}

// makeRoom waits until the queue can take more work. The lock must then be held until push, for the
// context's operands are this call's from here on.
func (s *stream) makeRoom() error {
	c := s.context
	for s.end.queue.work.len >= c.config.QueueDepth && c.usable() == nil {
		c.progress.Wait()
	}
	c.operands = c.operands[:0]
	return c.usable()
}

// push queues w with the operands that were added since makeRoom.
func (s *stream) push(w work) {
	c := s.context
	if s.capture != nil {
		s.capture.nodeCount++
		return
	}
	c.counters.queued++
	w.doom = c.checkFaults(c, w.call, true)
	s.end = s.end.queue.push(w, c.operands)
	clear(c.operands)
}

func (s *stream) WriteWord(word uintptr, value uint64) error {
	return s.do(CallWriteWord, func() error { return s.queueWord(CallWriteWord, word, value) })
}

func (s *stream) WaitWord(word uintptr, value uint64) error {
	return s.WaitWords([]driver.Word{{Address: word, Value: value}})
}

// WaitWords counts as one call of WaitWord.
func (s *stream) WaitWords(words []driver.Word) error {
	if len(words) == 0 {
		return nil
	}
	return s.do(CallWaitWord, func() (err error) {
		for i := 0; i < len(words) && err == nil; i++ {
			err = s.queueWord(CallWaitWord, words[i].Address, words[i].Value)
		}
		return err
	})
}

func (s *stream) queueWord(call Call, word uintptr, value uint64) error {
	if s.context.config.NoStreamMemOps {
		return errors.New("the GPU does not support stream memory operations")
	}
	if err := s.makeRoom(); err != nil {
		return err
	}
	c := s.context
	r, offset := c.regions.find(word)
	if r == nil || r.origin != registered || word%8 != 0 {
		return fmt.Errorf("%#x is not the device address of an aligned word in registered memory", word)
	}
	c.operands = append(c.operands, span{region: r})
	s.push(work{call: call, word: (*atomic.Uint64)(unsafe.Pointer(&r.mem[offset])), value: value})
	return nil
}

func (s *stream) Record(e driver.Event) error {
	return s.withEvent(CallRecord, e, func(e *event) {
		s.push(work{call: CallRecord})
		e.at, e.polled, e.capture = s.end, false, s.capture
	})
}

func (s *stream) Wait(e driver.Event) error {
	return s.withEvent(CallWait, e, func(e *event) { s.push(work{call: CallWait, after: e.at}) })
}

func (s *stream) withEvent(call Call, e driver.Event, push func(*event)) error {
	return s.do(call, func() error {
		if err := s.makeRoom(); err != nil {
			return err
		}
		own, ok := e.(*event)
		if !ok || own.context != s.context {
			return errors.New("the event is not of this context")
		}
		if own.closed {
			return errEventClosed
		}
		push(own)
		return nil
	})
}

func (s *stream) Sync() error {
	return s.do(callSync, func() error {
		if s.capture != nil {
			return s.capture.invalidate(callSync)
		}
		s.context.counters.Syncs++
		s.context.waitFor(s.end)
		return s.context.usable()
	})
}

func (s *stream) Close() error {
	return s.context.closeObject(callCloseStream, &s.closed, &s.context.counters.Streams)
}

// event is the simulation's driver.Event.
type event struct {
	context *context
	at      mark
	capture *capture // in which it was last recorded, if any
	polled  bool     // since the latest Record
	closed  bool
}

func (e *event) Done() (bool, error) {
	done, err := e.poll()
	if !done && err == nil {
		runtime.Gosched() // a GPU moves on while the host polls, but the simulation needs a core
	}
	return done, callDone.failed(err)
}

func (e *event) poll() (bool, error) {
	c := e.context
	c.mu.Lock()
	defer c.mu.Unlock()
	if e.closed {
		return false, errEventClosed
	}
	if e.capture != nil {
		return false, e.capture.invalidate(callDone)
	}
	// Only the first poll counts as a call, so that the count does not depend on timing.
	err := c.usable()
	if !e.polled {
		err = c.enter(callDone)
		e.polled = err == nil
	}
	return err == nil && e.at.reached(), err
}

func (e *event) Close() error {
	return e.context.closeObject(callCloseEvent, &e.closed, &e.context.counters.Events)
}
