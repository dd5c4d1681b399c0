package docs

import (
	"context"
	"fmt"
	"go/format"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/testing/blackbox"
	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
)

// printed returns what the comments of a program say that it prints.
func printed(program string) string {
	return strings.Join(matches(`fmt\.Println\(.*\) +// (.*)`, program), "\n")
}

func write(t *testing.T, path, text string) {
	t.Helper()
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
}

func bash(t *testing.T, sh blackbox.Shell, script string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
	defer cancel()
	return blackbox.Output(t, sh.Command(ctx, "bash", "-eo", "pipefail", "-c", script))
}

func TestProgramsAndCommands(t *testing.T) {
	testenv.Long(t)
	blackbox.ForgetSettings(t)
	pages, checkout, dir := manual(t), blackbox.Checkout(t), t.TempDir()
	var snippets []string
	harness := read(t, "testdata/snippets.go")
	for _, p := range pages[1:] {
		for _, snippet := range p.blocks["go"] {
			snippets = append(snippets, snippet)
			harness += "func init() { snippets = append(snippets, func(ctx context.Context, c *comm.Comm, s *device.Stream) {\n" + snippet + "}) }\n"
		}
	}
	solver := pages[0].blocks["go"][0]
	for _, code := range append(snippets, solver) {
		formatted, err := format.Source([]byte(code))
		require.NoError(t, err, code)
		assert.Equal(t, string(formatted), code)
	}
	for name, program := range map[string]string{"solver": solver, "snippets": harness} {
		write(t, filepath.Join(dir, name+".go"), program)
		checkout.Run(t, "go", "build", "-o", dir, filepath.Join(dir, name+".go"))
	}
	checkout.Run(t, "go", "build", "-o", dir, "./cmd/gpucomm")
	t.Setenv("PATH", dir+string(os.PathListSeparator)+os.Getenv("PATH"))
	user := blackbox.Shell{Dir: dir}.With("GPUCOMM_DEVICE=sim")

	t.Run("the README's program", func(t *testing.T) {
		assert.Equal(t, slices.Repeat([]string{printed(solver)}, 4), strings.Split(bash(t, user, "gpucomm run -n 4 ./solver"), "\n"))
	})
	for i, snippet := range snippets {
		t.Run("snippet "+strconv.Itoa(i), func(t *testing.T) {
			assert.Equal(t, printed(snippet), bash(t, user, "gpucomm run -n 3 --timeout 1m ./snippets "+strconv.Itoa(i)), snippet)
		})
	}
	for _, p := range pages {
		for _, line := range matches(`(?m)^([^#\s].*?)(?: +# .*)?$`, strings.ReplaceAll(strings.Join(p.blocks["sh"], ""), "\\\n", "")) {
			t.Run(line, func(t *testing.T) { runCommand(t, checkout, user, line) })
		}
	}
}

var (
	assignments = regexp.MustCompile(`^(\w+=\S* )*`)
	forNewUser  = regexp.MustCompile(`^go (install|mod) `)
	slow        = regexp.MustCompile(`^(ci|bench)/`)
)

func runCommand(t *testing.T, checkout, user blackbox.Shell, line string) {
	t.Helper()
	command := assignments.ReplaceAllString(line, "")
	words := strings.Fields(command)
	switch {
	case forNewUser.MatchString(command):
		t.Skip("TestNewUser runs it")
	case command == "go test ./...":
		bash(t, checkout, "go list ./...") // this test is a part of it
	case words[0] == "ci/test" && len(words) > 1:
		cells := "\n" + bash(t, checkout, "ci/test --list")
		for _, cell := range words[1:] {
			assert.True(t, cell == "--list" || strings.Contains(cells, "\n"+cell), "there is no cell %s", cell)
		}
	case slow.MatchString(command): // cells of the matrix run these
		bash(t, checkout, "test -x "+words[0])
	case words[0] == "spack": // package spack installs and loads with a real Spack
		checkSpackCommand(t, words)
	case words[0] == "srun":
		if _, err := exec.LookPath("srun"); err != nil {
			t.Skip("srun is not on the PATH")
		}
		bash(t, user, line)
	case words[0] == "mpirun":
		m := mpitest.Find(t, mpitest.OpenMPI5)
		bash(t, user.With(m.Env(t)...), fmt.Sprintf("PATH=%q:$PATH; %s", filepath.Dir(m.Launcher), line))
	case words[0] == "go":
		bash(t, checkout, line)
	default:
		bash(t, user, line)
	}
}

func checkSpackCommand(t *testing.T, words []string) {
	t.Helper()
	if words[1] == "repo" {
		assert.FileExists(t, filepath.Join("..", words[len(words)-1], "repo.yaml"))
		return
	}
	recipe := read(t, "../spack/spack_repo/gpucomm/packages/gpucomm/package.py")
	assert.Equal(t, "gpucomm", words[2])
	for _, variant := range matches(` (\w+=\w+)`, strings.Join(words, " ")) {
		assert.Contains(t, recipe, strconv.Quote(variant))
	}
}

// TestNewUser follows the README in an empty folder, with an empty module cache.
func TestNewUser(t *testing.T) {
	testenv.Long(t)
	blackbox.ForgetSettings(t)
	readme, bin := manual(t)[0], t.TempDir()
	sh := blackbox.Publish(t).NewUser(t).With("GOBIN="+bin, "PATH="+bin+string(os.PathListSeparator)+os.Getenv("PATH"))
	program := readme.blocks["go"][0]
	write(t, filepath.Join(sh.Dir, "main.go"), program)
	assert.Equal(t, 4, strings.Count(bash(t, sh, readme.blocks["sh"][1]), printed(program)))
}
