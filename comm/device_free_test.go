package comm_test

import (
	"context"
	"runtime"
	"sync"
	"syscall"
	"testing"
	"time"
	"weak"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/sim"
	"github.com/gpucomm/gpucomm/internal/testing/ranktest"
	"github.com/gpucomm/gpucomm/reduceops"
)

// The simulation and the stand-in for libcuda break a context that frees memory which a peer still maps.

// backendRank is a rank with a stream on any back end.
type backendRank struct {
	*comm.Comm
	t      *testing.T
	ctx    context.Context
	device *device.Device
	stream *device.Stream
}

func newBackendRank(ctx context.Context, t *testing.T, c *comm.Comm) *backendRank {
	d, err := c.Device()
	require.NoError(t, err)
	s, err := d.NewStream()
	require.NoError(t, err)
	return &backendRank{c, t, ctx, d, s}
}

func joinOnBackend(ctx context.Context, t *testing.T, backend string) *backendRank {
	c, err := comm.Join(ctx, comm.WithBackend(backend), comm.WithGPUAware(comm.AwareAuto))
	require.NoError(t, err)
	return newBackendRank(ctx, t, c)
}

// allocMapped returns a new buffer of n elements, after a sum on the direct route has had a peer map it.
func (r *backendRank) allocMapped(n int) deviceFloats {
	x, err := buffer.Alloc[float32](r.stream, n)
	require.NoError(r.t, err)
	r.checkDirectSum(x)
	return x
}

func (r *backendRank) checkDirectSum(x deviceFloats) {
	value := buffer.Of([]float32{1})
	require.NoError(r.t, buffer.Copy(x.Slice(0, 1), value))
	require.NoError(r.t, r.Do(r.ctx, comm.AllReduce(x.Slice(0, 1), x.Slice(0, 1), reduceops.Sum)))
	require.NoError(r.t, buffer.Copy(value, x.Slice(0, 1)))
	require.Equal(r.t, float32(r.Size()), value.Host()[0])
	require.Zero(r.t, (&simRank{Comm: r.Comm}).calls("AllReduce", "staged"))
}

// freeInLoop allocates four times the GPU's memory or, on the simulation, 64 MiB.
func (r *backendRank) freeInLoop() {
	const roundCount = 32
	_, totalBytes, err := r.device.Driver().Memory()
	require.NoError(r.t, err)
	n := totalBytes / 8 / 4
	if r.device.Info().Backend == comm.BackendSim {
		n = 1 << 19
	}
	for range roundCount {
		require.NoError(r.t, r.allocMapped(n).Free())

		ptr, err := r.device.Driver().Alloc(4096)
		require.NoError(r.t, err)
		wrapped, err := buffer.Wrap[float32](r.stream, ptr, 1024, nil)
		require.NoError(r.t, err)
		r.checkDirectSum(wrapped)
		require.NoError(r.t, wrapped.FreeAndWait(r.ctx))
		require.NoError(r.t, r.device.Driver().Free(ptr))
	}
	require.NoError(r.t, r.stream.Sync())
}

func TestFreeOrderOnProcesses(t *testing.T) { checkFreeOrder(t, comm.BackendSim, nil) }

// checkFreeOrder makes rank 1 the owner, since rank 0 is an importer also where the two share a GPU.
func checkFreeOrder(t *testing.T, backend string, env []string) {
	t.Run("loop", func(t *testing.T) {
		ranktest.Run(t, 2, func(ctx context.Context, _ int) {
			r := joinOnBackend(ctx, t, backend)
			r.freeInLoop()
			require.NoError(t, r.Close())
		}, env...)
	})
	t.Run("both close the device first", func(t *testing.T) {
		ranktest.Run(t, 2, func(ctx context.Context, _ int) {
			r := joinOnBackend(ctx, t, backend)
			r.allocMapped(1024)
			require.NoError(t, r.Do(ctx, comm.Barrier()))
			require.NoError(t, r.device.Close())
			require.NoError(t, r.Close())
		}, env...)
	})
	for name, signal := range map[string]syscall.Signal{"continues": syscall.SIGCONT, "dies": syscall.SIGKILL} {
		t.Run("stopped importer "+name+" after Close", func(t *testing.T) {
			job := ranktest.Start(t, 2, func(ctx context.Context, rank int) {
				r := joinOnBackend(ctx, t, backend)
				x := r.allocMapped(1024)
				ranktest.Say("mapped")
				ranktest.Hear()
				require.NoError(t, r.Close())
				if rank == 0 {
					return
				}
				require.NoError(t, x.Free())
				shortCtx, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
				defer cancel()
				require.ErrorIs(t, x.FreeAndWait(shortCtx), context.DeadlineExceeded)
				ranktest.Say("deferred")
				require.NoError(t, x.FreeAndWait(ctx))
				require.NoError(t, r.stream.Sync())
				require.NoError(t, r.device.Close())
			}, env...)
			job.Await(0, "mapped")
			job.Await(1, "mapped")
			stopProcess(t, job.Process(0).Pid)
			job.Tell(1)
			job.Await(1, "deferred")
			require.NoError(t, job.Process(0).Signal(signal))
			require.True(t, job.Wait(1).Success(), job)
			if signal == syscall.SIGCONT { // it was idle until now
				job.Tell(0)
				job.Passes()
			}
		})
	}
}

