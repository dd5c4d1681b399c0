// Package mpi carries frames, zero-copy transfers and a few native collectives over the launcher's own
// MPI library, which it loads at run time, and works out what that library can be trusted with.
//
// Any goroutine makes the MPI calls, one at a time, and none of them blocks. Only initialisation
// and finalisation keep to one thread. MPI is never handed memory of the Go heap.
package mpi

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/internal/transport/link"
)

// ErrClosed is returned by a [World] after Close.
var ErrClosed = errors.New("mpi: the world is closed")

// World is this rank's endpoint in an MPI job. The methods of [link.Link] are called one at a time;
// all others are safe for concurrent use, with those too.
type World struct {
	rank, size   int
	capabilities Capabilities
	device       DeviceContext // nil if no call needs one
	finish       chan bool     // tells the goroutine that opened MPI whether to finalise it
	finished     chan error

	mu        sync.Mutex // held around every MPI call, and guards this group
	closed    bool
	lib       *library
	comm      uintptr
	transfers transfers

	frames frames // belongs to the link's caller
}

var (
	_ link.Link         = (*World)(nil)
	_ link.ZeroCopyLink = (*World)(nil)
)

// Rank returns this process's rank.
func (w *World) Rank() int { return w.rank }

// Size returns the number of ranks.
func (w *World) Size() int { return w.size }

// Capabilities describes the library that was loaded.
func (w *World) Capabilities() Capabilities { return w.capabilities }

// enter makes it this goroutine's turn to call MPI, until leave.
func (w *World) enter() error {
	w.mu.Lock()
	err := ErrClosed
	if !w.closed {
		err = w.enterDevice()
	}
	if err != nil {
		w.mu.Unlock()
	}
	return err
}

func (w *World) leave() {
	w.leaveDevice()
	w.mu.Unlock()
}

// enterDevice applies to calls on host memory too, since any call may advance a device transfer.
func (w *World) enterDevice() error {
	if w.device == nil {
		return nil
	}
	runtime.LockOSThread()
	if err := w.device.Enter(); err != nil {
		runtime.UnlockOSThread()
		return fmt.Errorf("mpi: make the CUDA context current: %w", err)
	}
	return nil
}

func (w *World) leaveDevice() {
	if w.device != nil {
		w.device.Leave()
		runtime.UnlockOSThread()
	}
}

// AllGather returns every rank's bytes in rank order. All ranks pass the same length, and call it
// at the same position among the native collectives. After an error, only Close(false) is of use.
func (w *World) AllGather(ctx context.Context, mine []byte) ([]byte, error) {
	n := len(mine)
	if n*w.size > maxChunk {
		return nil, fmt.Errorf("mpi: AllGather of %d bytes from each of %d ranks is too long for bootstrap", n, w.size)
	}
	memory, err := mapBytes(n*(w.size+1) + 1)
	if err != nil {
		return nil, err
	}
	copy(memory, mine)
	l := w.lib
	t, err := w.start("MPI_Iallgather", 0, 1, func(_, _ uintptr) int32 {
		bytes := l.constant[typeByte]
		return l.iallgather.Int(address(&memory[0]), uintptr(n), bytes, address(&memory[n]), uintptr(n), bytes, w.comm, l.handleOut())
	})
	if err != nil {
		return nil, errors.Join(err, unmapBytes(memory))
	}
	if err := pollUntil(ctx, func() (bool, error) { return w.Test(t) }); err != nil {
		return nil, err // the memory stays, since MPI may still write to it
	}
	all := append([]byte{}, memory[n:n+n*w.size]...)
	return all, unmapBytes(memory)
}

// pollUntil polls until done: at first yielding the core to the ranks it waits for, then sleeping.
func pollUntil(ctx context.Context, done func() (bool, error)) error {
	for tries := 0; ; tries++ {
		if ok, err := done(); ok || err != nil {
			return err
		}
		if ctx.Err() != nil {
			return fmt.Errorf("mpi: waiting for the other ranks: %w", context.Cause(ctx))
		}
		if tries < 1000 {
			_, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
		} else {
			time.Sleep(time.Millisecond)
		}
	}
}

// Close ends the world, and may be called again. The caller has stopped calling the link's methods.
//
// If clean, it waits until every rank has called it and all frames have arrived, drops those that
// were not delivered, and finalises MPI if Open initialised it; every transfer must have ended.
// Otherwise it waits for nobody and leaves MPI unfinalised, with the memory that MPI may still use.
func (w *World) Close(clean bool) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return nil
	}
	w.closed = true
	err := w.enterDevice()
	if err == nil {
		if clean {
			err = w.shutDown()
		} else {
			w.frames.cancelReceives()
		}
		w.leaveDevice()
	}
	w.frames.err = ErrClosed
	w.finish <- clean && err == nil
	return errors.Join(err, <-w.finished)
}

func (w *World) shutDown() error {
	// In MPI_Finalize, MPICH 4 over UCX's TCP waits for each rank that it has sent to, and then stops
	// answering. No rank is left waiting if all have sent to all, and none is still polling by then.
	fragile := w.lib.overUCX && w.lib.major() < 5 && w.size > 1
	if fragile {
		w.frames.markAll()
		defer time.Sleep(100 * time.Millisecond)
	}
	if err := w.frames.drain(); err != nil {
		return err
	}
	return w.lib.check("MPI_Comm_free", w.lib.commFree.Int(w.lib.handleIn(w.comm)))
}
