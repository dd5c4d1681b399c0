package main

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/launch"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
)

func TestRunNamesTheInterpreterThatCannotStart(t *testing.T) {
	directory := t.TempDir()
	writeFile := func(name, content string, mode os.FileMode) string {
		path := filepath.Join(directory, name)
		require.NoError(t, os.WriteFile(path, []byte(content), mode))
		return path
	}
	binary, err := os.ReadFile("/bin/sh")
	require.NoError(t, err)
	missing := writeFile("missing", "#! /no/such/python -u\n", 0o700)
	plain := writeFile("plain", "", 0o600)
	for program, expected := range map[string]string{
		missing: `interpreter "/no/such/python": no such file`,
		writeFile("crlf", "#!/bin/sh\r\n", 0o700):                                                 `interpreter "/bin/sh\r": no such file`,
		writeFile("nested", "#!"+missing+"\n", 0o700):                                             `interpreter "/no/such/python": no such file`,
		writeFile("denied", "#!"+plain+"\n", 0o700):                                               fmt.Sprintf("interpreter %q: permission denied", plain),
		writeFile("no-shebang", "echo\n", 0o700):                                                  "nor a script with a #! line",
		writeFile("elf", string(bytes.Replace(binary, []byte("/ld-"), []byte("/xx-"), 1)), 0o700): "/xx-",
	} {
		r := gpucomm(t, nil, "run", "-n", "2", program)
		require.Contains(t, r.stderr, program)
		require.Contains(t, r.stderr, expected)
		require.Equal(t, launch.StatusCannotStart, r.status)
	}
}

func TestRunNamesTheDescriptorLimit(t *testing.T) {
	ranktest.Child(t, func(ctx context.Context) {
		c, err := comm.Join(ctx)
		require.NoError(t, err)
		require.NoError(t, c.Close())
	})
	const rankCount, documentedLimit = 8, 8*8 + 32
	runWithLimit := func(limit int) outcome {
		args := slices.Concat([]string{"-c", fmt.Sprintf(`ulimit -n %d; exec "$@"`, limit), "sh", self(t)}, runRanks(t, fmt.Sprint("-n ", rankCount)))
		cmd := exec.CommandContext(commandContext(t), "sh", args...)
		cmd.Env = slices.Concat(os.Environ(), commandEnv)
		return outcomeOf(t, cmd)
	}
	runWithLimit(documentedLimit).succeeds(t)
	// The descriptors run out while the ranks start, or while they join.
	for _, limit := range []int{4 * rankCount, 7 * rankCount, 8 * rankCount} {
		r := runWithLimit(limit)
		require.NotZero(t, r.status)
		require.Contains(t, r.stderr, fmt.Sprintf("ulimit -n is %d, but 8 ranks need %d", limit, documentedLimit))
	}
}
