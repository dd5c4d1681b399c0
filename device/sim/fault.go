package sim

import (
	"errors"
	"fmt"
)

// ErrInjected is wrapped by every failure that a [Fault] causes.
var ErrInjected = errors.New("injected failure")

// Call names a driver call. The zero value matches any call.
type Call uint8

// The calls, named after the methods of package driver and after [Launch].
const (
	anyCall Call = iota
	callMemory
	CallAlloc
	CallFree
	CallLookup
	CallRegister
	callUnregister
	CallExport
	CallImport
	CallUnimport
	callLoadKernels // also made by the first launch on a type
	callNewStream
	CallNewEvent
	callCopy
	callUpload
	callDownload
	CallCombine
	callMove
	CallPermute
	CallAccumulate
	callLaunch
	CallWriteWord
	CallWaitWord
	CallRecord
	CallWait
	callSync
	callDone
	callCloseStream
	callCloseEvent
	callCount
)

var callNames = [callCount]string{
	"any call", "Memory", "Alloc", "Free", "Lookup", "Register", "Unregister", "Export", "Import",
	"Unimport", "LoadKernels", "NewStream", "NewEvent", "Copy", "Upload", "Download", "Combine", "Move",
	"Permute", "Accumulate", "Launch", "WriteWord", "WaitWord", "Record", "Wait", "Sync", "Done",
	"Stream.Close", "Event.Close",
}

// String returns the method's name.
func (call Call) String() string {
	if call >= callCount {
		return fmt.Sprintf("Call(%d)", uint8(call))
	}
	return callNames[call]
}

// failed names the call in err, if there is one.
func (call Call) failed(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("sim: %v: %w", call, err)
}

// Fault describes calls to fail. The zero value fails the next call of any kind, once. A failed call
// has no effect, except that a failed Close or Unimport still closes.
type Fault struct {
	// Call is the kind of call to count and fail.
	Call Call
	// Nth is which of the coming calls of that kind fails. The next is 1, and 0 means the same.
	Nth int
	// Always fails every later one too.
	Always bool
	// Async counts only calls that queue work, and lets the call succeed. The work fails when its turn
	// comes and breaks the context, which Event.Done, Sync and all later calls report.
	Async bool
	// Err is wrapped by the failure beside [ErrInjected], such as driver.ErrOutOfMemory.
	Err error
}

// injectFault counts a call against the armed faults, and returns the failure that is due.
func injectFault(c *context, call Call, async bool) (err error) {
	armed := c.faults[:0]
	for _, f := range c.faults {
		if f.Async == async && (f.Call == anyCall || f.Call == call) {
			if f.Nth--; f.Nth <= 0 {
				err = ErrInjected
				if f.Err != nil {
					err = fmt.Errorf("%w: %w", ErrInjected, f.Err)
				}
				if !f.Always {
					continue
				}
			}
		}
		armed = append(armed, f)
	}
	c.faults = armed
	if err != nil {
		c.counters.Injected++
	}
	return err
}
