package coll

import "github.com/gpucomm/gpucomm/internal/transport/nccl"

// ncclAlgorithm gives device pointers to NCCL. NCCL matches calls only by their order, so every run
// needs the header exchange.
type ncclAlgorithm struct{}

func (ncclAlgorithm) Check(q Query) string {
	if q.Caps.NCCL == nil || !nccl.Runs(q.Kind) || checkLibrary(q, q.Caps.NCCL) != "" {
		return notApplicable
	}
	return ""
}

func (ncclAlgorithm) Init(r *Run) (Executable, error) { return r.NCCL, nil }