// stopProcess returns once all threads of a child process have stopped.
func stopProcess(t *testing.T, pid int) {
	require.NoError(t, syscall.Kill(pid, syscall.SIGSTOP))
	require.NoError(t, unix.Waitid(unix.P_PID, pid, new(unix.Siginfo), unix.WSTOPPED|unix.WNOWAIT, nil))
}

func TestFreeIsDeferredWhileTheImportersStreamIsStalled(t *testing.T) {
	simJob{ranks: 2}.run(t, func(r *simRank) {
		const n = 1000
		allocated, owner := r.filled(n, 1), new([64]byte)
		ptr, err := r.device.Driver().Alloc(4 * n)
		r.NoError(err)
		wrapped, err := buffer.Wrap[float32](r.stream, ptr, n, owner)
		r.NoError(err)
		weakOwner := weak.Make(owner)
		r.do(comm.AllReduce(wrapped, allocated, reduceops.Sum))
		if r.Rank() == 0 {
			release := r.Hold(r.newStream())
			defer release()
			r.barrier()
			r.barrier()
			release()
			r.barrier()
			return
		}
		r.barrier()
		r.NoError(allocated.Free())
		r.NoError(wrapped.Free())
		runtime.GC()
		r.NotNil(weakOwner.Value(), "its finalizer could free the memory")
		r.Zero(r.Count(sim.CallFree))
		r.barrier()
		r.soon(func() bool { runtime.GC(); return weakOwner.Value() == nil && r.Counters().DeviceBytes == 4*n }, "both are released")
		r.NoError(r.device.Driver().Free(ptr))
		r.barrier()
	})
}

func TestAllocUseFreeLoopOnAFullGPU(t *testing.T) {
	const n = 50_000
	for _, gpuCount := range []int{1, 3} {
		for _, verb := range everyDeviceVerb {
			simJob{ranks: 3, config: sim.Config{GPUs: gpuCount, MemoryBytes: 4 * n * 3 / gpuCount}}.run(t, func(r *simRank) {
				for range 10 {
					x := r.filled(n, 1)
					r.NoError(verb.Run(r.ctx, r.Comm, comm.AllReduce(x, x, reduceops.Sum)))
					r.holds(x, 3)
					r.NoError(x.Free())
				}
				r.Equal(10, r.calls("AllReduce", "direct"))
			})
		}
	}
}

func TestWrappingAgainKeepsTheMapping(t *testing.T) {
	simJob{ranks: 2}.run(t, func(r *simRank) {
		ptr := r.filled(1000, 1).Ptr()
		for range 5 {
			x, err := buffer.Wrap[float32](r.stream, ptr, 1000, nil)
			r.NoError(err)
			r.do(comm.AllReduce(x, x, reduceops.Sum))
			r.NoError(x.Free())
		}
		r.Equal(1, r.Count(sim.CallImport))
	})
}

func TestFreeAndWaitWaitsForOperations(t *testing.T) {
	var started sync.WaitGroup
	started.Add(1)
	simJob{ranks: 2}.run(t, func(r *simRank) {
		x := r.filled(1000, 1)
		if r.Rank() == 0 {
			started.Wait()
			r.do(comm.Send(x, 1, 0))
			return
		}
		request := r.Start(r.ctx, comm.Recv(x, 0, 0))
		canceled, cancel := context.WithCancel(r.ctx)
		cancel()
		err := x.FreeAndWait(canceled)
		started.Done()
		r.ErrorIs(err, context.Canceled)
		r.NoError(request.Wait())
		r.NoError(x.FreeAndWait(r.ctx))
		r.Zero(r.Counters().DeviceBytes)
	})
}
