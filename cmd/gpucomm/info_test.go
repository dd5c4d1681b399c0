package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device/nvml"
)

func TestInfoGivesSettingsAndRoutesWithoutAGPU(t *testing.T) {
	env := []string{"GPUCOMM_GPU_AWARE= No-Reduce-Ops ", "GPUCOMM_STAGING_LIMIT=0.5 gb", "GPUCOMM_MPI_LIBRARY=a\tb\n<c>"}
	text := gpucomm(t, env, "info").succeeds(t).stdout
	require.Regexp(t, `GPUCOMM_GPU_AWARE +no_reduce_ops +environment\n`, text)
	require.Regexp(t, `GPUCOMM_STAGING_LIMIT +512MiB +environment\n`, text)
	require.Regexp(t, `GPUCOMM_DEVICE +cuda +default\n`, text)
	require.Regexp(t, `GPUCOMM_MPI_LIBRARY +"a\\tb\\n<c>" +environment\n`, text)
	require.Regexp(t, `reductions +staged over shm \(NO_GPU_REDUCE_OPS: GPUCOMM_GPU_AWARE=no_reduce_ops\)`, text)
	require.Regexp(t, `data movement +direct over shm`, text)
	require.Contains(t, text, "no CUDA GPU is available")

	var report infoReport
	gpucomm(t, env, "info", "--json").succeeds(t).decode(t, &report)
	require.Contains(t, report.Settings, comm.Setting{Name: "GPUCOMM_MPI_LIBRARY", Value: "a\tb\n<c>", Source: "environment"})
	require.Equal(t, []bool{false, false, true}, []bool{report.Routes[0].Route.Staged, report.Routes[1].Route.Staged, report.Routes[2].Route.Staged})
	require.Equal(t, thisBuild(), report.build)
	require.Nil(t, report.MPI)
}

func TestInfoDescribesTheJobOnce(t *testing.T) {
	var report infoReport
	gpucomm(t, []string{"GPUCOMM_DEVICE=sim", "GPUCOMM_SIM_GPUS=2"}, "run", "-n", "3", self(t), "info", "--json").succeeds(t).decode(t, &report)
	require.Equal(t, []any{"gpucomm run", 3, 1}, []any{report.Launcher, report.Ranks, report.Nodes})
	require.NotEqual(t, report.Locations[0].Device, report.Locations[1].Device)
	require.Equal(t, report.Locations[0].Device, report.Locations[2].Device)
}

func TestInfoStartsItsOwnRanks(t *testing.T) {
	var report infoReport
	gpucomm(t, []string{"GPUCOMM_DEVICE=sim"}, "info", "-n", "2", "--json").succeeds(t).decode(t, &report)
	require.Equal(t, []any{"gpucomm run", 2}, []any{report.Launcher, report.Ranks})
	require.Equal(t, comm.BackendSim, report.Locations[1].Backend)
}

func TestInfoListsOnlyTheReductionsThatMPIRuns(t *testing.T) {
	computes := map[string][]string{"Sum": {"int32", "float32"}, "Max": {"int32"}}
	for expected, runs := range map[string]map[string][]string{"  none\n": {}, "  Sum  float32\n": {"Sum": {"float32"}}} {
		var text strings.Builder
		require.NoError(t, writeReport(&text, &infoReport{MPI: &comm.MPIInfo{Computes: computes, Runs: runs}}, false))
		_, list, _ := strings.Cut(text.String(), "left to MPI (gpucomm computes the others)\n")
		require.Equal(t, expected, list)
	}
}

func TestInfoLeavesTheLastTraceAlone(t *testing.T) {
	path := filepath.Join(t.TempDir(), "trace.json")
	require.NoError(t, os.WriteFile(path, []byte("[]"), 0o600))
	var report infoReport
	gpucomm(t, []string{envTrace + "=" + path}, "info", "--json").succeeds(t).decode(t, &report)
	require.Contains(t, report.Settings, comm.Setting{Name: envTrace, Value: path, Source: "environment"})
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	require.Equal(t, "[]", string(text))
}

func TestInfoGroupsTheLinks(t *testing.T) {
	topology := &nvml.Topology{Driver: "550.54", Links: []nvml.Link{
		{From: 0, To: 1, NVLinks: 4}, {From: 0, To: 2, PCIe: nvml.HostBridge}, {From: 1, To: 2, PCIe: nvml.HostBridge},
	}}
	for i := range 3 {
		topology.GPUs = append(topology.GPUs, nvml.GPU{Index: i, Name: "A100", UUID: "GPU-1", BusID: "0000:17:00.0", MemoryBytes: 40 << 30, CPUs: "0-15"})
	}
	var text strings.Builder
	require.NoError(t, writeReport(&text, &infoReport{layout: layout{Locations: []rankLocation{{Host: "node7"}}}, Topology: topology}, false))
	require.Contains(t, text.String(), "GPUs of node7 (driver 550.54)\n  0  A100  40 GiB  0000:17:00.0  CPUs 0-15  GPU-1\n")
	require.Contains(t, text.String(), "Links\n  4 x NVLink          0-1\n  PCIe (host bridge)  0-2 1-2\n")
}

func TestAReportThatCannotBeWrittenFails(t *testing.T) {
	r := outcomeOf(t, command(t, nil, "run", "-n", "1", "sh", "-c", `"$0" info > /dev/full`, self(t)))
	require.Equal(t, 1, r.status)
	require.Contains(t, r.stderr, "no space left")
}
