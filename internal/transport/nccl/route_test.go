//go:build !nonccl && !nocuda

package nccl_test

import (
	"context"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device/cuda"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/testing/mpitest"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/reduceops"
)

var verbs = []conformance.Verb{conformance.Do, conformance.Start, conformance.Enqueue}

func everyOperation(ctx context.Context, t *testing.T, c *comm.Comm) {
	t.Helper()
	others := []string{"SendRecv", "RecvUpTo", "Barrier", "Scan", "ExclusiveScan", "Pull", "Push"}
	for _, operation := range conformance.Operations {
		for i, verb := range verbs {
			k := conformance.Case{Operation: operation, Count: 20011, Root: i % c.Size(), Memory: onDevice, Verb: verb, Even: true, InPlace: i == 1}
			check(ctx, t, c, k, !slices.Contains(others, operation))
		}
	}
}

func everyReduction(ctx context.Context, t *testing.T, c *comm.Comm) {
	t.Helper()
	integers := "int8 uint8 int32 uint32 int64 uint64"
	want := map[string]string{
		"Sum": integers + " float16 bfloat16 float32 float64 complex64 complex128", "Prod": integers + " float32 float64",
		"Min": integers, "Max": integers,
	}
	for _, typ := range conformance.Types {
		for _, op := range conformance.Operators(typ) {
			k := conformance.Case{Operation: "AllReduce", Type: typ, Operator: op, Count: 257, Memory: onDevice}
			check(ctx, t, c, k, slices.Contains(strings.Fields(want[op]), typ))
		}
	}
}

func randomCases(ctx context.Context, t *testing.T, c *comm.Comm, n int) {
	t.Helper()
	require.NoError(t, conformance.Series(ctx, c, 1, n, 256<<10, func(k *conformance.Case) {
		k.Rounding, k.Strided = false, k.Strided && k.Seed%2 == 0
		if k.Seed%5 != 0 {
			k.Memory = onDevice
		}
	}, nil))
	require.Greater(t, ncclCalls(c), n/10)
}

func TestOnTheStandIn(t *testing.T) {
	env := standIns(t)
	testRoutes(t, env)
	testOrder(t, env)
	testFailures(t, env)
	testRefusals(t, env)
	testSettings(t, env)
}

func testRoutes(t *testing.T, env []string) {
	t.Helper()
	sum := conformance.Case{Operation: "AllReduce", Count: 1000, Memory: onDevice}
	broadcast := conformance.Case{Operation: "Broadcast", Count: 1000, Memory: onDevice}
	t.Run("everything", func(t *testing.T) {
		ranktest.Run(t, 3, joined(t, func(ctx context.Context, c *comm.Comm) {
			randomCases(ctx, t, c, 150)
			everyOperation(ctx, t, c)
			everyReduction(ctx, t, c)
			assert.Zero(t, hook(t, "Aborts"))
		}), env...)
	})
	t.Run("what NCCL cannot take", func(t *testing.T) {
		ranktest.Run(t, 2, joined(t, func(ctx context.Context, c *comm.Comm) {
			strided, mixed := sum, sum
			strided.Strided, mixed.Memory = true, []conformance.Memory{conformance.Device, conformance.Slice}
			assert.True(t, check(ctx, t, c, strided, false).Direct)
			check(ctx, t, c, mixed, false)
			check(ctx, t, c.Lane(1), sum, false)
			assert.Zero(t, hook(t, "Live"), "NCCL is connected on first use")
		}), env...)
	})
	for _, awareness := range []string{comm.AwareNoReduceOps, comm.AwareNo} {
		t.Run(awareness, func(t *testing.T) {
			ranktest.Run(t, 2, joined(t, func(ctx context.Context, c *comm.Comm) {
				assert.True(t, check(ctx, t, c, sum, false).Staged)
				check(ctx, t, c, broadcast, awareness != comm.AwareNo)
			}, comm.WithGPUAware(awareness)), env...)
		})
	}
	t.Run("Reproducible", func(t *testing.T) {
		ranktest.Run(t, 3, joined(t, func(ctx context.Context, c *comm.Comm) {
			rounding, integers := sum, sum
			rounding.Rounding, integers.Type = true, "int32"
			check(ctx, t, c, rounding, false)
			check(ctx, t, c, integers, true)
		}, comm.Reproducible()), env...)
	})
	t.Run("goroutines", func(t *testing.T) {
		ranktest.Run(t, 1, func(ctx context.Context, _ int) {
			require.NoError(t, comm.Run(ctx, 2, func(ctx context.Context, c *comm.Comm) error {
				route, err := sum.Check(ctx, c)
				assert.True(t, route.Blocks)
				assert.Equal(t, 1, ncclCalls(c))
				return err
			}))
		}, env...)
	})
	t.Run("two nodes beside a CUDA-aware MPI", func(t *testing.T) {
		if builtWith("nompi") {
			t.Skip("built without MPI")
		}
		ranktest.Child(t, func(ctx context.Context) {
			joined(t, func(ctx context.Context, c *comm.Comm) {
				randomCases(ctx, t, c, 40)
				assert.False(t, check(ctx, t, c, sum, true).Blocks)
				sum.Operator, sum.Verb = "Max", conformance.Enqueue
				route := check(ctx, t, c, sum, false)
				assert.Equal(t, "tiered", route.Transport)
				assert.True(t, route.Blocks, "only NCCL may be left to a stream")
			})(ctx, 0)
		})
		ctx, cancel := context.WithTimeout(t.Context(), ranktest.Limit())
		defer cancel()
		args := ranktest.Args(t)
		m := mpitest.Find(t, mpitest.MPICH5)
		aware := "GPUCOMM_MPI_LIBRARY=" + m.Compile(t, "../mpi/testdata/aware.c", "-shared")
		cmd := mpitest.NewCluster(t, 2).Command(ctx, m, []int{0, 1, 0}, args[0], args[1:]...)
		cmd.Env = slices.Concat(cmd.Env, env, ranktest.Env(), []string{aware})
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", output)
		require.Equal(t, 3, strings.Count(string(output), "ranktest: finished"), "%s", output)
	})
}

