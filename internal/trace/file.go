package trace

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// The file is a JSON array with an event on each line: a header, lines that begin with a comma, and a
// trailer. A writer takes the lock and puts its lines and a new trailer over the old one, so the file
// is valid whenever nobody is writing. A lock, unlike O_APPEND, also holds across NFS.
const (
	headerFormat = `[{"ph":"M","name":"clock","pid":0,"tid":0,"args":{"zero_unix_ns":"%d"}}` + "\n"
	trailer      = "]\n"
	// maxLine is far above any event, whose texts are cut to maxText.
	maxLine = 64 << 10
)

// errLocked means that another writer holds the lock, for example a stopped one.
var errLocked = errors.New("another rank keeps the trace locked")

// file is one writer's descriptor of the trace.
type file struct{ *os.File }

// Create starts an empty trace, replacing any earlier one. Any number of ranks may call it, so that
// nodes need not share a file system, but all before the first calls [Open].
func Create(path string) error {
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return err
	}
	return errors.Join(file{f}.runLocked(lockTimeout, func() error {
		if err := f.Truncate(0); err != nil {
			return fmt.Errorf("a trace needs a regular file: %w", err)
		}
		_, err := fmt.Fprintf(f, headerFormat+trailer, time.Now().UnixNano())
		return err
	}), f.Close())
}

// openFile also returns the moment that the trace's times count from. Viewers hold times as float64
// microseconds, so counting from 1970 would round away the nesting of short spans.
func openFile(path string) (_ file, zero time.Time, err error) {
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return file{}, zero, err
	}
	var ns int64
	if _, err := fmt.Fscanf(bufio.NewReader(f), headerFormat, &ns); err != nil {
		return file{}, zero, errors.Join(fmt.Errorf("%s is not this job's trace: %w", path, err), f.Close())
	}
	now := time.Now() // whose monotonic reading keeps a step of the wall clock out of the spans
	return file{f}, now.Add(time.Unix(0, ns).Sub(now)), nil
}

// runLocked calls do under the lock, unless that takes longer than timeout to get.
func (f file) runLocked(timeout time.Duration, do func() error) error {
	lock := func(kind int16) error { return unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: kind}) }
	for began := time.Now(); ; time.Sleep(time.Millisecond) {
		switch err := lock(unix.F_WRLCK); {
		case err == nil:
			return errors.Join(do(), lock(unix.F_UNLCK))
		case !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EACCES):
			return fmt.Errorf("locking %s: %w", f.Name(), err)
		case time.Since(began) >= timeout:
			return errLocked
		}
	}
}

// add writes whole lines. If they do not fit, as on a full disk, it leaves the trace as it was.
func (f file) add(lines []byte, timeout time.Duration) error {
	return f.runLocked(timeout, func() error {
		end, err := f.findEventsEnd()
		if err != nil {
			return err
		}
		if _, err = f.WriteAt(append(lines, trailer...), end); err != nil {
			_, _ = f.WriteAt([]byte(trailer), end) // the first failure is the one to report
			_ = f.Truncate(end + int64(len(trailer)))
		}
		return err
	})
}

// findEventsEnd finds the trailer, or else cuts off the half line of a writer that was killed.
func (f file) findEventsEnd() (int64, error) {
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return 0, err
	}
	tail := make([]byte, len(trailer))
	if _, err := f.ReadAt(tail, size-int64(len(tail))); err == nil && string(tail) == trailer {
		return size - int64(len(trailer)), nil
	}
	start := max(size-maxLine, 0)
	tail = make([]byte, size-start)
	if _, err := f.ReadAt(tail, start); err != nil {
		return 0, err
	}
	end := start + int64(bytes.LastIndexByte(tail, '\n')) + 1
	if end == start {
		return 0, fmt.Errorf("something else has overwritten %s", f.Name())
	}
	return end, f.Truncate(end)
}
