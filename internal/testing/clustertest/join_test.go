//go:build !nompi

package clustertest

import (
	"context"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// Every rank must get the refusal, and the job must end as quietly as any other.
func TestJoinRefuses(t *testing.T) {
	for name, k := range map[string]struct {
		mpi       string
		placement []int
		odd       func() []comm.Option // on rank 1
		all       []comm.Option
		want      string
	}{
		"another protocol": {mpitest.OpenMPI4, []int{0, 1}, func() []comm.Option { transport.Protocol += 100; return nil }, nil,
			`ranks disagree: rank 0 has gpucomm protocol \d+, .* but rank 1 has gpucomm protocol 1\d\d`},
		"another transport": {mpitest.MPICH4, oneNode(3), func() []comm.Option { return []comm.Option{comm.WithTransport(comm.TransportMPI)} }, nil,
			"rank 0 has GPUCOMM_TRANSPORT=auto, but rank 1 has GPUCOMM_TRANSPORT=mpi"},
		"shm across nodes": {mpitest.MPICH4, []int{0, 1}, nil, []comm.Option{comm.WithTransport(comm.TransportSHM)},
			"shm is for one node, but the job has 2"},
		"a setting that would crash": {mpitest.OpenMPI4, oneNode(2), func() []comm.Option { return []comm.Option{comm.WithGPUAware(comm.AwareAll)} }, nil,
			"GPUCOMM_GPU_AWARE=all would crash"},
	} {
		t.Run(name, func(t *testing.T) {
			job{mpi: mpitest.Find(t, k.mpi), placement: k.placement}.run(t, func(ctx context.Context, rank int) {
				if rank == 1 && k.odd != nil {
					k.all = k.odd()
				}
				_, err := comm.Join(ctx, k.all...)
				require.Regexp(t, k.want, err)
			})
		})
	}
}

func TestSlurmsJobVariablesAloneAreAWorldOfOne(t *testing.T) {
	t.Setenv("SLURM_JOB_ID", "7")
	t.Setenv("SLURM_NTASKS", "4")
	t.Setenv("SLURM_PROCID", "0")
	c, err := comm.Join(t.Context())
	require.NoError(t, err)
	require.Equal(t, 1, c.Size())
	require.Nil(t, c.Info().MPI)
	require.NoError(t, c.Close())
}

func TestJoinFromAProgramThatHasItsOwnMPI(t *testing.T) {
	layouts(t, [][]int{oneNode(5), nil, nil, oneNode(5)}, func(t *testing.T, j job) {
		program := j.mpi.Build(t, "testdata/solver")
		ctx, cancel := context.WithTimeout(t.Context(), ranktest.Limit())
		defer cancel()
		cmd := j.mpi.Command(t, ctx, len(j.placement), program)
		cmd.Env = append(cmd.Env, "GPUCOMM_GPU_AWARE=auto")
		cmd.Stderr = os.Stderr
		output, err := cmd.Output()
		require.NoError(t, err)
		require.ElementsMatch(t, []string{
			"2/3:6,6", "1/3:6,6", "0/3:6,6", // world ranks 0, 2 and 4
			"1/2:4,4", "0/2:4,4", // and 1 and 3
		}, strings.Fields(string(output)))
	})
}