func testOrder(t *testing.T, env []string) {
	t.Helper()
	// The stand-in runs one kernel at a time on a GPU, so launches in different orders would deadlock.
	t.Run("communicators on goroutines", func(t *testing.T) {
		const rounds = 40
		ranktest.Run(t, 4, joined(t, func(ctx context.Context, c *comm.Comm) {
			comms := []*comm.Comm{c}
			for _, color := range []int{c.Rank() / 2, c.Rank() % 2, 0} {
				split, err := c.Split(ctx, color, -c.Rank())
				require.NoError(t, err)
				comms = append(comms, split)
			}
			var all sync.WaitGroup
			for i, each := range comms {
				all.Go(func() {
					for round := range rounds {
						k := conformance.Case{Operation: "AllReduce", Count: 100, Memory: onDevice, Verb: verbs[(2+i)%3], Seed: uint64(round)}
						if i > 0 {
							k.Verb = verbs[round%2] // only one goroutine may enqueue
						}
						_, err := k.Check(ctx, each)
						assert.NoError(t, err)
					}
					assert.Equal(t, rounds, ncclCalls(each))
				})
			}
			all.Wait()
		}), env...)
	})
	t.Run("Close of a split waits for nobody", func(t *testing.T) {
		ranktest.Run(t, 2, joined(t, func(ctx context.Context, c *comm.Comm) {
			split, err := c.Split(ctx, 0, 0)
			require.NoError(t, err)
			check(ctx, t, split, conformance.Case{Operation: "AllGather", Count: 5, Memory: onDevice}, true)
			if c.Rank() == 0 {
				require.NoError(t, split.Close())
			} else { // which aborts its side, so that rank 0's can never be finalised
				require.ErrorIs(t, split.Do(ctx, comm.Barrier()), comm.ErrPeerLost)
			}
			require.NoError(t, c.Do(ctx, comm.Barrier()))
		}), env...)
	})
	t.Run("no allocation", func(t *testing.T) {
		if builtWith("-race") {
			t.Skip("pools drop items under the race detector")
		}
		ranktest.Run(t, 1, joined(t, func(ctx context.Context, c *comm.Comm) {
			x := deviceBuffer(t, c)
			for _, verb := range []conformance.Verb{conformance.Do, conformance.Enqueue} {
				ops := []comm.Op{comm.AllReduce(x, x, reduceops.Sum)}
				assert.Zero(t, testing.AllocsPerRun(100, func() {
					if err := verb.Run(ctx, c, ops...); err != nil {
						t.Error(err)
					}
				}), verb)
			}
		}), env...)
	})
}

func deviceBuffer(t *testing.T, c *comm.Comm) buffer.Buffer[float32] {
	t.Helper()
	d, err := c.Device()
	require.NoError(t, err)
	s, err := d.NewStream()
	require.NoError(t, err)
	x, err := buffer.Alloc[float32](s, 1000)
	require.NoError(t, err)
	return x
}

// TestRealGPU needs libnccl.so.2 and one GPU. If there is only one, each rank gets its own
// NCCL_HOSTID, so every NCCL version treats them as two hosts and connects them through loopback.
func TestRealGPU(t *testing.T) {
	if os.Getenv("GPUCOMM_TEST_REAL_GPU") != "1" {
		t.Skip("needs a GPU, and GPUCOMM_TEST_REAL_GPU=1")
	}
	ranktest.Run(t, 2, func(ctx context.Context, rank int) {
		gpuCount, err := cuda.Count()
		require.NoError(t, err)
		if gpuCount == 1 {
			t.Setenv("NCCL_HOSTID", "rank"+strconv.Itoa(rank))
		}
		c, err := comm.Join(ctx)
		require.NoError(t, err)
		everyOperation(ctx, t, c)
		everyReduction(ctx, t, c)
		require.NoError(t, c.Close())
	}, "GPUCOMM_TRANSPORT=nccl", "GPUCOMM_DEVICE=cuda", "GPUCOMM_GPU_AWARE=auto", "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1")
}
