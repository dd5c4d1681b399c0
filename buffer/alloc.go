package buffer

import (
	"errors"
	"fmt"
	"math"
	"reflect"
	"sync"
	"unsafe"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/internal/memory"
)

// Of returns a view of a Go slice, which is not copied. If T holds pointers, every use of the
// result fails and says so.
func Of[T any](s []T) (b Buffer[T]) {
	b.region.Ptr = unsafe.Pointer(unsafe.SliceData(s))
	b.region.Bytes, b.region.Mem = describeSlice[T](len(s))
	return b
}

// describeSlice returns its results in registers, so that Of is inlined and copies no Region.
func describeSlice[T any](length int) (bytes int, invalid *memory.Allocation) {
	if reflect.TypeFor[T]().Kind() > reflect.Complex128 {
		if err := checkElement[T](); err != nil {
			return 0, memory.Invalid(err).Mem
		}
	}
	var zero T
	return length * int(unsafe.Sizeof(zero)), nil
}

// AllocHost returns n zeroed elements off the Go heap. The node's ranks read and write them in
// place, which makes this the fastest host memory to communicate.
func AllocHost[T any](n int) (Buffer[T], error) {
	return newBuffer[T]("AllocHost", n, memory.AllocHost)
}

// Alloc returns n elements of device memory, with undefined contents and s as their stream.
// If the GPU is full while freed buffers are still in use or mapped by peers, it waits up to a minute
// for their release.
func Alloc[T any](s *device.Stream, n int) (Buffer[T], error) {
	return newBuffer[T]("Alloc", n, func(bytes int) (memory.Region, error) {
		if err := checkStream(s); err != nil {
			return memory.Region{}, err
		}
		return memory.AllocDevice(s, bytes)
	})
}

// Wrap returns a view of n elements of device memory that someone else allocated, with s as their
// stream. It keeps owner, which may be nil, alive while the buffer or an operation on it is, and after
// Free until no peer maps the memory.
//
// Call [Buffer.FreeAndWait] before giving the memory back to the driver. The buffer refers to the
// allocation that is at ptr now: once that is freed, operations and [Copy] fail, even if the address is reused.
func Wrap[T any](s *device.Stream, ptr uintptr, n int, owner any) (Buffer[T], error) {
	return newBuffer[T]("Wrap", n, func(bytes int) (memory.Region, error) {
		if err := checkStream(s); err != nil {
			return memory.Region{}, err
		}
		if t := reflect.TypeFor[T](); ptr%uintptr(t.Align()) != 0 {
			return memory.Region{}, fmt.Errorf("%#x is not aligned to the %d bytes that %v needs", ptr, t.Align(), t)
		}
		return memory.WrapDevice(s, ptr, bytes, owner)
	})
}

func newBuffer[T any](call string, n int, get func(bytes int) (memory.Region, error)) (Buffer[T], error) {
	if err := checkElement[T](); err != nil {
		return Buffer[T]{}, wrapError(call, err)
	}
	if n < 0 {
		return Buffer[T]{}, fmt.Errorf("buffer: %s: the length %d is negative", call, n)
	}
	if n > math.MaxInt/sizeOf[T]() {
		return Buffer[T]{}, fmt.Errorf("buffer: %s: the size of %d elements of %d bytes overflows", call, n, sizeOf[T]())
	}
	region, err := get(n * sizeOf[T]())
	return Buffer[T]{region}, wrapError(call, err)
}

func checkStream(s *device.Stream) error {
	if s == nil {
		return errors.New("the stream is nil")
	}
	return s.Err()
}

// checkedTypes caches the result of checkElement for each composite type.
var checkedTypes sync.Map

func checkElement[T any]() error {
	t := reflect.TypeFor[T]()
	if t.Kind() <= reflect.Complex128 {
		return nil
	}
	result, ok := checkedTypes.Load(t)
	if !ok {
		switch {
		case holdsPointers(t):
			result = fmt.Errorf("the element type %v holds pointers, which mean nothing to another rank", t)
		case t.Size() == 0 || t.Size() > memory.MaxElement:
			result = fmt.Errorf("the element type %v has %d bytes, outside 1 to %d", t, t.Size(), memory.MaxElement)
		}
		checkedTypes.Store(t, result)
	}
	err, _ := result.(error)
	return err
}

func holdsPointers(t reflect.Type) bool {
	switch t.Kind() {
	case reflect.Array:
		return holdsPointers(t.Elem())
	case reflect.Struct:
		for field := range t.Fields() {
			if holdsPointers(field.Type) {
				return true
			}
		}
		return false
	}
	return t.Kind() > reflect.Complex128
}
