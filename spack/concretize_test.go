package spack

import (
	"fmt"
	"maps"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/testing/blackbox"
)

// evaluateSpec concretizes spec, and returns the value of a Python expression in which it is s.
func evaluateSpec(t *testing.T, sh blackbox.Shell, spec, expression string) string {
	t.Helper()
	return sh.Run(t, "spack", "python", "-c", fmt.Sprintf("import spack.concretize; s = spack.concretize.concretize_one(%q); print(%s)", spec, expression))
}

// expectation is what a spec concretizes to when Go is the only external.
type expectation struct{ tags, dependencies string }

var fromSource = map[string]expectation{
	"gpucomm":              {"nonccl", "openmpi~cuda"},
	"gpucomm ~cuda ^mpich": {"nocuda,nonccl", "mpich~cuda"},
	"gpucomm ~cuda~mpi":    {"nocuda,nompi,nonccl", ""},
	"gpucomm mpi_gpu_aware=no_reduce_ops ^openmpi+cuda": {"nonccl,gpuaware_no_reduce_ops", "cuda, openmpi+cuda"},
	"gpucomm mpi_gpu_aware=no_reduce_ops":               {"nonccl,gpuaware_no_reduce_ops", "cuda, openmpi+cuda"},
	"gpucomm mpi_gpu_aware=all":                         {"nonccl,gpuaware_all", "cuda, mpich+cuda"},
	"gpucomm mpi_gpu_aware=no":                          {"nonccl,gpuaware_no", "openmpi~cuda"},
	"gpucomm +nccl":                                     {"", "cuda, openmpi~cuda, nccl cuda_arch=80,90"},
	"gpucomm +nccl ^nccl cuda_arch=100":                 {"", "cuda, openmpi~cuda, nccl cuda_arch=100"},
}

func TestEverySpecOfTheManualHasAnExpectation(t *testing.T) {
	require.Subset(t, slices.Collect(maps.Keys(fromSource)), readManualSpecs(t))
}

func testFromSource(t *testing.T, sh blackbox.Shell) {
	const expression = `",".join(s.package.go_tags) + "|" + ", ".join(d for d in ["cuda", "openmpi+cuda", "openmpi~cuda", ` +
		`"mpich+cuda", "mpich~cuda", "nccl cuda_arch=80,90", "nccl cuda_arch=100"] if s.satisfies("^" + d))`
	for spec, expected := range fromSource {
		t.Run(spec, func(t *testing.T) {
			t.Parallel()
			require.Equal(t, expected.tags+"|"+expected.dependencies, evaluateSpec(t, sh, spec, expression))
		})
	}
}

// testProviders declares each MPI as an external whose prefix has empty files in the vendor's layout.
func testProviders(t *testing.T, origin blackbox.Origin, user blackbox.Shell) {
	sdk := "Linux_" + map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[runtime.GOARCH]
	providers := []struct{ name, constraints, library string }{
		{"openmpi", "@5.0+cuda", "lib/libmpi.so"},
		{"mpich", "@4.3~cuda", "lib/libmpich.so"},
		{"mvapich", "@4.1", "lib/libmpi.so"},
		{"mvapich2", "@2.3.7", "lib/libmpi.so"},
		{"mvapich-plus", "@4.1+cuda", "lib/libmpi.so"},
		{"cray-mpich", "@8.1.32", "lib/libmpich.so"},
		{"intel-oneapi-mpi", "@2021.15.0", "mpi/2021.15/lib/release/libmpi.so"},
		{"hpcx-mpi", "@2.21", "lib/libmpi.so"},
		{"spectrum-mpi", "@10.4", "lib/libmpi_ibm.so"},
		{"nvhpc", "@24.3+mpi", sdk + "/24.3/comm_libs/mpi/lib/libmpi.so"},
	}
	root, externals := t.TempDir(), formatExternal("nccl", "@2.27", t.TempDir())
	olderOrIncomplete := map[string][]string{
		"openmpi":      {"@3.1", root},
		"nvhpc":        {"@25.1+mpi", filepath.Join(root, "nvhpc")},
		"spectrum-mpi": {"@10.3", t.TempDir()},
	}
	for _, p := range providers {
		prefix := filepath.Join(root, p.name)
		writeFile(t, filepath.Join(prefix, p.library), "")
		externals += formatExternal(p.name, append([]string{p.constraints, prefix}, olderOrIncomplete[p.name]...)...)
	}
	for _, version := range []string{"24.3", "25.1"} { // MPIs that are not on the SDK's PATH
		writeFile(t, filepath.Join(root, "nvhpc", sdk, version, "comm_libs/12.3/openmpi4/lib/libmpi.so"), "")
	}
	sh := configureSpack(t, origin, user, externals)

	const flags = `" ".join(s.package.go_ldflags)`
	for _, p := range providers {
		t.Run(p.name, func(t *testing.T) {
			t.Parallel()
			expected := "-X=" + blackbox.Module + "/internal/buildtags.MPILibrary=" + filepath.Join(root, p.name, p.library)
			require.Equal(t, expected, evaluateSpec(t, sh, "gpucomm ^[virtuals=mpi] "+p.name+p.constraints, flags))
		})
	}
	t.Run("nvhpc with only wrappers", func(t *testing.T) {
		require.Empty(t, evaluateSpec(t, sh, "gpucomm ^[virtuals=mpi] nvhpc@25.1", flags))
	})
	t.Run("no shared library", func(t *testing.T) {
		output := blackbox.Refusal(t, sh.Command(t.Context(), "spack", "install", "gpucomm ^spectrum-mpi@10.3"))
		require.Contains(t, output, "gpucomm needs spectrum-mpi as a shared library")
	})
	for variants, expected := range map[string]string{
		"mpi_gpu_aware=all ^openmpi":              "use mpi_gpu_aware=no_reduce_ops",
		"mpi_gpu_aware=all ^spectrum-mpi":         "use mpi_gpu_aware=no_reduce_ops",
		"mpi_gpu_aware=no_reduce_ops ^mpich~cuda": "use mpich+cuda",
		"mpi_gpu_aware=all ^mvapich":              "use mvapich-plus+cuda",
		"+nccl~cuda":                              "NCCL needs +cuda",
		"^openmpi@3":                              "Open MPI 4 or later",
		"mpi_gpu_aware=yes":                       "invalid values for variant",
	} {
		t.Run(variants, func(t *testing.T) {
			t.Parallel()
			output := blackbox.Refusal(t, sh.Command(t.Context(), "spack", "spec", "gpucomm "+variants))
			require.Contains(t, strings.Join(strings.Fields(output), " "), expected)
		})
	}
}
