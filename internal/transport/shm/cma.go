package shm

import (
	"encoding/binary"
	"math/rand/v2"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// Cross-memory attach (CMA) reads a peer's Go memory with process_vm_readv. Where ptrace rules, a seccomp
// filter or a PID namespace forbid it, this call and all later ones go through the slots.

// cmaEndpoint identifies a rank's process to CMA readers.
type cmaEndpoint struct {
	pid int
	// Every read fetches the cookie too, as the ID may name another process for the reader.
	cookie        uint64
	cookieAddress uintptr
}

var processCookie = rand.Uint64() | 1

func getOwnEndpoint() cmaEndpoint {
	return cmaEndpoint{os.Getpid(), processCookie, uintptr(unsafe.Pointer(&processCookie))}
}

// read fills dst from an address in the endpoint's process, and reports whether it could.
func (c *cmaEndpoint) read(dst []byte, address uintptr) bool {
	const maxBytes = 1 << 30 // Linux moves under 2 GiB in a call
	for ; len(dst) > 0; address += maxBytes {
		var seen [8]byte
		n := min(len(dst), maxBytes)
		local := [...]unix.Iovec{{Base: &seen[0]}, {Base: &dst[0]}}
		local[0].SetLen(len(seen))
		local[1].SetLen(n)
		remote := [...]unix.RemoteIovec{{Base: c.cookieAddress, Len: len(seen)}, {Base: address, Len: n}}
		got, err := unix.ProcessVMReadv(c.pid, local[:], remote[:], 0)
		if err != nil || got != len(seen)+n || binary.NativeEndian.Uint64(seen[:]) != c.cookie {
			return false
		}
		dst = dst[n:]
	}
	return true
}

// prefersCMA reports whether peers should read this member's blocks by CMA. Pinning pages makes that
// slower than two plain copies. It wins where a root would pack for many ranks alone, and where
// windows that many blocks share are too short for memory to stream.
func (t *Team) prefersCMA(c *transport.Call) bool {
	shape, block := c.Kind.Shape(), c.BlockBytes()
	minBytes := transport.CMAAllToAllAbove
	if shape.FromRoot {
		minBytes = transport.CMAScatterAbove
	}
	return shape.SrcSplit && !shape.Reduces && c.Sends(c.Rank) && !t.segment.node.isCMADenied.Load() &&
		c.Flags&(transport.Private|transport.OnDevice) == transport.Private &&
		c.Size >= transport.CMAMinRanks && block >= transport.CMAMinBytes && block*c.Size > minBytes
}

// canUseCMA reports whether all senders have published pointers, and all buffers are contiguous.
func (t *Team) canUseCMA(c *transport.Call) bool {
	if !c.Kind.Shape().SrcSplit || c.All&transport.Strided != 0 {
		return false
	}
	first, end := c.Senders(c.Rank)
	for _, s := range t.getCurrentSlots()[first:end] {
		if s.content&pointers == 0 {
			return false
		}
	}
	return true
}

// runCMA has each member fetch its own blocks, and then say whether it could.
func (t *Team) runCMA(w *transport.Waiter, c *transport.Call) error {
	start, node, result := w.Track.Now(), t.segment.node, pointers
	c.CopyLocalBlock(0, c.BlockBytes())
	var in memory.Region
	first, end := c.Senders(c.Rank)
	for i := 0; i < end-first && result == pointers; i++ {
		from := first + (c.Rank+i)%(end-first) // staggered, so that all do not read one rank at once
		blocks, _ := getBlockTables(t.getCurrentSlots()[from], c, 0)
		sender := &node.segment.getRecord(node.local[t.segment.members[from]]).endpoint
		if c.In(&in, from); from != c.Rank && !sender.read(in.Host(), uintptr(blocks[c.Rank])) {
			result = nothing
		}
	}
	w.Track.Span(c.Work(), start)
	if err := t.segment.CheckNotAborted(); err != nil {
		return err
	}
	t.getNextSlot().content = result
	if err := t.runBarrier(w, 0); err != nil {
		return err
	}
	for _, s := range t.getCurrentSlots() {
		if s.content != pointers {
			node.isCMADenied.Store(true)
			return t.runBounceBuffered(w, c)
		}
	}
	return nil
}
