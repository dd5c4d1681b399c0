package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/launch"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/reduceops"
)

// session is a command that is running, with both of its outputs in one pipe.
type session struct {
	*exec.Cmd
	t     *testing.T
	lines *bufio.Reader
}

func begin(t *testing.T, cmd *exec.Cmd) *session {
	t.Helper()
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	cmd.Stderr = cmd.Stdout
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	return &session{cmd, t, bufio.NewReader(out)}
}

func (s *session) line() string {
	s.t.Helper()
	line, err := s.lines.ReadString('\n')
	require.NoError(s.t, err)
	return strings.TrimSpace(line)
}

func (s *session) pids(n int) (pids []int) {
	s.t.Helper()
	for range n {
		pid, err := strconv.Atoi(s.line())
		require.NoError(s.t, err)
		pids = append(pids, pid)
	}
	return pids
}

func (s *session) signal(sig syscall.Signal) { require.NoError(s.t, s.Process.Signal(sig)) }

// end returns the rest of the output, and the exit status.
func (s *session) end() (string, int) {
	rest, err := io.ReadAll(s.lines)
	require.NoError(s.t, err)
	_ = s.Wait()
	return string(rest), s.ProcessState.ExitCode()
}

// awaitState waits until every process is in one of the states of proc(5), where X is also for gone.
func awaitState(t *testing.T, states string, pids ...int) {
	t.Helper()
	for _, pid := range pids {
		require.Eventually(t, func() bool {
			state := "X"
			if stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid)); err == nil {
				state = strings.Fields(string(stat[strings.LastIndex(string(stat), ")"):]))[1]
			}
			return strings.Contains(states, state)
		}, 30*time.Second, 2*time.Millisecond, "process %d is not in a state of %s", pid, states)
	}
}

const (
	gone = "XZ"
	// sleeper prints the ID of a process that then sleeps.
	sleeper = `sh -c 'echo $$; exec sleep 200'`
)

// runRanks returns the arguments that run the rest of this test as ranks.
func runRanks(t *testing.T, flags string) []string {
	return append(append(strings.Fields("run "+flags+" env"), ranktest.Env()...), ranktest.Args(t)...)
}

func joined(ctx context.Context, t *testing.T) *comm.Comm {
	c, err := comm.Join(ctx)
	require.NoError(t, err)
	return c
}

func TestRunStartsOneJob(t *testing.T) {
	ranktest.Child(t, func(ctx context.Context) {
		c := joined(ctx, t)
		sum, err := comm.Combine(ctx, c, c.Rank()+1, reduceops.Sum)
		require.NoError(t, err)
		ranktest.Say("rank", c.Rank(), "of", c.Size(), "has", sum, "under", c.Info().Launcher)
		require.NoError(t, c.Close())
	})
	r := gpucomm(t, nil, runRanks(t, "-n 3 --prefix")...).succeeds(t)
	for rank := range 3 {
		require.Contains(t, r.stdout, fmt.Sprintf("[%d] rank %[1]d of 3 has 6 under gpucomm run\n", rank))
	}
	require.Empty(t, r.stderr)
}

func TestRunPrintsNothingWhenAllIsWell(t *testing.T) {
	require.Equal(t, outcome{}, gpucomm(t, nil, "run", "-n", "4", "true"))
}

func TestRunLeavesTheProgramsArgumentsAlone(t *testing.T) {
	r := gpucomm(t, nil, "run", "-n1", "printf", "%s|", "-n", "--help", "a b", "$HOME;*", "").succeeds(t)
	require.Equal(t, "-n|--help|a b|$HOME;*||", r.stdout)
}

func TestAnOpenLineIsEndedBeforeAnotherInTheSameFile(t *testing.T) {
	out, status := begin(t, command(t, nil, "run", "-n", "1", "sh", "-c", "printf out; printf err >&2")).end()
	require.Zero(t, status)
	require.ElementsMatch(t, []string{"out", "err"}, strings.Split(out, "\n"))
}

