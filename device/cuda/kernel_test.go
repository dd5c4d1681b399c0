//go:build !nocuda

package cuda_test

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/cuda"
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/reduceops"
)

func TestTheExampleRuns(t *testing.T) {
	output, err := runChild(t, "example", sameDriver(t))
	require.NoError(t, err, output)
	require.Equal(t, "[10 20 30]\n", output)
}

func TestTheExamplesPTXAssembles(t *testing.T) {
	path := filepath.Join(t.TempDir(), "scale.ptx")
	require.NoError(t, os.WriteFile(path, []byte(scalePTX), 0o644))
	output, err := exec.Command(testenv.Tool(t, "cuda", "bin", "ptxas"), "-arch=sm_90", "-o", os.DevNull, path).CombinedOutput()
	require.NoError(t, err, "%s", output)
}

func kernelError[Params any](m *cuda.Module, name string) error {
	_, err := cuda.NewKernel[Params](m, name)
	return err
}

func TestMistakesWithAKernelAreNamed(t *testing.T) {
	r := open(t, 0)
	_, err := cuda.LoadModule(r.dev, strings.Replace(scalePTX, ".version 6.0", "", 1))
	require.ErrorContains(t, err, "cuModuleLoadDataEx")
	m, err := cuda.LoadModule(r.dev, scalePTX)
	require.NoError(t, err)

	require.ErrorContains(t, kernelError[scaleParams](m, "shift"), "kernel shift")
	require.ErrorContains(t, kernelError[int](m, "scale"), "must be a struct")
	require.ErrorContains(t, kernelError[struct{ X [1]*float32 }](m, "scale"), "uintptr for each device pointer")

	k, err := cuda.NewKernel[scaleParams](m, "scale")
	require.NoError(t, err)
	require.NoError(t, k.Launch(r.stream, cuda.Cover(0), scaleParams{}))
	require.ErrorContains(t, k.Launch(r.stream, cuda.Cover(1<<40), scaleParams{}), "out of range")
	require.ErrorContains(t, k.Launch(r.stream, cuda.Grid{Blocks: [3]int{1}}, scaleParams{}), "cuLaunchKernel")
	require.ErrorContains(t, k.Launch(nil, cuda.Cover(1), scaleParams{}), "nil stream")
	require.NoError(t, m.Close())
	require.ErrorIs(t, k.Launch(r.stream, cuda.Cover(1), scaleParams{}), device.ErrClosed)
}

func TestTheDriverExplainsMistakesWithAKernel(t *testing.T) {
	standIn(t)
	r := open(t, 0)
	_, err := cuda.LoadModule(r.dev, "nonsense")
	require.ErrorContains(t, err, "Missing .version directive")
	m, err := cuda.LoadModule(r.dev, scalePTX)
	require.NoError(t, err)
	require.ErrorContains(t, kernelError[struct{ X uintptr }](m, "scale"), "it has 3 parameters")
	require.ErrorContains(t, kernelError[struct{ X, Factor, N int }](m, "scale"), "4 bytes, but field Factor has 8")

	k, err := cuda.NewKernel[scaleParams](m, "scale")
	require.NoError(t, err)
	require.ErrorContains(t, k.Launch(open(t, 1).stream, cuda.Cover(1), scaleParams{}), "not loaded in the context")
}

func TestLaunchAndBindAllocateNothing(t *testing.T) {
	if testenv.Racing {
		t.Skip("the race detector makes pools drop what they hold")
	}
	r := open(t, 0)
	m, err := cuda.LoadModule(r.dev, scalePTX)
	require.NoError(t, err)
	k, err := cuda.NewKernel[scaleParams](m, "scale")
	require.NoError(t, err)
	params := scaleParams{X: r.alloc(4), Factor: 1, N: 1}
	require.Zero(t, testing.AllocsPerRun(100, func() {
		release, err := cuda.Bind(r.dev)
		check(err)
		check(k.Launch(r.stream, cuda.Cover(1), params))
		release()
	}))
}

func TestOnlyTheTypeInHandIsLoadedAndLaunchesLoadNothing(t *testing.T) {
	driverState, r := standIn(t), open(t, 0)
	counts := func() [2]int { return [2]int{driverState.Calls("cuModuleLoadDataEx"), driverState.Calls("cuFuncLoad")} }
	before := counts()
	require.NoError(t, r.gpu.LoadKernels(reduceops.TypeFloat32))
	loaded := [2]int{before[0] + 1, before[1] + 5*3} // operators, and kernels for each
	require.Equal(t, loaded, counts())

	ptr := r.alloc(64)
	for kernel, view := range map[string]driver.View{
		"combine_float32_Max":       {Ptr: ptr},
		"combine_views_float32_Max": {Ptr: ptr, Width: 4, Stride: 8},
	} {
		launches := driverState.Calls(kernel)
		require.NoError(t, r.queue.Combine(reduceops.TypeFloat32, reduceops.OpMax, []driver.View{view}, []driver.View{view}, 8))
		require.Equal(t, launches+1, driverState.Calls(kernel))
	}
	require.Equal(t, loaded, counts())

	odd := []driver.View{{Ptr: ptr + 2}}
	require.ErrorContains(t, r.queue.Combine(reduceops.TypeFloat32, reduceops.OpMax, odd, odd, 1), "not aligned")
}

func TestCountsPast31Bits(t *testing.T) {
	testenv.Long(t)
	const n = 1<<32 + 3
	r := open(t, 0)
	ptr := r.alloc(n + 1)
	tail := r.write(ptr+n-32, bytes.Repeat([]byte{3}, 33))
	view := []driver.View{{Ptr: ptr}, {Ptr: ptr}}
	require.NoError(t, r.queue.Combine(reduceops.TypeUint8, reduceops.OpSum, view[:1], view, n))
	require.Equal(t, append(bytes.Repeat([]byte{6}, 32), 3), r.read(tail, 33))

	dst := r.alloc(1)
	require.NoError(t, r.queue.Move(driver.View{Ptr: dst}, driver.View{Ptr: ptr, Width: 5, Stride: 5, Skip: n - 1}, 1))
	require.Equal(t, []byte{6}, r.read(dst, 1))
}
