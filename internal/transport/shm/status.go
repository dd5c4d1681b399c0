package shm

import (
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/gpucomm/gpucomm/internal/transport"
)

// Status is what a rank shows of itself, for explaining a stall. It is written without locks, so a
// reader may see a mix of two moments; it is only ever a hint.
type Status struct {
	call               transport.Signature
	peer, tag          int32
	left               atomic.Bool
	exitFutex          exitFutex
	isSecondaryFailure atomic.Bool
	awaited            [8]int32
	count              int32
	waitingAt          int64
}

// Called notes a rank's latest call. Peer and tag count for point-to-point only.
func (s *Status) Called(call *transport.Signature, peer, tag int) {
	s.call.Set(call)
	s.peer, s.tag = int32(peer), int32(tag)
}

// Waiting notes the job ranks that a rank is waiting for now.
func (s *Status) Waiting(awaited []int) {
	for i, rank := range awaited[:min(len(awaited), len(s.awaited))] {
		s.awaited[i] = int32(rank)
	}
	s.count, s.waitingAt = int32(len(awaited)), time.Now().UnixNano()
}

// Resumed notes that a wait has succeeded.
func (s *Status) Resumed() { s.waitingAt = 0 }

// MarkSecondaryFailure notes that the rank has had an error because of another rank.
func (s *Status) MarkSecondaryFailure() { s.isSecondaryFailure.Store(true) }

// LastCall describes the rank's latest call.
func (s *Status) LastCall() string {
	if s.call.Kind == 0 {
		return "nothing yet"
	}
	return transport.Describe(s.call, int(s.peer), int(s.tag))
}

// getAwaited returns the first of the total ranks that the rank was waiting for a moment ago.
func (s *Status) getAwaited() (first []int32, total int, waiting bool) {
	total = max(int(s.count), 0)
	return s.awaited[:min(total, len(s.awaited))], total, time.Now().UnixNano()-s.waitingAt < int64(250*time.Millisecond)
}

func (s *Status) describeActivity() string {
	first, total, waiting := s.getAwaited()
	if !waiting {
		return "not in a wait"
	}
	if total == 0 {
		return "waiting for its device"
	}
	var ranks []int
	for _, rank := range first {
		ranks = append(ranks, int(rank))
	}
	return "waiting for " + transport.NameRanks(ranks, total)
}

// Awaited returns the first few job ranks that this rank was waiting for a moment ago.
func (n *Node) Awaited() (ranks []int) {
	first, _, waiting := n.Status(n.Rank()).getAwaited()
	for _, rank := range first {
		if waiting && rank >= 0 && int(rank) < len(n.local) {
			ranks = append(ranks, int(rank))
		}
	}
	return ranks
}

// Follow goes from the job ranks in ranks to those that they are waiting for in turn, as far as this
// node can see, and appends each once. This rank is among them if the waits form a cycle.
func (n *Node) Follow(ranks []int) []int { return n.follow(ranks, 0) }

// IsAwaitedSince reports whether this rank waits for a job rank, directly or through others. Only waits
// confirmed after since (in Unix nanoseconds) count, as a descheduled rank shows a wait that may be over.
func (n *Node) IsAwaitedSince(rank int, since int64) bool {
	return n.Status(n.Rank()).waitingAt > since && slices.Contains(n.follow(n.Awaited(), since), rank)
}

func (n *Node) follow(ranks []int, since int64) []int {
	for i := 0; i < len(ranks); i++ {
		if !n.Relays(ranks[i]) || n.Status(ranks[i]).waitingAt <= since {
			continue
		}
		next, _, _ := n.Status(ranks[i]).getAwaited()
		for _, rank := range next {
			if rank >= 0 && int(rank) < len(n.local) && !slices.Contains(ranks, int(rank)) {
				ranks = append(ranks, int(rank))
			}
		}
	}
	return ranks
}

// Relays reports whether a job rank is another of this node that is itself waiting for ranks.
func (n *Node) Relays(rank int) bool {
	if rank < 0 || rank == n.Rank() || !n.Has(rank) {
		return false
	}
	_, total, waiting := n.Status(rank).getAwaited()
	return waiting && total > 0
}

// HasSecondaryFailure reports whether a rank has had an error because of another. If it then fails, it is not
// the first to, even if its process is the first to end.
func (b *BootstrapServer) HasSecondaryFailure(rank int) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.segment != nil && b.segment.getRecord(rank).isSecondaryFailure.Load()
}

// formatReport is a table of what every rank is doing.
func (s *segment) formatReport() string {
	var table strings.Builder
	fmt.Fprintf(&table, "%-5s %-32s %s\n", "rank", "state", "last call")
	for rank := range s.size {
		status := &s.getRecord(rank).Status
		state := status.describeActivity()
		switch {
		case status.left.Load():
			state = "closed"
		case !s.isAlive(rank):
			state = "dead"
		}
		fmt.Fprintf(&table, "%-5d %-32s %s\n", rank, state, status.LastCall())
	}
	return table.String()
}
