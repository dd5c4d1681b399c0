// Package blackbox lets tests use gpucomm as somebody outside the checkout does: through commands,
// from a git URL, and with an empty module cache.
package blackbox

import (
	"bytes"
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"
)

// Module is the path of the root module.
const Module = "github.com/gpucomm/gpucomm"

// Shell runs commands in a folder, with variables of its own on top of the test's.
type Shell struct {
	Dir string
	Env []string
}

// Checkout returns a shell at the top of the checkout.
func Checkout(t testing.TB) Shell {
	t.Helper()
	return Shell{Dir: Shell{}.Run(t, "go", "list", "-m", "-f", "{{.Dir}}")}
}

// In returns the shell in another folder.
func (s Shell) In(dir string) Shell { return Shell{dir, s.Env} }

// With returns the shell with more variables, each as NAME=value.
func (s Shell) With(env ...string) Shell { return Shell{s.Dir, slices.Concat(s.Env, env)} }

// Command prepares a command that ends with ctx. The program is looked up on the test's PATH.
func (s Shell) Command(ctx context.Context, argv ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Dir, cmd.WaitDelay = s.Dir, 5*time.Second
	cmd.Env = append(cmd.Environ(), s.Env...)
	return cmd
}

// Run is [Output] of a command in this shell.
func (s Shell) Run(t testing.TB, argv ...string) string {
	t.Helper()
	return Output(t, s.Command(t.Context(), argv...))
}

// Output runs cmd and returns its standard output without the space around it. If cmd fails, so does the test.
func Output(t testing.TB, cmd *exec.Cmd) string {
	t.Helper()
	var complaint bytes.Buffer
	cmd.Stderr = &complaint
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd, err, output, &complaint)
	}
	return strings.TrimSpace(string(output))
}

// Refusal runs cmd and returns all that it printed. If cmd succeeds, the test fails.
func Refusal(t testing.TB, cmd *exec.Cmd) string {
	t.Helper()
	output, err := cmd.CombinedOutput()
	if err == nil {
		t.Fatalf("%s succeeded, but should have failed:\n%s", cmd, output)
	}
	return string(output)
}

// Decode reads a command's output as JSON.
func Decode[T any](t testing.TB, output string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(output), &value); err != nil {
		t.Fatalf("%v in:\n%s", err, output)
	}
	return value
}

// ForgetSettings removes gpucomm's settings from the test's environment, and the tags from GOFLAGS.
func ForgetSettings(t *testing.T) {
	t.Helper()
	t.Setenv("GOFLAGS", "-buildvcs=false")
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "GPUCOMM_") && !strings.HasPrefix(name, "GPUCOMM_TEST_") {
			t.Setenv(name, "")
		}
	}
}
