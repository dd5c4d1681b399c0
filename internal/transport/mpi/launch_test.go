package mpi

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// variables reads "A=1 B=2".
func variables(text string) environment {
	values := map[string]string{}
	for pair := range strings.FieldsSeq(text) {
		name, value, _ := strings.Cut(pair, "=")
		values[name] = value
	}
	return func(name string) string { return values[name] }
}

const step = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1 "

const (
	mpirunRank = "OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_RANK=6 OMPI_COMM_WORLD_LOCAL_RANK=2 PMIX_RANK=6 PMIX_NAMESPACE=a "
	hydraRank  = "PMI_SIZE=8 PMI_RANK=6 PMI_FD=9 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=3 "
	fluxRank   = "FLUX_JOB_SIZE=8 FLUX_TASK_RANK=6 FLUX_TASK_LOCAL_ID=2 PMI_FD=9 PMI_RANK=6 PMI_SIZE=8 "
)

func TestDetect(t *testing.T) {
	const u = Unstated
	const mpirunRsh = "PMI_ID=6 PMI_PORT=a:1 X_COMM_WORLD_SIZE=8 X_COMM_WORLD_RANK=6 X_COMM_WORLD_LOCAL_RANK=2"
	for env, expected := range map[string]Launch{
		"":                              {Size: 1},
		"SLURM_NTASKS=4 SLURM_PROCID=0": {Size: 1},
		"SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0": {Size: 1},
		"PMI_NO_FORK=1 PMIX_MCA_gds=hash FLUX_URI=a I_MPI_ROOT=/a":       {Size: 1},
		"RANK=0 WORLD_SIZE=1":                       {Size: 1},
		step:                                        {Srun, 4, 3, 1, "none", u},
		step + "PMIX_RANK=3":                        {Srun, 4, 3, 1, "pmix", u},
		step + "PMI_FD=9 PMI_RANK=3 PMI_SIZE=4":     {Srun, 4, 3, 1, "pmi2", u},
		step + "PMI_FD=9 PMI_RANK=6 PMI_SIZE=8":     {OtherPMI, 8, 6, u, "pmi2", u},
		step + "PALS_APID=7 PALS_RANKID=3":          {Srun, 4, 3, 1, "cray_shasta", u},
		step + mpirunRank:                           {Mpirun, 8, 6, 2, "", u},
		step + hydraRank:                            {Hydra, 8, 6, 2, "", 3},
		step + fluxRank:                             {Flux, 8, 6, 2, "pmi2", u},
		strings.ReplaceAll(mpirunRsh, "X_", "MV2_"): {MpirunRsh, 8, 6, 2, "pmi2", u},
		strings.ReplaceAll(mpirunRsh, "X_", "MVP_"): {MpirunRsh, 8, 6, 2, "pmi2", u},
		"PALS_APID=7 PALS_RANKID=6 PALS_LOCAL_RANKID=2 PALS_LOCAL_SIZE=3": {PALS, u, 6, 2, "cray_shasta", 3},
		"ALPS_APP_PE=6": {ALPS, u, 6, u, "cray_shasta", u},
		"JSM_NAMESPACE_SIZE=8 JSM_NAMESPACE_RANK=6 JSM_NAMESPACE_LOCAL_RANK=2 PMIX_RANK=6": {Jsrun, 8, 6, 2, "pmix", u},
		"PMI_SIZE=8 PMI_RANK=6 PMI_LOCAL_RANK=2":                                           {OtherPMI, 8, 6, 2, "none", u},
		"PMI_PORT=a:1 PMI_ID=6":                                                            {OtherPMI, u, 6, u, "pmi2", u},
		"PMIX_RANK=6":                                                                      {OtherPMI, u, 6, u, "pmix", u},
		"GPUCOMM_JOB=a RANK=1 WORLD_SIZE=2 MPI_LOCALRANKID=1":                              {GpucommRun, u, u, u, "none", u},
	} {
		actual, err := detect(variables(env), 1, nil)
		require.NoError(t, err, env)
		assert.Equal(t, expected, actual, env)
	}
	_, err := detect(variables("OMPI_COMM_WORLD_SIZE=two"), 1, nil)
	require.ErrorContains(t, err, `OMPI_COMM_WORLD_SIZE="two"`)
}

