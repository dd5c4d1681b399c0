package conformance

// Operations lists every operation. SendRecv and RecvUpTo pass a block around a ring, as a send to the
// next rank followed by a receive. Pull and Push have Count owned elements and Count scattered copies.
var Operations = []string{
	"SendRecv", "RecvUpTo", "Barrier", "Broadcast", "Gather", "GatherV", "Scatter", "ScatterV",
	"AllGather", "AllGatherV", "AllToAll", "AllToAllV",
	"Reduce", "AllReduce", "ReduceScatter", "Scan", "ExclusiveScan", "Pull", "Push",
}

// Reduces reports whether an operation takes an operator.
func Reduces(operation string) bool { return shapes[operation].reduces }

// shape is the oracle's own account of an operation, which owes nothing to the library's.
type shape struct {
	feeds              func(from, to, root, size int) bool
	srcSplit, dstSplit bool // that side has a block for each rank
	varying, reduces   bool
	separate           bool // it has no in-place form
	sparse             bool
	rooted             bool
}

func everyone(_, _, _, _ int) bool       { return true }
func nobody(_, _, _, _ int) bool         { return false }
func fromRoot(from, _, root, _ int) bool { return from == root }
func toRoot(_, to, root, _ int) bool     { return to == root }
func toNext(from, to, _, size int) bool  { return (from+1)%size == to }

var shapes = map[string]shape{
	"SendRecv":      {feeds: toNext, separate: true},
	"RecvUpTo":      {feeds: toNext, separate: true},
	"Barrier":       {feeds: nobody},
	"Broadcast":     {feeds: fromRoot, rooted: true},
	"Gather":        {feeds: toRoot, rooted: true, dstSplit: true},
	"GatherV":       {feeds: toRoot, rooted: true, dstSplit: true, varying: true},
	"Scatter":       {feeds: fromRoot, rooted: true, srcSplit: true},
	"ScatterV":      {feeds: fromRoot, rooted: true, srcSplit: true, varying: true},
	"AllGather":     {feeds: everyone, dstSplit: true},
	"AllGatherV":    {feeds: everyone, dstSplit: true, varying: true},
	"AllToAll":      {feeds: everyone, srcSplit: true, dstSplit: true, separate: true},
	"AllToAllV":     {feeds: everyone, srcSplit: true, dstSplit: true, separate: true, varying: true},
	"Reduce":        {feeds: toRoot, rooted: true, reduces: true},
	"AllReduce":     {feeds: everyone, reduces: true},
	"ReduceScatter": {feeds: everyone, reduces: true, srcSplit: true},
	"Scan":          {feeds: func(from, to, _, _ int) bool { return from <= to }, reduces: true},
	"ExclusiveScan": {feeds: func(from, to, _, _ int) bool { return from < to }, reduces: true},
	"Pull":          {feeds: everyone, sparse: true, separate: true},
	"Push":          {feeds: everyone, sparse: true, separate: true, reduces: true},
}
