package mpi

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
)

const libraryVariable = "GPUCOMM_MPI_LIBRARY"

// The versioned names tell the families apart where several share a directory, as on Debian.
var (
	openMPINames = []string{"libmpi.so.40"}
	mpichNames   = []string{"libmpi.so.12", "libmpich.so.12"}
	crayNames    = []string{"libmpi_cray.so.12", "libmpi_gnu.so.12", "libmpi_gnu_123.so.12", "libmpi_gnu_91.so.12", "libmpi_nvidia.so.12"}
	neutralNames = []string{"libmpi_abi.so.1", "libmpi_abi.so.0", "libmpi.so"}
)

// listLibraryNames lists the file names that suit the launcher, best first.
func listLibraryNames(l Launch) []string {
	switch {
	case l.Launcher == Mpirun:
		return slices.Concat(openMPINames, neutralNames)
	case l.Launcher == Hydra:
		return slices.Concat(mpichNames, neutralNames)
	case l.Launcher == PALS || l.Plugin == "cray_shasta":
		return slices.Concat(crayNames, mpichNames, openMPINames, neutralNames)
	case l.Plugin == "pmi2":
		return slices.Concat(mpichNames, crayNames, openMPINames, neutralNames)
	}
	return slices.Concat(openMPINames, mpichNames, crayNames, neutralNames)
}

// loaderPath stands, in a list of directories, for the dynamic loader's own search.
const loaderPath = ""

// listLibraryDirectories lists where to look, best first. ancestors are the executables of the parent
// processes, nearest first.
func listLibraryDirectories(l Launch, env environment, ancestors []string) []string {
	var directories []string
	add := func(more ...string) {
		for _, directory := range more {
			if directory != "" && !slices.Contains(directories, directory) {
				directories = append(directories, directory)
			}
		}
	}
	if l.Launcher == Mpirun {
		add(env("OMPI_LIBDIR_LOC"), env("OPAL_LIBDIR"))
		add(listDirectoriesUnder(env("OPAL_PREFIX"))...)
	}
	if i := slices.IndexFunc(ancestors, launcherProgram.MatchString); i >= 0 {
		add(listDirectoriesUnder(prefixOf(ancestors[i]))...)
	}
	// These come before the loader's search so that a loaded module beats the system's MPI of another family.
	add(filepath.SplitList(env("LD_LIBRARY_PATH"))...)
	for _, root := range []string{"CRAY_MPICH_DIR", "I_MPI_ROOT"} {
		add(listDirectoriesUnder(env(root))...)
	}
	directories = append(directories, loaderPath)
	if mpiexec, err := exec.LookPath("mpiexec"); err == nil {
		add(listDirectoriesUnder(prefixOf(mpiexec))...)
	}
	return directories
}

var launcherProgram = regexp.MustCompile(`/(orted|orterun|prte|prted|prterun|mpirun|mpiexec|hydra_pmi_proxy|mpispawn)(\.\w+)?$`)

func prefixOf(program string) string { return filepath.Dir(filepath.Dir(program)) }

// listDirectoriesUnder lists the library directories of an installation prefix.
func listDirectoriesUnder(prefix string) []string {
	if prefix == "" {
		return nil
	}
	triplet := strings.NewReplacer("amd64", "x86_64", "arm64", "aarch64").Replace(runtime.GOARCH) + "-linux-gnu"
	var directories []string
	for _, directory := range []string{"lib", "lib64", "lib/" + triplet, "lib/release"} {
		directories = append(directories, filepath.Join(prefix, directory))
	}
	return directories
}

// listAncestorPrograms returns the executables of the parent processes that this one may inspect.
func listAncestorPrograms() []string {
	var programs []string
	for pid := strconv.Itoa(os.Getppid()); pid != "0"; {
		if program, err := os.Readlink("/proc/" + pid + "/exe"); err == nil {
			programs = append(programs, program)
		}
		text, _ := os.ReadFile("/proc/" + pid + "/status")
		_, rest, found := strings.Cut(string(text), "\nPPid:\t")
		if !found {
			break
		}
		pid, _, _ = strings.Cut(rest, "\n")
	}
	return programs
}

