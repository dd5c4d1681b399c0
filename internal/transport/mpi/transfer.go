package mpi

import (
	"fmt"
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/transport/link"
	"github.com/gpucomm/gpucomm/reduceops"
)

// maxChunk is the most bytes in one MPI call, whose counts are ints. Tests shrink it.
var maxChunk = 1 << 30

// transfers holds the started transfers, by [link.Transfer].
type transfers struct {
	all  []transfer
	free []link.Transfer
}

// transfer has a request for each chunk, and none while it is free.
type transfer struct {
	requests []uintptr
	ended    int
}

// start posts n bytes as chunks of whole units, and at least one chunk. They are all posted at once,
// so that they keep their order among other messages and collectives. post is given a chunk's offset
// in bytes and its count of units, and leaves the request in [library.handleOut].
func (w *World) start(call string, n, unit int, post func(offset, count uintptr) int32) (link.Transfer, error) {
	if n < 0 {
		return 0, fmt.Errorf("mpi: %s: the length is negative", call)
	}
	if err := w.enter(); err != nil {
		return 0, err
	}
	defer w.leave()
	ts := &w.transfers
	if len(ts.free) == 0 {
		ts.free, ts.all = append(ts.free, link.Transfer(len(ts.all))), append(ts.all, transfer{})
	}
	id := ts.free[len(ts.free)-1]
	requests := ts.all[id].requests
	for offset := 0; offset == 0 || offset < n; offset += maxChunk {
		request, err := w.lib.getHandleResult(call, post(uintptr(offset), uintptr(min(maxChunk, n-offset)/unit)))
		if err != nil {
			return 0, err
		}
		requests = append(requests, request)
	}
	ts.all[id], ts.free = transfer{requests: requests}, pop(ts.free)
	return id, nil
}

func pop[T any](s []T) []T { return s[:len(s)-1] }

// Test implements [link.ZeroCopyLink], and ends the native collectives too. After an error t means nothing,
// but its memory must stay allocated.
func (w *World) Test(t link.Transfer) (done bool, err error) {
	if err := w.enter(); err != nil {
		return false, err
	}
	defer w.leave()
	ts := &w.transfers
	if t < 0 || int(t) >= len(ts.all) || len(ts.all[t].requests) == 0 {
		return false, fmt.Errorf("mpi: transfer %d is not running", t)
	}
	running := &ts.all[t]
	for ; running.ended < len(running.requests) && err == nil; running.ended++ {
		if done, err = w.lib.testRequest(running.requests[running.ended]); !done && err == nil {
			return false, nil
		}
	}
	running.requests, ts.free = running.requests[:0], append(ts.free, t)
	return err == nil, err
}

// StartSend implements [link.ZeroCopyLink].
func (w *World) StartSend(peer, id int, ptr unsafe.Pointer, n int) (link.Transfer, error) {
	return w.startTransfer("MPI_Isend", w.lib.isend, peer, id, ptr, n)
}

// StartEmptySend implements [link.ZeroCopyLink]. It sends one empty message for each chunk of the receive.
func (w *World) StartEmptySend(peer, id, n int) (link.Transfer, error) {
	if err := w.checkTransfer("MPI_Isend", peer, id); err != nil {
		return 0, err
	}
	l := w.lib
	return w.start("MPI_Isend", n, 1, func(_, _ uintptr) int32 {
		return l.isend.Int(address(l.out), 0, l.constant[typeByte], uintptr(peer), uintptr(id), w.comm, l.handleOut())
	})
}

// StartRecv implements [link.ZeroCopyLink].
func (w *World) StartRecv(peer, id int, ptr unsafe.Pointer, n int) (link.Transfer, error) {
	return w.startTransfer("MPI_Irecv", w.lib.irecv, peer, id, ptr, n)
}

// checkTransfer rejects a negative peer, which MPI would take for a wildcard, and an id that could be frameTag.
func (w *World) checkTransfer(call string, peer, id int) error {
	if peer < 0 || peer >= w.size || id < 0 || id >= link.MaxTransferID {
		return fmt.Errorf("mpi: %s: peer %d of %d or id %d of %d is out of range", call, peer, w.size, id, link.MaxTransferID)
	}
	return nil
}

func (w *World) startTransfer(call string, f cFunc, peer, id int, ptr unsafe.Pointer, n int) (link.Transfer, error) {
	if err := w.checkTransfer(call, peer, id); err != nil {
		return 0, err
	}
	l := w.lib
	return w.start(call, n, 1, func(offset, count uintptr) int32 {
		return f.Int(uintptr(ptr)+offset, count, l.constant[typeByte], uintptr(peer), uintptr(id), w.comm, l.handleOut())
	})
}

// StartAllReduce starts to combine count elements of every rank's src into every rank's dst, which
// may be src. It takes what [Capabilities.Computes] accepts, in memory off the Go heap. All ranks
// start their collectives in the same order, and Test ends them.
func (w *World) StartAllReduce(dst, src unsafe.Pointer, count int, t reduceops.Type, op reduceops.Operator) (link.Transfer, error) {
	r, err := w.reduction(count, t, op)
	if err != nil {
		return 0, err
	}
	l := w.lib
	return w.start("MPI_Iallreduce", r.bytes, r.unit, func(offset, count uintptr) int32 {
		return l.iallreduce.Int(l.getSendBuffer(dst, src, offset), uintptr(dst)+offset, count, r.datatype, r.op, w.comm, l.handleOut())
	})
}

// StartReduce is [World.StartAllReduce] with the result at root alone. Other ranks' dst is ignored.
func (w *World) StartReduce(dst, src unsafe.Pointer, count int, t reduceops.Type, op reduceops.Operator, root int) (link.Transfer, error) {
	r, err := w.reduction(count, t, op)
	if err != nil {
		return 0, err
	}
	l := w.lib
	return w.start("MPI_Ireduce", r.bytes, r.unit, func(offset, count uintptr) int32 {
		from, to := uintptr(src)+offset, uintptr(0)
		if w.rank == root {
			from, to = l.getSendBuffer(dst, src, offset), uintptr(dst)+offset
		}
		return l.ireduce.Int(from, to, count, r.datatype, r.op, uintptr(root), w.comm, l.handleOut())
	})
}

// getSendBuffer is the send buffer of a chunk of a reduction.
func (l *library) getSendBuffer(dst, src unsafe.Pointer, offset uintptr) uintptr {
	if dst == src {
		return l.constant[inPlace]
	}
	return uintptr(src) + offset
}

// reduction is a reduction in MPI's terms.
type reduction struct {
	bytes, unit  int
	datatype, op uintptr
}

func (w *World) reduction(count int, t reduceops.Type, op reduceops.Operator) (reduction, error) {
	if !w.capabilities.Computes(t, op) {
		return reduction{}, fmt.Errorf("mpi: %s does not compute operator %v rightly on type %v", w.lib.title(), op, t)
	}
	e := elements[t]
	datatype := e.plain
	if op == reduceops.OpMin || op == reduceops.OpMax {
		datatype = e.ordered
	}
	if e.class == complexPair {
		count *= 2
	}
	return reduction{count * e.size, e.size, w.lib.constant[datatype], w.lib.constant[operators[op]]}, nil
}
