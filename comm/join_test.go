package comm_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/heap"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
	"github.com/gpucomm/gpucomm/reduceops"
)

// joinRank joins a process that ranktest has started.
func joinRank(ctx context.Context, t testing.TB, opts ...comm.Option) *comm.Comm {
	c, err := comm.Join(ctx, append(opts, comm.WithBackend(comm.BackendSim))...)
	require.NoError(t, err)
	return c
}

// joinAndWork is a whole rank, which moves megabytes through slots, rings and heaps.
func joinAndWork(ctx context.Context, t *testing.T) {
	c := joinRank(ctx, t)
	for _, operation := range []string{"SendRecv", "AllReduce"} {
		for _, memory := range []conformance.Memory{conformance.Slice, conformance.AllocHost} {
			_, err := conformance.Case{Operation: operation, Count: 300_000, Memory: []conformance.Memory{memory}}.Check(ctx, c)
			require.NoError(t, err)
		}
	}
	require.NoError(t, c.Close())
}

func needRoot(t *testing.T) {
	if os.Geteuid() != 0 && !ranktest.IsChild() {
		t.Skip("needs root")
	}
}

func TestAProcessAloneIsAWorldOfOneEvenInASlurmJob(t *testing.T) {
	t.Setenv("SLURM_JOB_ID", "42")
	t.Setenv("SLURM_NTASKS", "4")
	t.Setenv("SLURM_PROCID", "0")
	c := joinRank(t.Context(), t)
	sum, err := comm.Combine(t.Context(), c, 7, reduceops.Sum)
	require.NoError(t, err)
	require.Equal(t, []int{0, 1, 7}, []int{c.Rank(), c.Size(), sum})
	require.NoError(t, c.Close())
}

func TestJoinRefusesVariablesThatNameNoRank(t *testing.T) {
	server, err := shm.NewBootstrapServer(2)
	require.NoError(t, err)
	t.Setenv(shm.EnvJob, server.Address())
	refused := func(rank, size, want string) {
		t.Setenv(shm.EnvRank, rank)
		t.Setenv(shm.EnvSize, size)
		_, err := comm.Join(t.Context())
		require.ErrorContains(t, err, want)
	}
	refused("", "2", "do not name a rank")
	refused("0", "1000000000000", "do not name a rank")
	refused("2", "2", "rank 2 of 2 does not belong")
	refused("0", "3", "rank 0 of 3 does not belong")
	require.NoError(t, server.Close())
	refused("0", "2", "connecting to the bootstrap server")
}

func TestRanksMayJoinAgainAndJobsNeverMeet(t *testing.T) {
	rank := func(ctx context.Context, _ int) {
		for range 3 {
			c := joinRank(ctx, t)
			sum, err := comm.Combine(ctx, c, os.Getpid(), reduceops.Sum)
			require.NoError(t, err)
			ranktest.Say("sum", sum)
			require.NoError(t, c.Close())
		}
	}
	for _, job := range []*ranktest.Job{ranktest.Start(t, 2, rank), ranktest.Start(t, 2, rank)} {
		job.Passes()
		require.Equal(t, 3, strings.Count(job.Output(1), fmt.Sprintln("sum", job.Process(0).Pid+job.Process(1).Pid)))
	}
}

func TestARankThatDiesBeforeJoining(t *testing.T) {
	ranktest.Run(t, 3, func(ctx context.Context, rank int) {
		if rank != 1 {
			_, err := comm.Join(ctx)
			require.ErrorIs(t, err, comm.ErrPeerLost)
			require.ErrorContains(t, err, "rank 1 exited before all ranks had joined")
		}
	})
}

func TestJoinsDeadlineNamesWhoHadNotCome(t *testing.T) {
	job := ranktest.New(t, 3, func(ctx context.Context, _ int) {
		ctx, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
		defer cancel()
		_, err := comm.Join(ctx)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorContains(t, err, "ranks 0, 2 had not joined")
	})
	job.Launch(1, job.Command(1))
	job.Passes()
}

func TestAnotherProtocolIsRefusedOnEveryRank(t *testing.T) {
	ranktest.Run(t, 3, func(ctx context.Context, rank int) {
		if rank == 2 {
			transport.Protocol = 99
		}
		_, err := comm.Join(ctx)
		require.ErrorIs(t, err, comm.ErrMismatch)
		require.ErrorContains(t, err, "rank 2 has gpucomm protocol 99, ")
	})
}

