// Package launch starts the ranks of a job on this machine, and sees them to their end.
package launch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/internal/transport/mpi"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
)

// DefaultGrace is long enough for the other ranks to report a failure.
const DefaultGrace = 3 * time.Second

// Job is a program to run as several ranks.
type Job struct {
	Ranks int
	// Command is the program and its arguments. It may be a wrapper, such as go run or a script.
	Command []string
	// Env is added to this process's environment.
	Env []string
	// Stdin goes to rank 0. The other ranks read nothing.
	Stdin *os.File
	// Stdout and Stderr get the ranks' output in whole lines. Nil discards it.
	Stdout, Stderr io.Writer
	// Prefix starts each line with its rank.
	Prefix bool
	// Inherit gives the ranks Stdout and Stderr themselves if they are files, so that they can draw on a
	// terminal. Keeping lines whole is then up to them.
	Inherit bool
	// Unbound lets every rank run on all cores, not only on its share.
	Unbound bool
	// Timeout, if positive, ends the job after a table of what each rank is doing.
	Timeout time.Duration
	// Grace is how long ranks may go on after a failure or an interrupt. Zero means [DefaultGrace].
	Grace time.Duration
	// Signals, from [Notify], are acted on for the whole job.
	Signals <-chan os.Signal
}

// Failure is why a job failed.
type Failure struct {
	// Status is what a shell would report: a rank's exit status, 128 plus a signal, or one of the constants.
	Status int
	Cause  error
}

// The statuses of failures that are not a rank's, as timeout(1) and shells have them.
const (
	StatusTimedOut    = 124
	StatusCannotStart = 126
	StatusNotFound    = 127
)

func (f *Failure) Error() string { return f.Cause.Error() }
func (f *Failure) Unwrap() error { return f.Cause }

// Run starts the ranks and returns when all have ended and their output has been passed on. The first
// failure is returned as a [*Failure]. However the job or this process ends, the ranks do not outlive it.
func (j Job) Run(ctx context.Context) error {
	if len(j.Command) == 0 {
		return errors.New("there is no program to run")
	}
	j.Grace = cmp.Or(j.Grace, DefaultGrace)
	server, err := shm.NewBootstrapServer(j.Ranks)
	if err != nil {
		return err
	}
	defer server.Close()
	s := &supervisor{Job: j, server: server, output: newOutput(j.Stdout, j.Stderr), exits: make(chan *process, j.Ranks)}
	disconnectStdin, err := s.connectStdin()
	if err != nil {
		return fmt.Errorf("connecting rank 0 to the terminal: %w", err)
	}
	defer disconnectStdin()
	if s.notices, err = s.output.open(s.output.stderr, ""); err != nil {
		return err
	}
	if err := s.startAll(); err != nil {
		s.fail(startFailure(err))
		s.kill()
	}
	s.supervise(ctx)
	s.finish(ctx)
	if s.failure != nil && (errors.Is(s.failure, unix.EMFILE) || server.HasHitDescriptorLimit()) {
		return fmt.Errorf("%w; %s", s.failure, describeDescriptorLimit(j.Ranks))
	}
	return s.failure
}

// The launcher holds, for each rank, two output pipes, both ends of the tether and a pidfd. During Join
// the server adds a socket, the rank's heap and its liveness lock.
const (
	descriptorsPerRank = 8
	baseDescriptors    = 32
)

func describeDescriptorLimit(rankCount int) string {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // it fails only for an invalid resource
	// The Go runtime has raised the soft limit to the hard one.
	return fmt.Sprintf("the launcher ran out of file descriptors: ulimit -n is %d, but %d ranks need %d (%d per rank plus %d), so raise ulimit -n",
		limit.Max, rankCount, descriptorsPerRank*rankCount+baseDescriptors, descriptorsPerRank, baseDescriptors)
}

func startFailure(err error) *Failure {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return &Failure{StatusNotFound, err}
	}
	return &Failure{StatusCannotStart, err}
}

// startAll binds its own thread to each rank's cores in turn. A child inherits that, so its runtime
// sees its share from the first instruction.
func (s *supervisor) startAll() error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var all unix.CPUSet
	if err := unix.SchedGetaffinity(0, &all); err != nil {
		return fmt.Errorf("reading the cores: %w", err)
	}
	defer unix.SchedSetaffinity(0, &all) //nolint:errcheck // the thread had them a moment ago
	var shares []unix.CPUSet
	if !s.Unbound {
		shares = divide(cores(os.DirFS("/sys/devices/system/cpu"), &all), s.Ranks)
	}
	for rank := range s.Ranks {
		if shares != nil {
			if err := unix.SchedSetaffinity(0, &shares[rank]); err != nil {
				return fmt.Errorf("binding rank %d to its cores: %w", rank, err)
			}
		}
		if err := s.start(rank); err != nil {
			return fmt.Errorf("starting rank %d: %w", rank, err)
		}
	}
	return nil
}

func (s *supervisor) start(rank int) error {
	cmd := exec.Command(s.Command[0], s.Command[1:]...)
	cmd.Env = slices.Concat(mpi.GetClaimedEnviron(), s.Env, s.server.Env(rank))
	if rank == 0 && s.Stdin != nil {
		cmd.Stdin = s.Stdin
	}
	var prefix string
	if s.Prefix {
		prefix = fmt.Sprintf("[%*d] ", len(fmt.Sprint(s.Ranks-1)), rank)
	}
	for into, to := range map[*io.Writer]*sink{&cmd.Stdout: s.output.stdout, &cmd.Stderr: s.output.stderr} {
		if file, ok := to.Writer.(*os.File); ok && s.Inherit {
			*into = file
			continue
		}
		pipe, err := s.output.open(to, prefix)
		if err != nil {
			return err
		}
		defer pipe.Close()
		*into = pipe
	}
	p, err := startProcess(rank, cmd)
	if err != nil {
		return err
	}
	s.processes = append(s.processes, p)
	go func() {
		p.wait()
		s.exits <- p
	}()
	return nil
}
