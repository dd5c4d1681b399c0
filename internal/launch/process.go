package launch

import (
	"errors"
	"fmt"
	"iter"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// process is a rank's program and, through its process group, whatever that starts.
type process struct {
	rank    int
	cmd     *exec.Cmd
	tether  tether
	failure *Failure // set before it is sent as an exit
	exited  bool
}

func startProcess(rank int, cmd *exec.Cmd) (*process, error) {
	// Outside the terminal's foreground group, only a process that has left the terminal may read it.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Noctty: isControllingTerminal(cmd.Stdin)}
	p := &process{rank: rank, cmd: cmd}
	if err := unix.Pipe2(p.tether[:], unix.O_CLOEXEC); err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		p.tether.cut()
		return nil, explainExecError(cmd.Path, err)
	}
	if err := p.tether.tie(cmd.Process.Pid); err != nil {
		p.signal(unix.SIGKILL)
		p.wait()
		p.tether.cut()
		return nil, err
	}
	return p, nil
}

func (p *process) signal(sig syscall.Signal) {
	_ = unix.Kill(-p.cmd.Process.Pid, sig) // it may just have ended
}

func (p *process) wait() {
	err := p.cmd.Wait()
	if exit, ok := errors.AsType[*exec.ExitError](err); !ok {
		if err != nil {
			p.failure = &Failure{1, fmt.Errorf("waiting for rank %d: %w", p.rank, err)}
		}
	} else if status := exit.Sys().(syscall.WaitStatus); status.Signaled() {
		p.failure = &Failure{signalStatus(status.Signal()), fmt.Errorf("rank %d was ended by %s", p.rank, signalName(status.Signal()))}
	} else {
		p.failure = &Failure{status.ExitStatus(), fmt.Errorf("rank %d exited with status %d", p.rank, status.ExitStatus())}
	}
}

// listSessionProcesses yields the PID and process group of each process in this session. A daemon, which
// has left the session, is meant to outlive the job.
func listSessionProcesses() iter.Seq2[int, int] {
	return func(yield func(pid, group int) bool) {
		session, _ := unix.Getsid(0)
		entries, _ := os.ReadDir("/proc") // without it, the groups are all that can be reached
		for _, entry := range entries {
			pid, err := strconv.Atoi(entry.Name())
			if err != nil {
				continue
			}
			theirs, _ := unix.Getsid(pid)
			if group, err := unix.Getpgid(pid); err == nil && theirs == session && !yield(pid, group) {
				return
			}
		}
	}
}

// hasVariable reports whether pid started with variable, given as NAME=value.
func hasVariable(pid int, variable string) bool {
	environment, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
	return slices.Contains(strings.Split(string(environment), "\x00"), variable)
}

// isAlive is false for a zombie, which a container's init may never reap.
func isAlive(pid int) bool {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	return err == nil && !strings.Contains(string(status), "\nState:\tZ")
}

// tether is a pipe that only this process holds. Closing either end makes the kernel signal the owner
// of the other, so a process group that owns both, with SIGKILL as its signal, ends when the tether
// is cut or this process is killed. A parent-death signal would not reach past a wrapper.
type tether [2]int

func (t *tether) tie(group int) error {
	for _, end := range t {
		for _, setting := range [][2]int{{unix.F_SETOWN, -group}, {unix.F_SETSIG, int(unix.SIGKILL)}, {unix.F_SETFL, unix.O_ASYNC}} {
			if _, err := unix.FcntlInt(uintptr(end), setting[0], setting[1]); err != nil {
				return fmt.Errorf("tying it to the launcher: %w", err)
			}
		}
	}
	return nil
}

func (t *tether) cut() {
	for i, end := range t {
		if t[i] = -1; end >= 0 {
			unix.Close(end)
		}
	}
}
