package launch

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// terminalCheckInterval is the period of stopOnBackgroundRead, which scans /proc.
const terminalCheckInterval = 100 * time.Millisecond

// getForegroundGroup returns the foreground process group of stream. It fails unless stream is this
// process's controlling terminal.
func getForegroundGroup(stream io.Reader) (int, error) {
	file, ok := stream.(*os.File)
	if !ok {
		return 0, unix.ENOTTY
	}
	group, err := unix.IoctlGetUint32(int(file.Fd()), unix.TIOCGPGRP)
	return int(group), err
}

func isControllingTerminal(stream io.Reader) bool {
	_, err := getForegroundGroup(stream)
	return err == nil
}

func isInBackground(terminal *os.File) bool {
	group, err := getForegroundGroup(terminal)
	return err == nil && group != unix.Getpgrp()
}

// connectStdin sets Stdin to what rank 0 reads. Rank 0 detaches from the controlling terminal in order to
// read it from its own process group, which exempts it from job control. So a job that starts in the
// background gets a pipe instead, which is fed only in the foreground.
func (s *supervisor) connectStdin() (disconnect func(), err error) {
	if s.Stdin == nil || !isControllingTerminal(s.Stdin) {
		return func() {}, nil
	}
	if !isInBackground(s.Stdin) {
		s.terminal = s.Stdin
		return func() {}, nil
	}
	// A separate file description takes deadlines without setting O_NONBLOCK on the shell's.
	source, err := os.Open("/dev/tty")
	if err != nil {
		return nil, err
	}
	reader, writer, err := os.Pipe()
	if err != nil {
		return nil, errors.Join(err, source.Close())
	}
	stopped := make(chan struct{})
	go relayForegroundInput(s.Stdin, source, writer, stopped)
	s.Stdin = reader
	return func() {
		close(stopped)
		source.Close()
		reader.Close()
		writer.Close()
	}, nil
}

// relayForegroundInput copies source to pipe while this process is in the foreground of terminal.
func relayForegroundInput(terminal, source, pipe *os.File, stopped <-chan struct{}) {
	defer pipe.Close()
	for {
		if !isInBackground(terminal) {
			_ = source.SetReadDeadline(time.Now().Add(pollInterval)) // the read reports a closed source
			if _, err := io.Copy(pipe, source); !errors.Is(err, os.ErrDeadlineExceeded) {
				return
			}
			continue
		}
		select {
		case <-stopped:
			return
		case <-time.After(pollInterval):
		}
	}
}

// stopOnBackgroundRead does what SIGTTIN would for a job that was moved to the background with the
// terminal as rank 0's stdin: it stops the job if one of its threads is blocked in a read of the terminal.
func (s *supervisor) stopOnBackgroundRead() {
	if !isInBackground(s.terminal) {
		s.terminalChecks = nil // returning to the background takes another SIGCONT
		return
	}
	terminal := describe(s.terminal)
	for _, pid := range s.listDescendants() {
		if stdin, err := os.Stat(fmt.Sprintf("/proc/%d/fd/0", pid)); err != nil || !os.SameFile(stdin, terminal) {
			continue
		}
		paths, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/syscall", pid))
		for _, path := range paths {
			if call, _ := os.ReadFile(path); strings.HasPrefix(string(call), fmt.Sprint(unix.SYS_READ, " 0x0 ")) {
				s.terminalChecks = nil
				s.stopJob()
				return
			}
		}
	}
}