func TestTheNearestDaemonSelectsTheLauncher(t *testing.T) {
	for ancestors, expected := range map[string]Launcher{
		"bash":                             Mpirun,
		"sh hydra_pmi_proxy mpiexec orted": Hydra,
		"slurmstepd":                       Srun,
		"flux-shell prted slurmstepd":      Flux,
	} {
		actual, err := detect(variables(step+mpirunRank+hydraRank+fluxRank), 1, strings.Fields(ancestors))
		require.NoError(t, err)
		assert.Equal(t, expected, actual.Launcher, ancestors)
	}
}

func TestSrunInsideMpirunKeepsItsOwnPlugin(t *testing.T) {
	actual, err := detect(variables(mpirunRank+step+"PMI_FD=9 PMI_RANK=3 PMI_SIZE=4"), 1, []string{"slurmstepd"})
	require.NoError(t, err)
	require.Equal(t, Launch{Srun, 4, 3, 1, "pmi2", Unstated}, actual)
}

func TestAClaimHidesALaunchOnlyFromOtherProcesses(t *testing.T) {
	claim := func(env string, pid int) string {
		return env + " PMI_FD= " + EnvClaims + "=" + formatClaims(variables(env), pid) + " "
	}
	requireLauncher := func(expected Launcher, env string, pid int) {
		t.Helper()
		actual, err := detect(variables(env), pid, nil)
		require.NoError(t, err)
		require.Equal(t, expected, actual.Launcher, env)
	}
	for launcher, rank := range map[Launcher]string{Mpirun: mpirunRank, Hydra: hydraRank, Flux: fluxRank, Srun: step, GpucommRun: "GPUCOMM_JOB=a"} {
		outer := claim(rank, 1)
		requireLauncher(launcher, outer, 1)
		requireLauncher(NoLauncher, outer, 2)
		requireLauncher(GpucommRun, outer+"GPUCOMM_JOB=b", 2)
		requireLauncher(Mpirun, outer+mpirunRank+"PMIX_NAMESPACE=b", 2)
		requireLauncher(Hydra, outer+hydraRank, 2)
		inner := claim(outer+hydraRank, 2)
		requireLauncher(Hydra, inner, 2)
		requireLauncher(NoLauncher, inner, 3)
	}
}

func TestAnUnstatedSizeHasALowerBound(t *testing.T) {
	launch := Launch{Launcher: OtherPMI, Size: Unstated, Rank: 2}
	require.NoError(t, launch.checkSize(3, "MPICH"))
	require.ErrorContains(t, launch.checkSize(1, "MPICH"), "at least 3 ranks, but MPICH sees a world of 1")
}

func TestDetectAcceptsOnlyRanksOfTheWorld(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size, rank := rapid.IntRange(-2, 9).Draw(t, "size"), rapid.IntRange(-2, 9).Draw(t, "rank")
		got, err := detect(variables(fmt.Sprintf("MPI_LOCALRANKID=0 PMI_SIZE=%d PMI_RANK=%d", size, rank)), 1, nil)
		require.Equal(t, 0 <= rank && rank < size, err == nil, "%v", err)
		if err == nil {
			require.Equal(t, Launch{Hydra, size, rank, 0, "", Unstated}, got)
		}
	})
}

func TestSrunErrorsNameThePlugin(t *testing.T) {
	none := variables("")
	require.ErrorContains(t, Launch{Launcher: Srun, Size: 4, Plugin: "none"}.checkPlugin(none), "4 tasks with --mpi=none")
	require.NoError(t, Launch{Launcher: Srun, Size: 1, Plugin: "none"}.checkPlugin(none))
	pmi2 := Launch{Launcher: Srun, Size: 4, Plugin: "pmi2"}
	require.NoError(t, pmi2.checkPlugin(none))
	require.Regexp(t, "4 ranks.*world of 1.*--mpi=pmi2", pmi2.checkSize(1, "Open MPI").Error())
}

func TestTheLaunchersOwnDirectoriesComeFirst(t *testing.T) {
	env := variables("OMPI_LIBDIR_LOC=/stated LD_LIBRARY_PATH=/module::/other")
	ancestors := []string{"/bin/bash", "/near/bin/hydra_pmi_proxy", "/far/bin/mpiexec.hydra"}
	require.Equal(t, "/stated", listLibraryDirectories(Launch{Launcher: Mpirun}, env, ancestors)[0])
	directories := listLibraryDirectories(Launch{Launcher: Hydra}, env, ancestors)
	require.Equal(t, "/near/lib", directories[0])
	require.NotContains(t, directories, "/far/lib")
	require.Equal(t, []string{"/module", "/other", loaderPath}, directories[slices.Index(directories, "/module"):][:3])
}
