// Package buffer gives typed views of host and device memory: what operations read and write.
//
// A Buffer is a small value, like a slice. Copies and sub-views share the memory, and Free on any of
// them frees it for all. Nothing is freed by the garbage collector, since freeing waits for the GPU.
//
// As with slices, a view out of range panics, and so does taking the address of memory that is freed
// or, with Host, on a device. Everything else is an error.
package buffer

import (
	"context"
	"errors"
	"fmt"
	"unsafe"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/internal/memory"
)

// ErrFreed is wrapped by the error of any use of a buffer after Free, a second Free included.
var ErrFreed = memory.ErrFreed

// Buffer is a view of elements of type T, which holds no pointers. The zero value is empty.
type Buffer[T any] struct {
	// Package comm reads a Buffer, and a slice of them, as Regions, so this stays the only field.
	region memory.Region
}

func sizeOf[T any]() int {
	var zero T
	return max(int(unsafe.Sizeof(zero)), 1)
}

// Len returns the number of elements, without the gaps of a strided view.
func (b Buffer[T]) Len() int { return b.region.Bytes / sizeOf[T]() }

// Slice returns the view of elements i to j-1. Those of a strided view count row by row.
func (b Buffer[T]) Slice(i, j int) Buffer[T] {
	if i < 0 || j < i || j > b.Len() {
		b.mustBeLive("Slice") // a buffer that Of has refused is empty
		panic(fmt.Sprintf("buffer: Slice(%d, %d) is out of range for length %d", i, j, b.Len()))
	}
	b.region.Narrow(i*sizeOf[T](), (j-i)*sizeOf[T]())
	return b
}

// Strided returns the view of a tile: rows runs of width elements, which start stride elements
// apart, from the start of b. The buffer may end with the last row, and must be contiguous.
func (b Buffer[T]) Strided(rows, width, stride int) Buffer[T] {
	switch {
	case b.region.Strided():
		panic("buffer: Strided of a view that is strided already")
	case rows < 0 || width < 0 || stride < width:
		panic(fmt.Sprintf("buffer: Strided(%d, %d, %d) needs rows ≥ 0 and 0 ≤ width ≤ stride", rows, width, stride))
	case rows == 0 || width == 0:
		return b.Slice(0, 0)
	case width > b.Len() || rows-1 > (b.Len()-width)/stride:
		b.mustBeLive("Strided")
		panic(fmt.Sprintf("buffer: Strided(%d, %d, %d) is out of range for length %d", rows, width, stride, b.Len()))
	}
	size := sizeOf[T]()
	b.region.Bytes = rows * width * size
	if rows > 1 && stride > width {
		b.region.Layout = memory.Layout{Width: width * size, Stride: stride * size}
	}
	return b
}

// On returns the same memory with s as its stream: operations on the result follow the work on s.
// Host memory has no stream, and is returned as it is.
func (b Buffer[T]) On(s *device.Stream) Buffer[T] {
	switch {
	case !b.region.OnDevice():
	case s == nil:
		b.region.Mem = memory.Invalid(errors.New("On was given a nil stream")).Mem
	case s.Device().Info().Context != b.region.Stream.Device().Info().Context:
		b.region.Mem = memory.Invalid(errors.New("On was given a stream of another device than the buffer's")).Mem
	default:
		b.region.Stream = s
	}
	return b
}

// Stream returns the stream of device memory, and nil for host memory.
func (b Buffer[T]) Stream() *device.Stream { return b.region.Stream }

// Host returns host memory as a slice, which is valid until Free. That of a strided view runs from
// its first element to its last, gaps included.
func (b Buffer[T]) Host() []T {
	if b.region.OnDevice() {
		panic("buffer: Host of device memory; Copy it to a host buffer first")
	}
	b.mustBeLive("Host")
	span, _ := b.region.Layout.Span(b.region.Bytes)
	return unsafe.Slice((*T)(b.region.Ptr), span/sizeOf[T]())
}

// Ptr returns the address of the first element, for kernels and other libraries.
func (b Buffer[T]) Ptr() uintptr {
	b.mustBeLive("Ptr")
	return uintptr(b.region.Ptr)
}

func (b Buffer[T]) mustBeLive(call string) {
	if err := b.region.Mem.Err(); err != nil {
		panic(fmt.Errorf("buffer: %s: %w", call, err))
	}
}

// Free releases the whole allocation that b views: at once, or when operations and peers have released
// it. It never waits for a peer. For wrapped memory it only drops the owner, and for a Go slice it
// does nothing.
func (b Buffer[T]) Free() error { return wrapError("Free", b.region.Mem.Free()) }

// FreeAndWait is [Buffer.Free] that returns once no operation uses the memory and no peer maps it.
// The owner of wrapped memory must call it before cudaFree, since CUDA forbids freeing an allocation
// that a peer maps. Peers unmap in the background, with no call of their own.
//
// If ctx ends first, it returns the cause, and the memory must stay allocated. It may be called again,
// and after Free.
func (b Buffer[T]) FreeAndWait(ctx context.Context) error {
	if ctx == nil {
		return errors.New("buffer: FreeAndWait: the context is nil")
	}
	return wrapError("FreeAndWait", b.region.Mem.FreeAndWait(ctx))
}

// Copy copies src to dst, which may be of any kind and stride but have one length and do not partly
// overlap. It follows the work queued on their streams, and returns when it is done.
func Copy[T any](dst, src Buffer[T]) error {
	to, from := &dst.region, &src.region
	if err := to.Hold(); err != nil {
		return wrapError("Copy: dst", err)
	}
	defer to.Mem.Release()
	if err := from.Hold(); err != nil {
		return wrapError("Copy: src", err)
	}
	defer from.Mem.Release()
	switch {
	case to.Bytes != from.Bytes:
		return fmt.Errorf("buffer: Copy: dst has %d elements and src has %d", dst.Len(), src.Len())
	case !memory.Same(to, from) && memory.Overlap(to, from):
		dstOffset, srcOffset, _ := memory.FindOverlap(to, from)
		return fmt.Errorf("buffer: Copy: dst and src partly overlap (dst[%d] is src[%d])", dstOffset/sizeOf[T](), srcOffset/sizeOf[T]())
	}
	var checker memory.WrapChecker
	if err := checker.Check(to); err != nil {
		return wrapError("Copy: dst", err)
	}
	if err := checker.Check(from); err != nil {
		return wrapError("Copy: src", err)
	}
	return wrapError("Copy", memory.Copy(to, from))
}

func wrapError(call string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("buffer: %s: %w", call, err)
}
