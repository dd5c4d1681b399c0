package main

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// checkpointScript writes $CHECKPOINT 300 ms after the first terminating signal.
const checkpointScript = `trap 'trap "" INT TERM HUP; echo saving >&3; exec 3>&-; sleep 0.3; echo saved >"$CHECKPOINT"; exit' INT TERM HUP
echo $$ >&3; while :; do sleep 0.05; done 2>/dev/null`

// timeout(1) signals its child and then its process group, and a hangup comes from both the kernel and the shell.
func TestADuplicateSignalKeepsTheGracePeriod(t *testing.T) {
	const (
		direct  = `exec sh -c "$SCRIPT" 3>&1`
		wrapped = `sh -c "$SCRIPT" 3>&1 >/dev/null 2>&1; :` // the wrapper exits first, and the output pipes close
	)
	for name, test := range map[string]struct {
		wrapper string
		signal  syscall.Signal
	}{
		"SIGTERM":                  {direct, unix.SIGTERM},
		"SIGHUP":                   {direct, unix.SIGHUP},
		"SIGINT":                   {direct, unix.SIGINT},
		"SIGTERM behind a wrapper": {wrapped, unix.SIGTERM},
	} {
		t.Run(name, func(t *testing.T) {
			checkpoint := filepath.Join(t.TempDir(), "checkpoint")
			env := []string{"CHECKPOINT=" + checkpoint, "SCRIPT=" + checkpointScript}
			s := begin(t, command(t, env, "run", "-n", "1", "--grace", "1m", "sh", "-c", test.wrapper))
			s.pids(1)
			s.signal(test.signal)
			if test.signal != unix.SIGINT { // whose duplicate must arrive within a time window
				require.Equal(t, "saving", s.line())
			}
			s.signal(test.signal)
			_, status := s.end()
			require.Equal(t, 128+int(test.signal), status)
			require.FileExists(t, checkpoint)
		})
	}
}

func TestASignalTerminatesTheLauncherWhileStdoutIsBlocked(t *testing.T) {
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	defer reader.Close()
	cmd := command(t, nil, "run", "-n", "1", "--grace", "50ms", "head", "-c", "10000000", "/dev/zero")
	cmd.Stdout = writer
	require.NoError(t, cmd.Start())
	require.NoError(t, writer.Close())
	_, err = reader.Read(make([]byte, 1))
	require.NoError(t, err)
	require.NoError(t, cmd.Process.Signal(unix.SIGTERM))
	require.ErrorContains(t, cmd.Wait(), "exit status 143")
}

func TestBackgroundProcessesGetTheGracePeriod(t *testing.T) {
	result := filepath.Join(t.TempDir(), "result")
	r := gpucomm(t, nil, "run", "-n", "1", "--grace", "1m", "sh", "-c", `{ sleep 0.2; echo >"$0"; } >/dev/null 2>&1 &`, result)
	require.Equal(t, outcome{}, r)
	require.FileExists(t, result)

	r = gpucomm(t, nil, "run", "-n", "1", "--grace", "50ms", "sh", "-c", "sleep 200 & printf $!").succeeds(t)
	require.Equal(t, "gpucomm: killed PIDs ["+r.stdout+"], still running 50ms after the last rank exited (see --grace)\n", r.stderr)
}
