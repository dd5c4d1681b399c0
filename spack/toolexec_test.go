package spack

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/testing/blackbox"
)

func TestToolexecAddsItsFlagsToEveryLink(t *testing.T) {
	if testing.Short() {
		t.Skip("runs go build")
	}
	sh := blackbox.Shell{Dir: t.TempDir()}
	script := filepath.Join(sh.Dir, "go-toolexec")
	require.NoError(t, os.WriteFile(script, []byte(read(t, repository+"/packages/gpucomm/go-toolexec")), 0o700))
	writeFile(t, filepath.Join(sh.Dir, "main.go"), `package main; import "os"; var a, b string; func main() { os.Stdout.WriteString(a + "," + b) }`)
	buildAndRun := func(goflags, ldflags string) string {
		sh.With("GOFLAGS="+goflags).Run(t, "go", "build", "-trimpath", "-ldflags="+ldflags, "main.go")
		return sh.Run(t, "./main")
	}

	// Each build finds the previous binary, and must not take it for up to date.
	require.Equal(t, ",", buildAndRun("", "-s -w"))
	writeFile(t, script+".ldflags", "-X=main.a=/mpi\n-X=main.b=/nccl\n")
	require.Equal(t, "/mpi,/nccl", buildAndRun("-toolexec="+script, "-s -w"))
	writeFile(t, script+".ldflags", "-X=main.a=/other\n-X=main.b=/nccl\n")
	require.Equal(t, "/other,/nccl", buildAndRun("-toolexec="+script, "-s -w"))
	require.Equal(t, "/other,own", buildAndRun("-toolexec="+script, "-X=main.b=own"), "the program's own -X takes precedence")
}

func writeFile(t *testing.T, path, text string) {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
}
