package installing

import (
	"crypto/rand"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/testing/blackbox"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
)

// A replace directive makes go install refuse a module.
func TestTheRootModuleReplacesNothing(t *testing.T) {
	text, err := os.ReadFile("../../go.mod")
	require.NoError(t, err)
	require.Contains(t, string(text), "module "+blackbox.Module+"\n")
	require.NotRegexp(t, `(?m)^\s*(replace|exclude)\b`, string(text))
}

func TestImportingCommCompilesOnlyPuregoAndSys(t *testing.T) {
	if testing.Short() {
		t.Skip("runs go list")
	}
	listed := blackbox.Checkout(t).With("GOFLAGS=-tags=").Run(t, "go", "list", "-deps", "-f", "{{with .Module}}{{.Path}}{{end}}",
		"./comm", "./buffer", "./reduceops", "./device/cuda", "./device/sim")
	requireOnlyPuregoAndSys(t, strings.Fields(listed))
}

func requireOnlyPuregoAndSys(t *testing.T, modules []string) {
	t.Helper()
	slices.Sort(modules)
	require.Equal(t, []string{"github.com/ebitengine/purego", blackbox.Module, "golang.org/x/sys"}, slices.Compact(modules))
}

func TestInstallingFromTheCheckoutPrintsNothing(t *testing.T) {
	if testing.Short() {
		t.Skip("runs go install")
	}
	requireSilentBuild(t, blackbox.Checkout(t).With("GOBIN="+t.TempDir()), "go", "install", "./cmd/gpucomm")
}

// requireSilentBuild runs a go command, which must succeed and print nothing but its module downloads.
func requireSilentBuild(t *testing.T, sh blackbox.Shell, argv ...string) {
	t.Helper()
	// A cached package prints no warnings, so a unique macro makes every cgo package miss the build cache.
	sh = sh.With("CGO_CFLAGS=", "CGO_CPPFLAGS=-DGPUCOMM_TEST_"+rand.Text())
	output, err := sh.Command(t.Context(), argv...).CombinedOutput()
	require.NoError(t, err, string(output))
	require.Empty(t, regexp.MustCompile(`(?m)^go: downloading .*\n`).ReplaceAllString(string(output), ""))
}

func TestInstalling(t *testing.T) {
	testenv.Long(t)
	blackbox.ForgetSettings(t)
	origin := blackbox.Publish(t)
	for cgo, path := range map[string]string{"with cgo": os.Getenv("PATH"), "without cgo": pathWithoutCompiler(t)} {
		// Go itself must find out whether there is a compiler.
		newUser := func(t *testing.T) blackbox.Shell {
			return origin.NewUser(t).With("PATH="+path, "CGO_ENABLED=", "CC=", "GPUCOMM_DEVICE=sim")
		}
		t.Run(cgo, func(t *testing.T) {
			command := filepath.Join(t.TempDir(), "gpucomm")
			t.Run("go install", func(t *testing.T) {
				sh := newUser(t).With("GOBIN=" + filepath.Dir(command))
				requireSilentBuild(t, sh, "go", "install", blackbox.Module+"/cmd/gpucomm@latest")
				requireWorks(t, sh, command, blackbox.Version, cgo)
			})
			t.Run("import", func(t *testing.T) { testImport(t, newUser(t), command) })
			t.Run("archive", func(t *testing.T) { testArchive(t, newUser(t), origin.Dir) })
		})
	}
}

func testImport(t *testing.T, sh blackbox.Shell, launcher string) {
	blackbox.NewModule(t, sh)
	requireSilentBuild(t, sh, "go", "build", "-tags", "gpuaware_no_reduce_ops")
	report := blackbox.Decode[blackbox.Report](t, sh.Run(t, launcher, "run", "-n", "3", "./user"))
	require.True(t, report.OK)
	require.Equal(t, 3, report.Ranks)
	require.True(t, report.Staged, "the importer's build tag must choose the route")

	var modules []string
	for line := range strings.Lines(sh.Run(t, "go", "version", "-m", "user")) {
		if words := strings.Fields(line); words[0] == "dep" {
			modules = append(modules, words[1])
		}
	}
	requireOnlyPuregoAndSys(t, modules)
}

func testArchive(t *testing.T, sh blackbox.Shell, clone string) {
	const version = "v1.2.3-rc.1"
	name := "gpucomm-" + version + "-linux-" + runtime.GOARCH
	sh.With("PATH="+os.Getenv("PATH")).Run(t, filepath.Join(clone, "ci", "release"), version, runtime.GOARCH)
	dist := filepath.Join(clone, "dist")
	sh.In(dist).Run(t, "sha256sum", "--check", "gpucomm-"+version+".sha256")
	sh.With("PATH="+os.Getenv("PATH")).Run(t, "tar", "xzf", filepath.Join(dist, name+".tar.gz"))
	requireWorks(t, sh, filepath.Join(sh.Dir, name, "gpucomm"), version, "without cgo")
}

func requireWorks(t *testing.T, sh blackbox.Shell, command, version, cgo string) {
	t.Helper()
	// LD_BIND_NOW fails a binary that leaves a driver's symbols to lazy binding.
	said := sh.With("LD_BIND_NOW=1").Run(t, command, "--version")
	for _, part := range []string{"gpucomm version " + version + " ", cgo, "build tags: none"} {
		require.Contains(t, said, part)
	}
	report := blackbox.Decode[blackbox.Report](t, sh.Run(t, command, "check", "-n", "2", "--json"))
	require.True(t, report.OK)
	require.Equal(t, 2, report.Ranks)
}

// pathWithoutCompiler returns a PATH with git alone.
func pathWithoutCompiler(t *testing.T) string {
	dir := t.TempDir()
	require.NoError(t, os.Symlink(blackbox.Shell{}.Run(t, "sh", "-c", "command -v git"), filepath.Join(dir, "git")))
	return dir
}
