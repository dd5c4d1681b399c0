// Package link is the least that a transport offers: ordered frames between pairs of ranks.
// Matching, tags, lanes, cancellation and every collective are built once, above it.
//
// Ranks here are those of the whole job. The caller makes one call at a time, from any goroutine,
// and no call waits for a peer.
package link

import "unsafe"

// Link carries frames, in order for each pair of ranks.
type Link interface {
	// MaxFrame is the longest frame in bytes.
	MaxFrame() int
	// Reserve returns 8-byte aligned space for a frame of n bytes to peer, or nil while there is none.
	Reserve(peer, n int) []byte
	// Commit sends the frame that was reserved last.
	Commit(peer int) error
	// Poll passes a bounded number of arrived frames to r, and reports whether anything moved.
	Poll(r Receiver) (moved bool, err error)
	// Flushed reports whether every committed frame arrives without further calls to Poll.
	Flushed() bool
}

// Receiver takes frames from a [Link].
type Receiver interface {
	// Deliver handles a frame, which is 8-byte aligned and valid only during the call. It may call
	// Reserve and Commit. Poll stops early if it returns false.
	Deliver(peer int, frame []byte) (more bool)
}

// ZeroCopyLink moves long contiguous runs between memory that is off the Go heap, with no copy of ours.
type ZeroCopyLink interface {
	// StartSend starts to send n bytes. The receiver chooses id, below [MaxTransferID], and has no
	// other transfer from this rank under it.
	StartSend(peer, id int, ptr unsafe.Pointer, n int) (Transfer, error)
	// StartEmptySend completes the peer's receive of n bytes under id without writing any.
	StartEmptySend(peer, id, n int) (Transfer, error)
	// StartRecv starts to receive what StartSend sends.
	StartRecv(peer, id int, ptr unsafe.Pointer, n int) (Transfer, error)
	// Test advances t and reports whether it has ended, after which t means nothing. A transfer
	// cannot be cancelled: the memory of one that is abandoned must stay allocated.
	Test(t Transfer) (done bool, err error)
}

// Transfer names a transfer that a [ZeroCopyLink] has started.
type Transfer int32

// MaxTransferID bounds the ids of zero-copy transfers, within the 32,767 tags that every MPI has.
const MaxTransferID = 32000
