//go:build !nocuda

package cuda_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/cuda"
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/ffi"
	"github.com/gpucomm/gpucomm/internal/testing/cudatest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
)

// A process holds one libcuda. This one takes the stand-in, and TestOnARealGPU runs the same tests in
// another with the real driver.
const realGPUVariable, roleVariable = "GPUCOMM_TEST_REAL_GPU", "GPUCOMM_TEST_ROLE"

var onRealGPU = os.Getenv(realGPUVariable) != ""

func TestMain(m *testing.M) {
	switch os.Getenv(roleVariable) {
	case "open":
		_, err := cuda.Open(0)
		check(err)
	case "example":
		Example()
	case "importer":
		importAndDouble(os.Args[1:])
	default:
		m.Run()
	}
}

// runChild runs this test binary in a role, and returns its output.
func runChild(t *testing.T, role string, env []string, args ...string) (string, error) {
	if testing.Short() {
		t.Skip("-short starts no process")
	}
	ctx, cancel := context.WithTimeout(t.Context(), 9*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, os.Args[0], args...)
	cmd.Env = append(append(os.Environ(), roleVariable+"="+role, "GORACE=atexit_sleep_ms=0"), env...)
	output, err := cmd.CombinedOutput()
	return string(output), err
}

// sameDriver is the environment in which a child loads the libcuda that the tests use.
func sameDriver(t *testing.T) []string {
	if onRealGPU {
		return nil
	}
	return []string{"LD_LIBRARY_PATH=" + cudatest.Dir(t)}
}

func standIn(t testing.TB) *cudatest.StandIn {
	t.Helper()
	if onRealGPU {
		t.Skip("needs the stand-in for libcuda")
	}
	return cudatest.Load(t)
}

var watchedForLeaks testing.TB

// useDriver loads the libcuda under test. On the stand-in, the test fails if it leaks.
func useDriver(t testing.TB) {
	t.Helper()
	if !onRealGPU && watchedForLeaks != t {
		watchedForLeaks = t
		s := cudatest.Load(t)
		before := s.Live()
		t.Cleanup(func() { require.Equal(t, before, s.Live(), "objects in the driver") })
	}
}

// rig is an open GPU with a stream.
type rig struct {
	t      testing.TB
	dev    *device.Device
	stream *device.Stream
	gpu    driver.Device
	queue  driver.Stream
}

func open(t testing.TB, index int) *rig {
	t.Helper()
	useDriver(t)
	if count, err := cuda.Count(); err == nil && index >= count {
		t.Skipf("needs %d GPUs", index+1)
	}
	dev, err := cuda.Open(index)
	require.NoError(t, err)
	return newRig(t, dev)
}

func newRig(t testing.TB, dev *device.Device) *rig {
	t.Cleanup(func() { require.NoError(t, dev.Close()) })
	s, err := dev.NewStream()
	require.NoError(t, err)
	return &rig{t: t, dev: dev, stream: s, gpu: dev.Driver(), queue: s.Driver()}
}

func (r *rig) alloc(bytes int) uintptr {
	r.t.Helper()
	ptr, err := r.gpu.Alloc(bytes)
	require.NoError(r.t, err)
	return ptr
}

func (r *rig) write(ptr uintptr, data []byte) uintptr {
	r.t.Helper()
	require.NoError(r.t, r.queue.Upload(ptr, unsafe.Pointer(&data[0]), driver.Bytes(len(data))))
	return ptr
}

func (r *rig) upload(data []byte) uintptr { return r.write(r.alloc(len(data)), data) }

func (r *rig) read(ptr uintptr, bytes int) []byte {
	r.t.Helper()
	data := make([]byte, bytes)
	require.NoError(r.t, r.queue.Download(unsafe.Pointer(&data[0]), ptr, driver.Bytes(bytes)))
	return data
}

// foreign calls the driver as other code in the program would.
func foreign(t testing.TB, symbol string, args ...uintptr) {
	t.Helper()
	library, err := ffi.Open("libcuda.so.1")
	require.NoError(t, err)
	var f ffi.Func
	require.NoError(t, library.Resolve(ffi.Symbols{symbol: &f}))
	require.Zero(t, f.Int(args...), symbol)
}

// foreignHandle is foreign for a function whose first parameter receives a handle.
func foreignHandle(t testing.TB, symbol string, args ...uintptr) (handle uintptr) {
	t.Helper()
	foreign(t, symbol, append([]uintptr{ffi.Addr(&handle)}, args...)...)
	return handle
}

// foreignContext makes a context on GPU 0. It is current on the test's thread until the test ends.
func foreignContext(t *testing.T) uintptr {
	useDriver(t)
	_, err := cuda.Count()
	require.NoError(t, err)
	runtime.LockOSThread()
	context := foreignHandle(t, "cuCtxCreate_v2", 0, foreignHandle(t, "cuDeviceGet", 0))
	t.Cleanup(func() {
		foreign(t, "cuCtxDestroy_v2", context)
		runtime.UnlockOSThread()
	})
	return context
}

func TestOnARealGPU(t *testing.T) {
	if onRealGPU {
		t.Skip("this is that run")
	}
	if output, err := runChild(t, "open", nil); err != nil {
		t.Skip(output)
	}
	output, err := runChild(t, "", []string{realGPUVariable + "=1"}, "-test.v", fmt.Sprint("-long=", testenv.IsLong()))
	require.NoError(t, err, output)
	t.Log(output)
}

func TestWithoutAGPUTheErrorNamesTheSimulation(t *testing.T) {
	expect := func(t *testing.T, cause string, env ...string) {
		output, err := runChild(t, "open", env)
		require.Error(t, err)
		require.Contains(t, output, "GPUCOMM_DEVICE=sim")
		require.Regexp(t, cause, output)
	}
	t.Run("no driver, or none visible", func(t *testing.T) {
		expect(t, "libcuda.so.1|cuInit", "CUDA_VISIBLE_DEVICES=")
	})
	t.Run("no GPU", func(t *testing.T) {
		standIn(t)
		expect(t, "CUDA_ERROR_NO_DEVICE", append(sameDriver(t), "GPUCOMM_TEST_GPUS=0")...)
	})
	// Getting as far as cuInit shows that NVIDIA's own library has every symbol.
	t.Run("the toolkit's stub", func(t *testing.T) {
		dir := t.TempDir()
		require.NoError(t, os.Symlink(filepath.Join(cudatest.Target(t), "lib/stubs/libcuda.so"), filepath.Join(dir, "libcuda.so.1")))
		expect(t, "cuInit: .*(34|STUB_LIBRARY)", "LD_LIBRARY_PATH="+dir)
	})
}
