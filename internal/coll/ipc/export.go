package ipc

import (
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/exports"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
)

// exporter is the owner's half of a [RegistrationCache], whose mu guards it.
type exporter struct {
	table       *shm.ExportTable    // opened by the first export
	byBase      map[uintptr]*export // the valid exports
	draining    []*export           // invalidated, with importers
	freeIndexes []int
	indexCount  int // of the slots that have ever been used
	lastID      uint64
	reclaiming  bool // reclaimExports is running
}

type export struct {
	descriptor
	allocation   driver.Allocation
	registration *exports.Export
}

// exportAllocation sets d to the valid export of a, which it makes if there is none.
func (c *RegistrationCache) exportAllocation(a *driver.Allocation, d *descriptor) error {
	c.mu.Lock()
	e := c.findExport(a)
	c.mu.Unlock()
	if e == nil {
		handle, err := c.gpu.Device.Driver().Export(a.Base)
		if err == nil {
			e, err = c.addExport(a, &handle)
		}
		if err != nil {
			c.logFallback(err)
			return err
		}
	}
	*d = e.descriptor
	return nil
}

// findExport returns the valid export of a, or nil. The caller holds mu.
func (c *RegistrationCache) findExport(a *driver.Allocation) *export {
	if e := c.exporter.byBase[a.Base]; e != nil && e.allocation.ID == a.ID {
		return e
	}
	return nil
}

func (c *RegistrationCache) addExport(a *driver.Allocation, handle *driver.Handle) (_ *export, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	x := &c.exporter
	if e := c.findExport(a); e != nil { // another goroutine was first
		return e, nil
	}
	// Its owner has freed it without FreeAndWait. The driver refuses a peer the new handle while it maps that.
	if previous := x.byBase[a.Base]; previous != nil {
		c.invalidateExport(previous)
	}
	if x.table == nil {
		if x.table, err = c.node.OpenExportTable(); err != nil {
			return nil, err
		}
	}
	index, err := x.takeIndex()
	if err != nil {
		return nil, err
	}
	x.lastID++
	e := &export{descriptor: descriptor{*handle, x.lastID, index}, allocation: *a}
	e.registration = exports.Register(a.Base, func() { c.lockAndInvalidate(e) })
	x.table.Publish(index, e.id)
	x.byBase[a.Base] = e
	c.scheduleSweep()
	return e, nil
}

func (x *exporter) takeIndex() (index int, err error) {
	if last := len(x.freeIndexes) - 1; last >= 0 {
		index, x.freeIndexes = x.freeIndexes[last], x.freeIndexes[:last]
		return index, nil
	}
	if x.indexCount == shm.MaxExports {
		return 0, fmt.Errorf("the rank has reached the limit of %d exported allocations", shm.MaxExports)
	}
	x.indexCount++
	return x.indexCount - 1, nil
}

func (c *RegistrationCache) lockAndInvalidate(e *export) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.invalidateExport(e)
}

// invalidateExport tells the importers of e to close it, unless they have been told. The caller holds mu.
func (c *RegistrationCache) invalidateExport(e *export) {
	x := &c.exporter
	if x.byBase[e.allocation.Base] != e {
		return
	}
	delete(x.byBase, e.allocation.Base)
	x.table.Invalidate(e.index)
	if !x.table.HasImporters(e.index) {
		x.freeIndexes = append(x.freeIndexes, e.index)
		e.registration.Unregister() // runs no callback: those are added only after an invalidation
		return
	}
	if x.draining = append(x.draining, e); !x.reclaiming {
		x.reclaiming = true
		go c.reclaimExports()
	}
}

// reclaimExports unregisters draining exports as they lose their importers, which runs the frees that
// wait for them. It is not part of the sweep, since a free waits for the device and may follow Close.
func (c *RegistrationCache) reclaimExports() {
	for delay, more := sweepInterval/10, true; more; {
		time.Sleep(delay)
		var drained []*export
		drained, more = c.takeDrainedExports()
		for _, e := range drained {
			e.registration.Unregister()
		}
		if delay = min(delay+sweepInterval/10, 10*sweepInterval); len(drained) > 0 {
			delay = sweepInterval / 10
		}
	}
}

func (c *RegistrationCache) takeDrainedExports() (drained []*export, more bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	x := &c.exporter
	x.draining = slices.DeleteFunc(x.draining, func(e *export) bool {
		if x.table.HasImporters(e.index) {
			return false
		}
		drained, x.freeIndexes = append(drained, e), append(x.freeIndexes, e.index)
		return true
	})
	if err := c.closeTableIfUnused(); err != nil {
		slog.Warn("gpucomm: closing the export table failed", "error", err)
	}
	x.reclaiming = len(drained)+len(x.draining) > 0 // one goroutine at most, even while a free blocks
	return drained, x.reclaiming
}

// closeTableIfUnused closes the table after Close, once no export has importers. The caller holds mu.
func (c *RegistrationCache) closeTableIfUnused() error {
	x := &c.exporter
	if !c.closed || len(x.draining) > 0 || x.table == nil {
		return nil
	}
	defer func() { x.table = nil }()
	return x.table.Close()
}
