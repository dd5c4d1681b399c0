package spack

import (
	"go/build/constraint"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/buildtags"
	"github.com/gpucomm/gpucomm/internal/testing/blackbox"
)

const repository = "spack_repo/gpucomm"

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

// inRecipe returns the groups of each match.
func inRecipe(t *testing.T, pattern string) [][]string {
	t.Helper()
	matches := regexp.MustCompile(pattern).FindAllStringSubmatch(read(t, repository+"/packages/gpucomm/package.py"), -1)
	require.NotEmpty(t, matches, pattern)
	return matches
}

// sourceTags returns the tags that decide whether some file of a program is compiled, but for those
// that Go itself defines or that its packages share.
func sourceTags(t *testing.T) []string {
	tags := map[string]bool{}
	require.NoError(t, filepath.WalkDir("..", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return err
		}
		for line := range strings.Lines(read(t, path)) {
			if constraint.IsGoBuild(line) {
				for _, tag := range regexp.MustCompile(`\w+`).FindAllString(strings.TrimPrefix(line, "//go:build"), -1) {
					tags[tag] = true
				}
			}
		}
		return nil
	}))
	for _, tag := range []string{"amd64", "arm64", "cgo", "ignore", "linux", "purego", "race"} {
		delete(tags, tag)
	}
	return slices.Collect(maps.Keys(tags))
}

func TestTheRecipeSetsExactlyTheTagsThatTheSourceKnows(t *testing.T) {
	var tags []string
	for _, match := range inRecipe(t, `(?m)^    "(~|mpi_gpu_aware=)(\w+)": "(\w+)",$`) {
		prefix := map[string]string{"~": "no", "mpi_gpu_aware=": "gpuaware_"}[match[1]]
		require.Equal(t, prefix+match[2], match[3])
		tags = append(tags, match[3])
	}
	require.ElementsMatch(t, sourceTags(t), tags)
}

func TestTheVariantHasTheValuesOfTheSetting(t *testing.T) {
	values := strings.Split(inRecipe(t, `values=\("(.*)"\)`)[0][1], `", "`)
	require.ElementsMatch(t, []string{comm.AwareAuto, comm.AwareAll, comm.AwareNoReduceOps, comm.AwareNo}, values)
}

// The linker passes over a -X for a variable that does not exist.
func TestTheRecipeNamesVariablesThatExist(t *testing.T) {
	require.Equal(t, blackbox.Module+"/internal/buildtags", inRecipe(t, `DEFAULTS = "(.*)"`)[0][1])
	variables := map[string]*string{"MPILibrary": &buildtags.MPILibrary, "NCCLLibrary": &buildtags.NCCLLibrary}
	for _, match := range inRecipe(t, `"(GPUCOMM_\w+)", "(\w+)"\)`) {
		require.Contains(t, variables, match[2])
		require.Contains(t, read(t, "../internal/config/settings.go"), `"`+match[1]+`"`)
	}
}

func TestTheRecipeRequiresTheNCCLOfTheBindings(t *testing.T) {
	match := inRecipe(t, `depends_on\("nccl@(\d+)\.(\d\d):"`)[0]
	require.Contains(t, read(t, "../internal/transport/nccl/abi.go"), "minVersion = "+match[1]+match[2]+"00\n")
}

func TestTheRecipeAsksForTheGoOfTheModule(t *testing.T) {
	require.Contains(t, read(t, "../go.mod"), "\ngo "+inRecipe(t, `depends_on\("go@([\d.]+):"`)[0][1])
}
