package main

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// pseudoTerminal is the master side of the controlling terminal of a command.
type pseudoTerminal struct {
	*bufio.Reader
	t      *testing.T
	master *os.File
}

func startOnTerminal(t *testing.T, cmd *exec.Cmd) *pseudoTerminal {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		t.Skip("no pseudo-terminal:", err)
	}
	t.Cleanup(func() { _ = master.Close() })
	require.NoError(t, unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetUint32(int(master.Fd()), unix.TIOCGPTN)
	require.NoError(t, err)
	slave, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = slave, slave, slave, &syscall.SysProcAttr{Setsid: true, Setctty: true}
	require.NoError(t, cmd.Start())
	require.NoError(t, slave.Close())
	return &pseudoTerminal{bufio.NewReader(master), t, master}
}

func (p *pseudoTerminal) sendInput(text string) {
	_, err := p.master.WriteString(text)
	require.NoError(p.t, err)
}

// readUntil returns the output up to and including marker.
func (p *pseudoTerminal) readUntil(marker string) (output string) {
	p.t.Helper()
	for !strings.HasSuffix(output, marker) {
		text, err := p.ReadString(marker[len(marker)-1])
		output += text
		require.NoError(p.t, err, "expected %q in %q", marker, output)
	}
	return output
}

func TestRankZeroReadsTheTerminal(t *testing.T) {
	cmd := command(t, nil, "run", "-n", "2", "sh", "-c", `[ $GPUCOMM_RANK = 1 ] || { printf 'name? '; read -r name; [ -t 0 ] && echo "hello $name"; }`)
	terminal := startOnTerminal(t, cmd)
	require.Equal(t, "name?", terminal.readUntil("?"))
	terminal.sendInput("Ada\n")
	terminal.readUntil("hello Ada")
	require.NoError(t, cmd.Wait())
}

func TestABackgroundJobDoesNotReadTheTerminal(t *testing.T) {
	const job = `"$0" run -n 1 --prefix sh -c 'echo started; exec cat'`
	// The shell reads late, so a rank that is blocked on the terminal would get the line.
	const readLine = `echo prompt; sleep 0.3; read -r line; echo "shell read $line"; fg >/dev/null`
	for name, script := range map[string]string{
		"started with &":    job + " & sleep 0.1; " + readLine,
		"continued with bg": job + "; bg >/dev/null; wait %1; " + readLine, // wait returns when the job stops
	} {
		t.Run(name, func(t *testing.T) {
			cmd := exec.CommandContext(commandContext(t), "bash", "-m", "-c", script, self(t))
			cmd.Env = slices.Concat(os.Environ(), commandEnv)
			terminal := startOnTerminal(t, cmd)
			output := terminal.readUntil("[0] started")
			if strings.Contains(script, "; bg") {
				terminal.sendInput("\x1a") // Ctrl-Z
			}
			if !strings.Contains(output, "prompt") {
				terminal.readUntil("prompt")
			}
			terminal.sendInput("first\nsecond\n")
			terminal.readUntil("shell read first")
			terminal.readUntil("[0] second")
			terminal.sendInput("\x04") // Ctrl-D
			require.NoError(t, cmd.Wait())
		})
	}
}

func TestNonBlockingStdoutLosesNoOutput(t *testing.T) {
	const lineCount = 100_000
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	defer reader.Close()
	cmd := command(t, nil, "run", "-n", "1", "sh", "-c", fmt.Sprintf("echo; read -r line; seq %d; exit 3", lineCount))
	cmd.Stdout, cmd.Stderr = writer, writer
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	_, err = reader.Read(make([]byte, 1))
	require.NoError(t, err)
	fd := writer.Fd() // each call of Fd clears O_NONBLOCK
	require.NoError(t, unix.SetNonblock(int(fd), true))
	require.NoError(t, stdin.Close())
	require.Eventually(t, func() bool {
		readyCount, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, 0)
		return err == nil && readyCount == 0
	}, time.Minute, 10*time.Millisecond, "the pipe never filled")
	require.NoError(t, writer.Close())
	output, err := io.ReadAll(reader)
	require.NoError(t, err)
	require.Equal(t, lineCount+1, bytes.Count(output, []byte("\n")))
	require.True(t, bytes.HasSuffix(output, []byte("\n100000\ngpucomm run: rank 0 exited with status 3\n")))
	require.ErrorContains(t, cmd.Wait(), "exit status 3")
}
