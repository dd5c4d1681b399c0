package matrix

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
	"github.com/gpucomm/gpucomm/internal/testing/blackbox"
	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// tieredMPI carries the traffic between the nodes of a tiered job.
const tieredMPI = mpitest.OpenMPI5

// libraries has how each MPI names itself.
var libraries = map[string]string{
	mpitest.OpenMPI4: "Open MPI 4.", mpitest.OpenMPI5: "Open MPI 5.", mpitest.MPICH4: "MPICH 4.", mpitest.MPICH5: "MPICH 5.", tiered: "Open MPI 5.",
}

type checkReport struct {
	blackbox.Report
	MPI    string
	Routes []routeTaken
}

type routeTaken struct{ Memory, Class, Route, Transport string }

// check runs gpucomm check at p, and requires the setting, the transport and the routes that p stands for.
func (r runner) check(t *testing.T, p point) string {
	sh := r.With(p.env()...).With("GPUCOMM_DEVICE=sim")
	command := slices.Concat(builds[p.build].emulator, []string{r.compile(t, p)})

	info := blackbox.Decode[blackbox.Report](t, sh.Run(t, append(command, "info", "--json")...))
	require.ElementsMatch(t, p.tags(), info.BuildTags)
	setting := info.Setting("GPUCOMM_GPU_AWARE")
	require.Equal(t, []string{p.awareness, string(p.source)}, []string{setting.Value, setting.Source})
	awareness := fmt.Sprintf("%s (%s)", setting.Value, setting.Source)

	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	job := r.job(t, ctx, p, append(command, "check", "--json"))
	job.Env = append(job.Env, sh.Env...)
	if p.transport != shm && p.awareness == comm.AwareAll {
		require.Regexp(t, "GPUCOMM_GPU_AWARE=all .*"+libraries[p.transport], blackbox.Refusal(t, job))
		return fmt.Sprintf("%s\t%s\trefused by Join, since this MPI has no CUDA", awareness, p.transport)
	}
	report := blackbox.Decode[checkReport](t, blackbox.Output(t, job))
	require.True(t, report.OK)
	if p.transport != shm {
		require.Contains(t, report.MPI, libraries[p.transport])
	}

	var routes []string
	for class := range transport.Classes {
		taken := slices.DeleteFunc(slices.Clone(report.Routes), func(r routeTaken) bool { return r.Memory != "device" || r.Class != class.String() })
		require.NotEmpty(t, taken, class)
		commonest := taken[0]
		require.Equal(t, []string{p.route(class), p.over(class)}, []string{commonest.Route, commonest.Transport}, class)
		// A direct class has exceptions, such as a user's operator. A staged one has none on that transport.
		for _, other := range taken {
			if commonest.Route == "staged" && other.Transport == commonest.Transport {
				require.Equal(t, commonest, other)
			}
		}
		routes = append(routes, commonest.Class+" "+commonest.Route)
	}
	return fmt.Sprintf("%s\t%s\t%s", awareness, strings.TrimSuffix(p.over(transport.Reductions)+", "+report.MPI, ", "), strings.Join(routes, ", "))
}

// over is the transport that the command must name. Most messages of the tiered job cross between its nodes.
func (p point) over(class transport.Class) string {
	if p.transport == shm || p.transport == tiered && class != transport.PointToPoint {
		return p.transport
	}
	return comm.TransportMPI
}

// route is where device memory must go. No MPI takes it on a machine without a GPU.
func (p point) route(class transport.Class) string {
	if p.transport != shm || p.awareness == comm.AwareNo || p.awareness == comm.AwareNoReduceOps && class == transport.Reductions {
		return "staged"
	}
	return "direct"
}

// job returns the command that runs argv as the ranks of p's transport.
func (r runner) job(t *testing.T, ctx context.Context, p point, argv []string) *exec.Cmd {
	switch p.transport {
	case shm:
		return r.Command(ctx, slices.Concat([]string{r.compile(t, point{build: "default"}), "run", "-n", "3"}, argv)...)
	case tiered:
		return mpitest.NewCluster(t, 2).Command(ctx, mpitest.Find(t, tieredMPI), []int{0, 1, 0}, argv[0], argv[1:]...)
	}
	cmd := mpitest.Find(t, p.transport).Command(t, ctx, 2, argv[0], argv[1:]...)
	cmd.Env = append(cmd.Env, "GPUCOMM_TRANSPORT=mpi")
	return cmd
}

// compile returns the command as p builds it.
func (r runner) compile(t *testing.T, p point) string {
	path := filepath.Join(r.bin, strings.Join(append(p.tags(), p.build), "-"))
	if _, err := os.Stat(path); err != nil {
		r.With(p.env()...).Run(t, slices.Concat([]string{"go", "build", "-o", path}, builds[p.build].flags, []string{"./cmd/gpucomm"})...)
	}
	return path
}
