package core

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/internal/bootstrap"
	"github.com/gpucomm/gpucomm/internal/config"
	"github.com/gpucomm/gpucomm/internal/transport/p2p"
	"github.com/gpucomm/gpucomm/staging"
)

// Join is comm.Join.
func Join(ctx context.Context, options config.Options) (_ *Comm, err error) {
	j := new(job)
	if j.settings, err = config.Resolve(options); err != nil {
		return nil, err
	}
	j.Membership, err = bootstrap.Join(ctx, &j.settings, func(localRank int) (*device.Device, error) {
		j.LocalRank = localRank
		return j.device()
	})
	if err != nil {
		return nil, err
	}
	return j.start(ctx)
}

// start makes the job's first communicator, once its ranks have met.
func (j *job) start(ctx context.Context) (*Comm, error) {
	size := len(j.NodeOf)
	engineConfig := p2p.Config{Rank: j.Rank, Size: size, Near: j.Node, Control: j, MaxUnmatched: j.settings.UnmatchedLimit}
	if engineConfig.AllFar = j.settings.Transport == config.TransportMPI; engineConfig.AllFar || slices.Max(j.NodeOf) > 0 {
		engineConfig.Far = j.MPI
	}
	j.engine, j.status, j.pool = p2p.New(engineConfig), j.Node.Status(j.Rank), staging.NewPool(j.settings.StagingLimit)
	j.progressTimer.engine = j.engine
	j.contexts, j.early = map[uint64]*communicator{}, map[uint64][]byte{}
	ranks := make([]int, size)
	for rank := range ranks {
		ranks[rank] = rank
	}
	c, err := j.newCommunicator(worldName, worldContext, ranks, j.Node.GetWorldOffset())
	if err != nil {
		if j.MPI != nil {
			err = errors.Join(err, j.MPI.Close(false))
		}
		return nil, errors.Join(err, j.Node.Close())
	}
	if err := j.exchangeConfig(ctx, c); err != nil {
		c.abort(fmt.Errorf("rank %d could not join: %w", j.Rank, err))
		return nil, errors.Join(err, c.Close())
	}
	c.stats = counters{}
	return c, nil
}
