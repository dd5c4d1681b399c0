//go:build !nompi

package mpi

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
)

func TestAloneWithSignalsIntact(t *testing.T) {
	if role() == "" {
		mpitest.Each(t, func(t *testing.T, m mpitest.MPI) { requirePass(t, runAlone(t, m), 1, "rank") })
		t.Run("from the loader's path", func(t *testing.T) {
			requirePass(t, runAlone(t, mpitest.Find(t, mpitest.OpenMPI4)), 1, "rank", libraryVariable+"=")
		})
		return
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGHUP, syscall.SIGUSR1)
	before := saveSignals()
	requireIntact := func() {
		require.Equal(t, before, saveSignals())
		for _, s := range []syscall.Signal{syscall.SIGHUP, syscall.SIGUSR1} {
			require.NoError(t, syscall.Kill(os.Getpid(), s))
			require.Equal(t, s, <-signals)
		}
		require.Panics(t, func() { *at[int](0) = 1 })
	}
	r := join(t, testConfig())
	requireIntact()
	require.Equal(t, [2]int{0, 1}, [2]int{r.Rank(), r.Size()})
	require.Equal(t, "xx", formatSupport(r.Capabilities()), "none of these has CUDA on")
	r.send(t, 0, []byte("self"))
	require.Equal(t, "self", string(r.receive(t, 0)))

	require.NoError(t, r.Close(true))
	requireIntact()
	_, err := r.Poll(r)
	require.ErrorIs(t, err, ErrClosed)
	_, err = r.StartSend(0, 0, nil, 0)
	require.ErrorIs(t, err, ErrClosed)
	require.Nil(t, r.Reserve(0, 8))
	_, err = Open(r.ctx, testConfig())
	require.ErrorContains(t, err, "only once")
}

// TestOpenFails has each rank require an error that matches its role.
func TestOpenFails(t *testing.T) {
	if role() != "" {
		config := testConfig()
		if launch, _ := Detect(); launch.Rank == 1 {
			config.Awareness = AwareAll
		}
		_, err := Open(deadline(t), config)
		require.Error(t, err)
		require.Regexp(t, role(), err.Error())
		return
	}
	mpitest.Each(t, func(t *testing.T, m mpitest.MPI) {
		requirePass(t, launch(t, m, 2), 2, "GPU_AWARE=all would crash.*(rank 1 has|MPI)")
	})
	t.Run("another MPI's library", func(t *testing.T) {
		openMPI, mpich := mpitest.Find(t, mpitest.OpenMPI4), mpitest.Find(t, mpitest.MPICH4)
		requirePass(t, launch(t, mpich, 2), 2, "Hydra.* 2 ranks.*Open MPI.* world of 1.*"+libraryVariable,
			append(openMPI.Env(t), libraryVariable+"="+openMPI.Library)...)
		requirePass(t, launch(t, openMPI, 2), 2, "mpirun.* 2 ranks.*MPICH.* world of 1", libraryVariable+"="+mpich.Library)
	})
	t.Run("before loading", func(t *testing.T) {
		requirePass(t, runAlone(t, mpitest.MPI{}), 1, "--mpi=none", strings.Fields(step)...)
		requirePass(t, runAlone(t, mpitest.MPI{Library: "/absent.so"}), 1, libraryVariable+": .*/absent.so")
		requirePass(t, runAlone(t, mpitest.MPI{Library: "libm.so.6"}), 1, "not an MPI library")
	})
}

func TestSearchSaysWhereItLooked(t *testing.T) {
	directory := t.TempDir()
	_, err := search([]string{"libabsent.so.1"}, []string{directory, loaderPath})
	require.EqualError(t, err, "looked for libabsent.so.1 in "+directory+", the loader's path")

	require.NoError(t, os.WriteFile(filepath.Join(directory, "libm.so.6"), nil, 0o600))
	_, err = search([]string{"libm.so.6"}, []string{directory, loaderPath})
	require.ErrorContains(t, err, directory, "a broken library is reported, not passed over")
}

