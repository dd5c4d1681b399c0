package launch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// runScript runs a shell script as the job, with its rank in $r.
func runScript(t *testing.T, job Job, script string) (stdout, stderr string, err error) {
	t.Helper()
	if testing.Short() {
		t.Skip("starts processes")
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var out, errs strings.Builder
	if job.Stdout == nil {
		job.Stdout = &out
	}
	job.Command, job.Stderr = []string{"sh", "-c", "r=$GPUCOMM_RANK\n" + script}, &errs
	err = job.Run(ctx)
	require.NoError(t, ctx.Err())
	return out.String(), errs.String(), err
}

func sortedLines(text string) []string {
	return slices.Sorted(slices.Values(strings.Split(strings.TrimSuffix(text, "\n"), "\n")))
}

func requireStatus(t *testing.T, status int, text string, err error) {
	t.Helper()
	failure, ok := errors.AsType[*Failure](err)
	require.True(t, ok, err)
	require.Equal(t, status, failure.Status)
	require.ErrorContains(t, err, text)
}

func TestRanksGetTheirPlaceAndEveryGPU(t *testing.T) {
	t.Setenv("CUDA_VISIBLE_DEVICES", "3,1")
	t.Setenv("GPUCOMM_RANK", "9") // of an outer job
	out, errs, err := runScript(t, Job{Ranks: 2, Env: []string{"X=a b"}}, `echo "$r $GPUCOMM_SIZE $CUDA_VISIBLE_DEVICES $X"; echo e$r >&2`)
	require.NoError(t, err)
	require.Equal(t, []string{"0 2 3,1 a b", "1 2 3,1 a b"}, sortedLines(out))
	require.Equal(t, []string{"e0", "e1"}, sortedLines(errs))
}

func TestOnlyRankZeroReadsTheInput(t *testing.T) {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer r.Close()
	_, err = w.WriteString("one\ntwo\n")
	require.NoError(t, errors.Join(err, w.Close()))
	out, _, err := runScript(t, Job{Ranks: 3, Stdin: r, Prefix: true}, "cat")
	require.NoError(t, err)
	require.Equal(t, "[0] one\n[0] two\n", out)
}

func TestLinesStayWhole(t *testing.T) {
	out, _, err := runScript(t, Job{Ranks: 4, Prefix: true},
		`for i in 1 2 3; do printf a$r; sleep 0.01; head -c 100000 /dev/zero | tr '\0' $r; echo z; done; printf 'no newline'`)
	require.NoError(t, err)
	var want []string
	for rank := range 4 {
		line := fmt.Sprintf("[%d] a%[1]d%sz", rank, strings.Repeat(strconv.Itoa(rank), 100000))
		want = append(want, line, line, line, fmt.Sprintf("[%d] no newline", rank))
	}
	require.True(t, slices.Equal(want, sortedLines(out)), "%.500s", out)
}

func TestOneRanksBytesPassUnchanged(t *testing.T) {
	out, _, err := runScript(t, Job{Ranks: 2}, `[ $r = 1 ] || { head -c 3000000 /dev/zero; printf '\r\n\377'; }`)
	require.NoError(t, err)
	require.True(t, out == strings.Repeat("\x00", 3000000)+"\r\n\xff", "%d bytes", len(out))
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(text []byte) (int, error) { return f(text) }

func TestASlowReaderLosesNothing(t *testing.T) {
	var got int
	slow := writerFunc(func(text []byte) (int, error) {
		time.Sleep(30 * time.Millisecond)
		got += len(text)
		return len(text), nil
	})
	_, _, err := runScript(t, Job{Ranks: 2, Stdout: slow, Grace: time.Millisecond}, "yes | head -c 120000")
	require.NoError(t, err)
	require.Equal(t, 240000, got)
}

func TestLostOutputIsAFailure(t *testing.T) {
	full := writerFunc(func([]byte) (int, error) { return 0, unix.ENOSPC })
	_, _, err := runScript(t, Job{Ranks: 1, Stdout: full}, "yes | head -c 300000")
	require.ErrorIs(t, err, unix.ENOSPC)
}

func TestTheStatusIsTheFirstFailures(t *testing.T) {
	_, errs, err := runScript(t, Job{Ranks: 3, Grace: 100 * time.Millisecond}, `[ $r = 1 ] && kill -KILL $$; trap 'exit 5' TERM; sleep 100 & wait`)
	requireStatus(t, 137, "rank 1 was ended by signal 9 (killed)", err)
	require.Contains(t, errs, "gpucomm: ending ranks 0, 2, still running 100ms after the first failure")
}

func TestARankThatEndsWellEndsNoOther(t *testing.T) {
	out, _, err := runScript(t, Job{Ranks: 2, Grace: time.Millisecond}, `[ $r = 0 ] || { sleep 0.1; echo late; }`)
	require.NoError(t, err)
	require.Equal(t, "late\n", out)
}

func TestWhatARankLeavesBehindMayFinishItsOutput(t *testing.T) {
	out, _, err := runScript(t, Job{Ranks: 1, Grace: time.Hour}, `{ sleep 0.05; echo late; } &`)
	require.NoError(t, err)
	require.Equal(t, "late\n", out)
}

func TestADaemonStaysAndDoesNotHoldUpTheEnd(t *testing.T) {
	out, _, err := runScript(t, Job{Ranks: 1, Grace: 20 * time.Millisecond}, `echo $(setsid -f sh -c 'echo $$; exec sleep 100 >&2')`)
	require.NoError(t, err)
	pid, err := strconv.Atoi(strings.TrimSpace(out))
	require.NoError(t, err)
	require.NoError(t, unix.Kill(pid, unix.SIGKILL))
}

func TestADaemonDoesNotBlockTheEndOfAKilledJob(t *testing.T) {
	out, _, err := runScript(t, Job{Ranks: 2, Grace: 20 * time.Millisecond}, `trap '' TERM
		[ $r = 1 ] && exec sleep 100
		echo $(setsid -f sh -c 'echo $$; exec sleep 100 >&2'); exit 3`)
	requireStatus(t, 3, "rank 0 exited", err)
	pid, err := strconv.Atoi(strings.TrimSpace(out))
	require.NoError(t, err)
	require.NoError(t, unix.Kill(pid, unix.SIGKILL))
}

func TestCancellingEndsTheJob(t *testing.T) {
	if testing.Short() {
		t.Skip("starts processes")
	}
	ctx, cancel := context.WithCancelCause(t.Context())
	started := writerFunc(func(text []byte) (int, error) {
		cancel(io.ErrNoProgress)
		return len(text), nil
	})
	err := Job{Ranks: 2, Command: []string{"sh", "-c", "trap '' TERM; echo; sleep 100"}, Stdout: started}.Run(ctx)
	require.ErrorIs(t, err, io.ErrNoProgress)
}

func TestBadJobs(t *testing.T) {
	require.ErrorContains(t, Job{Ranks: 1}.Run(t.Context()), "no program")
	require.ErrorContains(t, Job{Command: []string{"true"}}.Run(t.Context()), "ranks, not 0")
}

func TestRanksGetTheirShareOfTheCores(t *testing.T) {
	var all unix.CPUSet
	require.NoError(t, unix.SchedGetaffinity(0, &all))
	count := func(job Job) (total int) {
		out, _, err := runScript(t, job, "env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc")
		require.NoError(t, err)
		for _, line := range sortedLines(out) {
			n, _ := strconv.Atoi(line)
			total += n
		}
		return total
	}
	ranks := min(all.Count(), 2)
	require.Equal(t, all.Count(), count(Job{Ranks: ranks}))
	require.Equal(t, ranks*all.Count(), count(Job{Ranks: ranks, Unbound: true}))
}

func TestSharesKeepCoresAndSocketsTogether(t *testing.T) {
	// Two sockets that take turns in the numbering, with a second hardware thread at 4 more.
	sysfs, allowed := fstest.MapFS{}, unix.CPUSet{}
	for id := range 8 {
		allowed.Set(id)
		sysfs[fmt.Sprintf("cpu%d/topology/physical_package_id", id)] = &fstest.MapFile{Data: fmt.Appendln(nil, id%2)}
		sysfs[fmt.Sprintf("cpu%d/topology/thread_siblings_list", id)] = &fstest.MapFile{Data: fmt.Appendf(nil, "%d,%d\n", id%4, id%4+4)}
	}
	found := cores(sysfs, &allowed)
	require.Equal(t, [][]int{{0, 4}, {2, 6}, {1, 5}, {3, 7}}, found)
	require.Equal(t, []unix.CPUSet{{0b01010101}, {0b10101010}}, divide(found, 2))
	require.Equal(t, []unix.CPUSet{{0b00010001}, {0b01000100}, {0b00100010}, {0b10001000}}, divide(found, 4))
	require.Nil(t, divide(found, 9))
	require.Equal(t, [][]int{{1}, {6}}, cores(fstest.MapFS{}, &unix.CPUSet{0b1000010}))
}

func TestSharesUseEveryThreadOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var grouped [][]int
		threads := 0
		for _, n := range rapid.SliceOfN(rapid.IntRange(1, 4), 1, 40).Draw(t, "threads of each core") {
			grouped, threads = append(grouped, []int{threads, threads + 1, threads + 2, threads + 3}[:n]), threads+n
		}
		ranks := rapid.IntRange(1, threads).Draw(t, "ranks")
		shares, owners := divide(grouped, ranks), make([]int, threads)
		require.Len(t, shares, ranks)
		for _, share := range shares {
			require.Positive(t, share.Count())
			for id := range owners {
				if share.IsSet(id) {
					owners[id]++
				}
			}
		}
		require.Equal(t, slices.Repeat([]int{1}, threads), owners)
	})
}