func TestRunThroughGoRun(t *testing.T) {
	testenv.Long(t)
	r := gpucomm(t, nil, "run", "-n", "2", "go", "run", "./testdata/barrier").succeeds(t)
	require.Equal(t, outcome{}, r)
}

func TestRunReportsAProgramThatCannotStart(t *testing.T) {
	text := filepath.Join(t.TempDir(), "notes.txt")
	require.NoError(t, os.WriteFile(text, nil, 0o600))
	for program, status := range map[string]int{"no-such-program": 127, "./no/such": 127, text: 126, t.TempDir(): 126} {
		r := gpucomm(t, nil, "run", "-n", "2", program)
		require.Equal(t, status, r.status, r.stderr)
		require.Contains(t, r.stderr, program)
		require.Equal(t, 1, strings.Count(r.stderr, "\n"), r.stderr)
	}
}

func TestTheOthersReportAFailureWhoseStatusIsKept(t *testing.T) {
	ranktest.Child(t, func(ctx context.Context) {
		c := joined(ctx, t)
		require.NoError(t, c.Do(ctx, comm.Barrier()))
		if c.Rank() == 1 {
			os.Exit(7)
		}
		ranktest.Say(c.Do(ctx, comm.Barrier()))
		os.Exit(1)
	})
	r := gpucomm(t, nil, runRanks(t, "-n 3 --grace 1m")...)
	require.Equal(t, 7, r.status)
	require.Equal(t, "gpucomm run: rank 1 exited with status 7\n", r.stderr)
	require.Equal(t, 2, strings.Count(r.stdout, comm.ErrPeerLost.Error()), r.stdout)
}

func TestSignalsLeaveNothingRunning(t *testing.T) {
	for name, test := range map[string]struct {
		script string
		signal syscall.Signal
		status int
	}{
		"Ctrl-C":                  {sleeper + "; :", unix.SIGINT, 130},
		"SIGTERM":                 {sleeper + "; :", unix.SIGTERM, 143},
		"ranks that ignore it":    {"trap '' INT TERM; " + sleeper + "; :", unix.SIGINT, 130},
		"a group of its own":      {"timeout 200 " + sleeper + "; :", unix.SIGINT, 130},
		"the launcher is killed":  {"trap '' INT TERM HUP IO; " + sleeper + "; :", unix.SIGKILL, -1},
		"the wrapper has no wait": {sleeper + " & sleep 200", unix.SIGINT, 130},
	} {
		t.Run(name, func(t *testing.T) {
			s := begin(t, command(t, nil, "run", "-n", "2", "--grace", "50ms", "sh", "-c", test.script))
			pids := s.pids(2)
			if test.signal == unix.SIGKILL { // A rank can print before the launcher has tied it, but the table comes after.
				s.signal(unix.SIGQUIT)
				s.line()
			}
			s.signal(test.signal)
			_, status := s.end()
			require.Equal(t, test.status, status)
			awaitState(t, gone, pids...)
		})
	}
}

func TestASecondInterruptDoesNotWait(t *testing.T) {
	s := begin(t, command(t, nil, "run", "-n", "1", "--grace", "1h", "sh", "-c", "trap 'echo saving' INT; echo $$; while :; do sleep 0.05; done"))
	pids := s.pids(1)
	s.signal(unix.SIGINT)
	require.Equal(t, "saving", s.line())
	s.signal(unix.SIGQUIT) // the report shows that the launcher has finished handling the SIGINT
	require.Equal(t, "gpucomm: the ranks now:", s.line())
	time.Sleep(launch.DuplicateSignalWindow)
	s.signal(unix.SIGINT)
	rest, status := s.end()
	require.Equal(t, 130, status)
	require.Contains(t, rest, "the job was ended by signal 2 (interrupt)")
	awaitState(t, gone, pids...)
}

