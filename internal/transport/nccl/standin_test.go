//go:build !nonccl && !nocuda

package nccl_test

import (
	"context"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/ffi"
	"github.com/gpucomm/gpucomm/internal/testing/cudatest"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/internal/transport/nccl"
)

// The values of Fault in testdata/standin.cpp.
const (
	hangInLaunch = iota + 1
	hangInKernel
	networkError
	refuse
)

// standIns builds both stand-ins, and returns the environment of a rank that runs on them.
func standIns(t *testing.T) []string {
	t.Helper()
	if ranktest.IsChild() {
		return nil
	}
	dir := t.TempDir()
	cmd := nccl.Compiler(t, "-O1", "-Wall", "-Werror", "-shared", "-fPIC", "testdata/standin.cpp", "-o", filepath.Join(dir, "libnccl.so.2"))
	cuda := cudatest.Dir(t)
	cmd.Args = append(cmd.Args, filepath.Join(cuda, "libcuda.so.1"))
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	return []string{
		"LD_LIBRARY_PATH=" + dir + string(os.PathListSeparator) + cuda, "GPUCOMM_NCCL_LIBRARY=", "GPUCOMM_TEST_GPUS=4",
		"GPUCOMM_TRANSPORT=nccl", "GPUCOMM_DEVICE=cuda", "GPUCOMM_GPU_AWARE=auto",
	}
}

// hook calls one of the stand-in's functions for tests.
func hook(t *testing.T, name string, args ...uintptr) int {
	t.Helper()
	library, err := ffi.Open("libnccl.so.2")
	require.NoError(t, err)
	return int(ffi.Func(library.Lookup("nccltest" + name)).Int(args...))
}

// joined runs f on a rank's communicator, and checks that Close leaves nothing of NCCL's behind.
func joined(t *testing.T, f func(context.Context, *comm.Comm), opts ...comm.Option) func(context.Context, int) {
	t.Helper()
	return func(ctx context.Context, _ int) {
		c, err := comm.Join(ctx, opts...)
		require.NoError(t, err)
		f(ctx, c)
		require.NoError(t, c.Close())
		require.Zero(t, hook(t, "Live"))
	}
}

var onDevice = []conformance.Memory{conformance.Device}

// ncclCalls counts the operations that have really run on NCCL.
func ncclCalls(c *comm.Comm) (calls int) {
	for _, row := range c.Stats().Operations {
		if row.Route == comm.TransportNCCL {
			calls += row.Calls
		}
	}
	return calls
}

// check runs a case, and requires that it is right, and is on NCCL or not, as explained and as counted.
func check(ctx context.Context, t *testing.T, c *comm.Comm, k conformance.Case, onNCCL bool) comm.Route {
	t.Helper()
	before := ncclCalls(c)
	route, err := k.Check(ctx, c)
	require.NoError(t, err, k)
	require.Equal(t, onNCCL, ncclCalls(c) > before, "%v: %v", k, route)
	if len(k.Memory) == 1 {
		require.Equal(t, onNCCL, route.Transport == comm.TransportNCCL, "%v: %v", k, route)
	}
	return route
}

// builtWith reports whether the test has a build tag or flag.
func builtWith(word string) bool {
	info, ok := debug.ReadBuildInfo()
	return ok && strings.Contains(info.String(), word)
}
