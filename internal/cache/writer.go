package cache

import (
	"bytes"
	"slices"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/freelist"
)

// Writer copies into memory that another core has read before and will read again.
//
// Between cores that share a cache, plain stores are fastest. Between chiplets or sockets each must
// first take its line from the reader, and storing straight to memory is several times faster. A
// virtual machine hides which case holds, and moves from one to the other, so a Writer times both
// now and then. The nil Writer always stores plainly.
type Writer struct {
	streaming    bool
	doubt        bool // the last trial spoke against it
	calls, asked uint
	plain        float32 // nanoseconds a byte, in the trial under way
}

// scratches serve all Writers, as a rank has one for each peer.
var scratches freelist.List[[]byte]

const maxScratches = 64

const (
	// streamFrom is enough bytes to be worth a trip to memory and back.
	streamFrom = 6 << 10
	// trialEvery makes the slower way a hundredth of all copies, or less.
	trialEvery = 128
	// trialAt is late enough in the first cycle for the pages to have been faulted in.
	trialAt = 40
	// lead is the copies before a trial that put the lines in the reader's cache.
	lead = 2
	// margin allows for the reader, which must go to memory for what was streamed.
	margin = 1.3
)

var epoch = time.Now()

// Streaming reports whether the reader was lately found to share no cache with this core.
func (w *Writer) Streaming() bool { return w.streaming }

// Wanted reports whether data that its owner keeps rewriting should go through w, even though the reader
// could read it where it lies. A reader that shares no cache would keep its lines, and so slow the next
// rewrite by more than two copies cost. Now and then it says so only to have a trial.
func (w *Writer) Wanted() bool {
	w.asked++
	step := w.asked%trialEvery - trialAt
	if step == 0 && !w.streaming {
		w.calls = trialAt - lead - 1
	}
	return w.streaming || w.doubt || canStream && step < lead+2 && w.calls <= trialAt
}

// Move is [Move] in the way that was faster lately.
func (w *Writer) Move(dst, src unsafe.Pointer, n int) {
	if w.mayStream(n) {
		w.moveLong(dst, src, n)
	} else {
		Move(dst, src, n)
	}
}

// Fill is Move of the n bytes that fill writes, in pieces too short to stream, where it is told to.
func (w *Writer) Fill(dst unsafe.Pointer, n int, fill func(unsafe.Pointer)) {
	switch {
	case !w.mayStream(n):
		fill(dst)
	case !w.streaming && !inTrial(w.calls+1):
		w.calls++
		fill(dst)
	default:
		scratch, _ := scratches.Get()
		scratch = slices.Grow(scratch, n)
		flat := unsafe.Pointer(unsafe.SliceData(scratch))
		fill(flat)
		w.moveLong(dst, flat, n)
		scratches.Put(scratch, maxScratches)
	}
}

// FillRows is Fill for a fill that copies long rows, with the function that it is given.
func (w *Writer) FillRows(dst unsafe.Pointer, n int, fill func(to unsafe.Pointer, move Mover)) {
	if w.mayStream(n) && w.streaming && !inTrial(w.calls+1) {
		w.calls++
		fill(dst, streamRow)
		fence()
		return
	}
	w.Fill(dst, n, func(to unsafe.Pointer) { fill(to, Move) })
}

// Mover is a function that copies as [Move] does.
type Mover func(dst, src unsafe.Pointer, n int)

// LongRow is the length from which the lines that a row shares with its neighbours are few enough to stream it.
const LongRow = 16 * line

func (w *Writer) mayStream(n int) bool { return n >= streamFrom && w != nil && canStream }

func inTrial(call uint) bool { return call%trialEvery-trialAt < 2 }

func (w *Writer) moveLong(dst, src unsafe.Pointer, n int) {
	switch w.calls++; {
	case w.calls%trialEvery == trialAt:
		w.plain = timed(Move, dst, src, n)
	case inTrial(w.calls):
		w.judge(w.plain > margin*timed(moveStreaming, dst, src, n))
	case w.streaming:
		moveStreaming(dst, src, n)
	default:
		Move(dst, src, n)
	}
}

// judge changes the way only if the next trial, which it brings forward, agrees. One interrupt spoils a trial.
func (w *Writer) judge(stream bool) {
	if w.doubt = stream != w.streaming && !w.doubt; w.doubt {
		w.calls = trialAt - lead - 1
	} else {
		w.streaming = stream
	}
}

func timed(move Mover, dst, src unsafe.Pointer, n int) float32 {
	var barrier atomic.Int64
	barrier.Add(int64(bytes.Count(unsafe.Slice((*byte)(src), n), []byte{0}))) // so that no read of src misses the cache
	start := time.Since(epoch)
	move(dst, src, n)
	barrier.Add(1) // waits for the stores
	return float32(time.Since(epoch)-start) / float32(n)
}
