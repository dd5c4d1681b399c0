package conformance

import (
	"slices"

	"github.com/gpucomm/gpucomm/comm"
)

// Route returns the route that Explain predicts.
func (t *Trial) Route() comm.Route { return t.comm.Explain(t.Ops(t.Root)[0]) }

// GetRouteTaken returns the route of the runs since before was read from Stats. No other operation of
// the same name may have run on the communicator in between.
func (t *Trial) GetRouteTaken(before comm.Stats) comm.Route {
	operation, taken := t.Operation, ""
	if operation == "SendRecv" || operation == "RecvUpTo" {
		operation = "Send"
	}
	for _, row := range t.comm.Stats().Operations {
		if row.Operation == operation && !slices.Contains(before.Operations, row) {
			taken = row.Route
		}
	}
	if taken == "" {
		return comm.Route{Reason: "Stats counted no " + operation}
	}
	// Stats has only the route's name, so the transport and the reason come from Explain.
	route := t.Route()
	if taken == comm.TransportNCCL {
		route.Transport = taken
	} else if route.Transport == comm.TransportNCCL { // Explain does not know the peers' memory
		route.Transport = t.comm.Explain(comm.Barrier()).Transport
	}
	if taken == "staged" && !route.Staged {
		route.Reason = "the direct route failed between some ranks"
	}
	route.Direct, route.Staged = taken == "direct" || taken == comm.TransportNCCL, taken == "staged"
	return route
}
