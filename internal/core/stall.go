package core

import (
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"strings"
	"time"
)

// waitError is the error of a wait whose context has ended.
type waitError struct{ error }

func (e *waitError) Unwrap() error { return e.error }

// newWaitError adds the awaited job ranks, and their last calls, to cause.
func (o *operation) newWaitError(cause error, awaited []int) error {
	const maxListed = 4
	text := o.formatAwaited(awaited)
	for _, call := range o.getLastCalls(awaited, maxListed) {
		text += "; last call of " + call
	}
	return &waitError{fmt.Errorf("%w while waiting for %s", cause, text)}
}

// formatAwaited names the awaited job ranks, and those that they wait for in turn.
func (o *operation) formatAwaited(awaited []int) string {
	if len(awaited) == 0 {
		return "the device"
	}
	text := o.comm.formatRanks(awaited)
	if blockers := o.comm.job.findBlockers(awaited); len(blockers) > 0 {
		text += ", held up by " + o.comm.formatRanks(blockers)
	}
	return text
}

// findBlockers returns the ranks at the ends of the wait chains that pass through the awaited ones.
func (j *job) findBlockers(awaited []int) []int {
	indirect := j.Node.Follow(slices.Clone(awaited))[len(awaited):]
	return slices.DeleteFunc(indirect, func(rank int) bool { return rank == j.Rank || j.Node.Relays(rank) })
}

// getLastCalls describes the last calls of up to maxCount of the awaited ranks and their blockers on this node.
func (o *operation) getLastCalls(awaited []int, maxCount int) (calls []string) {
	j := o.comm.job
	for _, rank := range slices.Concat(awaited, j.findBlockers(awaited)) {
		if rank >= 0 && j.Node.Has(rank) && len(calls) < maxCount {
			calls = append(calls, o.comm.formatRank(rank)+": "+j.Node.Status(rank).LastCall())
		}
	}
	return calls
}

func (o *operation) logStall(awaited []int, waited time.Duration) {
	const maxListed = 8
	c := o.comm
	details := append(c.getLogAttributes(), "operation", o.String(), "waited", waited.Round(time.Millisecond), "for", o.formatAwaited(awaited))
	if calls := o.getLastCalls(awaited, maxListed); len(calls) > 0 {
		details = append(details, "last_called", strings.Join(calls, "; "))
	}
	if site := o.findCallSite(); site != "" {
		details = append(details, "called_at", site)
	}
	c.pending.Add(1) // Close waits for the record
	go func() {      // the caller may hold the engine's lock
		defer c.exit()
		if text, count := c.formatUnmatched(); count > 0 {
			details = append(details, "unmatched", text)
		}
		slog.Warn("gpucomm: an operation is still waiting", details...)
	}()
}

const modulePath = "github.com/gpucomm/gpucomm/"

// findCallSite returns where the user's code waits for o, if the goroutine that waits is the user's.
func (o *operation) findCallSite() string {
	w := &o.waiter
	if o.message.AbortChecker != nil && w.Depth == 0 {
		w = &o.task.waiter
	}
	frames := runtime.CallersFrames(w.Stack[:max(w.Depth, 0)])
	for more := w.Depth > 0; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		name, isLibrary := strings.CutPrefix(frame.Function, modulePath)
		isLibrary = isLibrary && (strings.HasPrefix(name, "comm.") || strings.HasPrefix(name, "internal/") || strings.HasPrefix(name, "staging."))
		if !isLibrary && !strings.HasPrefix(frame.Function, "runtime.") {
			return fmt.Sprintf("%s:%d", frame.File, frame.Line)
		}
	}
	return ""
}
