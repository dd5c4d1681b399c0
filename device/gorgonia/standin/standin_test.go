// Package standin_test tests the adapter without a GPU. It cannot import the adapter, since
// gorgonia.org/cu needs a driver from the moment that the process starts.
package standin_test

import (
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/testing/cudatest"
)

func TestTheAdapterOnTheStandInForLibcuda(t *testing.T) {
	toolkit := cudatest.Target(t)
	env := append(os.Environ(), "CGO_ENABLED=1", "CGO_CFLAGS=-I"+toolkit+"/include",
		"CGO_LDFLAGS=-L"+toolkit+"/lib/stubs", "LD_LIBRARY_PATH="+cudatest.Dir(t))
	run := func(args ...string) string {
		cmd := exec.CommandContext(t.Context(), "go", args...)
		cmd.Dir, cmd.Env = "..", env
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", output)
		return string(output)
	}
	run("vet", ".")
	require.Contains(t, run("test", "-v", "-count=1", "-timeout=1m", "."), "--- PASS: Example")
}
