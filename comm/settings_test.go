package comm_test

import (
	"cmp"
	"context"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/buildtags"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
)

func clearSettings(t *testing.T) {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "GPUCOMM_") {
			t.Setenv(name, "")
		}
	}
}

// settingsOf has each setting as "value (source)".
func settingsOf(c *comm.Comm) map[string]string {
	settings := map[string]string{}
	for _, s := range c.Info().Settings {
		settings[s.Name] = s.Value + " (" + s.Source + ")"
	}
	return settings
}

func settingsWith(t *testing.T, opts ...comm.Option) (settings map[string]string) {
	t.Helper()
	onRanks(t, 1, func(_ context.Context, c *comm.Comm) error {
		settings = settingsOf(c)
		return nil
	}, opts...)
	return settings
}

func TestSettingsPrecedence(t *testing.T) {
	clearSettings(t)
	trace := t.TempDir() + "/Trace-1.json"
	awareness := "auto (default)"
	if tag := buildtags.GPUAware(); tag != "" {
		awareness = tag + " (build tag)"
	}
	tests := []struct {
		name, standard string
		typed, read    string
		option         comm.Option
		given          string
	}{
		{"GPUCOMM_GPU_AWARE", awareness, " No-Reduce-Ops\n", "no_reduce_ops", comm.WithGPUAware("ALL"), "all"},
		{"GPUCOMM_TRANSPORT", "auto (default)", "SHM", "shm", comm.WithTransport(comm.TransportAuto), "auto"},
		{"GPUCOMM_DEVICE", "cuda (default)", "Sim ", "sim", comm.WithBackend(comm.BackendCUDA), "cuda"},
		{"GPUCOMM_STAGING_LIMIT", "64MiB (default)", "1.5 gb", "1536MiB", comm.WithStagingLimit(1<<20 + 1), "1048577B"},
		{"GPUCOMM_UNMATCHED_LIMIT", "256MiB (default)", "2M", "2MiB", comm.WithUnmatchedLimit(1 << 30), "1GiB"},
		{"GPUCOMM_STALL_WARNING", "1m0s (default)", "90", "1m30s", comm.WithStallWarning(0), "off"},
		{"GPUCOMM_REPRODUCIBLE", "no (default)", "Off", "no", comm.Reproducible(), "yes"},
		{"GPUCOMM_MPI_LIBRARY", " (default)", " /Opt/my-mpi.so ", "/Opt/my-mpi.so", comm.WithMPILibrary("/a"), "/a"},
		{"GPUCOMM_NCCL_LIBRARY", " (default)", "/B", "/B", comm.WithNCCLLibrary("/c"), "/c"},
		{"GPUCOMM_TRACE", " (default)", trace, trace, comm.WithTrace(""), ""},
	}
	require.Len(t, settingsWith(t, nil), len(tests))
	for _, test := range tests {
		t.Setenv(test.name, "  ")
		require.Equal(t, test.standard, settingsWith(t)[test.name])
		t.Setenv(test.name, test.typed)
		require.Equal(t, test.read+" (environment)", settingsWith(t)[test.name])
		t.Setenv(test.name, "not even read")
		require.Equal(t, test.given+" (option)", settingsWith(t, test.option)[test.name])
		t.Setenv(test.name, "")
	}
}

func TestSettingsFromTheLinkerYieldToTheEnvironment(t *testing.T) {
	clearSettings(t)
	defer func(built string) { buildtags.MPILibrary = built }(buildtags.MPILibrary)
	buildtags.MPILibrary = "/built/libmpi.so"
	require.Equal(t, "/built/libmpi.so (build)", settingsWith(t)["GPUCOMM_MPI_LIBRARY"])
	t.Setenv("GPUCOMM_MPI_LIBRARY", "/mine")
	require.Equal(t, "/mine (environment)", settingsWith(t)["GPUCOMM_MPI_LIBRARY"])
}

func TestSettingsDecideTheRoutes(t *testing.T) {
	clearSettings(t)
	staged := map[string][3]bool{"auto": {}, "all": {}, "no_reduce_ops": {2: true}, "no": {true, true, true}}
	for _, awareness := range []string{"", "auto", "all", "no_reduce_ops", "no"} {
		t.Setenv("GPUCOMM_GPU_AWARE", awareness)
		var got [3]bool
		onRanks(t, 1, func(_ context.Context, c *comm.Comm) error {
			for i, class := range c.Info().Routes {
				got[i] = class.Route.Staged
			}
			return nil
		})
		require.Equal(t, staged[cmp.Or(awareness, buildtags.GPUAware(), "auto")], got, awareness)
	}
}