func TestTooFewDescriptorsIsAClearError(t *testing.T) {
	ranktest.Run(t, 6, func(ctx context.Context, rank int) {
		if rank == 0 {
			open, err := os.ReadDir("/proc/self/fd")
			require.NoError(t, err)
			most := uint64(len(open) + 4)
			require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: most, Max: most + 100}))
			defer func() { _ = unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: most + 100, Max: most + 100}) }()
		}
		_, err := comm.Join(ctx)
		require.ErrorContains(t, err, map[bool]string{true: "raise ulimit -n", false: "rank 0 has died"}[rank == 0])
	})
}

func TestASmallDevShmIsEnoughAndStaysEmpty(t *testing.T) {
	needRoot(t)
	job := ranktest.New(t, 2, func(ctx context.Context, _ int) {
		require.NoError(t, unix.Mount("small", "/dev/shm", "tmpfs", 0, "size=1m"))
		joinAndWork(ctx, t)
		left, err := os.ReadDir("/dev/shm")
		require.NoError(t, err)
		require.Empty(t, left)
	})
	if err := exec.Command("unshare", "--mount", "true").Run(); err != nil {
		t.Skip("needs a mount namespace:", err)
	}
	for rank := range 2 {
		cmd := job.Command(rank)
		cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
		job.Launch(rank, cmd)
	}
	job.Passes()
}

// asStranger makes cmd run as a user that owns nothing, from a copy of the test that it may read.
func asStranger(t *testing.T, cmd *exec.Cmd) *exec.Cmd {
	const stranger = 54321
	dir, err := os.MkdirTemp("", "stranger")
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	require.NoError(t, os.Chmod(dir, 0o755))
	program, err := os.ReadFile(cmd.Path)
	require.NoError(t, err)
	cmd.Path, cmd.Dir, cmd.Args = filepath.Join(dir, "test"), dir, cmd.Args[:3]
	require.NoError(t, os.WriteFile(cmd.Path, program, 0o755))
	cmd.Env = append(cmd.Env, "GOCOVERDIR=")
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: stranger, Gid: stranger}}
	return cmd
}

func TestAnotherUserCannotJoinAJobOrOpenItsMemory(t *testing.T) {
	needRoot(t)
	job := ranktest.New(t, 2, func(ctx context.Context, _ int) {
		if os.Geteuid() == 0 {
			ranktest.Say("heap", fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), heapFile(t)))
			joinAndWork(ctx, t)
			return
		}
		_, err := comm.Join(ctx)
		require.ErrorContains(t, err, "the job belongs to user 0, not to user 54321")
		server, err := net.Dial("unixpacket", os.Getenv(shm.EnvJob))
		require.NoError(t, err)
		_, err = server.Read(make([]byte, 1))
		require.ErrorIs(t, err, io.EOF, "the server hangs up of itself")
		_, err = os.Open(os.Getenv("HEAP"))
		require.ErrorIs(t, err, os.ErrPermission)
	})
	job.Launch(0, job.Command(0))
	output, err := asStranger(t, job.Command(1, "HEAP="+job.Await(0, "heap"))).CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Contains(t, string(output), "ranktest: finished")
	job.Launch(1, job.Command(1))
	job.Passes()
}

func heapFile(t *testing.T) int {
	file, err := heap.File()
	require.NoError(t, err)
	return file
}

func TestRanksNeedNoRightToReadEachOthersMemory(t *testing.T) {
	ranktest.Run(t, transport.CMAMinRanks, func(ctx context.Context, _ int) {
		deny := func(call uint32) []unix.SockFilter {
			return []unix.SockFilter{
				{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: call, Jf: 1},
				{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
			}
		}
		filter := slices.Concat([]unix.SockFilter{{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}},
			deny(unix.SYS_PROCESS_VM_READV), deny(unix.SYS_PROCESS_VM_WRITEV), deny(unix.SYS_PTRACE), deny(unix.SYS_PIDFD_GETFD),
			[]unix.SockFilter{{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW}})
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		require.NoError(t, unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
		_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC,
			uintptr(unsafe.Pointer(&unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]})))
		require.Zero(t, errno)
		_, err := unix.ProcessVMReadv(os.Getpid(), nil, nil, 0)
		require.ErrorIs(t, err, unix.EPERM)
		c := joinRank(ctx, t)
		for _, operation := range []string{"Scatter", "SendRecv", "AllReduce"} {
			_, err := conformance.Case{Operation: operation, Count: 30_000}.Check(ctx, c)
			require.NoError(t, err)
		}
		require.NoError(t, c.Close())
	})
}
