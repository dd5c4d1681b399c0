package mpi

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// Launch is what a launcher states about this process.
type Launch struct {
	Launcher Launcher
	// Size, Rank and LocalRank are [Unstated] where the launcher leaves them to MPI_Init.
	// With no launcher they are 1, 0 and 0.
	Size, Rank, LocalRank int
	// Plugin is the bootstrap protocol, under its name in srun --mpi=: pmix, pmi2, cray_shasta or none.
	// It is "" for Mpirun and Hydra, which imply the MPI.
	Plugin string
	// localSize is the number of ranks on the node, or [Unstated].
	localSize int
}

// Unstated stands for a number that the launcher does not put in the environment.
const Unstated = -1

// Launched reports whether a launcher started this process.
func (l Launch) Launched() bool { return l.Launcher != NoLauncher }

// detectPlugin goes by what the launcher left for the task; SLURM_MPI_TYPE is only a request.
func detectPlugin(env environment) string {
	inheritsPMIx := env("OMPI_COMM_WORLD_SIZE") != "" && env("PMI_FD") != "" // from an mpirun around this launch
	switch {
	case env("PMIX_RANK") != "" && !inheritsPMIx:
		return "pmix"
	case anyOf("PALS_APID", "ALPS_APP_PE", "PMI_CONTROL_PORT")(env):
		return "cray_shasta"
	case anyOf(pmiConnectionVariables...)(env):
		return "pmi2"
	}
	return "none"
}

// Detect returns the innermost launch that no ancestor has claimed (see [Claim]). It loads nothing.
func Detect() (Launch, error) { return detect(os.Getenv, os.Getpid(), listAncestorNames()) }

func detect(env environment, pid int, ancestorNames []string) (Launch, error) {
	candidates := listUnclaimed(env, pid)
	if len(candidates) == 0 {
		return Launch{Size: 1}, nil
	}
	spec := selectInnermost(candidates, env, ancestorNames)
	var err error
	parseNumber := func(name string, minimum int) int {
		text := strings.TrimSpace(env(name))
		if text == "" {
			return Unstated
		}
		number, parseErr := strconv.Atoi(text)
		if parseErr != nil || number < minimum {
			err = fmt.Errorf("mpi: %s set %s=%q, which is not a whole number from %d", spec.launcher, name, text, minimum)
		}
		return number
	}
	l := Launch{
		Launcher: spec.launcher, Size: parseNumber(spec.size, 1), Rank: parseNumber(spec.rank, 0),
		LocalRank: parseNumber(spec.localRank, 0), localSize: parseNumber(spec.localSize, 1),
	}
	if err != nil {
		return Launch{}, err
	}
	if l.Size != Unstated && l.Rank >= l.Size {
		return Launch{}, fmt.Errorf("mpi: %s set %s=%d, which is not below %s=%d", spec.launcher, spec.rank, l.Rank, spec.size, l.Size)
	}
	if l.Launcher != Mpirun && l.Launcher != Hydra {
		l.Plugin = detectPlugin(env)
	}
	return l, nil
}

// checkPlugin refuses a launch in which MPI_Init could only abort or make worlds of one.
func (l Launch) checkPlugin(env environment) error {
	if l.Launcher == nonMPI {
		return fmt.Errorf("mpi: RANK=%d and WORLD_SIZE=%d come from %s, such as torchrun, whose ranks cannot find each other: "+
			"start the job with gpucomm run, mpirun or srun, or this process alone with gpucomm run -n 1", l.Rank, l.Size, l.Launcher)
	}
	// Slurm's own PMI-1 library needs no plugin, only srun's port. If the MPI does not use it, checkSize fails.
	if l.Launcher != Srun || l.Plugin != "none" || l.Size == 1 || anyOf("SLURM_SRUN_COMM_PORT", "I_MPI_PMI_LIBRARY")(env) {
		return nil
	}
	return fmt.Errorf("mpi: srun started %d tasks with --mpi=none, so they cannot find each other: %s", l.Size, pluginAdvice)
}

const pluginAdvice = "pass --mpi=pmix for Open MPI or --mpi=pmi2 for MPICH (srun --mpi=list shows the site's plugins)"

// checkSize compares the launcher's size, or its lower bound, with the one that the library found.
func (l Launch) checkSize(size int, library string) error {
	minSize := max(l.Rank+1, l.LocalRank+1, l.localSize)
	if !l.Launched() || l.Size == size || l.Size == Unstated && size >= minSize {
		return nil
	}
	rankCount := strconv.Itoa(l.Size)
	if l.Size == Unstated {
		rankCount = fmt.Sprint("at least ", minSize)
	}
	advice := "the library does not support this launcher; set " + libraryVariable + " to the launcher's own library"
	if l.Launcher == Srun {
		advice = fmt.Sprintf("it does not work with --mpi=%s; %s, or set %s", l.Plugin, pluginAdvice, libraryVariable)
	}
	return fmt.Errorf("mpi: %s started %s ranks, but %s sees a world of %d: %s", l.Launcher, rankCount, library, size, advice)
}
