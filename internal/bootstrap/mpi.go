package bootstrap

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/cuda"
	"github.com/gpucomm/gpucomm/internal/config"
	"github.com/gpucomm/gpucomm/internal/heap"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/mpi"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
)

// joinThroughMPI finds out which ranks share a node, and has those meet at a bootstrap server of their own.
func (j *joiner) joinThroughMPI(ctx context.Context, launch mpi.Launch) (err error) {
	s := j.settings
	j.Launcher = cmp.Or(string(launch.Launcher), "none")
	j.MPI, err = mpi.Open(ctx, mpi.Config{
		Library: s.MPILibrary, FortranComm: s.MPIComm, Device: j.deviceForMPI,
		Awareness: map[string]mpi.Awareness{config.AwareAll: mpi.AwareAll, config.AwareNoReduceOps: mpi.AwareNoReduceOps, config.AwareNo: mpi.AwareNo}[s.Awareness],
	})
	if err != nil {
		return err
	}
	forget := mpi.Forget
	heap.Unmapping.Store(&forget)
	j.Rank = j.MPI.Rank()
	var neighbours []int
	if neighbours, err = j.findNodes(ctx); err == nil {
		err = j.joinNode(ctx, neighbours)
	}
	if err != nil {
		return errors.Join(err, j.MPI.Close(errors.As(err, new(collectiveError))))
	}
	return nil
}

// collectiveError is an error that every rank arrives at. They can then finalise MPI together, and the
// launcher does not kill some before they have said why.
type collectiveError struct{ error }

func (u collectiveError) Unwrap() error { return u.error }

// exchange gives every rank all ranks' texts. Text means the same in any byte order and version.
func (j *joiner) exchange(ctx context.Context, fields ...string) ([][]string, error) {
	const size = 256
	mine := make([]byte, size)
	copy(mine, strings.Join(fields, "\n"))
	all, err := j.MPI.AllGather(ctx, mine)
	var texts [][]string
	for text := range slices.Chunk(all, size) {
		theirs := strings.Split(string(bytes.TrimRight(text, "\x00")), "\n")
		texts = append(texts, append(theirs, make([]string, len(fields))...))
	}
	return texts, err
}

// findNodes sets nodeOf, and returns the ranks of this node.
func (j *joiner) findNodes(ctx context.Context) (neighbours []int, err error) {
	// Ranks can meet if they share a kernel and a network namespace, which abstract sockets live in.
	host, hostErr := os.Hostname()
	boot, bootErr := os.ReadFile("/proc/sys/kernel/random/boot_id")
	network, networkErr := os.Readlink("/proc/self/ns/net")
	if err := errors.Join(hostErr, bootErr, networkErr); err != nil {
		return nil, err
	}
	mine := []string{transport.GetProtocolID(), config.EnvTransport + "=" + j.settings.Transport, fmt.Sprint(string(bytes.TrimSpace(boot)), network, os.Geteuid(), host)}
	all, err := j.exchange(ctx, mine...)
	if err != nil {
		return nil, err
	}
	nodes := map[string]int{}
	for rank, theirs := range all {
		for field := range 2 {
			if theirs[field] != all[0][field] {
				return nil, collectiveError{fmt.Errorf("%w: rank 0 has %s, but rank %d has %s", transport.ErrMismatch, all[0][field], rank, theirs[field])}
			}
		}
		if _, known := nodes[theirs[2]]; !known {
			nodes[theirs[2]] = len(nodes)
		}
		if j.NodeOf = append(j.NodeOf, nodes[theirs[2]]); theirs[2] == all[j.Rank][2] {
			neighbours = append(neighbours, rank)
		}
	}
	if len(nodes) > 1 && j.settings.Transport == config.TransportSHM {
		return nil, collectiveError{fmt.Errorf("%s=shm is for one node, but the job has %d", config.EnvTransport, len(nodes))}
	}
	return neighbours, nil
}

func (j *joiner) joinNode(ctx context.Context, neighbours []int) error {
	j.LocalRank = slices.Index(neighbours, j.Rank)
	var address, failure string
	if j.LocalRank == 0 {
		server, err := shm.NewBootstrapServer(len(neighbours))
		if err != nil {
			failure = err.Error()
		} else {
			defer server.Close()
			address = server.Address()
		}
	}
	all, err := j.exchange(ctx, address, failure)
	if err != nil {
		return err
	}
	for rank, theirs := range all {
		if theirs[1] != "" {
			return collectiveError{fmt.Errorf("rank %d: %s", rank, theirs[1])}
		}
	}
	if j.Node, err = shm.Join(ctx, all[neighbours[0]][0], j.LocalRank, len(neighbours)); err != nil {
		return err
	}
	j.Node.Place(neighbours, len(all))
	return nil
}

// deviceForMPI opens the GPU before MPI_Init, when only the launcher can say which it is.
func (j *joiner) deviceForMPI(launch mpi.Launch) (mpi.DeviceContext, error) {
	if launch.LocalRank == mpi.Unstated && j.settings.OpenDevice == nil {
		return nil, errors.New("the launcher does not state the local rank, which picks the GPU")
	}
	j.LocalRank = max(launch.LocalRank, 0)
	d, err := j.openDevice(j.LocalRank)
	if err != nil || d.Info().Backend != config.BackendCUDA {
		return nil, err
	}
	return &boundDevice{device: d}, nil
}

type boundDevice struct {
	device  *device.Device
	release func()
}

func (b *boundDevice) Enter() (err error) {
	b.release, err = cuda.BindRelaxed(b.device)
	return err
}

func (b *boundDevice) Leave() { b.release() }
