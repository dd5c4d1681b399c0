//go:build !nocuda

package cuda

import (
	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/internal/ffi"
)

// captureMode is a CUstreamCaptureMode. In a thread's default mode, calls such as cuMemFree and
// cuEventQuery invalidate the graph captures of other threads. In the relaxed mode they do not.
type captureMode uintptr

const (
	captureGlobal captureMode = iota
	captureThreadLocal
	captureRelaxed
)

// exchangeCaptureMode sets the mode of the thread, which must be locked, and returns the previous one.
func exchangeCaptureMode(mode captureMode) captureMode {
	inOut := words.Get()
	defer words.Put(inOut)
	inOut[0] = uintptr(mode)
	cuThreadExchangeStreamCaptureMode.Int(ffi.Addr(inOut)) // fails only for an invalid mode
	return captureMode(inOut[0])
}

// relaxCaptureMode follows enter or push. Its result is the argument of leaveRelaxed.
func relaxCaptureMode() (previous captureMode) { return exchangeCaptureMode(captureRelaxed) }

// leaveRelaxed is leave, after restoring the thread's capture mode.
func leaveRelaxed(previous captureMode) {
	if previous != captureRelaxed {
		exchangeCaptureMode(previous)
	}
	leave()
}

// relaxedReleases holds the result of BindRelaxed for each previous mode, so that it allocates nothing.
var relaxedReleases = [...]func(){
	captureGlobal:      func() { leaveRelaxed(captureGlobal) },
	captureThreadLocal: func() { leaveRelaxed(captureThreadLocal) },
	captureRelaxed:     leave,
}

// BindRelaxed is [Bind] that also puts the thread in CUDA's relaxed capture mode until release, so that
// a C library's allocations and queries there invalidate no graph capture on another thread.
func BindRelaxed(d *device.Device) (release func(), err error) {
	if release, err = Bind(d); err != nil || d == nil {
		return release, err
	}
	if _, ok := d.Driver().(*gpu); !ok {
		return release, nil
	}
	return relaxedReleases[relaxCaptureMode()], nil
}
