package spack

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/testing/blackbox"
	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
)

// prefixWithLoad returns the argv of a shell that runs script after spack load spec.
func prefixWithLoad(t *testing.T, sh blackbox.Shell, spec, script string) []string {
	return []string{"bash", "-ec", sh.Run(t, "spack", "load", "--sh", spec) + "\n" + script}
}

func testInstall(t *testing.T, sh blackbox.Shell, spec string) {
	sh.Run(t, "spack", "install", spec)
	report := blackbox.Decode[blackbox.Report](t, sh.Run(t, prefixWithLoad(t, sh, "gpucomm", "gpucomm info --json")...))
	require.Equal(t, fromSource[spec].tags, strings.Join(report.BuildTags, ","))
	report = blackbox.Decode[blackbox.Report](t, sh.Run(t, prefixWithLoad(t, sh, "gpucomm", "gpucomm check -n 2 --json")...))
	require.True(t, report.OK)
}

func testDependent(t *testing.T, sh blackbox.Shell) {
	sh.Run(t, "spack", "install", "user ^gpucomm+nccl mpi_gpu_aware=no_reduce_ops ^openmpi")
	command := filepath.Join(sh.Run(t, "spack", "location", "--install-dir", "gpucomm"), "bin", "gpucomm")
	userBin := filepath.Join(sh.Run(t, "spack", "location", "--install-dir", "user"), "bin")
	const tag, cleanRun = "gpuaware_no_reduce_ops", " && env -i GPUCOMM_DEVICE=sim ./user"
	for name, c := range map[string]struct {
		argv     []string
		tags     []string
		exported bool // the settings come from the environment, not from the build
	}{
		"the command":                            {argv: []string{command, "info", "--json"}, tags: []string{tag}},
		"a GoPackage":                            {argv: []string{filepath.Join(userBin, "user")}, tags: []string{tag}},
		"a dependent that merges the flags":      {argv: []string{filepath.Join(userBin, "merged")}, tags: []string{"own", tag}},
		"a dependent with its own flags, loaded": {argv: prefixWithLoad(t, sh, "user", "own"), tags: []string{"own"}, exported: true},
		"go build after spack load":              {argv: prefixWithLoad(t, sh, "gpucomm", "go build"+cleanRun), tags: []string{tag}},
		"the same with -ldflags":                 {argv: prefixWithLoad(t, sh, "gpucomm", "go build -ldflags=-s"+cleanRun), tags: []string{tag}},
		"the same with -tags":                    {argv: prefixWithLoad(t, sh, "gpucomm", "go run -tags=own ."), tags: []string{"own"}, exported: true},
	} {
		t.Run(name, func(t *testing.T) {
			report := blackbox.Decode[blackbox.Report](t, sh.Run(t, c.argv...))
			require.Equal(t, c.tags, report.BuildTags)
			for _, expected := range []comm.Setting{
				{Name: "GPUCOMM_GPU_AWARE", Value: comm.AwareNoReduceOps, Source: "build tag"},
				{Name: "GPUCOMM_MPI_LIBRARY", Value: testenv.Tool(t, mpitest.OpenMPI5, "lib", "libmpi.so"), Source: "build"},
				{Name: "GPUCOMM_NCCL_LIBRARY", Value: testenv.Tool(t, "nccl", "lib", "libnccl.so"), Source: "build"},
			} {
				if c.exported {
					expected.Source = "environment"
				}
				require.Equal(t, expected, report.Setting(expected.Name))
			}
		})
	}
	t.Run("spack unload leaves the user's own GOFLAGS", func(t *testing.T) {
		const script = `eval "$(spack unload --sh gpucomm)"; echo "$GOFLAGS" $GPUCOMM_GPU_AWARE $GPUCOMM_MPI_LIBRARY`
		require.Equal(t, sh.Run(t, "printenv", "GOFLAGS"), sh.Run(t, prefixWithLoad(t, sh, "gpucomm", script)...))
	})
	t.Run("the command under Spack's MPI", func(t *testing.T) {
		job := mpitest.Find(t, mpitest.OpenMPI5).Command(t, t.Context(), 2, command, "check", "--json", "--host-only")
		require.True(t, blackbox.Decode[blackbox.Report](t, blackbox.Output(t, job)).OK)
	})
}