func TestCtrlZStopsTheRanksToo(t *testing.T) {
	s := begin(t, command(t, nil, "run", "-n", "2", "sh", "-c", sleeper+"; :"))
	pids := s.pids(2)
	s.signal(unix.SIGTSTP)
	awaitState(t, "T", append(pids, s.Process.Pid)...)
	s.signal(unix.SIGCONT)
	awaitState(t, "RS", pids...)
}

func TestAClosedOutputEndsTheJob(t *testing.T) {
	cmd := command(t, nil, "run", "-n", "2", "sh", "-c", "echo $$; while :; do sleep 0.01; echo $$; done")
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	var pid int
	_, err = fmt.Fscan(out, &pid)
	require.NoError(t, err)
	require.NoError(t, out.Close())
	require.ErrorContains(t, cmd.Wait(), "broken pipe")
	awaitState(t, gone, pid)
}

// stall has rank 0 wait in a Barrier for rank 1, which is idle until its process gets SIGUSR1.
func stall(t *testing.T) {
	ranktest.Child(t, func(ctx context.Context) {
		resume := make(chan os.Signal, 1)
		signal.Notify(resume, unix.SIGUSR1)
		c := joined(ctx, t)
		if c.Rank() == 1 {
			ranktest.Say("idle")
			<-resume
		}
		require.NoError(t, c.Do(ctx, comm.Barrier()))
		require.NoError(t, c.Close())
	})
}

const stalledRow = `0 +waiting for rank 1 +Barrier`

func TestSIGQUITPrintsTheRanksAndTheJobGoesOn(t *testing.T) {
	stall(t)
	s := begin(t, command(t, nil, runRanks(t, "-n 2")...))
	require.Equal(t, "idle", s.line())
	for row := ""; !strings.Contains(row, "waiting for rank 1"); time.Sleep(10 * time.Millisecond) {
		s.signal(unix.SIGQUIT)
		require.Equal(t, "gpucomm: the ranks now:", s.line())
		require.Regexp(t, `^rank +state`, s.line())
		if row = s.line(); strings.Contains(row, "waiting for rank 1") {
			require.Regexp(t, stalledRow, row)
		}
		require.Regexp(t, `^1 `, s.line())
	}
	s.signal(unix.SIGUSR1)
	rest, status := s.end()
	require.Zero(t, status, rest)
}

func TestTimeoutPrintsTheRanksAndEndsTheJob(t *testing.T) {
	stall(t)
	// A loaded machine may not have got the ranks that far in the shorter times.
	var r outcome
	for limit := 300; limit < 30000 && !strings.Contains(r.stderr, "waiting for rank 1"); limit *= 3 {
		r = gpucomm(t, nil, runRanks(t, fmt.Sprintf("-n 2 --timeout %dms", limit))...)
		require.Equal(t, 124, r.status)
	}
	require.Regexp(t, `^gpucomm: the ranks after \S+:\nrank .*\n`+stalledRow+`.*\n1 .*\ngpucomm run: the job timed out after \S+\n$`, r.stderr)
}

func TestTheFirstToFailNeedNotBeTheFirstToExit(t *testing.T) {
	for name, fail := range map[string]func(*comm.Comm){
		"Abort": func(c *comm.Comm) { c.Abort(io.ErrUnexpectedEOF) },
		"Close": func(c *comm.Comm) { _ = c.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			ranktest.Child(t, func(ctx context.Context) {
				c := joined(ctx, t)
				other, err := comm.Combine(ctx, c, os.Getpid()*(1-c.Rank()), reduceops.Max)
				if c.Rank() == 0 {
					require.Error(t, errors.Join(err, c.Do(ctx, comm.Barrier())))
					os.Exit(1)
				}
				fail(c)
				awaitState(t, "X", other)
				os.Exit(7)
			})
			r := gpucomm(t, nil, runRanks(t, "-n 2 --grace 1m")...)
			require.Equal(t, outcome{stderr: "gpucomm run: rank 1 exited with status 7\n", status: 7}, r)
		})
	}
}
