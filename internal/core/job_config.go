package core

import (
	"context"
	"fmt"
	"slices"

	"github.com/gpucomm/gpucomm/internal/coll/mpicoll"
	"github.com/gpucomm/gpucomm/internal/config"
	"github.com/gpucomm/gpucomm/internal/setting"
	"github.com/gpucomm/gpucomm/internal/trace"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/mpi"
	"github.com/gpucomm/gpucomm/reduceops"
	"github.com/gpucomm/gpucomm/staging"
)

// jobConfig is a rank's settings that bind all ranks.
type jobConfig struct {
	awareness, stagingLimit int
	nccl, reproducible      bool
	// Whether its MPI takes device pointers, and whether it looks at pointers with CUDA calls.
	messages, reductions, callsCUDA bool
}

// exchangeConfig makes the most cautious of all ranks' settings this rank's.
func (j *job) exchangeConfig(ctx context.Context, c *Comm) error {
	s := &j.settings
	if s.TracePath != "" {
		if err := trace.Create(s.TracePath); err != nil {
			return fmt.Errorf("%s: %w", config.EnvTrace, err)
		}
	}
	all := make([]jobConfig, c.Size())
	mine := &all[j.Rank]
	*mine = jobConfig{
		awareness: slices.Index(config.Awarenesses, s.Awareness), stagingLimit: s.StagingLimit,
		nccl: s.Transport == config.TransportNCCL, reproducible: s.Reproducible,
	}
	var library mpi.Capabilities
	if j.MPI != nil {
		library = j.MPI.Capabilities()
		trusts := func(support mpi.Support) bool {
			return support.Device || !support.Crashes && (s.Awareness == config.AwareAll || s.Awareness == config.AwareNoReduceOps)
		}
		mine.messages, mine.reductions = trusts(library.PointToPoint), trusts(library.Reductions)
		mine.callsCUDA = !library.PointToPoint.Crashes && s.Backend == config.BackendCUDA
	}
	own := *mine
	if err := c.Do(ctx, newAllGather(all, j.Rank)); err != nil {
		return err
	}
	common := own
	for rank, t := range all {
		if t.nccl != own.nccl {
			return fmt.Errorf("%w: only one of ranks %d and %d has %s=nccl", ErrMismatch, j.Rank, rank, config.EnvTransport)
		}
		common = jobConfig{
			min(max(common.awareness, t.awareness), len(config.Awarenesses)-1), max(min(common.stagingLimit, t.stagingLimit), staging.MinLimit),
			t.nccl, common.reproducible || t.reproducible,
			common.messages && t.messages, common.reductions && t.reductions, common.callsCUDA || t.callsCUDA,
		}
	}
	j.applyConfig(own, common, &library)
	c.setCapabilities()
	if s.TracePath != "" {
		var err error
		if j.trace, err = trace.Open(s.TracePath, j.Rank); err != nil {
			return fmt.Errorf("%s: %w", config.EnvTrace, err)
		}
	}
	return j.loadNCCL(ctx, c)
}

func (j *job) applyConfig(own, common jobConfig, library *mpi.Capabilities) {
	s := &j.settings
	s.Awareness, s.Reproducible, j.pool = config.Awarenesses[common.awareness], common.reproducible, staging.NewPool(common.stagingLimit)
	s.Override(config.EnvGPUAware, s.Awareness, common.awareness != own.awareness)
	s.Override(config.EnvStagingLimit, setting.FormatSize(common.stagingLimit), common.stagingLimit != own.stagingLimit)
	s.Override(config.EnvReproducible, "yes", common.reproducible != own.reproducible)

	j.nearCaps = j.capabilities(config.TransportSHM)
	j.nearCaps.Maps = true
	j.farCaps = j.capabilities(config.TransportMPI)
	j.farCaps.NeedsExportable = s.Awareness != config.AwareAll
	why := func(support mpi.Support, here bool) string {
		if here {
			return "the MPI library of another rank does not take device pointers"
		}
		return support.Evidence
	}
	if !common.reductions {
		j.farCaps.Refuse(transport.Reductions, why(library.Reductions, own.reductions))
	}
	for class := range transport.Classes { // collectives are made of messages
		if !common.messages {
			j.farCaps.Refuse(class, why(library.PointToPoint, own.messages))
		}
	}
	j.farCaps.Reduces = func(kind transport.Kind, t reduceops.Type, op reduceops.Operator) bool {
		return mpicoll.Runs(kind) && library.Computes(t, op) && !s.Reproducible
	}
	// A stream that waits for MPI must not hold up the CUDA calls that MPI makes.
	j.mayStall.Store(!common.callsCUDA || j.engine.NearOnly())
}

// capabilities returns what the awareness setting leaves of a transport that takes everything.
func (j *job) capabilities(name string) transport.Capabilities {
	caps := transport.Capabilities{Name: name}
	for class := range transport.Classes {
		if aware := j.settings.Awareness; aware == config.AwareNo || aware == config.AwareNoReduceOps && class == transport.Reductions {
			caps.Refuse(class, config.EnvGPUAware+"="+aware)
		}
	}
	return caps
}
