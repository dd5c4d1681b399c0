// Package ipc is the direct route for device memory on one node. Ranks map each other's buffers by
// CUDA IPC, and each GPU does its share of an operation on all of them, so no byte touches the host.
package ipc

import (
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/freelist"
	"github.com/gpucomm/gpucomm/internal/gpu"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
)

// RegistrationCache is what a rank has exported and imported. Opening a handle takes hundreds of
// microseconds, so both are kept until the owner invalidates the export.
//
// Memory must not be freed while a peer maps it. So a free invalidates the export, each importer's
// sweep closes its mapping and clears its bit in the owner's [shm.ExportTable], and the owner releases
// the memory once no running rank has a bit there. No call of either rank waits for the other.
type RegistrationCache struct {
	gpu   *gpu.GPU
	node  *shm.Node
	words words
	warn  sync.Once

	executableCount atomic.Uint64
	idleExecutables freelist.List[*Executable]

	// remapping is held while imports are opened and closed. Closing may wait for the device, so an
	// operation whose buffers are all mapped takes only mu, which is never held across a driver call.
	remapping sync.Mutex

	mu       sync.Mutex
	exporter exporter
	imports  map[int]*peerImports // by job rank
	sweeper  sweeper
	closed   bool
}

// descriptor names an export to a peer.
type descriptor struct {
	handle driver.Handle
	id     uint64 // never used again by the rank
	index  int    // in the rank's export table
}

// NewRegistrationCache returns a rank's empty cache.
func NewRegistrationCache(g *gpu.GPU, node *shm.Node) *RegistrationCache {
	return &RegistrationCache{
		gpu: g, node: node, exporter: exporter{byBase: map[uintptr]*export{}}, imports: map[int]*peerImports{}, sweeper: newSweeper(),
	}
}

func (c *RegistrationCache) logFallback(err error) {
	c.warn.Do(func() {
		slog.Warn("gpucomm: device memory could not be mapped between ranks, so it is staged", "rank", c.node.Rank(), "error", err)
	})
}

// Close closes all imports and invalidates all exports, without waiting for their importers. No
// operation may be under way.
func (c *RegistrationCache) Close() error {
	c.remapping.Lock()
	defer c.remapping.Unlock()
	c.mu.Lock()
	c.closed = true
	c.sweeper.stop()
	for _, e := range c.exporter.byBase {
		c.invalidateExport(e)
	}
	err := c.closeTableIfUnused()
	c.mu.Unlock()

	err = errors.Join(err, c.words.close(c.gpu.Device.Driver(), c.node))
	for _, peer := range c.imports {
		for _, m := range peer.byID {
			err = errors.Join(err, c.closeMapping(m))
		}
		for _, m := range peer.invalidated {
			err = errors.Join(err, c.closeMapping(m))
		}
	}
	return err
}