// TestNobodyIsWaitedFor has rank 1 stay away from Open, or from Close. The launcher then ends the
// job as it sees fit, so rank 0 reports through a file.
func TestNobodyIsWaitedFor(t *testing.T) {
	if role() == "" {
		mpitest.Each(t, func(t *testing.T, m mpitest.MPI) {
			t.Parallel()
			for _, role := range []string{"open", "close"} {
				directory, cmd := t.TempDir(), launch(t, m, 2)
				cmd.Env = append(cmd.Env, roleVariable+"="+role, meetingVariable+"="+directory, "OMPI_MCA_odls_base_sigkill_timeout=0")
				output, _ := cmd.CombinedOutput()
				require.FileExists(t, filepath.Join(directory, "returned"), "%s", output)
			}
		})
		return
	}
	launch, err := Detect()
	require.NoError(t, err)
	var r *rank
	if role() == "close" {
		r = join(t, Config{})
	}
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	switch {
	case launch.Rank == 1:
		awaitOutsideMPI(t, "returned")
		syscall.Exit(1) // without the cleanup that would close the world
	case r == nil:
		_, err = Open(ctx, Config{})
	default:
		r.send(t, 1, make([]byte, maxFrame))
		_, err = r.AllGather(ctx, []byte{0})
		require.NoError(t, r.Close(false))
	}
	require.ErrorIs(t, err, context.DeadlineExceeded)
	writeMarkerFile(t, "returned")
}

// threadCheck is a DeviceContext that requires pairs, each on one thread.
type threadCheck struct {
	t             *testing.T
	thread, pairs int
}

func (c *threadCheck) Enter() error {
	require.Zero(c.t, c.thread)
	c.thread = unix.Gettid()
	return nil
}

func (c *threadCheck) Leave() {
	require.Equal(c.t, c.thread, unix.Gettid())
	c.thread, c.pairs = 0, c.pairs+1
}

// TestCUDAAwareOpenMPI queries a real library that claims CUDA support.
func TestCUDAAwareOpenMPI(t *testing.T) {
	if role() == "" {
		for _, name := range []string{mpitest.OpenMPI4, mpitest.OpenMPI5} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				m := mpitest.Find(t, name)
				shim := libraryVariable + "=" + m.Compile(t, "testdata/aware.c", "-shared")
				requirePass(t, launch(t, m, 2), 2, "yx ob1", shim, "OMPI_MCA_btl=self,tcp")
				requirePass(t, launch(t, m, 2), 2, "?x driver", shim, "OMPI_MCA_btl=self,tcp")
				requirePass(t, launch(t, m, 2), 2, "?x smcuda", shim)
				requirePass(t, launch(t, m, 2), 2, "xx UCX_TLS", append(overUCX, shim)...)
			})
		}
		return
	}
	expected, evidence, _ := strings.Cut(role(), " ")
	device, calls := &threadCheck{t: t}, 0
	config := testConfig()
	config.Device = func(launch Launch) (DeviceContext, error) {
		calls++
		require.Equal(t, 2, launch.Size)
		global, err := dlopen("")
		require.NoError(t, err)
		initialized := offHeap[int32](t, 1)
		cFunc(global("MPI_Initialized")).Int(address(&initialized[0]))
		require.Zero(t, initialized[0])
		if evidence == "driver" {
			return nil, errors.New("no driver")
		}
		return device, nil
	}
	r := join(t, config)
	require.Equal(t, 1, calls)
	require.Equal(t, expected, formatSupport(r.Capabilities()))
	require.Contains(t, r.Capabilities().PointToPoint.Evidence, evidence)
	before := device.pairs
	r.barrier(t)
	require.Equal(t, expected[0] == 'y', device.pairs > before, "the context is current only where device pointers may come")
	if evidence == "UCX_TLS" {
		require.EqualValues(t, 1<<ucxMemoryHost, r.lib.ucxMemoryTypes())
	}
}

