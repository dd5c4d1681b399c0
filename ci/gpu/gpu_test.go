//go:build !nocuda

package gpu

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/testing/blackbox"
	"github.com/gpucomm/gpucomm/internal/testing/cudatest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
)

func TestTheBundle(t *testing.T) {
	testenv.Long(t)
	blackbox.ForgetSettings(t)
	sh := blackbox.Shell{Dir: t.TempDir()}.With("LD_LIBRARY_PATH="+cudatest.Dir(t), "OUT=", "RANKS=")
	archive := blackbox.Shell{}.Run(t, "./bundle", filepath.Join(t.TempDir(), "a bundle.tar.xz"))
	info, err := os.Stat(archive)
	require.NoError(t, err)
	require.Less(t, info.Size(), int64(25e6))
	sh.Run(t, "tar", "xf", archive)
	readResult := func(t *testing.T, name string) string {
		text, err := os.ReadFile(filepath.Join(sh.Dir, "results", name))
		require.NoError(t, err)
		return string(text)
	}
	const run = "gpucomm-gpu/run"

	t.Run("runs the CUDA back end", func(t *testing.T) {
		require.Regexp(t, `check-no_reduce_ops +ok`, sh.Run(t, run, "check"))
		require.Regexp(t, `check-no_reduce_ops +ok`, readResult(t, "summary.txt"))
		require.Contains(t, readResult(t, "check-auto.log"), "direct over shm")
		require.NotContains(t, readResult(t, "check-auto.log"), "simulation")
	})
	t.Run("dumps the goroutines of a hung rank, and stops at its budget", func(t *testing.T) {
		// The launcher starts two ranks, of which one never joins.
		launcher := filepath.Join(t.TempDir(), "mpirun")
		script := "#!/bin/sh\nshift 2\nunset GPUCOMM_TRANSPORT\nexec \"$1\" run -n 2 sh -c '[ $GPUCOMM_RANK = 0 ] || exec sleep 60; exec \"$0\" check' \"$1\"\n"
		require.NoError(t, os.WriteFile(launcher, []byte(script), 0o700))
		blackbox.Refusal(t, sh.With("MPIRUN="+launcher, "BUDGET=6").Command(t.Context(), run, "mpi"))
		require.Regexp(t, `(?s)mpi-auto +TIMEOUT.*mpi-no_reduce_ops +NOT RUN`, readResult(t, "summary.txt"))
		require.Contains(t, readResult(t, "mpi-auto.log"), "comm.Join(")
	})
	t.Run("fails without a GPU", func(t *testing.T) {
		require.Contains(t, blackbox.Refusal(t, sh.With("GPUCOMM_TEST_GPUS=0").Command(t.Context(), run)), "CUDA_ERROR_NO_DEVICE")
	})
	t.Run("fails if a step that was named cannot run", func(t *testing.T) {
		require.Regexp(t, `mpi-auto +FAIL`, blackbox.Refusal(t, sh.With("MPIRUN=/no/mpirun").Command(t.Context(), run, "mpi")))
	})
	t.Run("refuses an unknown step", func(t *testing.T) {
		require.Contains(t, blackbox.Refusal(t, sh.Command(t.Context(), run, "chek")), "usage: run")
	})
}
