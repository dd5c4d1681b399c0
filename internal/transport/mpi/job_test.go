//go:build !nompi

package mpi

import (
	"context"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/internal/transport/link"
)

// A test of real processes runs twice over: as the parent, which launches this binary, and as each rank.
const roleVariable = "GPUCOMM_TEST_MPI_ROLE"

// role is "" in the parent.
func role() string { return os.Getenv(roleVariable) }

func deadline(t testing.TB) context.Context {
	limit := 25 * time.Second
	if testenv.IsLong() {
		limit = 3 * time.Minute
	}
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	t.Cleanup(cancel)
	return ctx
}

// sameTest gives the arguments that run t's top-level test.
func sameTest(t testing.TB) []string {
	top, _, _ := strings.Cut(t.Name(), "/")
	args := []string{"-test.run=^" + top + "$", "-test.failfast"}
	if testenv.IsLong() {
		args = append(args, "-long")
	}
	return args
}

func launch(t *testing.T, m mpitest.MPI, n int) *exec.Cmd {
	return m.Command(t, deadline(t), n, os.Args[0], sameTest(t)...)
}

func runAlone(t *testing.T, m mpitest.MPI) *exec.Cmd {
	if testing.Short() {
		t.Skip("starts a process")
	}
	cmd := exec.CommandContext(deadline(t), os.Args[0], sameTest(t)...)
	cmd.Env = append(append(os.Environ(), m.Env(t)...), "LD_LIBRARY_PATH=", libraryVariable+"="+m.Library)
	return cmd
}

// requirePass also requires that MPI printed nothing, as it does about messages left at MPI_Finalize.
func requirePass(t *testing.T, cmd *exec.Cmd, ranks int, role string, env ...string) {
	t.Helper()
	cmd.Env = append(append(cmd.Env, roleVariable+"="+role, "GORACE=atexit_sleep_ms=0"), env...)
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Equal(t, ranks, strings.Count(string(output), "PASS\n"), "%s", output)
	for line := range strings.Lines(string(output)) {
		require.Regexp(t, `^PASS\n|^coverage:|Warning: setpgid`, line, "%s", output)
	}
}

func testConfig() Config { return Config{Library: os.Getenv(libraryVariable)} }

// rank is a test's view of its world. It queues the frames that arrive.
type rank struct {
	*World
	ctx   context.Context
	inbox [][][]byte
}

func join(t testing.TB, config Config) *rank {
	ctx := deadline(t)
	w, err := Open(ctx, config)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, w.Close(!t.Failed())) })
	return &rank{World: w, ctx: ctx, inbox: make([][][]byte, w.Size())}
}

func (r *rank) Deliver(peer int, frame []byte) bool {
	r.inbox[peer] = append(r.inbox[peer], append([]byte{}, frame...))
	return true
}

func (r *rank) pollUntil(t testing.TB, receiver link.Receiver, done func() bool) {
	for !done() {
		moved, err := r.Poll(receiver)
		if err != nil || r.ctx.Err() != nil {
			t.Fatal(err, r.ctx.Err())
		}
		if !moved {
			_, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
			runtime.Gosched()
		}
	}
}

func (r *rank) send(t testing.TB, peer int, frame []byte) {
	var hasSpace []byte
	r.pollUntil(t, r, func() bool { hasSpace = r.Reserve(peer, len(frame)); return hasSpace != nil })
	copy(hasSpace, frame)
	require.NoError(t, r.Commit(peer))
}

func (r *rank) receive(t testing.TB, peer int) []byte {
	r.pollUntil(t, r, func() bool { return len(r.inbox[peer]) > 0 })
	frame := r.inbox[peer][0]
	r.inbox[peer] = r.inbox[peer][1:]
	return frame
}

func (r *rank) barrier(t testing.TB) {
	_, err := r.AllGather(r.ctx, []byte{0})
	require.NoError(t, err)
}

// finish is called as r.finish(t)(r.StartSend(...)).
func (r *rank) finish(t testing.TB) func(link.Transfer, error) {
	return func(transfer link.Transfer, err error) {
		t.Helper()
		require.NoError(t, err)
		require.NoError(t, pollUntil(r.ctx, func() (bool, error) { return r.Test(transfer) }))
	}
}

func (r *rank) next() int     { return (r.Rank() + 1) % r.Size() }
func (r *rank) previous() int { return (r.Rank() + r.Size() - 1) % r.Size() }

func offHeap[T any](t testing.TB, n int) []T {
	var element T
	memory, err := mapBytes(n*int(unsafe.Sizeof(element)) + 1)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unmapBytes(memory)) })
	return unsafe.Slice((*T)(unsafe.Pointer(&memory[0])), n)
}

func pointer[T any](s []T) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(s)) }
