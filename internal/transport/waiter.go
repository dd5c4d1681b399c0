package transport

import (
	"runtime"
	"time"

	"github.com/gpucomm/gpucomm/internal/trace"
	"github.com/gpucomm/gpucomm/internal/wait"
)

// AbortChecker decides when a wait must end.
type AbortChecker interface {
	// Check is called every few milliseconds of a wait, with the job ranks that it is for: none for
	// the device, or [AnyRank] alone. If it fails, the caller polls once more, since a peer may have
	// done its part and left.
	Check(awaited []int) error
	// DeferRelease calls release once no peer or library can touch the failed operation's memory.
	// Releases run in the order in which they were given, and may block.
	DeferRelease(release func())
}

// AnyRank stands for whichever rank sends first.
const AnyRank = -1

// Waiter is the state of an operation's waiting.
type Waiter struct {
	AbortChecker AbortChecker
	Policy       *wait.Policy
	Track        *trace.Track // nil unless tracing
	// Waited adds up the time that went beyond spinning.
	Waited time.Duration
	// Depth is how much of Stack holds the calls that led to a long wait.
	Depth int
	Stack [16]uintptr
}

// CaptureStack is called by the waiting goroutine before it sleeps.
func (w *Waiter) CaptureStack() {
	if w.Depth == 0 {
		w.Depth = runtime.Callers(3, w.Stack[:])
	}
}

// WaitUntil polls, without an event count, until done reports true or fails. If the wait is for
// ranks, awaited lists those that have yet to do their part.
func (w *Waiter) WaitUntil(done func() (bool, error), awaited func() []int) error {
	var backoff wait.Backoff
	var checked time.Duration
	var abortError error
	defer func() { w.Waited += backoff.Waited() }()
	for {
		if ok, err := done(); ok || err != nil {
			return err
		}
		if !backoff.Pause(w.Policy, wait.CostlyPoll) {
			continue
		}
		if now := wait.Now(); abortError != nil || now-checked > wait.Tick/2 {
			var ranks []int
			if awaited != nil {
				ranks = awaited()
			}
			w.CaptureStack()
			err := w.AbortChecker.Check(ranks)
			if err != nil && abortError != nil {
				return err
			}
			checked, abortError = now, err
		}
		wait.Sleep(backoff.Nap())
	}
}
