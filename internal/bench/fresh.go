package bench

import (
	"cmp"
	"errors"
	"iter"
	"unsafe"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/memory"
)

const (
	// step is what a turn of a vector loop covers. Library fills and copies would not do, as Go and C
	// choose different instructions for them.
	step = 128
	// piece is the length of the copies that do what the vector loops leave.
	piece = 1 << 10
)

func inVectors(row []byte) int {
	if !hasVectors {
		return 0
	}
	return len(row) &^ (step - 1)
}

// bufferAccessor does a solver's work around a call: it writes all of the input and reads all of the output.
type bufferAccessor struct {
	source, sink [piece]byte
	// On the device it copies whole buffers from and to these, on their stream.
	spares [2]buffer.Buffer[byte]
}

func newBufferAccessor(t *conformance.Trial) (*bufferAccessor, error) {
	f, input := new(bufferAccessor), t.Input()
	if input.Stream() == nil {
		n := min(piece, input.Len())
		return f, buffer.Copy(buffer.Of(f.source[:n]), input.Slice(0, n))
	}
	var errs [3]error
	f.spares[0], errs[0] = buffer.Alloc[byte](input.Stream(), input.Len())
	f.spares[1], errs[1] = buffer.Alloc[byte](input.Stream(), t.Output().Len())
	if errs[0] == nil {
		errs[2] = buffer.Copy(f.spares[0], input)
	}
	if err := errors.Join(errs[:]...); err != nil {
		return nil, errors.Join(err, f.free())
	}
	return f, nil
}

func (f *bufferAccessor) free() error { return errors.Join(f.spares[0].Free(), f.spares[1].Free()) }

func (f *bufferAccessor) rewrite(r *memory.Region) error {
	switch {
	case r.OnDevice():
		spare := region(f.spares[0])
		return move(r, &spare)
	default:
		for row := range rows(r) {
			n := inVectors(row)
			if n > 0 {
				writeVectors(row[:n], &f.source)
			}
			for rest := row[n:]; len(rest) > 0; {
				rest = rest[copy(rest, f.source[:]):]
			}
		}
	}
	f.source[0]++ // new values next time, as a solver has
	return nil
}

func (f *bufferAccessor) consume(r *memory.Region) error {
	switch {
	case r.OnDevice():
		spare := region(f.spares[1])
		return move(&spare, r)
	default:
		for row := range rows(r) {
			n := inVectors(row)
			if n > 0 {
				readVectors(row[:n])
			}
			for rest := row[n:]; len(rest) > 0; {
				rest = rest[copy(f.sink[:], rest):]
			}
		}
	}
	return nil
}

// rows yields the contiguous runs of a host region.
func rows(r *memory.Region) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		l := r.Layout
		for at, left, n := 0, r.Bytes, cmp.Or(l.Width-l.Skip, r.Bytes); left > 0; at, left, n = at+n+l.Stride-l.Width, left-n, l.Width {
			if !yield(unsafe.Slice((*byte)(unsafe.Add(r.Ptr, at)), min(n, left))) {
				return
			}
		}
	}
}

// move copies between two regions on the host, or queues a copy on the stream of src.
func move(dst, src *memory.Region) error {
	if src.OnDevice() {
		return memory.QueueCopy(src.Stream.Driver(), dst, src)
	}
	memory.CopyHost(dst, src)
	return nil
}
