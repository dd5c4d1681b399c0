package ranktest

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gpucomm/gpucomm/internal/transport/mpi"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
)

// Job is the parent's hold on the ranks. A wait that outlasts [Limit] fails the test.
type Job struct {
	Server *shm.BootstrapServer

	t      testing.TB
	ctx    context.Context
	cancel context.CancelFunc
	ranks  []*process
}

type process struct {
	cmd   *exec.Cmd
	input io.Writer
	ended chan struct{}

	mu     sync.Mutex
	output strings.Builder
	grown  chan struct{}
}

func (p *process) Write(text []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	select {
	case p.grown <- struct{}{}:
	default:
	}
	return p.output.Write(text)
}

// Command returns the command of a rank, for [Job.Launch].
func (j *Job) Command(rank int, env ...string) *exec.Cmd {
	args := Args(j.t)
	cmd := exec.CommandContext(j.ctx, args[0], args[1:]...)
	cmd.Env, cmd.WaitDelay = slices.Concat(mpi.GetClaimedEnviron(), Env(), j.Server.Env(rank), env), time.Second
	return cmd
}

// Launch starts cmd as a rank.
func (j *Job) Launch(rank int, cmd *exec.Cmd) {
	j.t.Helper()
	p := &process{cmd: cmd, ended: make(chan struct{}), grown: make(chan struct{}, 1)}
	cmd.Stdout, cmd.Stderr = p, p
	var err error
	if p.input, err = cmd.StdinPipe(); err == nil {
		err = cmd.Start()
	}
	if err != nil {
		j.t.Fatal(err)
	}
	j.ranks[rank] = p
	go func() {
		_ = cmd.Wait() // its ProcessState says how
		j.Server.Exited(rank)
		close(p.ended)
	}()
}

// Process returns a rank's process, for signals.
func (j *Job) Process(rank int) *os.Process { return j.ranks[rank].cmd.Process }

// Output returns all that a rank has printed.
func (j *Job) Output(rank int) string {
	p := j.ranks[rank]
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.String()
}

// Tell ends a rank's next [Hear].
func (j *Job) Tell(rank int) { _, _ = fmt.Fprintln(j.ranks[rank].input) }

// Await waits until a rank has printed a line that starts with prefix, and returns the rest of it.
func (j *Job) Await(rank int, prefix string) string {
	j.t.Helper()
	for p, ended := j.ranks[rank], false; ; {
		for line := range strings.Lines(j.Output(rank)) {
			if rest, ok := strings.CutPrefix(line, prefix); ok && strings.HasSuffix(rest, "\n") {
				return strings.TrimSpace(rest)
			}
		}
		if ended {
			j.t.Fatalf("rank %d ended without saying %q\n%v", rank, prefix, j)
		}
		select {
		case <-p.grown:
		case <-p.ended:
			ended = true
		}
	}
}

// Wait returns how a rank's process ended.
func (j *Job) Wait(rank int) *os.ProcessState {
	j.t.Helper()
	if <-j.ranks[rank].ended; j.ctx.Err() != nil {
		j.t.Fatalf("the job hung\n%v", j)
	}
	return j.ranks[rank].cmd.ProcessState
}

// Passes waits for the ranks, and fails the test unless all but the excepted ones pass.
func (j *Job) Passes(except ...int) {
	j.t.Helper()
	var failed []int
	for rank, p := range j.ranks {
		if p != nil && !slices.Contains(except, rank) && (!j.Wait(rank).Success() || !strings.Contains(j.Output(rank), finished)) {
			failed = append(failed, rank)
		}
	}
	if failed != nil {
		j.t.Fatalf("ranks %v failed\n%v", failed, j)
	}
}

// String is the state of the ranks, and their output.
func (j *Job) String() string {
	text := j.Server.Report()
	for rank, p := range j.ranks {
		if p != nil {
			text += fmt.Sprintf("--- rank %d\n%s", rank, j.Output(rank))
		}
	}
	return text
}

// Close kills the ranks that are left. The end of the test does so too.
func (j *Job) Close() {
	j.cancel()
	for _, p := range j.ranks {
		if p != nil {
			<-p.ended
		}
	}
	if err := j.Server.Close(); err != nil {
		j.t.Error(err)
	}
}
