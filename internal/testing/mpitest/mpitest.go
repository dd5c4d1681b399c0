// Package mpitest runs test programs under the installed MPIs, on one node or on several that are
// made of network namespaces.
package mpitest

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gpucomm/gpucomm/internal/testing/testenv"
)

// The MPIs that tests run under: Debian's two, and conda-forge's two in GPUCOMM_TEST_TOOLS.
const (
	OpenMPI4 = "openmpi4"
	MPICH4   = "mpich4"
	OpenMPI5 = "openmpi5"
	MPICH5   = "mpich5"
)

// Names lists the MPIs that tests run under.
func Names() []string { return []string{OpenMPI4, MPICH4, OpenMPI5, MPICH5} }

// MPI is an installed MPI.
type MPI struct {
	Name     string // one of [Names]
	Launcher string // path of mpirun or mpiexec
	Library  string // path of the shared library
	Include  string // folder of mpi.h
}

// Lookup returns the MPI of that name. The error wraps [fs.ErrNotExist] if it is not installed.
func Lookup(name string) (MPI, error) {
	tool := func(path string) string { return filepath.Join(os.Getenv("GPUCOMM_TEST_TOOLS"), name, path) }
	m, ok := map[string]MPI{
		OpenMPI4: {name, "/usr/bin/mpirun.openmpi", "/usr/lib/*/libmpi.so.40", "/usr/lib/*/openmpi/include"},
		MPICH4:   {name, "/usr/bin/mpiexec.mpich", "/usr/lib/*/libmpich.so.12", "/usr/include/*/mpich"},
		OpenMPI5: {name, tool("bin/mpirun"), tool("lib/libmpi.so.40"), tool("include")},
		MPICH5:   {name, tool("bin/mpiexec"), tool("lib/libmpi.so.12"), tool("include")},
	}[name]
	if !ok {
		return MPI{}, fmt.Errorf("no MPI is named %q; the names are %v", name, Names())
	}
	for _, path := range []*string{&m.Launcher, &m.Library, &m.Include} {
		matches, _ := filepath.Glob(*path)
		if matches == nil {
			return MPI{}, &fs.PathError{Op: "find", Path: *path, Err: fs.ErrNotExist}
		}
		*path = matches[0]
	}
	return m, nil
}

// Clusters stands in GPUCOMM_TEST_MPI for the tests that need several nodes.
const Clusters = "tiered"

// choose skips the test under -short, or if GPUCOMM_TEST_MPI is set and does not list name. That
// variable has some of [Names] and [Clusters] with commas between, or is "none".
func choose(t testing.TB, name string) {
	t.Helper()
	const variable = "GPUCOMM_TEST_MPI"
	known := append(Names(), Clusters, "none")
	chosen := strings.Fields(strings.ToLower(strings.ReplaceAll(os.Getenv(variable), ",", " ")))
	for _, word := range chosen {
		if !slices.Contains(known, word) {
			t.Fatalf("%s lists %q, which is not one of %v", variable, word, known)
		}
	}
	if testing.Short() {
		t.Skip("starts processes")
	} else if len(chosen) > 0 && !slices.Contains(chosen, name) {
		t.Skipf("%s leaves out %s", variable, name)
	}
}

// Find is [Lookup] that ends the test through [testenv.Missing]. It skips the test under -short, or
// if GPUCOMM_TEST_MPI is set to a list that lacks the name.
func Find(t testing.TB, name string) MPI {
	t.Helper()
	choose(t, name)
	m, err := Lookup(name)
	if missing, ok := errors.AsType[*fs.PathError](err); ok {
		testenv.Missing(t, missing.Path)
	} else if err != nil {
		t.Fatal(err)
	}
	return m
}

// Each runs f as a subtest for every MPI.
func Each(t *testing.T, f func(*testing.T, MPI)) {
	t.Helper()
	for _, name := range Names() {
		t.Run(name, func(t *testing.T) { f(t, Find(t, name)) })
	}
}

// IsOpenMPI tells Open MPI from MPICH.
func (m MPI) IsOpenMPI() bool { return strings.HasPrefix(m.Name, "openmpi") }

// Command returns the command that runs a program on n ranks of this machine, through shared memory,
// unbound and oversubscribed if need be. The job is ended with ctx. The ranks inherit the command's
// Env, to which a caller may append; all of Open MPI's parameters are there, to be overridden so.
func (m MPI) Command(t testing.TB, ctx context.Context, n int, program string, args ...string) *exec.Cmd {
	t.Helper()
	return m.CommandIn(ctx, sessionFolder(t), n, program, args...)
}