func TestBadSettingsAreAllNamedWithTheGoodValues(t *testing.T) {
	clearSettings(t)
	t.Setenv("GPUCOMM_GPU_AWARE", "yes")
	t.Setenv("GPUCOMM_TRANSPORT", "tcp")
	t.Setenv("GPUCOMM_STAGING_LIMIT", "64")
	t.Setenv("GPUCOMM_REPRODUCIBLE", "2")
	_, err := comm.Join(t.Context(), comm.WithBackend(""), comm.WithStallWarning(-time.Second), comm.WithUnmatchedLimit(-1))
	require.EqualError(t, err, `gpucomm: Join: GPUCOMM_GPU_AWARE is "yes" (from the environment), but it must be one of auto, all, no_reduce_ops, no
GPUCOMM_TRANSPORT is "tcp" (from the environment), but it must be one of auto, shm, mpi, nccl
GPUCOMM_DEVICE is "" (from the option), but it must be one of cuda, sim
GPUCOMM_STAGING_LIMIT is "64" (from the environment), but it must be a size such as 64MiB, of at least 256KiB
GPUCOMM_UNMATCHED_LIMIT is "-1" (from the option), but it must be a size such as 64MiB, of at least 1MiB
GPUCOMM_STALL_WARNING is "-1s" (from the option), but it must be a duration such as 90s or 5m, or off
GPUCOMM_REPRODUCIBLE is "2" (from the environment), but it must be yes or no`)
}

func TestAnUnknownVariableIsAnErrorThatNamesTheNearestSetting(t *testing.T) {
	clearSettings(t)
	for _, name := range []string{"GPUCOMM_TEST_ANYTHING", "GPUCOMM_SIM_SEED", "GPUCOMM_RANK", "GPUCOMM_ROOT", "GPU_COMMAND", "gpucomm_DIR"} {
		t.Setenv(name, "1")
	}
	for name, nearest := range map[string]string{
		"GPUCOMM_GPUAWARE":  "GPUCOMM_GPU_AWARE",
		"GPUCOMM_AWARE":     "GPUCOMM_GPU_AWARE",
		"GPUCOMM_MPI_LIB":   "GPUCOMM_MPI_LIBRARY",
		"GPUCOMM_SIM_GPU":   "GPUCOMM_SIM_GPUS",
		"GPUCOM_TRANSPORT":  "GPUCOMM_TRANSPORT",
		"GPU_COMM_TRACE":    "GPUCOMM_TRACE",
		"gpucomm_gpu_aware": "GPUCOMM_GPU_AWARE",
	} {
		t.Setenv(name, "no")
		message := name + " is set, but is not a gpucomm variable: the nearest is " + nearest
		_, err := comm.Join(t.Context())
		require.EqualError(t, err, "gpucomm: Join: "+message)
		require.EqualError(t, comm.Run(t.Context(), 1, nil), "gpucomm: Run: "+message)
		t.Setenv(name, "")
	}
	require.NotEmpty(t, settingsWith(t))
}

func TestEveryVariableInTheManualIsKnown(t *testing.T) {
	clearSettings(t)
	manual, err := os.ReadFile("../docs/cluster.md")
	require.NoError(t, err)
	for _, name := range regexp.MustCompile(`GPUCOMM_[A-Z_]*[A-Z]\b`).FindAllString(string(manual), -1) {
		t.Setenv(name, "1")
	}
	t.Setenv("GPUCOMM_TRANSPORT", "invalid") // so that no job starts
	_, err = comm.Join(t.Context())
	require.ErrorContains(t, err, "GPUCOMM_TRANSPORT is")
	require.NotContains(t, err.Error(), "not a gpucomm variable")
}

func TestTheMostCautiousSettingOfAnyRankHolds(t *testing.T) {
	ranktest.Run(t, 2, func(ctx context.Context, rank int) {
		c, err := comm.Join(ctx, comm.WithGPUAware([]string{"no", "all"}[rank]), comm.WithStagingLimit((2-rank)<<20))
		require.NoError(t, err)
		sources := []string{"option", "another rank"}
		require.Equal(t, "no ("+sources[rank]+")", settingsOf(c)["GPUCOMM_GPU_AWARE"])
		require.Equal(t, "1MiB ("+sources[1-rank]+")", settingsOf(c)["GPUCOMM_STAGING_LIMIT"])
		require.NoError(t, c.Close())
	})
}
