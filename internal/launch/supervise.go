package launch

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
)

// DuplicateSignalWindow is how long after the first SIGINT another counts as its duplicate: timeout(1)
// signals its child and then its process group.
const DuplicateSignalWindow = time.Second

// pollInterval is the period of checks for which the kernel has no notification.
const pollInterval = 20 * time.Millisecond

// Notify diverts signals from this process to a [Job]. SIGINT, SIGTERM and SIGHUP are passed on and end
// it after the grace period, which only a second SIGINT shortens. SIGQUIT prints what each rank is doing.
// SIGTSTP stops it until SIGCONT. SIGUSR1 and SIGUSR2 are only passed on.
func Notify() (signals <-chan os.Signal, stop func()) {
	c := make(chan os.Signal, 8)
	for _, sig := range []os.Signal{unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT, unix.SIGTSTP, unix.SIGCONT, unix.SIGUSR1, unix.SIGUSR2} {
		if sig != unix.SIGHUP || !signal.Ignored(sig) { // as under nohup
			signal.Notify(c, sig)
		}
	}
	return c, func() { signal.Stop(c) }
}

func signalStatus(sig syscall.Signal) int { return 128 + int(sig) }

func signalName(sig syscall.Signal) string { return fmt.Sprintf("signal %d (%v)", sig, sig) }

// supervisor is a running job. Only the goroutine in Run touches it.
type supervisor struct {
	Job
	server    *shm.BootstrapServer
	output    *output
	notices   *os.File // a pipe to Stderr, so that a slow reader does not hold up supervision
	processes []*process
	exits     chan *process

	failure error
	// secondHand is true while that is the failure of a rank that only followed another's.
	secondHand bool
	// When the ranks are asked to end, and when they are killed; nil until that is due.
	askAt, killAt <-chan time.Time
	killed        bool
	// interrupted is true after a terminating signal, and firstSIGINT is zero until a SIGINT.
	interrupted bool
	firstSIGINT time.Time
	// terminal is the controlling terminal if rank 0 reads it directly. terminalChecks ticks once the
	// job may have been moved to the background.
	terminal       *os.File
	terminalChecks <-chan time.Time
}

func (s *supervisor) fail(f *Failure) {
	if s.failure == nil {
		s.failure = f
	}
}

func (s *supervisor) running() (ranks []int) {
	for _, p := range s.processes {
		if !p.exited {
			ranks = append(ranks, p.rank)
		}
	}
	return ranks
}

func (s *supervisor) supervise(ctx context.Context) {
	var timeout <-chan time.Time
	if s.Timeout > 0 {
		timeout = time.After(s.Timeout)
	}
	for cancelled := ctx.Done(); len(s.running()) > 0; {
		select {
		case p := <-s.exits:
			s.exited(p)
		case <-s.askAt:
			ranks := s.running()
			fmt.Fprintf(s.notices, "gpucomm: ending %s, still running %v after the first failure\n", transport.NameRanks(ranks, len(ranks)), s.Grace)
			s.ask(unix.SIGTERM)
		case <-s.killAt:
			s.kill()
		case <-timeout:
			s.report(fmt.Sprint("the ranks after ", s.Timeout))
			s.fail(&Failure{StatusTimedOut, fmt.Errorf("the job timed out after %v", s.Timeout)})
			s.ask(unix.SIGTERM)
		case <-cancelled:
			cancelled = nil
			s.fail(&Failure{1, context.Cause(ctx)})
			s.kill()
		case sig := <-s.Signals:
			s.handle(sig.(syscall.Signal))
		case <-s.terminalChecks:
			s.stopOnBackgroundRead()
		}
	}
}

func (s *supervisor) exited(p *process) {
	p.exited = true
	s.server.Exited(p.rank)
	if p.failure == nil || s.killAt != nil {
		return
	}
	if s.failure == nil {
		s.askAt = time.After(s.Grace)
	}
	if letDown := s.server.HasSecondaryFailure(p.rank); s.failure == nil || s.secondHand && !letDown {
		s.failure, s.secondHand = p.failure, letDown
	}
}

// handle acts on a signal, and reports whether it cancels the grace period.
func (s *supervisor) handle(sig syscall.Signal) (forced bool) {
	switch sig {
	case unix.SIGQUIT:
		s.report("the ranks now")
	case unix.SIGTSTP:
		s.stopJob()
	case unix.SIGCONT:
		if s.terminal != nil {
			s.terminalChecks = time.Tick(terminalCheckInterval)
		}
		s.signal(sig)
	case unix.SIGUSR1, unix.SIGUSR2:
		s.signal(sig)
	default:
		s.fail(&Failure{signalStatus(sig), fmt.Errorf("the job was ended by %s", signalName(sig))})
		s.interrupted = true
		s.ask(sig)
		if sig == unix.SIGINT && s.firstSIGINT.IsZero() {
			s.firstSIGINT = time.Now()
		} else if sig == unix.SIGINT && time.Since(s.firstSIGINT) >= DuplicateSignalWindow {
			s.kill()
			return true
		}
	}
	return false
}

// stopJob stops the ranks and this process until SIGCONT.
func (s *supervisor) stopJob() {
	s.signal(unix.SIGSTOP)
	_ = unix.Kill(os.Getpid(), unix.SIGSTOP) // a process may always signal itself
}

func (s *supervisor) report(title string) {
	fmt.Fprintf(s.notices, "gpucomm: %s:\n%s", title, s.server.Report())
}

func (s *supervisor) signal(sig syscall.Signal) {
	groups := map[int]bool{}
	for _, p := range s.processes {
		if !p.exited { // or else its number may be another's by now
			p.signal(sig)
			groups[p.cmd.Process.Pid] = true
		}
	}
	for pid, group := range listSessionProcesses() {
		if !groups[group] && s.hasJobVariable(pid) {
			_ = unix.Kill(pid, sig) // it may just have ended
		}
	}
}

// hasJobVariable finds descendants outside the ranks' process groups, such as those of timeout(1).
func (s *supervisor) hasJobVariable(pid int) bool {
	return hasVariable(pid, shm.EnvJob+"="+s.server.Address())
}

// ask has the ranks end by themselves, so that they may save their work.
func (s *supervisor) ask(sig syscall.Signal) {
	if s.killAt == nil {
		s.askAt, s.killAt = nil, time.After(s.Grace)
		s.signal(sig)
		s.signal(unix.SIGCONT)
	}
}

func (s *supervisor) kill() {
	s.killed = true
	s.signal(unix.SIGKILL)
	for _, p := range s.processes {
		p.tether.cut()
	}
}
