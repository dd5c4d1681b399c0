package mpi

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
)

// Launcher names the program that started a job.
type Launcher string

// The launchers.
const (
	NoLauncher Launcher = ""
	Mpirun     Launcher = "Open MPI's mpirun"
	Hydra      Launcher = "Hydra's mpiexec" // of MPICH, MVAPICH and Intel MPI
	MpirunRsh  Launcher = "MVAPICH's mpirun_rsh"
	Flux       Launcher = "Flux"
	Srun       Launcher = "Slurm's srun"
	PALS       Launcher = "Cray PALS"
	ALPS       Launcher = "Cray ALPS"
	Jsrun      Launcher = "IBM's jsrun"
	OtherPMI   Launcher = "a PMI launcher" // prterun and the like
	GpucommRun Launcher = "gpucomm run"
	// nonMPI is torchrun, or any launcher with its variables. It has no bootstrap that MPI can use.
	nonMPI Launcher = "a launcher without PMI"
)

// launcherSpec describes the environment that a launcher gives a rank. A name that is "" is not set.
type launcherSpec struct {
	launcher  Launcher
	isPresent func(environment) bool
	// The variables of the world's size and rank, and of the node's.
	size, rank, localSize, localRank string
	// jobVariables tell two jobs apart, together with size and rank.
	jobVariables []string
	// daemons are the process names of a rank's parent, without any suffix after a dot.
	daemons []string
}

// pmiConnectionVariables locate a rank's connection to a PMI-1 or PMI-2 server.
var pmiConnectionVariables = []string{"PMI_FD", "PMI_PORT"}

var prrteDaemons = []string{"prte", "prted", "prterun", "mpirun", "mpiexec"}

// launcherSpecs is in order of precedence. An MPI's launcher starts its daemons through the resource
// manager, and Flux runs inside other resource managers, so their ranks inherit those variables.
// gpucomm run claims every launch around it, so any MPI launch that is unclaimed is inside it.
var launcherSpecs = []launcherSpec{
	{
		Mpirun, anyOf("OMPI_COMM_WORLD_SIZE"), "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "", "OMPI_COMM_WORLD_LOCAL_RANK",
		[]string{"PMIX_NAMESPACE"}, append([]string{"orted", "orterun"}, prrteDaemons...),
	},
	{Hydra, isUnderHydra, "PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID", pmiConnectionVariables, []string{"hydra_pmi_proxy", "pmi_proxy"}},
	makeMpirunRshSpec("MVP"),
	makeMpirunRshSpec("MV2"),
	{Flux, anyOf("FLUX_TASK_RANK"), "FLUX_JOB_SIZE", "FLUX_TASK_RANK", "", "FLUX_TASK_LOCAL_ID", []string{"FLUX_JOB_ID"}, []string{"flux-shell"}},
	{Srun, inStep, "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "", "SLURM_LOCALID", []string{"SLURM_JOB_ID", "SLURM_STEP_ID"}, []string{"slurmstepd"}},
	{PALS, anyOf("PALS_RANKID"), "PMI_SIZE", "PALS_RANKID", "PALS_LOCAL_SIZE", "PALS_LOCAL_RANKID", []string{"PALS_APID"}, []string{"palsd"}},
	{Jsrun, anyOf("JSM_NAMESPACE_RANK"), "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_RANK", "", "JSM_NAMESPACE_LOCAL_RANK", []string{"PMIX_NAMESPACE"}, nil},
	{ALPS, anyOf("ALPS_APP_PE"), "", "ALPS_APP_PE", "", "", []string{"ALPS_APP_ID"}, nil},
	{OtherPMI, anyOf("PMI_RANK", "PMI_FD"), "PMI_SIZE", "PMI_RANK", "PMI_LOCAL_SIZE", "PMI_LOCAL_RANK", pmiConnectionVariables, nil},
	{OtherPMI, anyOf("PMI_ID", "PMI_PORT"), "PMI_SIZE", "PMI_ID", "PMI_LOCAL_SIZE", "PMI_LOCAL_RANK", pmiConnectionVariables, nil},
	{OtherPMI, anyOf("PMIX_RANK"), "", "PMIX_RANK", "", "", []string{"PMIX_NAMESPACE"}, prrteDaemons},
	{launcher: GpucommRun, isPresent: anyOf("GPUCOMM_JOB"), jobVariables: []string{"GPUCOMM_JOB"}},
	{launcher: nonMPI, isPresent: isUnderTorchrun, size: "WORLD_SIZE", rank: "RANK"},
}

// makeMpirunRshSpec takes the prefix of MVAPICH's variables: MV2 up to version 2, and MVP from 3.
func makeMpirunRshSpec(prefix string) launcherSpec {
	prefix += "_COMM_WORLD_"
	return launcherSpec{MpirunRsh, anyOf(prefix + "SIZE"), prefix + "SIZE", prefix + "RANK", "", prefix + "LOCAL_RANK", pmiConnectionVariables, []string{"mpispawn"}}
}

// environment looks up a variable, as [os.Getenv] does.
type environment func(name string) string

func anyOf(names ...string) func(environment) bool {
	return func(env environment) bool {
		return slices.ContainsFunc(names, func(name string) bool { return env(name) != "" })
	}
}

// isUnderHydra needs a PMI rank too, since wrappers under other launchers export MPI_LOCALRANKID.
func isUnderHydra(env environment) bool {
	return env("MPI_LOCALRANKID") != "" && anyOf("PMI_RANK", "PMI_ID", "PMIX_RANK")(env)
}

func isUnderTorchrun(env environment) bool {
	size, sizeErr := strconv.Atoi(env("WORLD_SIZE"))
	rank, rankErr := strconv.Atoi(env("RANK"))
	return sizeErr == nil && rankErr == nil && size > 1 && rank >= 0 && rank < size
}

// inStep tells an srun step from a batch script or salloc's shell, which have the job's variables
// and either no step or a reserved step number.
func inStep(env environment) bool {
	const firstReserved = 0xfffffff0
	step, err := strconv.ParseUint(env("SLURM_STEP_ID"), 10, 32)
	return err == nil && step < firstReserved && env("SLURM_STEP_NUM_TASKS") != ""
}

// selectInnermost returns the candidate whose daemon is the nearest ancestor, or else the first.
func selectInnermost(candidates []launcherSpec, env environment, ancestorNames []string) launcherSpec {
	selected := candidates[0]
	for _, name := range ancestorNames {
		if index := slices.IndexFunc(candidates, func(spec launcherSpec) bool { return slices.Contains(spec.daemons, name) }); index >= 0 {
			selected = candidates[index]
			break
		}
	}
	// An unknown PMI launcher inside a resource manager's task shows only in a PMI_SIZE of its own.
	isResourceManager := selected.launcher == Srun || selected.launcher == Flux
	if isResourceManager && len(candidates) > 1 && candidates[1].launcher == OtherPMI && !slices.Contains([]string{"", env(selected.size)}, env(candidates[1].size)) {
		return candidates[1]
	}
	return selected
}

// listAncestorNames returns the process names of the ancestors, nearest first. Unlike the executable,
// the name of root's slurmstepd is readable.
func listAncestorNames() (names []string) {
	for pid := os.Getppid(); pid > 0; {
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		_, afterPID, _ := strings.Cut(string(stat), "(")
		name, fields, _ := strings.CutLast(afterPID, ")")
		if _, err := fmt.Sscan(fields, new(string), &pid); err != nil {
			break
		}
		name, _, _ = strings.Cut(name, ".")
		names = append(names, name)
	}
	return names
}
