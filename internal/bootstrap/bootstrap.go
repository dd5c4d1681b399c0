// Package bootstrap finds a rank's job: its launcher, its rank, the node of every rank, and the
// shared memory and MPI library that reach them.
package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/internal/config"
	"github.com/gpucomm/gpucomm/internal/transport/mpi"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
)

// Membership is a rank's position in its job.
type Membership struct {
	Launcher        string
	Rank, LocalRank int
	NodeOf          []int // by rank
	Goroutines      bool  // the ranks share this process
	Node            *shm.Node
	MPI             *mpi.World // nil without it
}

type joiner struct {
	Membership
	settings   *config.Settings
	openDevice func(localRank int) (*device.Device, error)
}

// Join waits for the job's other processes. It calls openDevice if MPI needs the GPU before MPI_Init.
func Join(ctx context.Context, s *config.Settings, openDevice func(localRank int) (*device.Device, error)) (Membership, error) {
	launch, err := mpi.Detect()
	if err == nil {
		err = config.ClaimTrace(s.TracePath)
	}
	if err != nil {
		return Membership{}, err
	}
	j := &joiner{settings: s, openDevice: openDevice}
	connect := func() error { return j.connect(ctx, launch) }
	if launch.Launched() {
		err = mpi.Claim(connect)
	} else {
		err = connect()
	}
	return j.Membership, err
}

// JoinGoroutines returns the memberships of rankCount ranks in this process.
func JoinGoroutines(s *config.Settings, rankCount int) ([]Membership, error) {
	if s.Transport == config.TransportMPI {
		return nil, errNeedsMPILauncher
	}
	nodes, err := shm.NewLocal(rankCount)
	members := make([]Membership, len(nodes))
	for rank, node := range nodes {
		members[rank] = Membership{Launcher: "comm.Run", Rank: rank, LocalRank: rank, NodeOf: make([]int, rankCount), Goroutines: rankCount > 1, Node: node}
	}
	return members, err
}

// connect finds the job's other ranks, in the way that launch provides.
func (j *joiner) connect(ctx context.Context, launch mpi.Launch) error {
	switch s := j.settings; {
	case s.MPIComm != nil:
	case launch.Launcher == mpi.GpucommRun:
		return j.joinBootstrapServer(ctx, os.Getenv(shm.EnvJob))
	case launch.Launched():
	case s.Transport != config.TransportMPI:
		nodes, err := shm.NewLocal(1)
		if err == nil {
			j.Launcher, j.Node, j.NodeOf = "none", nodes[0], []int{0}
		}
		return err
	case mpi.HasClaims(): // MPI_Init would connect as the ancestor's rank
		return errNeedsMPILauncher
	}
	return j.joinThroughMPI(ctx, launch)
}

func (j *joiner) joinBootstrapServer(ctx context.Context, address string) error {
	rank, rankErr := strconv.Atoi(os.Getenv(shm.EnvRank))
	size, sizeErr := strconv.Atoi(os.Getenv(shm.EnvSize))
	switch {
	case rankErr != nil || sizeErr != nil || size < 1 || size > shm.MaxRanks:
		return fmt.Errorf("%s is set, but %s and %s do not name a rank of a job", shm.EnvJob, shm.EnvRank, shm.EnvSize)
	case j.settings.Transport == config.TransportMPI:
		return errNeedsMPILauncher
	}
	var err error
	j.Launcher, j.Rank, j.LocalRank, j.NodeOf = string(mpi.GpucommRun), rank, rank, make([]int, size)
	j.Node, err = shm.Join(ctx, address, rank, size)
	return err
}

var errNeedsMPILauncher = errors.New(config.EnvTransport + "=mpi needs ranks that MPI's own launcher started, such as mpirun")
