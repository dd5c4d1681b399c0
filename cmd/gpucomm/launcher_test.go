//go:build !nompi

package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/reduceops"
)

// envChildCommand is a command line, one argument per line, that a rank runs after it has joined.
const envChildCommand = "GPUCOMM_TEST_CHILD_COMMAND"

// runJoiningRank is the rank program of these tests. It prints its launcher and the size of its world.
func runJoiningRank(t *testing.T) {
	ranktest.Child(t, func(ctx context.Context) {
		c, err := comm.Join(ctx)
		if err != nil {
			ranktest.Say("result:", err)
			return
		}
		if childCommand := os.Getenv(envChildCommand); childCommand != "" && c.Rank() == 0 {
			argv := strings.Split(childCommand, "\n")
			child := exec.CommandContext(ctx, argv[0], argv[1:]...)
			child.Env = append(os.Environ(), envChildCommand+"=")
			output, err := child.CombinedOutput()
			require.NoError(t, err, "%s", output)
			fmt.Print(string(output))
		}
		rankCount, err := comm.Combine(ctx, c, 1, reduceops.Sum)
		require.NoError(t, err)
		ranktest.Say("result:", c.Info().Launcher, rankCount)
		require.NoError(t, c.Close())
	})
}

// collectResults runs argv and returns what its ranks printed.
func collectResults(t *testing.T, argv []string, env ...string) (results []string) {
	cmd := exec.CommandContext(commandContext(t), argv[0], argv[1:]...)
	cmd.Env = slices.Concat(os.Environ(), commandEnv, env)
	for line := range strings.Lines(outcomeOf(t, cmd).succeeds(t).stdout) {
		if result, ok := strings.CutPrefix(line, "result: "); ok {
			results = append(results, strings.TrimSpace(result))
		}
	}
	return results
}

func getRankArgs(t *testing.T) []string {
	return slices.Concat([]string{"env"}, ranktest.Env(), ranktest.Args(t))
}

// getLauncherArgs returns the command prefix that starts rankCount ranks, and the launcher's name in Info.
func getLauncherArgs(t *testing.T, launcher string, rankCount int) (prefix []string, name string) {
	switch launcher {
	case "none":
		return nil, "none"
	case "run":
		return []string{"env", "GPUCOMM_TEST_CHILD=", self(t), "run", "-n", fmt.Sprint(rankCount)}, "gpucomm run"
	}
	m, name := mpitest.Find(t, launcher), "Hydra's mpiexec"
	if m.IsOpenMPI() {
		name = "Open MPI's mpirun"
	}
	return slices.Concat([]string{"env"}, m.Env(t), m.Command(t, t.Context(), rankCount, "env").Args), name
}

func TestTheInnermostLauncherWins(t *testing.T) {
	for _, test := range []struct {
		outer, inner string
		outerJoins   bool
	}{
		{"run", "run", true},
		{"run", "none", true},
		{"run", mpitest.MPICH4, true},
		{"run", mpitest.MPICH5, false},
		{"run", mpitest.OpenMPI4, true},
		{"run", mpitest.OpenMPI5, false},
		{mpitest.MPICH4, "none", true},
		{mpitest.MPICH5, "none", true},
		{mpitest.OpenMPI4, "none", true},
		{mpitest.OpenMPI5, "none", true},
		{mpitest.MPICH4, "run", false},
		{mpitest.OpenMPI5, "run", true},
		{mpitest.MPICH5, mpitest.MPICH5, true}, // inner rank 0 gets the same variables as outer rank 0
		{mpitest.OpenMPI4, mpitest.MPICH4, false},
		{mpitest.MPICH4, mpitest.OpenMPI4, false},
	} {
		t.Run(fmt.Sprintf("%s in %s", test.inner, test.outer), func(t *testing.T) {
			runJoiningRank(t)
			outer, outerName := getLauncherArgs(t, test.outer, 2)
			inner, innerName := getLauncherArgs(t, test.inner, 2)
			expected := []string{innerName + " 2", innerName + " 2"}
			if inner == nil {
				expected = []string{"none 1"}
			}
			inner = append(inner, getRankArgs(t)...)
			if !test.outerJoins {
				outer, _ = getLauncherArgs(t, test.outer, 1)
				require.Equal(t, expected, collectResults(t, append(outer, inner...)))
				return
			}
			argv := slices.Concat(outer, []string{"env", envChildCommand + "=" + strings.Join(inner, "\n")}, getRankArgs(t))
			require.ElementsMatch(t, append(expected, outerName+" 2", outerName+" 2"), collectResults(t, argv))
		})
	}
}

