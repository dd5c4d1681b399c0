package ffi_test

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gpucomm/gpucomm/internal/ffi"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
)

func callee(t *testing.T) *ffi.Library {
	t.Helper()
	cc := cmp.Or(os.Getenv("CC"), "gcc")
	if _, err := exec.LookPath(cc); err != nil {
		testenv.Missing(t, cc)
	}
	path := filepath.Join(t.TempDir(), "libcallee.so")
	output, err := exec.Command(cc, "-O1", "-shared", "-fPIC", "-o", path, "testdata/callee.c").CombinedOutput()
	require.NoError(t, err, "%s", output)
	library, err := ffi.Open(path)
	require.NoError(t, err)
	return library
}

func TestErrorsNameWhatIsMissing(t *testing.T) {
	_, err := ffi.Open("libgpucomm-absent.so")
	require.ErrorContains(t, err, "libgpucomm-absent.so")

	libc, err := ffi.OpenGlobal("libc.so.6")
	require.NoError(t, err)
	var a, b, c ffi.Func
	err = libc.Resolve(ffi.Symbols{"second": &a, "strlen": &b, "first": &c})
	require.EqualError(t, err, libc.Name()+" lacks first, second")
}

func TestArgumentsReachRegistersAndStack(t *testing.T) {
	digits := ffi.Func(callee(t).Lookup("digits"))
	require.EqualValues(t, 12345678912, digits.Call(1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2))
}

func TestStructsPassByValue(t *testing.T) {
	var openHandle, initRank ffi.Func
	require.NoError(t, callee(t).Resolve(ffi.Symbols{"open_handle": &openHandle, "init_rank": &initRank}))
	weigh := func(bytes []byte) (sum int64) {
		for i, b := range bytes {
			sum += int64(i+1) * int64(b)
		}
		return sum
	}
	rapid.Check(t, func(t *rapid.T) {
		value := rapid.SliceOfN(rapid.Byte(), 128, 128).Draw(t, "value")
		var out int64
		require.EqualValues(t, 7, openHandle.IntWithStruct([]uintptr{ffi.Addr(&out)}, value[:64], 7))
		require.Equal(t, weigh(value[:64]), out)
		require.EqualValues(t, 403, initRank.IntWithStruct([]uintptr{ffi.Addr(&out), 4}, value, 3))
		require.Equal(t, weigh(value), out)
	})
	require.Panics(t, func() { openHandle.IntWithStruct(nil, make([]byte, 16)) })
}

func TestOutParameterSurvivesAStackMove(t *testing.T) {
	negate := ffi.Func(callee(t).Lookup("negate"))
	var out int64
	address := ffi.Addr(&out)
	var descend func(depth int) int32
	descend = func(depth int) int32 {
		if depth == 0 {
			return negate.Int(5, address)
		}
		return descend(depth - 1)
	}
	require.EqualValues(t, -5, descend(100_000))
	require.EqualValues(t, -5, out)
}

func TestCallsAllocateNothing(t *testing.T) {
	negate := ffi.Func(callee(t).Lookup("negate"))
	var outs ffi.Pool[int64]
	require.Zero(t, testing.AllocsPerRun(100, func() {
		out := outs.Get()
		negate.Int(5, ffi.Addr(out))
		outs.Put(out)
	}))
}

func TestGoString(t *testing.T) {
	libc, err := ffi.Open("libc.so.6")
	require.NoError(t, err)
	require.Equal(t, "Success", ffi.GoString(ffi.Func(libc.Lookup("strerror")).Call(0)))
	require.Empty(t, ffi.GoString(0))
}

func BenchmarkCall(b *testing.B) {
	libc, err := ffi.Open("libc.so.6")
	require.NoError(b, err)
	abs := ffi.Func(libc.Lookup("abs"))
	for b.Loop() {
		abs.Int(1)
	}
}
