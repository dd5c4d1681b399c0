package coll

// hostAlgorithm leaves host memory to the team's transport: shared memory, hier or p2pcoll.
type hostAlgorithm struct {
	hostOnly
	stateless
}

func (hostAlgorithm) Check(q Query) string {
	if !q.isOnHost() {
		return notApplicable
	}
	return ""
}

func (a hostAlgorithm) Init(*Run) (Executable, error) { return a, nil }
func (hostAlgorithm) Run(r *Run) error                { return r.Team.Run(r.Waiter, r.Call) }
