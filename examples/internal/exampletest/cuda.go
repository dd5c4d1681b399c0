package exampletest

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/testing/cudatest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
)

func command(t *testing.T, program string, args ...string) string {
	t.Helper()
	if testing.Short() {
		t.Skip("-short starts no processes")
	}
	if _, err := exec.LookPath(program); err != nil {
		testenv.Missing(t, program)
	}
	output, err := exec.CommandContext(t.Context(), program, args...).CombinedOutput()
	require.NoError(t, err, "%s", output)
	return string(output)
}

// CheckPTX checks that the package's kernels.ptx comes from its kernels.cu, and that it assembles.
func CheckPTX(t *testing.T, ptx string) {
	fresh := command(t, "clang-19", "@../internal/kernel/clang.flags", "-o", "-", "kernels.cu")
	require.True(t, fresh == ptx, "run go generate ./examples/...")
	command(t, testenv.Tool(t, "cuda", "bin", "ptxas"), "-arch=sm_90", "-Werror", "-o", os.DevNull, "kernels.ptx")
}

// StandIn compiles C++ for the host, into a library that uses the stand-in for libcuda. It returns
// that library, and the environment in which [Launch] runs a program on the two.
func StandIn(t *testing.T, source string) (library string, env []string) {
	if testing.Short() {
		t.Skip("-short starts no processes")
	}
	driver := cudatest.Dir(t)
	library = filepath.Join(t.TempDir(), "library.so")
	command(t, "g++", "-std=c++17", "-O1", "-Wall", "-Werror", "-shared", "-fPIC", "-I../../internal/kernels",
		"-isystem", filepath.Join(cudatest.Target(t), "include"), "-o", library, "-x", "c++", source, "-L"+driver, "-l:libcuda.so.1")
	return library, []string{"GPUCOMM_DEVICE=cuda", "LD_LIBRARY_PATH=" + driver, "LD_PRELOAD=" + library}
}
