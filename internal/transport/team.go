package transport

import (
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/memory"
)

// Team runs collectives among a fixed set of ranks, one at a time and in the same order on each.
// After an error it is never used again.
type Team interface {
	// ExchangeHeaders exchanges headers, fails with a [Mismatch] if they differ, and sets c.All. It touches no
	// buffer unless all are on the host; then a small payload rides along, and the call is done.
	ExchangeHeaders(w *Waiter, c *Call) (done bool, err error)
	// Run finishes the call that ExchangeHeaders has just left undone. It takes device memory only as far as
	// the transport's capabilities say.
	Run(w *Waiter, c *Call) error
}

// Do runs a whole call on g.
func Do(g Team, w *Waiter, c *Call) error {
	if done, err := g.ExchangeHeaders(w, c); done || err != nil {
		return err
	}
	return g.Run(w, c)
}

// AllReduceFlags is a barrier among the ranks of c that returns the union of their flags. It uses step as scratch.
func AllReduceFlags(g Team, w *Waiter, c, step *Call, flags Flags) (Flags, error) {
	*step = Call{Signature: Signature{Kind: Barrier}, Label: c.Header(), Rank: c.Rank, Size: c.Size, Flags: flags}
	_, err := g.ExchangeHeaders(w, step)
	return step.All, err
}

// Part is one message of an [Exchanger].
type Part struct {
	Peer int // in the group
	Send bool
	// UpTo lets a receive match a shorter message. Data is then cut to its length.
	UpTo bool
	Data memory.Region
}

// Exchanger is the point-to-point layer that any collective can be built on.
type Exchanger interface {
	// Exchange moves all parts together. Messages between two ranks match in order.
	Exchange(w *Waiter, parts []Part) error
}

// StreamOp is a device operation, agreed by all its ranks, that is left to the buffers' stream.
type StreamOp interface {
	// Queue puts one of [Phases] phases on the stream. Operations that progress together queue each
	// phase for all before the next, so that no wait comes ahead of what a peer needs first.
	Queue(s driver.Stream, phase int) error
	// Serve does the host's share and returns when the stream has passed the operation. It may run
	// beside Queue, and makes no driver call, since one could wait for the very stream that waits for it.
	Serve(w *Waiter) error
	// UnblockStream lets the stream pass every wait of the operation, after a failure.
	UnblockStream()
}

// Phases is the number of phases of a [StreamOp] operation: announce, move, and wait for peers.
const Phases = 3