// CommandIn is [MPI.Command] outside a test. The session folder is for this job alone.
func (m MPI) CommandIn(ctx context.Context, session string, n int, program string, args ...string) *exec.Cmd {
	argv := []string{m.Launcher, "-n", strconv.Itoa(n)}
	if !m.IsOpenMPI() {
		argv = append(argv, "-hosts", "127.0.0.1", "-launcher", "fork")
	}
	return command(ctx, slices.Concat(argv, []string{program}, args), m.env(session))
}

// Env returns the variables that [MPI.Command] adds, which also keep a program that initialises
// this MPI without a launcher off the network.
func (m MPI) Env(t testing.TB) []string {
	t.Helper()
	return m.env(sessionFolder(t))
}

func sessionFolder(t testing.TB) string {
	t.Helper()
	// Jobs that share a session folder remove it under each other. The name is short for sockets' sake.
	session, err := os.MkdirTemp("", "mpi")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(session) })
	return session
}

func (m MPI) env(session string) []string {
	env := []string{"UCX_TLS=self,sm"}
	if !m.IsOpenMPI() {
		return env
	}
	env = append(env, "OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1", "OMPI_MCA_pml=ob1",
		"OMPI_MCA_btl=self,"+m.sharedMemoryBTL(), "OMPI_MCA_btl_tcp_if_include=lo")
	if m.Name == OpenMPI4 {
		return append(env, "OMPI_MCA_rmaps_base_oversubscribe=1", "OMPI_MCA_hwloc_base_binding_policy=none",
			"OMPI_MCA_oob_tcp_if_include=lo", "OMPI_MCA_orte_tmpdir_base="+session)
	}
	return append(env, "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe", "PRTE_MCA_hwloc_default_binding_policy=none",
		"PRTE_MCA_prte_tmpdir_base="+session)
}

func (m MPI) sharedMemoryBTL() string {
	if m.Name == OpenMPI4 {
		return "vader"
	}
	return "sm"
}

func command(ctx context.Context, argv, env []string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Env = append(os.Environ(), env...)
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) } // so that the launcher ends its ranks
	cmd.WaitDelay = 5 * time.Second
	return cmd
}

// Compile builds a C file against this MPI and returns the path of the result: a program, or with
// the flag -shared a library that stands in front of the real one.
func (m MPI) Compile(t testing.TB, source string, flags ...string) string {
	t.Helper()
	need(t, "gcc")
	output := filepath.Join(t.TempDir(), strings.TrimSuffix(filepath.Base(source), ".c"))
	args := slices.Concat([]string{"-O2", "-fPIC", "-I", m.Include, "-o", output, source}, flags, m.LinkFlags())
	run(t, append([]string{"gcc"}, args...)...)
	return output
}

// Build builds the cgo program in a folder, such as testdata/host, against this MPI and returns its path.
func (m MPI) Build(t testing.TB, program string) string {
	t.Helper()
	need(t, "gcc")
	// The flags go in a file of the program's, since CGO_CFLAGS would rebuild the runtime's packages.
	folder := t.TempDir()
	output, flags, overlay := filepath.Join(folder, "program"), filepath.Join(folder, "flags.go"), filepath.Join(folder, "overlay.json")
	source := "package main\n\n// #cgo CFLAGS: -I" + m.Include + "\n// #cgo LDFLAGS: " + strings.Join(m.LinkFlags(), " ") + "\nimport \"C\"\n"
	replace := fmt.Appendf(nil, `{"Replace": {%q: %q}}`, filepath.Join(program, "flags.go"), flags)
	if err := errors.Join(os.WriteFile(flags, []byte(source), 0o600), os.WriteFile(overlay, replace, 0o600)); err != nil {
		t.Fatal(err)
	}
	run(t, "env", "CGO_ENABLED=1", "CGO_LDFLAGS_ALLOW=.*", "go", "build", "-buildvcs=false", "-overlay", overlay, "-o", output, "./"+program)
	return output
}

// LinkFlags returns the C compiler's flags that link this MPI.
func (m MPI) LinkFlags() []string {
	return []string{"-Wl,--no-as-needed", m.Library, "-Wl,-rpath," + filepath.Dir(m.Library), "-Wl,--allow-shlib-undefined"}
}

func need(t testing.TB, programs ...string) {
	t.Helper()
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil {
			testenv.Missing(t, program)
		}
	}
}

func run(t testing.TB, argv ...string) {
	t.Helper()
	if output, err := exec.Command(argv[0], argv[1:]...).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", strings.Join(argv, " "), err, output)
	}
}