func TestCrayGetsItsGTL(t *testing.T) {
	if role() == "" {
		m := mpitest.Find(t, mpitest.MPICH4)
		gtl := m.Compile(t, "testdata/cray.c", "-shared")
		m.Library = m.Compile(t, "testdata/cray.c", "-shared")
		require.NoError(t, os.Rename(gtl, filepath.Join(filepath.Dir(gtl), "libmpi_gtl_cuda.so.0")))
		requirePass(t, runAlone(t, m), 1, "absent", crayGPUVariable+"=1")
		requirePass(t, runAlone(t, m), 1, "present", crayGPUVariable+"=1", "LD_LIBRARY_PATH="+filepath.Dir(gtl))
		return
	}
	if role() == "absent" {
		_, err := Open(deadline(t), testConfig())
		require.ErrorContains(t, err, "libmpi_gtl_cuda.so")
		return
	}
	require.Equal(t, "y?", formatSupport(join(t, testConfig()).Capabilities()))
	require.NotEmpty(t, mappedFile(func(m mapping) bool { return strings.Contains(m.path, "libmpi_gtl_cuda") }))
}

func TestMVAPICHGetsDevicePointersOnlyWithCUDAEnabled(t *testing.T) {
	if role() == "" {
		m := mpitest.Find(t, mpitest.MPICH5)
		m.Library = m.Compile(t, "testdata/mvapich.c", "-shared")
		requirePass(t, runAlone(t, m), 1, "??", "MVP_USE_CUDA=1")
		requirePass(t, runAlone(t, m), 1, "??", "MV2_USE_CUDA=0")
		requirePass(t, runAlone(t, m), 1, "y?", "MV2_USE_CUDA=1")
		return
	}
	require.Equal(t, role(), formatSupport(join(t, testConfig()).Capabilities()))
}

func TestThreadLevelIsSafeForCallsFromAnyThread(t *testing.T) {
	if role() == "" {
		ucx := []string{"OMPI_MCA_pml=ucx", "OMPI_MCA_pml_ucx_tls=any", "OMPI_MCA_pml_ucx_devices=any", "UCX_TLS=self,sm"}
		requirePass(t, launch(t, mpitest.Find(t, mpitest.OpenMPI4), 2), 2, "rank", ucx...)
		requirePass(t, launch(t, mpitest.Find(t, mpitest.OpenMPI5), 2), 2, "rank", ucx...)
		return
	}
	l, expected := join(t, testConfig()).lib, threadSerialized
	if l.needsThreadMultiple() {
		expected = threadMultiple
	}
	level, err := l.queryInt("MPI_Query_thread", l.queryThread)
	require.NoError(t, err)
	require.EqualValues(t, l.constant[expected], level)
}

func TestTheDraftABIIsRefused(t *testing.T) {
	if role() == "" {
		m := mpitest.Find(t, mpitest.MPICH4)
		compiled := m.Compile(t, "testdata/draft_abi.c", "-shared")
		m.Library = filepath.Join(filepath.Dir(compiled), "libmpi_abi.so.1")
		require.NoError(t, os.Rename(compiled, m.Library))
		requirePass(t, runAlone(t, m), 1, "rank")
		return
	}
	_, err := Open(deadline(t), testConfig())
	require.Regexp(t, "lacks MPI_Abi_get_version.*libmpi.so.12", err)
}

func TestJoinARunningProgram(t *testing.T) {
	mpitest.Each(t, func(t *testing.T, m mpitest.MPI) {
		t.Parallel()
		host := m.Build(t, "testdata/host")
		output, err := m.Command(t, deadline(t), 3, host, "multiple").CombinedOutput()
		require.NoError(t, err, "%s", output)
		for line, count := range map[string]int{"[1 0] <nil>": 4, "[2] <nil>": 2, "123456 is not the Fortran handle": 3, "initialised MPI itself": 3} {
			require.Equal(t, count, strings.Count(string(output), line), "%q in %s", line, output)
		}
		output, err = m.Command(t, deadline(t), 1, host, "single").CombinedOutput()
		require.NoError(t, err, "%s", output)
		require.Contains(t, string(output), "needs MPI_THREAD_MULTIPLE")
	})
}
