package sim

// Counters is what a context has done and what it holds. Closing the device closes its streams and
// leaves the rest as it was, so that leaks show.
type Counters struct {
	// HostToDevice and DeviceToHost are the bytes that copies and kernels read from and wrote to host
	// memory. Registered memory that a launched Go function asks for counts both ways.
	HostToDevice, DeviceToHost int
	// PinnedToDevice and DeviceToPinned are the parts of those that were in registered memory.
	PinnedToDevice, DeviceToPinned int
	// DeviceToDevice is the bytes that copies and built-in kernels wrote to device memory from device
	// memory, imported or not.
	DeviceToDevice int

	// Launches counts kernels, and Copies counts Copy, Upload and Download. Empty ones are left out.
	Launches, Copies int
	// Syncs counts the calls that make the host wait for queued work, whether or not there was any:
	// Sync, copies of unregistered memory, Free, Register, Unregister, Unimport and kernel loads.
	Syncs int
	// Calls counts the driver calls that a [Fault] can fail. Repeated polls of one Record count once.
	Calls int
	// queued counts the calls that queued work, which an asynchronous Fault can fail.
	queued int
	// Injected counts the failures that a Fault has caused.
	Injected int

	// PinnedBytes is the registered memory now, and PeakPinnedBytes the most that there has been.
	PinnedBytes, PeakPinnedBytes int
	// DeviceBytes is allocated by this context and not freed.
	DeviceBytes int
	// Imports, Streams and Events are open now.
	Imports, Streams, Events int
}

func (n *Counters) read(src *span, bytes int) {
	if src.onHost() {
		n.HostToDevice += bytes
		if src.region != nil {
			n.PinnedToDevice += bytes
		}
	}
}

// moved counts work that reads so many bytes of every src and writes as many to every dst.
func (n *Counters) moved(dsts, srcs []span, bytes int) {
	fromDevice := false
	for i := range srcs {
		n.read(&srcs[i], bytes)
		fromDevice = fromDevice || !srcs[i].onHost()
	}
	for i := range dsts {
		switch dst := &dsts[i]; {
		case dst.onHost():
			n.DeviceToHost += bytes
			if dst.region != nil {
				n.DeviceToPinned += bytes
			}
		case fromDevice:
			n.DeviceToDevice += bytes
		}
	}
}
