package coll

import (
	"github.com/gpucomm/gpucomm/internal/coll/p2pcoll"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// p2pAlgorithm moves a prepared collective's host memory between nodes as messages with no header.
type p2pAlgorithm struct{ hostAlgorithm }

func (p2pAlgorithm) Check(q Query) string {
	shape := q.Kind.Shape()
	if q.PreparedID == 0 || !q.isOnHost() || q.Caps.Maps || !q.Kind.Collective() || q.Kind == transport.Barrier || shape.Reduces {
		return notApplicable
	}
	// Short blocks among all ranks take fewer messages inline in the headers, and a long Broadcast
	// crosses the network once for each node in its lane.
	isInline := p2pcoll.IsInline(&transport.Call{Signature: q.Signature, Size: q.Size})
	if isInline && !shape.Rooted() && !shape.IsVector || !isInline && q.Kind == transport.Broadcast {
		return notApplicable
	}
	return ""
}
