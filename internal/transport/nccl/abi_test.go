//go:build !nonccl

package nccl

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/ffi"
	"github.com/gpucomm/gpucomm/internal/testing/cudatest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
)

// Compiler returns a g++ command that finds the real nccl.h.
func Compiler(t *testing.T, args ...string) *exec.Cmd {
	t.Helper()
	if testing.Short() {
		t.Skip("compiles C++")
	}
	if _, err := exec.LookPath("g++"); err != nil {
		testenv.Missing(t, "g++")
	}
	flags := []string{"-std=c++17", "-isystem", filepath.Join(cudatest.Target(t), "include"), "-isystem", testenv.Tool(t, "nccl", "include")}
	return exec.CommandContext(t.Context(), "g++", append(flags, args...)...)
}

func TestConstantsAreTheHeaders(t *testing.T) {
	var c config
	want := map[string]any{
		"ncclSuccess": success, "ncclInProgress": inProgress, "sizeof(ncclUniqueId)": len(ID{}),
		"NCCL_VERSION(2, 14, 0)": minVersion, "NCCL_API_MAGIC": nonBlocking.magic, "NCCL_CONFIG_UNDEF_INT": nonBlocking.cgaClusterSize,
		"sizeof(ncclResult_t)":                   unsafe.Sizeof(Comm{}.state),
		"offsetof(ncclConfig_t, magic)":          unsafe.Offsetof(c.magic),
		"offsetof(ncclConfig_t, version)":        unsafe.Offsetof(c.version),
		"offsetof(ncclConfig_t, blocking)":       unsafe.Offsetof(c.blocking),
		"offsetof(ncclConfig_t, cgaClusterSize)": unsafe.Offsetof(c.cgaClusterSize),
	}
	for typ, value := range datatypes {
		want["nccl"+strings.ToUpper(typ.String()[:1])+typ.String()[1:]] = value
	}
	for op, value := range operators {
		want["nccl"+op.String()] = value
	}
	source := "#include <cstddef>\n#include <nccl.h>\n"
	for name, value := range want {
		source += fmt.Sprintf("static_assert(%s == %d);\n", name, value)
	}
	cmd := Compiler(t, "-fsyntax-only", "-xc++", "-")
	cmd.Stdin = strings.NewReader(source)
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
}

func TestRealLibraryHasEverySymbolAndWordsItsErrors(t *testing.T) {
	if testing.Short() {
		t.Skip("loads a library of this machine's architecture")
	}
	l, err := load(testenv.Tool(t, "nccl", "lib", "libnccl.so.2"))
	require.NoError(t, err)
	require.GreaterOrEqual(t, l.version, int32(minVersion))
	var state int32
	err = l.check("to report", l.getAsyncError.Int(0, ffi.Addr(&state)))
	require.ErrorContains(t, err, "NCCL failed to report: invalid argument")
	require.ErrorContains(t, err, "comm argument is NULL")
}

func TestAnotherLibraryIsRefused(t *testing.T) {
	_, err := load("libm.so.6")
	require.ErrorContains(t, err, "NCCL 2.14 or later is needed: libm.so.6 lacks ncclAllGather")
}
