// Package transport is what the layers of a call share: the untyped descriptor of an operation, the
// table of what each kind reads and writes, and the interface of a group of ranks.
package transport

import "fmt"

// Kind is a kind of operation.
type Kind uint8

// The kinds. Those up to ExclusiveScan are the collectives that a [Team] runs.
const (
	Barrier Kind = iota + 1
	Broadcast
	Gather
	GatherV
	Scatter
	ScatterV
	AllGather
	AllGatherV
	AllToAll
	AllToAllV
	Reduce
	AllReduce
	ReduceScatter
	Scan
	ExclusiveScan
	Send
	Recv
	RecvUpTo
	Pull
	Push
	Split
	Plan
	Fold
	Flush
	Close
	// Kinds bounds the kinds.
	Kinds
)

// Shape says which blocks of a collective go where. Every transport, the staging pipeline and the
// argument checks work from it, so a new collective needs little more than a row in shapes.
type Shape struct {
	Name     string
	FromRoot bool // only the root sends
	ToRoot   bool // only the root receives
	SrcSplit bool // src has a block for each receiver, not one for all
	DstSplit bool // dst has a block for each sender
	IsVector bool // blocks differ in length
	Reduces  bool // a receiver combines what it gets, in rank order
	Prefix   bool // a receiver gets nothing from higher ranks
	NotSelf  bool // nor from itself
}

var shapes = [256]Shape{
	Barrier:       {Name: "Barrier"},
	Broadcast:     {Name: "Broadcast", FromRoot: true},
	Gather:        {Name: "Gather", ToRoot: true, DstSplit: true},
	GatherV:       {Name: "GatherV", ToRoot: true, DstSplit: true, IsVector: true},
	Scatter:       {Name: "Scatter", FromRoot: true, SrcSplit: true},
	ScatterV:      {Name: "ScatterV", FromRoot: true, SrcSplit: true, IsVector: true},
	AllGather:     {Name: "AllGather", DstSplit: true},
	AllGatherV:    {Name: "AllGatherV", DstSplit: true, IsVector: true},
	AllToAll:      {Name: "AllToAll", SrcSplit: true, DstSplit: true},
	AllToAllV:     {Name: "AllToAllV", SrcSplit: true, DstSplit: true, IsVector: true},
	Reduce:        {Name: "Reduce", Reduces: true, ToRoot: true},
	AllReduce:     {Name: "AllReduce", Reduces: true},
	ReduceScatter: {Name: "ReduceScatter", Reduces: true, SrcSplit: true},
	Scan:          {Name: "Scan", Reduces: true, Prefix: true},
	ExclusiveScan: {Name: "ExclusiveScan", Reduces: true, Prefix: true, NotSelf: true},
	Send:          {Name: "Send"},
	Recv:          {Name: "Recv"},
	RecvUpTo:      {Name: "RecvUpTo"},
	Pull:          {Name: "Pull"},
	Push:          {Name: "Push", Reduces: true},
	Split:         {Name: "Split"},
	Plan:          {Name: "Plan"},
	Fold:          {Name: "Fold"},
	Flush:         {Name: "Flush"},
	Close:         {Name: "Close"},
}

// Shape returns k's row of the table.
func (k Kind) Shape() *Shape { return &shapes[k] }

// Collective reports whether a [Team] runs k.
func (k Kind) Collective() bool { return Barrier <= k && k <= ExclusiveScan }

// Message reports whether k is a send or a receive.
func (k Kind) Message() bool { return Send <= k && k <= RecvUpTo }

// String returns the name of the operation.
func (k Kind) String() string {
	if name := shapes[k].Name; name != "" {
		return name
	}
	return fmt.Sprintf("Kind(%d)", uint8(k))
}

// Rooted reports whether the operation takes a root.
func (s *Shape) Rooted() bool { return s.FromRoot || s.ToRoot }

// Packed returns how many blocks a sender packs: none for itself.
func (s *Shape) Packed(size int) int {
	if s.SrcSplit {
		return max(size-1, 1)
	}
	return 1
}

// Place returns which of the blocks that one rank packs is for another.
func (s *Shape) Place(from, to int) int {
	switch {
	case !s.SrcSplit:
		return 0
	case to > from:
		return to - 1
	}
	return to
}

// FeedsOthers reports whether any other rank gets a block from rank.
func (s *Shape) FeedsOthers(rank, root, size int) bool {
	switch {
	case s.ToRoot:
		return rank != root
	case s.FromRoot:
		return rank == root
	}
	return !s.Prefix || rank < size-1
}

// Senders returns the range of ranks that rank gets blocks from.
func (s *Shape) Senders(rank, root, size int) (first, end int) {
	switch {
	case s.ToRoot && rank != root:
		return 0, 0
	case s.FromRoot:
		return root, root + 1
	case s.NotSelf:
		return 0, rank
	case s.Prefix:
		return 0, rank + 1
	}
	return 0, size
}
