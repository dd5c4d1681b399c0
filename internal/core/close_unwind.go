package core

import (
	"runtime"
	"time"

	"github.com/gpucomm/gpucomm/internal/wait"
)

// A Close that is deferred runs before its goroutine's panic is printed. If it waited for the other
// ranks the panic would never appear, and if it told them at once, one of them could exit and make the
// launcher kill this process first. So such a Close continues in the background, which also finishes
// it if the process survives.
const (
	// unwindTimeout is the longest that the Close blocks its caller.
	unwindTimeout = 2 * time.Second
	// leaveDelay is how long the other ranks are not told of the Close.
	leaveDelay = unwindTimeout + 3*time.Second
)

// isUnwinding reports whether the caller runs in a deferred call of a panic or of runtime.Goexit.
// Unlike recover, it works at any depth and leaves the panic's value and stack unchanged.
func isUnwinding() bool {
	var callers [256]uintptr
	frames := runtime.CallersFrames(callers[:runtime.Callers(0, callers[:])])
	for more := true; more; {
		var frame runtime.Frame
		if frame, more = frames.Next(); frame.Function == "runtime.gopanic" || frame.Function == "runtime.Goexit" {
			return true
		}
	}
	return false
}

// closeInBackground is Close for a goroutine that is unwinding. A timeout is not an error, since
// a caller that exits on errors would lose the panic.
func (c *communicator) closeInBackground() error {
	result := make(chan error, 2)
	go func() {
		result <- c.runClose(func() {
			if c.context == worldContext {
				go c.awaitClosingRanks()
			} else {
				result <- nil // Close of a split waits for no other rank
			}
			for deadline := wait.Now() + leaveDelay; !c.job.leaveNow.Load() && wait.Now() < deadline; {
				time.Sleep(time.Millisecond)
			}
		})
	}()
	select {
	case err := <-result:
		return err
	case <-time.After(unwindTimeout):
		c.job.trace.Flush()
		return nil
	}
}
