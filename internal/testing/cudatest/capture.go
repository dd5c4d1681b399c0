package cudatest

import (
	"fmt"
	"testing"

	"github.com/gpucomm/gpucomm/internal/ffi"
)

// CaptureModes holds each CUstreamCaptureMode by name.
var CaptureModes = map[string]uintptr{"global": 0, "thread-local": 1, "relaxed": 2}

// BeginCapture opens a graph capture on a CUstream, on whichever libcuda is loaded. The goroutine must
// be locked to its thread, with the stream's context current, until it calls end. The result of end is
// an error if the capture was invalidated.
func BeginCapture(t testing.TB, stream, mode uintptr) (end func() error) {
	t.Helper()
	var begin, finish, destroy ffi.Func
	library, err := ffi.Open(libraryName)
	if err == nil {
		err = library.Resolve(ffi.Symbols{"cuStreamBeginCapture_v2": &begin, "cuStreamEndCapture": &finish, "cuGraphDestroy": &destroy})
	}
	if err != nil {
		t.Fatal(err)
	}
	if result := begin.Int(stream, mode); result != 0 {
		t.Fatalf("cuStreamBeginCapture: CUDA error %d", result)
	}
	return func() error {
		var graph uintptr
		if result := finish.Int(stream, ffi.Addr(&graph)); result != 0 {
			return fmt.Errorf("cuStreamEndCapture: CUDA error %d", result)
		}
		destroy.Call(graph)
		return nil
	}
}
