package core

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/coll"
	"github.com/gpucomm/gpucomm/internal/config"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/nccl"
	"github.com/gpucomm/gpucomm/reduceops"
)

// ncclJob is what a rank's NCCL communicators share.
type ncclJob struct {
	*nccl.Engine
	gpu  *coll.GPU
	last driver.Event // the end of the latest launch; it belongs to the holder of the lock

	ending  sync.WaitGroup // the communicators that are being finalised or aborted
	abandon atomic.Bool    // they must stop waiting for their peers
}

// ncclState is a communicator's NCCL twin, which its first collective on NCCL makes.
type ncclState struct {
	*nccl.Comm
	end   sync.Once
	ended chan struct{}
}

// loadNCCL opens NCCL and the rank's GPU, so that what stands in their way is an error of Join.
func (j *job) loadNCCL(ctx context.Context, world *Comm) error {
	if j.settings.Transport != config.TransportNCCL {
		return nil
	}
	engine, err := nccl.Open(j.settings.NCCLLibrary, j.device)
	var g *coll.GPU
	if err == nil {
		g, err = j.gpuFor(nil)
	}
	if err == nil {
		err = checkGPUSharing(ctx, world, engine)
	}
	if err != nil {
		return fmt.Errorf("%s=nccl: %w", config.EnvTransport, err)
	}
	j.nccl, j.ncclCaps = &ncclJob{Engine: engine, gpu: g}, j.capabilities(config.TransportNCCL)
	j.ncclCaps.Reduces = func(_ transport.Kind, t reduceops.Type, op reduceops.Operator) bool {
		return nccl.Computes(t, op, j.settings.Reproducible)
	}
	world.setCapabilities()
	return nil
}

// checkGPUSharing fails on every rank if NCCL would refuse the ranks' GPUs.
func checkGPUSharing(ctx context.Context, world *Comm, engine *nccl.Engine) (err error) {
	rank, locations := world.rank, make([]nccl.Location, world.Size())
	if locations[rank], err = engine.GetLocation(); err != nil {
		return err
	}
	if err := world.Do(ctx, newAllGather(locations, rank)); err != nil {
		return err
	}
	if err := nccl.CheckSharing(locations, world.job.Goroutines); err != nil {
		return fmt.Errorf("%w; start one rank for each GPU, or use %s=auto", err, config.EnvTransport)
	}
	return nil
}

// allOnNCCL reports whether, as far as this rank can tell, the whole call is for NCCL. Its kernels
// need nothing of MPI, so they may be left to a stream even where MPI makes CUDA calls.
func (t *task) allOnNCCL() bool {
	for _, o := range t.operations {
		if coll.Choose(coll.Query{Signature: o.call.Signature, Size: o.call.Size, Flags: o.call.Flags, Caps: &t.comm.caps}).Route != coll.NCCL {
			return false
		}
	}
	return t.lane == 0 && !t.comm.job.Goroutines
}

// connectNCCL makes the twin, as a step of the call c.
func (o *operation) connectNCCL(r *coll.Run) (err error) {
	defer o.waiter.Track.Span("connecting NCCL", o.waiter.Track.Now())
	n, twin, id := o.comm.job.nccl, &o.comm.nccl, new(nccl.ID)
	c := r.Call
	if c.Rank == 0 {
		if err := n.NewID(id); err != nil {
			return err
		}
	}
	if err := r.Broadcast(memory.Of(id[:])); err != nil {
		return err
	}
	twin.ended = make(chan struct{})
	if twin.Comm, err = n.Connect(id, c.Rank, c.Size); err != nil {
		return err
	}
	return o.execution.nccl.await(twin.Ready)
}

// endNCCL ends the twin, once, on a goroutine of its own: that waits for the GPU, and a stream may be
// waiting for the caller. If flush is set, peers first get what NCCL still holds for them.
func (c *communicator) endNCCL(flush bool) {
	n, twin := c.job.nccl, &c.nccl
	twin.end.Do(func() {
		n.ending.Go(func() {
			var err error
			if flush {
				err = n.flush(twin.Comm)
			}
			if err = errors.Join(err, twin.Abort()); err != nil {
				slog.Debug("gpucomm: ending an NCCL communicator", "error", err)
			}
			close(twin.ended)
		})
	})
}

func (n *ncclJob) flush(twin *nccl.Comm) error {
	err := twin.Finalize()
	for ready := false; err == nil && !n.abandon.Load(); time.Sleep(time.Millisecond) {
		if ready, err = twin.Ready(); ready {
			return twin.Destroy()
		}
	}
	return err
}

// closeNCCL ends the twin. That may need the peers to close too, so only the job's last communicator
// waits for it. Once they all have, or something has failed, NCCL has nothing left to deliver.
func (c *communicator) closeNCCL() error {
	const grace = time.Second
	n := c.job.nccl
	if c.nccl.Comm != nil {
		c.endNCCL(!c.segment.Broken())
	}
	if n == nil || c.context != worldContext {
		return nil
	}
	n.abandon.Store(!c.runFinalizeBarrier())
	timer := time.AfterFunc(grace, func() { n.abandon.Store(true) })
	defer timer.Stop()
	n.ending.Wait()
	n.gpu.Unmark(&n.last)
	return nil
}
