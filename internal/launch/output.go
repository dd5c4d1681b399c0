package launch

import (
	"bytes"
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

const (
	// maxLine bounds what is held back for want of a newline. A longer line is passed on in pieces.
	maxLine = 1 << 20
	// promptDelay is how long a terminal waits for the rest of a line, which may be a prompt.
	promptDelay = 250 * time.Millisecond
)

// output passes the ranks' pipes on in whole lines.
type output struct {
	stdout, stderr *sink
	streams        []*stream
	copying        sync.WaitGroup

	mu  sync.Mutex // for both sinks, which may lead to one writer
	err error
}

type sink struct {
	io.Writer
	terminal bool
	midLine  *stream // whose line has not ended
}

type stream struct {
	pipe   *os.File
	to     *sink
	prefix string
}

func newOutput(stdout, stderr io.Writer) *output {
	o := &output{stdout: newSink(stdout), stderr: newSink(stderr)}
	if os.SameFile(describe(stdout), describe(stderr)) { // then a line that one leaves open is the other's too
		o.stderr = o.stdout
	}
	return o
}

// describe returns nil for what is not a file.
func describe(w io.Writer) (info os.FileInfo) {
	if file, ok := w.(*os.File); ok {
		info, _ = file.Stat()
	}
	return info
}

func newSink(w io.Writer) *sink {
	if w == nil {
		w = io.Discard
	}
	file, ok := w.(*os.File)
	return &sink{Writer: w, terminal: ok && term.IsTerminal(int(file.Fd()))}
}

// open returns a new pipe to a sink.
func (o *output) open(to *sink, prefix string) (*os.File, error) {
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	s := &stream{r, to, prefix}
	o.streams = append(o.streams, s)
	o.copying.Go(func() { o.copy(s) })
	return w, nil
}

func (o *output) copy(s *stream) {
	defer s.pipe.Close()
	var mu sync.Mutex
	var held []byte
	flush := func() {
		mu.Lock()
		defer mu.Unlock()
		o.write(s, held)
		held = held[:0]
	}
	prompt := time.AfterFunc(promptDelay, flush)
	prompt.Stop()
	s.read(func(text []byte) {
		mu.Lock()
		defer mu.Unlock()
		whole := bytes.LastIndexByte(text, '\n') + 1
		if whole == 0 && len(held)+len(text) >= maxLine {
			whole = len(text)
		}
		if whole > 0 {
			held = append(held, text[:whole]...)
			o.write(s, held)
			held = held[:0]
			prompt.Stop()
		}
		if len(held) == 0 && whole < len(text) && s.to.terminal {
			prompt.Reset(promptDelay)
		}
		held = append(held, text[whole:]...)
	})
	prompt.Stop()
	flush()
}

// read passes on what the pipe brings until its end or, after hurry, until what it held then is gone.
func (s *stream) read(take func([]byte)) {
	chunk := make([]byte, 32<<10)
	for {
		n, err := s.pipe.Read(chunk)
		take(chunk[:n])
		if errors.Is(err, os.ErrDeadlineExceeded) {
			fd := int(s.pipe.Fd())
			if n, _ = unix.IoctlGetInt(fd, unix.TIOCINQ); n > 0 {
				rest := make([]byte, n)
				n, _ = unix.Read(fd, rest)
				take(rest[:max(n, 0)])
			}
		}
		if err != nil {
			return
		}
	}
}

func (o *output) write(s *stream, text []byte) {
	if len(text) == 0 {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	var lines []byte
	if s.to.midLine != nil && s.to.midLine != s {
		lines, s.to.midLine = append(lines, '\n'), nil
	}
	for line := range bytes.Lines(text) {
		if s.to.midLine == nil {
			lines = append(lines, s.prefix...)
		}
		if lines, s.to.midLine = append(lines, line...), nil; line[len(line)-1] != '\n' {
			s.to.midLine = s
		}
	}
	if _, err := (BlockingWriter{s.to.Writer}).Write(lines); o.err == nil {
		o.err = err
	}
}

// BlockingWriter retries a write to a file after EAGAIN. O_NONBLOCK belongs to the file description, so
// any process that shares a pipe or a terminal can set it at any time.
type BlockingWriter struct{ io.Writer }

// Write writes all of text, or fails with an error other than EAGAIN.
func (w BlockingWriter) Write(text []byte) (writtenBytes int, err error) {
	for {
		byteCount, err := w.Writer.Write(text[writtenBytes:])
		writtenBytes += byteCount
		file, ok := w.Writer.(*os.File)
		if !ok || !errors.Is(err, unix.EAGAIN) {
			return writtenBytes, err
		}
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(file.Fd()), Events: unix.POLLOUT}}, -1) // the next write reports any error
	}
}

// hurry stops waiting for the pipes to end, which a process that has left its rank's group may prevent.
func (o *output) hurry() {
	for _, s := range o.streams {
		_ = s.pipe.SetReadDeadline(time.Now()) // it may have ended
	}
}

// done yields the first failure to write, once all has been passed on.
func (o *output) done() <-chan error {
	done := make(chan error, 1)
	go func() {
		o.copying.Wait()
		o.mu.Lock()
		defer o.mu.Unlock()
		done <- o.err
	}()
	return done
}
