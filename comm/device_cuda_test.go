//go:build !nocuda

package comm_test

import (
	"context"
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/testing/cudatest"
	"github.com/gpucomm/gpucomm/internal/testing/randomprogram"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
)

// cudaDriver returns the environment in which ranks load the stand-in for libcuda, or with
// GPUCOMM_TEST_REAL_GPU set the real one.
func cudaDriver(t *testing.T) []string {
	if testing.Short() || ranktest.IsChild() || os.Getenv("GPUCOMM_TEST_REAL_GPU") != "" {
		return nil
	}
	return []string{"LD_LIBRARY_PATH=" + cudatest.Dir(t)}
}

// checkOnCUDA runs random cases, and fails unless a reduction has taken the given route, and no other.
func checkOnCUDA(ctx context.Context, c *comm.Comm, route string) error {
	for _, verb := range everyDeviceVerb {
		k := conformance.Case{Operation: "AllReduce", Count: 1 << 18, Verb: verb, Memory: []conformance.Memory{conformance.Device}, Rounding: true}
		if _, err := k.Check(ctx, c); err != nil {
			return fmt.Errorf("%v: %w", k, err)
		}
	}
	if first := c.Stats().Operations[0]; first.Route != route || first.Calls != len(everyDeviceVerb) {
		return fmt.Errorf("want the %s route, but took %+v", route, c.Stats().Operations)
	}
	return conformance.Series(ctx, c, 8, scaled(60), 256<<10, func(k *conformance.Case) {
		k.Rounding, k.Memory[0] = true, conformance.Device
	}, nil)
}

func TestCUDABackEnd(t *testing.T) {
	onEachDeviceRoute(t, func(t *testing.T, route, aware string) {
		options := []comm.Option{comm.WithBackend(comm.BackendCUDA), comm.WithGPUAware(aware)}
		t.Run("processes", func(t *testing.T) {
			ranktest.Run(t, 3, func(ctx context.Context, _ int) {
				c, err := comm.Join(ctx, options...)
				require.NoError(t, err)
				require.NoError(t, checkOnCUDA(ctx, c, route))
				_, err = randomprogram.Run(ctx, c, 1, scaled(8))
				require.NoError(t, err)
				require.NoError(t, c.Close())
			}, cudaDriver(t)...)
		})
		t.Run("goroutines", func(t *testing.T) {
			ranktest.Run(t, 1, func(ctx context.Context, _ int) {
				check := func(ctx context.Context, c *comm.Comm) error { return checkOnCUDA(ctx, c, route) }
				require.NoError(t, comm.Run(ctx, 3, check, options...))
			}, cudaDriver(t)...)
		})
	})
}
