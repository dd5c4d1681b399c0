package cudatest

import (
	"path/filepath"
	"runtime"
	"testing"

	"github.com/gpucomm/gpucomm/internal/ffi"
)

// StandIn is the stand-in as loaded into this process.
type StandIn struct{ calls, failNext, live ffi.Func }

// Load loads the stand-in into this process, where it answers to the name libcuda.so.1 from then on.
// It must come before the first use of package cuda.
func Load(t testing.TB) *StandIn {
	t.Helper()
	s := new(StandIn)
	library, err := ffi.Open(filepath.Join(Dir(t), libraryName))
	if err == nil {
		library, err = ffi.Open(libraryName) // the real one, if that came first
	}
	if err == nil {
		err = library.Resolve(ffi.Symbols{"cudatestCalls": &s.calls, "cudatestFailNext": &s.failNext, "cudatestLive": &s.live})
	}
	if err != nil {
		t.Fatalf("loading the stand-in for libcuda: %v", err)
	}
	return s
}

// Calls counts the calls of a driver symbol, such as "cuMemAlloc_v2", or the launches of a kernel,
// such as "combine_float32_Sum".
func (s *StandIn) Calls(name string) int { return int(callWithName(s.calls, name, 0)) }

// FailNext makes the next call or launch of that name do nothing and return a CUresult.
func (s *StandIn) FailNext(name string, result int) { callWithName(s.failNext, name, result) }

// Live counts all that has yet to be released: contexts, memory, mappings, streams, events and modules.
func (s *StandIn) Live() int { return int(s.live.Call()) }

func callWithName(f ffi.Func, name string, arg int) uintptr {
	text := ffi.CString(name)
	defer runtime.KeepAlive(text)
	return f.Call(ffi.Addr(text), uintptr(arg))
}
