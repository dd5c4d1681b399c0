//go:build !nonccl && !nocuda

package nccl_test

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
)

// testSettings runs two ranks on one GPU. A case without expectedError must run on NCCL.
func testSettings(t *testing.T, env []string) {
	t.Helper()
	const multiRank, oldVersion = "NCCL_MULTI_RANK_GPU_ENABLE=1", " NCCLTEST_VERSION=22809"
	env = append(slices.Clone(env), "GPUCOMM_TEST_GPUS=1")
	for _, k := range []struct {
		name, configFile, expectedError string
		rankEnv                         [2]string
	}{
		{name: "multi-rank", rankEnv: [2]string{multiRank, multiRank}},
		{name: "multi-rank on one rank", rankEnv: [2]string{multiRank}, expectedError: multiRank + ", and rank 1 does not"},
		{name: "multi-rank before 2.30", rankEnv: [2]string{multiRank + oldVersion, multiRank + oldVersion}, expectedError: "which NCCL 2.28.9 refuses"},
		{name: "distinct host IDs", rankEnv: [2]string{"NCCL_HOSTID=a" + oldVersion, "NCCL_HOSTID=b" + oldVersion}},
		{name: "equal host IDs", rankEnv: [2]string{"NCCL_HOSTID=a", "NCCL_HOSTID=a"}, expectedError: "ranks 0 and 1 share a GPU"},
		{name: "blocking on one rank", rankEnv: [2]string{"", "NCCL_COMM_BLOCKING=1"}, expectedError: "NCCL_COMM_BLOCKING=1 in the environment"},
		{name: "blocking in a file", configFile: "NCCL_DEBUG=WARN\nNCCL_COMM_BLOCKING=1\n", expectedError: `NCCL_COMM_BLOCKING=1 in /.*/nccl\.conf`},
		{
			name: "the environment overrides a file", configFile: "NCCL_COMM_BLOCKING=1\n",
			rankEnv: [2]string{"NCCL_COMM_BLOCKING=0 " + multiRank, "NCCL_COMM_BLOCKING=0 " + multiRank},
		},
	} {
		t.Run(k.name, func(t *testing.T) {
			job := ranktest.New(t, 2, func(ctx context.Context, _ int) {
				c, err := comm.Join(ctx)
				if k.expectedError != "" {
					require.Regexp(t, k.expectedError, err)
					return
				}
				require.NoError(t, err)
				check(ctx, t, c, conformance.Case{Operation: "AllReduce", Count: 1000, Memory: onDevice}, true)
				require.NoError(t, c.Close())
			})
			path := filepath.Join(t.TempDir(), "nccl.conf")
			require.NoError(t, os.WriteFile(path, []byte(k.configFile), 0o600))
			for rank, variables := range k.rankEnv {
				job.Launch(rank, job.Command(rank, slices.Concat(env, strings.Fields(variables), []string{"NCCL_CONF_FILE=" + path})...))
			}
			job.Passes()
		})
	}
	t.Run("multi-rank in one process", func(t *testing.T) {
		ranktest.Run(t, 1, func(ctx context.Context, _ int) {
			err := comm.Run(ctx, 2, func(context.Context, *comm.Comm) error { return nil })
			require.ErrorContains(t, err, "does not support within one process")
		}, append(env, multiRank)...)
	})
}