// search loads the first of names that it finds in directories.
func search(names, directories []string) (symbols, error) {
	var places []string
	for _, directory := range directories {
		for _, name := range names {
			path := filepath.Join(directory, name)
			if _, err := os.Stat(path); err != nil && directory != loaderPath {
				continue
			}
			found, err := dlopen(path)
			if err == nil {
				return found, nil
			}
			// Passing over a broken library would load some other MPI in its place.
			if directory != loaderPath || !strings.Contains(err.Error(), name+": cannot open shared object file") {
				return nil, err
			}
		}
		if directory == loaderPath {
			directory = "the loader's path"
		}
		places = append(places, directory)
	}
	return nil, fmt.Errorf("looked for %s in %s", strings.Join(names, ", "), strings.Join(places, ", "))
}

// mapping is a file that is mapped into this process.
type mapping struct {
	start, end uintptr
	writable   bool
	path       string
}

func listMappings() []mapping {
	var all []mapping
	text, _ := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(text)) {
		var m mapping
		slash := strings.IndexByte(line, '/')
		var access string
		if _, err := fmt.Sscanf(line, "%x-%x %s", &m.start, &m.end, &access); err == nil && slash >= 0 {
			m.writable, m.path = strings.HasPrefix(access, "rw"), strings.TrimSpace(line[slash:])
			all = append(all, m)
		}
	}
	return all
}

// mappedFile returns the first mapped file that match accepts, or "".
func mappedFile(match func(mapping) bool) string {
	all := listMappings()
	if i := slices.IndexFunc(all, match); i >= 0 {
		return all[i].path
	}
	return ""
}

var mpiFile = regexp.MustCompile(`/libmpi(ch|_abi|_cray|_gnu\w*|_nvidia|_intel)?\.so[.\d]*$`)

// locate makes an MPI library part of the global scope: the given one, the one that the process
// already has, or the launcher's.
func locate(global symbols, config Config, l Launch, env environment) error {
	path := strings.TrimSpace(config.Library)
	if path != "" && config.FortranComm == nil {
		if _, err := dlopen(path); err != nil {
			return fmt.Errorf("mpi: %s: %w", libraryVariable, err)
		}
		if global("MPI_Init_thread") == 0 {
			return fmt.Errorf("mpi: %s: %s is not an MPI library", libraryVariable, path)
		}
		return nil
	}
	if global("MPI_Init_thread") != 0 {
		return nil
	}
	// A host such as Python loads MPI privately.
	if path := mappedFile(func(m mapping) bool { return mpiFile.MatchString(m.path) }); path != "" {
		_, err := dlopen(path)
		return err
	}
	if config.FortranComm != nil {
		return fmt.Errorf("mpi: cannot join communicator %d: the program has no shared MPI library loaded", *config.FortranComm)
	}
	if _, err := search(listLibraryNames(l), listLibraryDirectories(l, env, listAncestorPrograms())); err != nil {
		return fmt.Errorf("mpi: no usable MPI library: %w; set %s to the path of one", err, libraryVariable)
	}
	return nil
}

const crayGPUVariable = "MPICH_GPU_SUPPORT_ENABLED"

// loadGTL loads the GPU transport layer that Cray MPICH expects programs to be linked with.
func loadGTL(env environment) error {
	if mappedFile(func(m mapping) bool { return strings.Contains(m.path, "/libmpi_gtl_") }) != "" {
		return nil
	}
	directories := []string{loaderPath, "/opt/cray/pe/lib64"}
	if root := env("CRAY_MPICH_ROOTDIR"); root != "" {
		directories = slices.Insert(directories, 0, filepath.Join(root, "gtl/lib"))
	}
	if _, err := search([]string{"libmpi_gtl_cuda.so.0", "libmpi_gtl_cuda.so"}, directories); err != nil {
		return fmt.Errorf("mpi: with %s=1 Cray MPICH aborts unless its GTL library is loaded: %w; "+
			"add its directory to LD_LIBRARY_PATH, or unset the variable", crayGPUVariable, err)
	}
	return nil
}
