package core

import (
	"cmp"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/gpucomm/gpucomm/internal/coll/p2pcoll"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/p2p"
)

// formatUnmatched counts the peers' calls that are in c's unexpected queue, and describes the first few.
// The caller must not hold the engine's lock.
func (c *communicator) formatUnmatched() (text string, count int) {
	const maxListed = 4
	var calls []p2p.UnmatchedMessage
	c.job.engine.VisitUnmatched(c.context, func(m p2p.UnmatchedMessage, payload []byte) {
		isCall := m.Tag <= MaxTag || m.Tag >= tagPlans
		if m.Tag == tagCollective || m.Tag == tagLeaders {
			m.Call, isCall = p2pcoll.ParseSignature(payload)
		}
		if isCall && m.Lane <= MaxLane {
			calls = append(calls, m)
		}
	})
	slices.SortStableFunc(calls, func(a, b p2p.UnmatchedMessage) int {
		return cmp.Or(cmp.Compare(a.Peer, b.Peer), cmp.Compare(a.Lane, b.Lane), cmp.Compare(a.Tag, b.Tag))
	})
	var entries []string
	for _, m := range calls[:min(len(calls), maxListed)] {
		entry := fmt.Sprintf("%v from %s", m.Call, c.formatRank(m.Peer))
		if m.Call.Kind == transport.Send {
			entry += fmt.Sprintf(", tag %d", m.Tag)
		}
		entries = append(entries, entry+formatLane(int(m.Lane)))
	}
	if len(calls) > maxListed {
		entries = append(entries, fmt.Sprintf("and %d more", len(calls)-maxListed))
	}
	return strings.Join(entries, "; "), len(calls)
}

// logUnreceived warns of the messages that Close drops, unless a failure explains them.
func (c *communicator) logUnreceived() {
	if c.segment.Broken() {
		return
	}
	if text, count := c.formatUnmatched(); count > 0 {
		slog.Warn("gpucomm: messages were never received at Close", append(c.getLogAttributes(), "count", count, "unmatched", text)...)
	}
}

// getLogAttributes identifies this rank and its communicator in a log record.
func (c *communicator) getLogAttributes() []any {
	if c.context == worldContext {
		return []any{"rank", c.rank}
	}
	return []any{"rank", c.rank, "job_rank", c.job.Rank, "communicator", c.name}
}
