package core

import "errors"

// ErrNilComm is the error, or the panic, of any use of a nil [Comm] but Close.
var ErrNilComm = errors.New("gpucomm: the communicator is nil, which Split returns for a negative color, and Split and Join with an error")

// enter is the communicator's, for a Comm that may be nil. A call uses nothing of c before it.
func (c *Comm) enter() error {
	if c == nil {
		return ErrNilComm
	}
	return c.communicator.enter()
}
