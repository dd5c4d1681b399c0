//go:build !nocuda

package main

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/testing/cudatest"
)

func TestCheckTakesTheGPUWhereThereIsADriver(t *testing.T) {
	commandContext(t)
	env := []string{"LD_LIBRARY_PATH=" + cudatest.Dir(t), "GPUCOMM_GPU_AWARE=auto"}
	r := gpucomm(t, env, "check", "-n", "2", "--json").succeeds(t)
	require.Empty(t, r.stderr)
	var report checkReport
	r.decode(t, &report)
	require.Equal(t, []string{"cuda", "direct over shm"}, []string{report.Backend, report.busiestRoute("device", "reductions")})
	require.NotEqual(t, report.Locations[0].Device, report.Locations[1].Device)
}
