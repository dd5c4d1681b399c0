package coll

import "github.com/gpucomm/gpucomm/internal/memory"

// mpiAlgorithm gives device pointers to a GPU-aware MPI, which knows nothing of streams.
type mpiAlgorithm struct {
	hostOnly
	stateless
}

func (mpiAlgorithm) Check(q Query) string {
	if q.Caps.Maps {
		return notApplicable
	}
	return checkLibrary(q, q.Caps)
}

func (a mpiAlgorithm) Init(*Run) (Executable, error) { return a, nil }

func (mpiAlgorithm) Run(r *Run) error {
	c := r.Call
	if err := r.Fence.Wait(r.Waiter); err != nil {
		return err
	}
	if c.Reduction == nil && c.Feeds(c.Rank, c.Rank) {
		var in, out memory.Region
		c.In(&in, c.Rank)
		c.Out(&out, c.Rank)
		if err := r.Copy(&in, &out); err != nil {
			return err
		}
	}
	return r.Team.Run(r.Waiter, c)
}
