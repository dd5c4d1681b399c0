package core

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/gpucomm/gpucomm/internal/coll/ipc"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
	"github.com/gpucomm/gpucomm/reduceops"
)

// The errors to test for with [errors.Is].
var (
	// ErrMismatch means that ranks differ in operation, count, type, operator or root.
	ErrMismatch = transport.ErrMismatch
	// ErrPeerLost means that a rank that was waited for has died or closed the communicator.
	ErrPeerLost = transport.ErrPeerLost
	// ErrBroken means that an operation has failed on some rank. The error wraps that first cause too.
	ErrBroken = errors.New("the communicator is broken")
	// ErrClosed means that this rank has closed the communicator.
	ErrClosed = errors.New("the communicator is closed")
)

const userOperator = reduceops.OpUser

// Abort is comm.Comm.Abort.
func (c *Comm) Abort(cause error) {
	if c.enter() != nil {
		return
	}
	defer c.exit()
	if cause == nil {
		cause = errors.New("no cause was given")
	}
	c.abort(fmt.Errorf("%s aborted: %w", c.formatSelf(), cause))
}

// formattedError is the error of a nested call, which already names the rank and the operation.
type formattedError struct{ error }

// argumentError is the error of an Op that failed validation.
type argumentError struct {
	error
	call string // describes the Op
}

func (e *argumentError) Unwrap() error { return e.error }

// reportFailure returns the caller's error for the failure of o, and breaks the communicator unless harmless.
func (c *communicator) reportFailure(o *operation, err error, harmless bool) error {
	if inner, ok := errors.AsType[formattedError](err); ok {
		return inner.error
	}
	if errors.Is(err, shm.ErrAbandoned) {
		err = c.getBrokenError()
	}
	if errors.Is(err, ErrPeerLost) {
		c.job.status.MarkSecondaryFailure()
	}
	if !errors.Is(err, ErrBroken) {
		err = c.addDiagnostics(err)
	}
	self, call := c.formatSelf(), ""
	if invalid, ok := err.(*argumentError); ok { //nolint:errorlint // a wrapped one is another call's
		call = invalid.call + formatLane(o.task.lane)
	} else {
		call = o.String()
	}
	cause := fmt.Errorf("%s: %s: %w", self, call, err)
	if !harmless {
		shared := cause
		if errors.Is(err, ErrClosed) {
			shared = fmt.Errorf("%w: %s has closed the communicator during %s", ErrPeerLost, self, call)
		}
		// The first cause has priority: a lost peer may have exited because of it.
		if !c.abort(shared) && !errors.Is(err, ErrBroken) && (errors.Is(err, ErrPeerLost) || errors.Is(err, ipc.ErrForced)) {
			cause = fmt.Errorf("%s: %s: %w", self, call, c.getBrokenError())
		}
	}
	return fmt.Errorf("gpucomm: %w", cause)
}

// addDiagnostics adds the communicator's ranks to a mismatch, and the unmatched messages to a failed wait.
func (c *communicator) addDiagnostics(err error) error {
	if mismatch, ok := errors.AsType[*transport.Mismatch](err); ok {
		mismatch.CommRanks = []int{c.rankOf(mismatch.Ranks[0]), c.rankOf(mismatch.Ranks[1])}
	}
	if _, isWait := errors.AsType[*waitError](err); isWait || errors.Is(err, ErrPeerLost) {
		if text, count := c.formatUnmatched(); count > 0 {
			return fmt.Errorf("%w; unmatched on this rank: %s", err, text)
		}
	}
	return err
}

// abort breaks the communicator, and reports whether it is the first rank of this node to do so.
func (c *communicator) abort(cause error) (first bool) {
	if c.segment.Broken() {
		return false
	}
	encoded := encodeCause(cause)
	if first = c.abortSegment(cause, encoded); first {
		c.job.trace.Flush()
		if len(c.far) > 0 {
			c.job.engine.Abort(c.context, c.far, encoded)
		}
	}
	return first
}

func (c *communicator) abortSegment(cause error, encoded []byte) (first bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if first = c.segment.AbortComm(encoded); first && cause != nil {
		c.cause = fmt.Errorf("%w: %w", ErrBroken, cause)
	}
	return first
}

// getBrokenError returns the error of a communicator that is broken.
func (c *communicator) getBrokenError() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause == nil {
		c.job.status.MarkSecondaryFailure()
		c.cause = fmt.Errorf("%w: %w", ErrBroken, decodeCause(c.segment.Cause()))
	}
	return c.cause
}

// remoteError is a cause as it reaches other ranks: its text, and the texts of the leaves
// of its error tree. Comparing those lets errors.Is find a sentinel across processes.
type remoteError struct {
	text  string
	roots []string
}

func (e *remoteError) Error() string        { return e.text }
func (e *remoteError) Is(target error) bool { return slices.Contains(e.roots, target.Error()) }

func encodeCause(cause error) []byte {
	const maxRoot = 100
	var parts []string
	remaining := shm.MaxCause / 2
	add := func(root string) {
		if len(root) < min(maxRoot, remaining) && !slices.Contains(parts, root) {
			parts, remaining = append(parts, root), remaining-len(root)-1
		}
	}
	var walk func(error)
	walk = func(err error) {
		switch err := err.(type) { //nolint:errorlint // this is the walk that errors.As would do
		case nil:
		case interface{ Unwrap() []error }:
			for _, inner := range err.Unwrap() {
				walk(inner)
			}
		case interface{ Unwrap() error }:
			walk(err.Unwrap())
		case *remoteError:
			for _, root := range err.roots {
				add(root)
			}
		default:
			add(err.Error())
		}
	}
	walk(cause)
	parts = append(parts, cause.Error())
	for i := range parts {
		parts[i] = strings.ReplaceAll(parts[i], "\x00", " ")
	}
	encoded := []byte(strings.Join(parts, "\x00"))
	return encoded[:min(len(encoded), shm.MaxCause)]
}

func decodeCause(encoded []byte) error {
	parts := strings.Split(strings.ToValidUTF8(string(encoded), ""), "\x00")
	return &remoteError{parts[len(parts)-1], parts[:len(parts)-1]}
}

// contextError wraps both the context's error and its cause, if it was given one.
func contextError(ctx context.Context) error {
	err, cause := ctx.Err(), context.Cause(ctx)
	if errors.Is(cause, err) {
		return cause
	}
	return fmt.Errorf("%w: %w", err, cause)
}

func newPanicError(value any) error {
	if err, ok := value.(error); ok {
		return fmt.Errorf("panic: %w\n\n%s", err, debug.Stack())
	}
	return fmt.Errorf("panic: %v\n\n%s", value, debug.Stack())
}
