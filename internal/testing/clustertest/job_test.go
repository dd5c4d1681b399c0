//go:build !nompi

package clustertest

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/internal/transport/mpi"
)

// A job is a launch of the running test, which the parent describes and each rank describes again.
type job struct {
	mpi       mpitest.MPI
	placement []int // the node of each rank; if all are 0, the ranks need no namespace
	env       []string
	// unclean ranks leave MPI unfinalised, so the launcher may complain and end them as it sees fit.
	unclean bool
	// prepare runs in the parent before the launch, and meanwhile during it.
	prepare   func(*exec.Cmd)
	meanwhile func(context.Context, *mpitest.Cluster)
}

func oneNode(ranks int) []int { return make([]int, ranks) }

const overMPI = "GPUCOMM_TRANSPORT=mpi"

func (j job) command(t *testing.T, ctx context.Context) (cmd *exec.Cmd, cluster *mpitest.Cluster) {
	if args, nodes := ranktest.Args(t), slices.Max(j.placement)+1; nodes > 1 {
		cluster = mpitest.NewCluster(t, nodes)
		cmd = cluster.Command(ctx, j.mpi, j.placement, args[0], args[1:]...)
	} else {
		cmd = j.mpi.Command(t, ctx, len(j.placement), args[0], args[1:]...)
	}
	t.Setenv(meetingVariable, t.TempDir())
	cmd.Env = slices.Concat(cmd.Env, ranktest.Env(), []string{
		meetingVariable + "=" + os.Getenv(meetingVariable), "GPUCOMM_GPU_AWARE=auto", "GPUCOMM_DEVICE=sim",
		"OMPI_MCA_odls_base_sigkill_timeout=0",
	}, j.env)
	if j.prepare != nil {
		j.prepare(cmd)
	}
	return cmd, cluster
}

// run fails the test unless f passes on every rank. It returns the nodes, if there were several.
func (j job) run(t *testing.T, f func(ctx context.Context, rank int)) *mpitest.Cluster {
	t.Helper()
	ranktest.Child(t, func(ctx context.Context) {
		launch, err := mpi.Detect()
		require.NoError(t, err)
		defer func() {
			if t.Failed() {
				announce(t, "failed", 0)
			}
		}()
		if f(ctx, launch.Rank); !t.Failed() {
			announce(t, "passed", launch.Rank)
		}
		for rank := 0; j.unclean && rank < len(j.placement); rank++ {
			await(t, ctx, "passed", rank)
		}
	})
	ctx, cancel := context.WithTimeout(t.Context(), ranktest.Limit())
	defer cancel()
	cmd, cluster := j.command(t, ctx)
	log, err := os.Create(note("output", 0)) // not a pipe, which ranks behind a cut link would hold open
	require.NoError(t, err)
	defer log.Close()
	output := func() string {
		text, _ := os.ReadFile(log.Name())
		return string(text)
	}
	defer func() {
		if t.Failed() {
			t.Log(output())
		}
	}()
	cmd.Stdout, cmd.Stderr = log, log
	require.NoError(t, cmd.Start())
	if j.meanwhile != nil {
		j.meanwhile(ctx, cluster)
		_ = cmd.Process.Kill() // it may have lost a node, whose ranks end with the cluster
	}
	err = cmd.Wait()
	for rank := range j.placement {
		require.FileExists(t, note("passed", rank))
	}
	if !j.unclean {
		require.NoError(t, err)
		for line := range strings.Lines(output()) {
			require.Regexp(t, `^PASS\n|^ranktest: |^coverage:|Warning: setpgid`, line)
		}
	}
	return cluster
}

// runUntilFailure requires that the launcher ends the job with an error, and returns its output.
func (j job) runUntilFailure(t *testing.T) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), ranktest.Limit()/2)
	defer cancel()
	cmd, _ := j.command(t, ctx)
	output, err := cmd.CombinedOutput()
	require.Error(t, err, "%s", output)
	require.NoError(t, ctx.Err(), "%s", output)
	return string(output)
}

// joined is run for ranks that join, and close after f.
func (j job) joined(t *testing.T, f func(context.Context, *comm.Comm), opts ...comm.Option) *mpitest.Cluster {
	t.Helper()
	return j.run(t, func(ctx context.Context, rank int) {
		c, err := comm.Join(ctx, opts...)
		require.NoError(t, err)
		require.Equal(t, [2]int{rank, len(j.placement)}, [2]int{c.Rank(), c.Size()})
		f(ctx, c)
		require.NoError(t, c.Close())
	})
}

// Ranks and the parent also meet through files, which works where MPI no longer does.
const meetingVariable = "GPUCOMM_TEST_MEETING"

func note(name string, rank int) string {
	return filepath.Join(os.Getenv(meetingVariable), fmt.Sprint(name, "-", rank))
}

func announce(t *testing.T, name string, rank int, text ...any) {
	t.Helper()
	require.NoError(t, os.WriteFile(note(name, rank), fmt.Append(nil, text...), 0o600))
}

func await(t *testing.T, ctx context.Context, name string, rank int) {
	t.Helper()
	for ; ; time.Sleep(2 * time.Millisecond) {
		if _, err := os.Stat(note(name, rank)); err == nil {
			return
		}
		require.NoFileExists(t, note("failed", 0), "waiting for %q from rank %d", name, rank)
		require.NoError(t, ctx.Err(), "waiting for %q from rank %d", name, rank)
	}
}

// layouts gives each MPI one of the placements in turn, which leaves it out if nil. Under -long each gets all.
func layouts(t *testing.T, placements [][]int, f func(*testing.T, job)) {
	for i, name := range mpitest.Names() {
		for k, placement := range placements {
			if placement != nil && (k == i%len(placements) || testenv.IsLong() && (k == 0 || !slices.Equal(placement, placements[0]))) {
				t.Run(name+"-"+strings.ReplaceAll(strings.Trim(fmt.Sprint(placement), "[]"), " ", ""), func(t *testing.T) {
					f(t, job{mpi: mpitest.Find(t, name), placement: placement})
				})
			}
		}
	}
}

// cases returns how many random cases to run, where n suits an ordinary run.
func cases(n int) int {
	if testenv.IsLong() {
		return 10 * n
	}
	return n
}

func split(t *testing.T, ctx context.Context, c *comm.Comm, color, key int) *comm.Comm {
	t.Helper()
	part, err := c.Split(ctx, color, key)
	require.NoError(t, err)
	return part
}

// routesTaken lists the routes that an operation has taken.
func routesTaken(c *comm.Comm, operation string) (routes []string) {
	for _, row := range c.Stats().Operations {
		if row.Operation == operation {
			routes = append(routes, row.Route)
		}
	}
	return routes
}
