//go:build !nocuda

package cuda_test

import (
	"errors"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/device/cuda"
	"github.com/gpucomm/gpucomm/internal/ffi"
	"github.com/gpucomm/gpucomm/internal/testing/cudatest"
	"github.com/gpucomm/gpucomm/reduceops"
)

// runDuringCapture calls f during a capture on a new stream, on the capturing thread or on another.
func (r *rig) runDuringCapture(mode uintptr, sameThread bool, f func() error) (callErr, captureErr error) {
	release, err := cuda.Bind(r.dev)
	require.NoError(r.t, err)
	defer release()
	s, err := r.dev.NewStream()
	require.NoError(r.t, err)
	defer s.Close()
	end := cudatest.BeginCapture(r.t, s.Handle(), mode)
	result := make(chan error, 1)
	if call := func() { result <- f() }; sameThread {
		call()
	} else {
		go call()
	}
	return <-result, end()
}

// callForeign returns a function that calls the driver directly, under bind.
func (r *rig) callForeign(relaxed bool, symbol string, args ...uintptr) func() error {
	library, err := ffi.Open("libcuda.so.1")
	require.NoError(r.t, err)
	bind := cuda.Bind
	if relaxed {
		bind = cuda.BindRelaxed
	}
	return func() error {
		release, err := bind(r.dev)
		if err == nil {
			ffi.Func(library.Lookup(symbol)).Call(args...) // the capture shows the effect
			release()
		}
		return err
	}
}

func TestCUDACallsLeaveACaptureValid(t *testing.T) {
	for modeName, mode := range cudatest.CaptureModes {
		for threadName, sameThread := range map[string]bool{"capturing thread": true, "other thread": false} {
			t.Run(modeName+"/"+threadName, func(t *testing.T) {
				r := open(t, 0)
				host := unsafe.Pointer(&r.mmap(4096)[0])
				event, err := r.gpu.NewEvent()
				require.NoError(t, errors.Join(err, r.queue.Record(event)))
				var ptr uintptr
				for _, step := range []struct {
					name string
					call func() error
				}{
					{"Alloc", func() (err error) { ptr, err = r.gpu.Alloc(4 << 20); return err }},
					{"Export", func() error { _, err := r.gpu.Export(ptr); return err }},
					{"Free", func() error { return r.gpu.Free(ptr) }},
					{"Register", func() error { _, err := r.gpu.Register(host, 4096); return err }},
					{"Unregister", func() error { return r.gpu.Unregister(host) }},
					{"LoadKernels", func() error { return r.gpu.LoadKernels(reduceops.TypeFloat32) }},
					{"Done", func() error { _, err := event.Done(); return err }},
					{"Sync", r.queue.Sync},
					{"Event.Close", event.Close},
					{"Stream.Close", r.stream.Close},
				} {
					callErr, captureErr := r.runDuringCapture(mode, sameThread, step.call)
					assert.NoError(t, errors.Join(callErr, captureErr), step.name)
				}
			})
		}
	}
}

// On a GPU this checks the rules that the stand-in enforces.
func TestCUDAProhibitedCallsInvalidateACapture(t *testing.T) {
	r := open(t, 0)
	for modeName, mode := range cudatest.CaptureModes {
		for _, relaxed := range []bool{true, false} { // in this order, so that a mode that is not restored shows
			callErr, captureErr := r.runDuringCapture(mode, false, r.callForeign(relaxed, "cuCtxSynchronize"))
			require.NoError(t, callErr)
			assert.Error(t, captureErr, "cuCtxSynchronize: capture mode=%s, relaxed=%t", modeName, relaxed)

			for _, sameThread := range []bool{true, false} {
				callErr, captureErr = r.runDuringCapture(mode, sameThread, r.callForeign(relaxed, "cuStreamSynchronize", r.stream.Handle()))
				require.NoError(t, callErr)
				prohibited := !relaxed && (modeName == "global" || modeName == "thread-local" && sameThread)
				assert.Equal(t, prohibited, captureErr != nil, "cuStreamSynchronize: capture mode=%s, relaxed=%t, sameThread=%t", modeName, relaxed, sameThread)
			}
		}
	}
}
