package spack

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/testing/blackbox"
	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
)

func TestWithSpack(t *testing.T) {
	if _, err := exec.LookPath("spack"); err != nil || testing.Short() {
		t.Skip("needs spack on the PATH, and no -short") // even under GPUCOMM_TEST_STRICT, since ci/install cannot provide it
	}
	// The test tools are the externals, so that Spack builds and downloads no dependency.
	openMPI, mpich := testenv.Tool(t, mpitest.OpenMPI5), testenv.Tool(t, mpitest.MPICH5)
	externals := formatExternal("nccl", "@2.27", testenv.Tool(t, "nccl")) +
		formatExternal("openmpi", "@5.0+cuda", openMPI) +
		formatExternal("mpich", "@5.0.1~cuda", mpich, "@5.0.0+cuda", mpich)

	blackbox.ForgetSettings(t)
	for _, name := range []string{"SPACK_DISABLE_LOCAL_CONFIG", "SPACK_ENV"} {
		t.Setenv(name, "") // to restore it afterwards
		require.NoError(t, os.Unsetenv(name))
	}
	origin := blackbox.Publish(t)
	user := origin.NewUser(t)
	blackbox.NewModule(t, user)
	t.Log("Spack", user.Run(t, "spack", "--version"))

	t.Run("from source", func(t *testing.T) { testFromSource(t, configureSpack(t, origin, user, "")) })
	t.Run("providers", func(t *testing.T) { testProviders(t, origin, user) })
	t.Run("dependent", func(t *testing.T) { testDependent(t, configureSpack(t, origin, user, externals)) })
	for _, spec := range readManualSpecs(t) {
		t.Run("install "+spec, func(t *testing.T) {
			t.Parallel()
			testInstall(t, configureSpack(t, origin, user, externals), spec)
		})
	}
}

// configureSpack returns user with a new Spack user scope and an empty install tree. The recipe's
// source is origin, Go is external, and externals holds further entries of packages.yaml.
// If it has any, Spack may build no dependency.
func configureSpack(t *testing.T, origin blackbox.Origin, user blackbox.Shell, externals string) blackbox.Shell {
	scope := t.TempDir()
	if externals != "" {
		externals += "  all: {buildable: false}\n  user: {buildable: true}\n"
		// This prunes the dependencies of unbuildable packages, which makes the solve faster.
		writeFile(t, filepath.Join(scope, "concretizer.yaml"), "concretizer: {static_analysis: true}")
	}
	sh := user.With("SPACK_CONFIG_HOME="+scope, "SPACK_USER_CONFIG_PATH="+scope, "SPACK_SYSTEM_CONFIG_PATH="+t.TempDir(),
		"SPACK_COLOR=never", "GPUCOMM_TEST_USER="+user.Dir, "GPUCOMM_DEVICE=sim")
	for section, text := range map[string]string{
		"config":  fmt.Sprintf("config: {install_tree: {root: %q}, build_stage: [%q], source_cache: %q}", t.TempDir(), t.TempDir(), t.TempDir()),
		"mirrors": "mirrors:: {}",
		"packages": fmt.Sprintf("packages:\n  gpucomm: {buildable: true, package_attributes: {git: %q}}\n", origin.URL) + externals +
			formatExternal("go", "@"+strings.TrimPrefix(runtime.Version(), "go")+" certs=system", sh.Run(t, "go", "env", "GOROOT")),
	} {
		writeFile(t, filepath.Join(scope, section+".yaml"), text)
	}
	sh.Run(t, "spack", "compiler", "find", "--scope=user", "/usr/bin")
	for _, path := range []string{repository, "testdata/spack_repo/gpucomm_test"} {
		sh.Run(t, "spack", "repo", "add", "--scope=user", filepath.Join(origin.Dir, "spack", path))
	}
	return sh
}

// formatExternal returns the entry of packages.yaml for a package that Spack may not build.
// constraintsAndPrefixes has one pair for each installation.
func formatExternal(name string, constraintsAndPrefixes ...string) string {
	var entries []string
	for i := 0; i < len(constraintsAndPrefixes); i += 2 {
		entries = append(entries, fmt.Sprintf("{spec: %q, prefix: %q}", name+constraintsAndPrefixes[i], constraintsAndPrefixes[i+1]))
	}
	return fmt.Sprintf("  %s: {buildable: false, externals: [%s]}\n", name, strings.Join(entries, ", "))
}

// readManualSpecs returns the argument of each spack install in the manual.
func readManualSpecs(t *testing.T) []string {
	var specs []string
	for _, match := range regexp.MustCompile(`(?m)^spack install ([^#\n]+)`).FindAllStringSubmatch(read(t, "../docs/spack.md"), -1) {
		specs = append(specs, strings.TrimSpace(match[1]))
	}
	require.NotEmpty(t, specs)
	return specs
}
