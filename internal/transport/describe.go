package transport

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Describe formats a call. peer is the root of a collective, and tag applies only to a message.
func Describe(call Signature, peer, tag int) string {
	switch call.Kind {
	case Send:
		return fmt.Sprintf("%v to %s, tag %d", call, NameRanks([]int{peer}, 1), tag)
	case Recv, RecvUpTo:
		return fmt.Sprintf("%v from %s, tag %d", call, NameRanks([]int{peer}, 1), tag)
	}
	return call.format(peer)
}

// FormatRanks formats ranks of a communicator, with their jobRanks if those differ.
func FormatRanks(ranks, jobRanks []int) string {
	text := NameRanks(ranks, len(ranks))
	if !slices.Equal(ranks, jobRanks) {
		text += " (job " + NameRanks(jobRanks, len(jobRanks)) + ")"
	}
	return text
}

// NameRanks formats a list of total ranks, of which the first are given, as in "ranks 1, 2 and 9 more".
func NameRanks(ranks []int, total int) string {
	if total == 1 && ranks[0] == AnyRank {
		return "any rank"
	}
	if total == 1 {
		return "rank " + strconv.Itoa(ranks[0])
	}
	names := make([]string, min(len(ranks), 16))
	for i := range names {
		names[i] = strconv.Itoa(ranks[i])
	}
	text := "ranks " + strings.Join(names, ", ")
	if more := total - len(names); more > 0 {
		text += fmt.Sprintf(" and %d more", more)
	}
	return text
}

// Work names what a call spends its time on, for a trace.
func (c *Call) Work() string {
	if c.Reduction != nil {
		return "reduction"
	}
	return "copy"
}
