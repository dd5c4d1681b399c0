//go:build !nompi

package clustertest

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/testing/randomprogram"
)

func TestRandomProgramsContinueAfterErrors(t *testing.T) {
	layouts(t, [][]int{{0, 1, 0}}, func(t *testing.T, j job) {
		j.joined(t, func(ctx context.Context, c *comm.Comm) {
			counts, err := randomprogram.Run(ctx, c, 1, cases(12))
			require.NoError(t, err)
			require.Positive(t, counts.Verified)
			require.Positive(t, counts.Failed)
		})
	})
}