func TestARanksChildDoesNotReplaceTheTrace(t *testing.T) {
	runJoiningRank(t)
	path := filepath.Join(t.TempDir(), "trace.json")
	prefix, _ := getLauncherArgs(t, "run", 2)
	childCommand := envChildCommand + "=" + strings.Join(getRankArgs(t), "\n")
	require.Len(t, collectResults(t, append(prefix, getRankArgs(t)...), childCommand, "GPUCOMM_TRACE="+path), 3)
	trace, err := os.ReadFile(path)
	require.NoError(t, err)
	require.Equal(t, 2, strings.Count(string(trace), `"process_name"`), "%s", trace)
	require.Equal(t, 1, strings.Count(string(trace), `"rank 1"`), "%s", trace)
	require.Equal(t, 2, strings.Count(string(trace), `"AllReduce"`), "%s", trace)
}

const slurmStep = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=$rank SLURM_LOCALID=$rank SLURM_SRUN_COMM_PORT=1"

func TestRunInsideAnSrunStepKeepsSlurmsVariables(t *testing.T) {
	runJoiningRank(t)
	prefix, _ := getLauncherArgs(t, "run", 3)
	argv := slices.Concat(prefix, []string{"sh", "-c", `[ "$SLURM_PROCID" = 1 ] && exec "$@"`, "sh"}, getRankArgs(t))
	results := collectResults(t, argv, strings.Fields(strings.ReplaceAll(slurmStep, "$rank", "1"))...)
	require.Equal(t, slices.Repeat([]string{"gpucomm run 3"}, 3), results)
}

// Hydra provides the PMI server, and a wrapper replaces its variables with those of another launcher.
func TestOtherLaunchersMakeOneWorldOrAnError(t *testing.T) {
	const withoutPMI = "-u PMI_PORT -u PMI_ID "
	for name, test := range map[string]struct{ variables, expected string }{
		"mpirun_rsh":       {"MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_RANK=$rank MV2_COMM_WORLD_LOCAL_RANK=$rank", "^MVAPICH's mpirun_rsh 2$"},
		"PMI_PORT alone":   {"", "^a PMI launcher 2$"},
		"Flux":             {"FLUX_JOB_SIZE=2 FLUX_TASK_RANK=$rank FLUX_TASK_LOCAL_ID=$rank", "^Flux 2$"},
		"srun with PMI-1":  {slurmStep, "^Slurm's srun 2$"},
		"srun without PMI": {withoutPMI + slurmStep, "srun started 2 ranks.* world of 1.*--mpi=none"},
		"Flux without PMI": {withoutPMI + "FLUX_JOB_SIZE=2 FLUX_TASK_RANK=$rank", "Flux started 2 ranks.* world of 1"},
		"PALS without PMI": {withoutPMI + "PALS_RANKID=$rank PALS_LOCAL_SIZE=2", "PALS started at least 2 ranks.* world of 1"},
		"torchrun":         {withoutPMI + "RANK=$rank WORLD_SIZE=2", "WORLD_SIZE=2.*gpucomm run -n 1"},
	} {
		t.Run(name, func(t *testing.T) {
			runJoiningRank(t)
			m := mpitest.Find(t, mpitest.MPICH4)
			script := `rank=$PMI_ID; exec env -u MPI_LOCALRANKID -u MPI_LOCALNRANKS ` + test.variables + ` "$@"`
			cmd := m.Command(t, t.Context(), 2, "-pmi-port", slices.Concat([]string{"-iface", "lo", "sh", "-c", script, "sh"}, getRankArgs(t))...)
			results := collectResults(t, cmd.Args, append(m.Env(t), "GPUCOMM_MPI_LIBRARY="+m.Library)...)
			require.Len(t, results, 2)
			for _, result := range results {
				require.Regexp(t, test.expected, result)
			}
		})
	}
}
