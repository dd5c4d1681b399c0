package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
)

// envBeCommand makes the test binary the command, as built with the tests' own tags and flags.
const envBeCommand = "GPUCOMM_TEST_BE_COMMAND"

func TestMain(m *testing.M) {
	checkBytes = checkBytes[:1] // the CI matrix runs the whole check
	if os.Getenv(envBeCommand) != "" && !ranktest.IsChild() {
		main()
	}
	os.Exit(m.Run())
}

// commandEnv hides any real GPU, so that the command behaves the same on every machine.
var commandEnv = []string{envBeCommand + "=1", "GORACE=atexit_sleep_ms=0", "CUDA_VISIBLE_DEVICES=", "GPUCOMM_DEVICE="}

func commandContext(t *testing.T) context.Context {
	t.Helper()
	if testing.Short() {
		t.Skip("starts processes")
	}
	ctx, cancel := context.WithTimeout(t.Context(), 2*ranktest.Limit())
	t.Cleanup(cancel)
	return ctx
}

func self(t *testing.T) string {
	t.Helper()
	path, err := os.Executable()
	require.NoError(t, err)
	return path
}

func command(t *testing.T, env []string, args ...string) *exec.Cmd {
	t.Helper()
	cmd := exec.CommandContext(commandContext(t), self(t), args...)
	cmd.Env, cmd.WaitDelay = slices.Concat(os.Environ(), commandEnv, env), 10*time.Second
	return cmd
}

type outcome struct {
	stdout, stderr string
	status         int
}

// gpucomm runs the command as a user does.
func gpucomm(t *testing.T, env []string, args ...string) outcome {
	t.Helper()
	return outcomeOf(t, command(t, env, args...))
}

func underMPI(t *testing.T, m mpitest.MPI, ranks int, env []string, args ...string) outcome {
	t.Helper()
	cmd := m.Command(t, commandContext(t), ranks, self(t), args...)
	cmd.Env = slices.Concat(cmd.Env, commandEnv, env)
	return outcomeOf(t, cmd)
}

func outcomeOf(t *testing.T, cmd *exec.Cmd) outcome {
	t.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	require.NoError(t, cmd.Start())
	_ = cmd.Wait() // the status says how
	return outcome{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

func (o outcome) succeeds(t *testing.T) outcome {
	t.Helper()
	require.Zero(t, o.status, "stdout:\n%s\nstderr:\n%s", o.stdout, o.stderr)
	return o
}

func (o outcome) decode(t *testing.T, into any) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(o.stdout), into), "stdout:\n%s\nstderr:\n%s", o.stdout, o.stderr)
}

func Example() {
	root := newRoot()
	root.SetArgs([]string{"run", "./solver"})
	root.SetErr(os.Stdout)
	fmt.Println("exit status", execute(root))
	// Output:
	// gpucomm run: give the number of ranks before the program, as in: gpucomm run -n 2 ./solver
	// See 'gpucomm run --help'.
	// exit status 2
}

func TestVersionNamesTheBuild(t *testing.T) {
	r := gpucomm(t, nil, "--version").succeeds(t)
	require.Regexp(t, `^gpucomm version \S+ \(go\S+, linux/\w+, with(out)? cgo\)\nbuild tags: \S+\n$`, r.stdout)
	b := build{Version: "v1.2.3", Go: "go1.26", Platform: "linux/arm64", Tags: []string{"nompi", "gpuaware_no"}}
	require.Equal(t, "v1.2.3 (go1.26, linux/arm64, without cgo)\nbuild tags: nompi,gpuaware_no", b.describe())
}

func TestHelpListsTheCommands(t *testing.T) {
	r := gpucomm(t, nil).succeeds(t)
	for _, name := range []string{"run", "info", "check"} {
		require.Contains(t, r.stdout, "\n  "+name+" ")
	}
}

func TestBadCommandLines(t *testing.T) {
	for line, want := range map[string]string{
		"chekc":                        "Did you mean this?\n\tcheck",
		"run":                          "name the program",
		"run -n 2":                     "name the program",
		"run true":                     "give the number of ranks before the program",
		"run true -n 2":                "give the number of ranks before the program",
		"run -np 2 true":               "write -n where mpirun has -np",
		"run -n 0 true":                "a whole number from 1 to",
		"run -n -1 true":               "a whole number from 1 to",
		"run -n two true":              "a whole number from 1 to",
		"run -n 99999999 true":         "a whole number from 1 to",
		"run -n 1 --timeout soon true": "a duration such as 90s",
		"run -n 1 --grace -1s true":    "a duration such as 90s",
		"run -n 1 --frob true":         "unknown flag: --frob",
		"check 4":                      "give the number of ranks as -n 4",
		"check -n 0":                   "a whole number from 1 to",
		"info extra":                   `takes no arguments, but got "extra"`,
	} {
		t.Run(line, func(t *testing.T) {
			r := gpucomm(t, nil, strings.Fields(line)...)
			require.Equal(t, statusUsage, r.status)
			require.Contains(t, r.stderr, want)
			require.Contains(t, r.stderr, "--help")
			require.Empty(t, r.stdout)
		})
	}
}

func TestABadSettingIsReportedOnce(t *testing.T) {
	for _, line := range []string{"info", "check", "check -n 3"} {
		r := gpucomm(t, []string{"GPUCOMM_GPU_AWARE=maybe"}, strings.Fields(line)...)
		require.Equal(t, 1, r.status)
		require.Contains(t, r.stderr, `GPUCOMM_GPU_AWARE is "maybe" (from the environment), but it must be one of auto, all, no_reduce_ops, no`)
		require.Equal(t, 1, strings.Count(r.stderr, "\n"), r.stderr)
	}
}
