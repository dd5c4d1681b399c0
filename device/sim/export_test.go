package sim

// The calls that only this package's tests name.
const (
	AnyCall         = anyCall
	CallMemory      = callMemory
	CallLoadKernels = callLoadKernels
	CallCopy        = callCopy
	CallCloseEvent  = callCloseEvent
)

func (n Counters) GetQueued() int { return n.queued }
