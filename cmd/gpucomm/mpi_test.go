//go:build !nompi

package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
)

func TestInfoDescribesTheLaunchersMPI(t *testing.T) {
	commandContext(t)
	m, env := mpitest.Find(t, mpitest.MPICH4), []string{"GPUCOMM_TRANSPORT=mpi", "GPUCOMM_GPU_AWARE=auto"}
	var report infoReport
	underMPI(t, m, 2, env, "info", "--json").succeeds(t).decode(t, &report)
	require.Equal(t, 2, report.Ranks)
	require.Equal(t, "MPICH", report.MPI.Name)
	require.Contains(t, report.MPI.Computes["Sum"], "float32")
	require.NotEmpty(t, report.MPI.Evidence["reductions"])
	for _, class := range report.Routes {
		require.True(t, class.Route.Staged && class.Route.Transport == "mpi", class)
	}
	text := underMPI(t, m, 1, env, "info").succeeds(t).stdout
	require.Contains(t, text, report.MPI.Evidence["reductions"])
	require.Contains(t, text, "left to MPI (gpucomm computes the others)\n  none\n")
}

func TestCheckJoinsMpirunsJobAndTracesIt(t *testing.T) {
	commandContext(t)
	path := filepath.Join(t.TempDir(), "trace.json")
	var report checkReport
	env := []string{"GPUCOMM_TRANSPORT=mpi", "GPUCOMM_GPU_AWARE=auto", envTrace + "=" + path}
	underMPI(t, mpitest.Find(t, mpitest.OpenMPI5), 2, env, "check", "--host-only", "--json").succeeds(t).decode(t, &report)
	require.Equal(t, []any{true, 2, "host over mpi"}, []any{report.OK, report.Ranks, report.busiestRoute("slice", "reductions")})

	text, err := os.ReadFile(path)
	require.NoError(t, err)
	var events []struct {
		Name string
		PID  int
		Args struct{ Transport string }
	}
	require.NoError(t, json.Unmarshal(text, &events))
	scans := map[int]int{}
	for _, e := range events {
		if e.Name == "Scan" && e.Args.Transport == "mpi" {
			scans[e.PID]++
		}
	}
	each := 2 * (3*len(checkBytes) + 4*5) // four prepared cases have a Prepare and four runs each
	require.Equal(t, map[int]int{0: each, 1: each}, scans)
}
