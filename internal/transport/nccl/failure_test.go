//go:build !nonccl && !nocuda

package nccl_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/cuda"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/ffi"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/reduceops"
)

// onLaunch runs f once the stand-in has been given its second kernel.
func onLaunch(t *testing.T, f func()) {
	t.Helper()
	go func() {
		for hook(t, "Launches") < 2 {
			time.Sleep(time.Millisecond)
		}
		time.Sleep(20 * time.Millisecond)
		f()
	}()
}

// failing runs a good AllReduce and then one that meets the fault, and checks that NCCL was aborted
// and the stream freed.
func failing(t *testing.T, verb conformance.Verb, fault uintptr, then func(rank int, cancel func()), want string) func(context.Context, int) {
	t.Helper()
	return joined(t, func(ctx context.Context, c *comm.Comm) {
		x := deviceBuffer(t, c)
		sum := comm.AllReduce(x, x, reduceops.Sum)
		require.NoError(t, c.Do(ctx, sum))
		require.NoError(t, c.Do(ctx, comm.Barrier()))
		hook(t, "FailNext", fault)
		limited, cancel := context.WithCancel(ctx)
		defer cancel()
		isQueued, interrupt := verb == conformance.Enqueue && fault == hangInKernel, cancel
		if isQueued { // Enqueue's context cannot cancel the operation after Enqueue has returned
			interrupt = func() { c.Abort(context.Canceled) }
		}
		if then != nil {
			onLaunch(t, func() { then(c.Rank(), interrupt) })
		}
		if isQueued {
			require.NoError(t, c.Enqueue(limited, sum), "Enqueue does not wait for the kernel")
			require.ErrorContains(t, x.Stream().Sync(), want, "the stream is freed with no further call")
			require.ErrorContains(t, c.Flush(ctx), want)
		} else {
			require.ErrorContains(t, verb.Run(limited, c, sum), want)
		}
		require.ErrorIs(t, c.Do(ctx, sum), comm.ErrBroken)
		require.Eventually(t, func() bool { return hook(t, "Aborts") == 1 }, ranktest.Limit(), time.Millisecond)
		require.NoError(t, x.Free())
	})
}

func testFailures(t *testing.T, env []string) {
	t.Helper()
	cancelOnRank0 := func(rank int, cancel func()) {
		if rank == 0 {
			cancel()
		}
	}
	for _, verb := range []conformance.Verb{conformance.Do, conformance.Enqueue} {
		t.Run(verb.String()+" cancelled while connecting", func(t *testing.T) {
			ranktest.Run(t, 2, failing(t, verb, hangInLaunch, cancelOnRank0, "context canceled"), env...)
		})
		t.Run(verb.String()+" cancelled in the kernel", func(t *testing.T) {
			ranktest.Run(t, 2, failing(t, verb, hangInKernel, cancelOnRank0, "context canceled"), env...)
		})
		t.Run(verb.String()+" loses the network", func(t *testing.T) {
			ranktest.Run(t, 2, failing(t, verb, hangInKernel, func(rank int, _ func()) {
				if rank == 1 {
					hook(t, "LoseNetwork")
				}
			}, "NCCL failed in the background: network error: says the stand-in"), env...)
		})
		t.Run(verb.String()+" loses a rank", func(t *testing.T) {
			job := ranktest.Start(t, 2, failing(t, verb, hangInKernel, func(int, func()) { ranktest.Say("stalled") }, "rank 1 has died"), env...)
			job.Await(0, "stalled")
			job.Await(1, "stalled")
			require.NoError(t, job.Process(1).Kill())
			job.Passes(1)
		})
	}
	t.Run("a launch fails later", func(t *testing.T) {
		ranktest.Run(t, 2, failing(t, conformance.Start, networkError, nil, "network error"), env...)
	})
	t.Run("a launch is refused", func(t *testing.T) {
		ranktest.Run(t, 2, failing(t, conformance.Enqueue, refuse, nil, "NCCL failed to launch: invalid usage"), env...)
	})
	t.Run("a mismatch never reaches NCCL", func(t *testing.T) {
		ranktest.Run(t, 2, joined(t, func(ctx context.Context, c *comm.Comm) {
			x := deviceBuffer(t, c).Slice(0, 100+100*c.Rank())
			err := c.Enqueue(ctx, comm.AllReduce(x, x, reduceops.Sum))
			require.ErrorIs(t, err, comm.ErrMismatch)
			assert.ErrorContains(t, err, "rank 0 called AllReduce of 100 float32 with Sum, but rank 1 called AllReduce of 200")
			assert.Zero(t, hook(t, "Launches"))
		}), env...)
	})
	t.Run("a rank panics with Close deferred", func(t *testing.T) {
		job := ranktest.Start(t, 2, func(ctx context.Context, rank int) {
			c, err := comm.Join(ctx)
			require.NoError(t, err)
			defer c.Close()
			check(ctx, t, c, conformance.Case{Operation: "AllReduce", Count: 5, Memory: onDevice}, true)
			if rank == 1 {
				panic("the matrix is singular")
			}
			ranktest.Hear()
		}, env...)
		job.Await(1, "panic: the matrix is singular")
		job.Tell(0)
		job.Passes(1)
	})
	t.Run("a rank dies instead of closing", func(t *testing.T) {
		job := ranktest.Start(t, 2, joined(t, func(ctx context.Context, c *comm.Comm) {
			check(ctx, t, c, conformance.Case{Operation: "AllReduce", Count: 5, Memory: onDevice}, true)
			if ranktest.Say("done"); c.Rank() == 1 {
				ranktest.Hear()
			}
		}), env...)
		job.Await(0, "done")
		job.Await(1, "done")
		require.NoError(t, job.Process(1).Kill())
		job.Passes(1)
	})
}

func ownContext(int) (*device.Device, error) {
	library, err := ffi.Open("libcuda.so.1")
	if _, countErr := cuda.Count(); err != nil || countErr != nil {
		return nil, errors.Join(err, countErr)
	}
	var id int32
	var context uintptr
	ffi.Func(library.Lookup("cuDeviceGet")).Int(ffi.Addr(&id), 0)
	ffi.Func(library.Lookup("cuCtxCreate_v2")).Int(ffi.Addr(&context), 0, uintptr(id))
	return cuda.WrapContext(context)
}

func testRefusals(t *testing.T, env []string) {
	t.Helper()
	for _, refusal := range []struct {
		name, variable, want string
		option               comm.Option
	}{
		{name: "a shared GPU", variable: "GPUCOMM_TEST_GPUS=1", want: "ranks 0 and 1 share a GPU"},
		{name: "no library", variable: "GPUCOMM_NCCL_LIBRARY=/no/libnccl.so.2", want: "give its path in GPUCOMM_NCCL_LIBRARY"},
		{name: "the simulation", variable: "GPUCOMM_DEVICE=sim", want: "is not a CUDA device"},
		{name: "another context", variable: "GPUCOMM_DEVICE=cuda", want: "only in a GPU's primary context", option: comm.WithDevices(ownContext)},
	} {
		t.Run(refusal.name, func(t *testing.T) {
			ranktest.Run(t, 2, func(ctx context.Context, _ int) {
				_, err := comm.Join(ctx, refusal.option)
				require.ErrorContains(t, err, "GPUCOMM_TRANSPORT=nccl: ")
				require.ErrorContains(t, err, refusal.want)
			}, append(slices.Clone(env), refusal.variable)...)
		})
	}
}
