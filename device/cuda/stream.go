//go:build !nocuda

package cuda

import (
	"errors"
	"fmt"
	"slices"
	"structs"
	"sync/atomic"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/ffi"
)

// stream implements driver.Stream on a CUstream.
type stream struct {
	gpu     *gpu
	handle  uintptr
	foreign bool
	closed  atomic.Bool
}

// event implements driver.Event on a CUevent.
type event struct {
	gpu    *gpu
	handle uintptr
	closed atomic.Bool
}

// The driver does not check handles, so a closed one must never reach it.
var (
	errStreamClosed = fmt.Errorf("cuda: the stream is %w", device.ErrClosed)
	errEventClosed  = fmt.Errorf("cuda: the event is %w", device.ErrClosed)
)

func (g *gpu) NewStream() (driver.Stream, error) {
	const nonBlocking = 1 // CU_STREAM_NON_BLOCKING
	handle, err := g.create(cuStreamCreate, cuStreamDestroy, nonBlocking)
	if err != nil {
		return nil, err
	}
	return &stream{gpu: g, handle: handle}, nil
}

// call calls a function that only queues work, which no capture mode prohibits.
func (s *stream) call(f *function, args ...uintptr) error {
	if s.closed.Load() {
		return errStreamClosed
	}
	if err := s.gpu.enter(); err != nil {
		return err
	}
	defer leave()
	return f.call(args...)
}

func (s *stream) Handle() uintptr { return s.handle }

func (s *stream) WriteWord(word uintptr, value uint64) error {
	const afterSystemFence = 0 // CU_STREAM_WRITE_VALUE_DEFAULT
	return s.call(cuStreamWriteValue64, s.handle, word, uintptr(value), afterSystemFence)
}

const atLeast = 0 // CU_STREAM_WAIT_VALUE_GEQ

func (s *stream) WaitWord(word uintptr, value uint64) error {
	return s.call(cuStreamWaitValue64, s.handle, word, uintptr(value), atLeast)
}

// waitParams is CUstreamBatchMemOpParams, as a wait.
type waitParams struct {
	_         structs.HostLayout
	operation uint32
	address   uintptr
	value     uint64
	flags     uint32
	_         [2]uint64
}

const maxBatch = 255

var batches ffi.Pool[[maxBatch]waitParams]

func (s *stream) WaitWords(words []driver.Word) error {
	const waitValue64 = 4 // CU_STREAM_MEM_OP_WAIT_VALUE_64
	batch := batches.Get()
	defer batches.Put(batch)
	for part := range slices.Chunk(words, maxBatch) {
		for i, word := range part {
			batch[i] = waitParams{operation: waitValue64, address: word.Address, value: word.Value, flags: atLeast}
		}
		if err := s.call(cuStreamBatchMemOp, s.handle, uintptr(len(part)), ffi.Addr(batch), 0); err != nil {
			return err
		}
	}
	return nil
}

func (s *stream) Record(e driver.Event) error {
	handle, err := eventHandle(e)
	if err != nil {
		return err
	}
	return s.call(cuEventRecord, handle, s.handle)
}

func (s *stream) Wait(e driver.Event) error {
	handle, err := eventHandle(e)
	if err != nil {
		return err
	}
	return s.call(cuStreamWaitEvent, s.handle, handle, 0)
}

func (s *stream) Sync() error {
	if s.closed.Load() {
		return errStreamClosed
	}
	return s.gpu.call(cuStreamSynchronize, s.handle)
}

func (s *stream) Close() error {
	if s.closed.Swap(true) || s.foreign {
		return nil
	}
	return s.gpu.release(resource{cuStreamDestroy, s.handle}, "a stream")
}

func (g *gpu) NewEvent() (driver.Event, error) {
	const disableTiming = 2 // CU_EVENT_DISABLE_TIMING
	handle, err := g.create(cuEventCreate, cuEventDestroy, disableTiming)
	if err != nil {
		return nil, err
	}
	return &event{gpu: g, handle: handle}, nil
}

func eventHandle(other driver.Event) (uintptr, error) {
	e, ok := other.(*event)
	if !ok {
		return 0, errors.New("cuda: the event is from another back end")
	}
	if e.closed.Load() || e.gpu.closed.Load() {
		return 0, errEventClosed
	}
	return e.handle, nil
}

func (e *event) Done() (bool, error) {
	if e.closed.Load() {
		return false, errEventClosed
	}
	if err := e.gpu.enter(); err != nil {
		return false, err
	}
	defer leaveRelaxed(relaxCaptureMode())
	result := cuEventQuery.Int(e.handle)
	if result == errorNotReady {
		return false, nil
	}
	return result == 0, cuEventQuery.check(result)
}

func (e *event) Close() error {
	if e.closed.Swap(true) {
		return nil
	}
	return e.gpu.release(resource{cuEventDestroy, e.handle}, "an event")
}
