package coll

import (
	"container/list"
	"encoding/binary"
	"sync"
	"unsafe"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/internal/coll/ipc"
)

// maxCachedExecutables bounds a rank's cache, which has an entry for each call of a solver's loop.
const maxCachedExecutables = 256

// executableCache keeps the executables of plain calls on the direct route, and evicts the least
// recently used. It holds no mapping, so it never delays a peer's Free. Each rank's header names its
// entry, and the entry is used only if all name the same.
type executableCache struct {
	mu      sync.Mutex
	entries map[string]*list.Element
	order   list.List // of *cacheEntry, the most recently used first
}

type cacheEntry struct {
	key        string
	executable *ipc.Executable
	streams    []*device.Stream // kept so that no other stream gets an address that is in key
}

// setCacheKey includes the streams, as the runs of one executable have to be in one stream's order.
func (r *Run) setCacheKey() {
	c, header, key := r.Call, r.Call.Header(), r.cacheKey[:0]
	add := func(values ...int) {
		for _, value := range values {
			key = binary.NativeEndian.AppendUint64(key, uint64(value))
		}
	}
	add(int(r.Team.Context), c.Rank, c.Size, r.Team.Ranks[0], r.Team.Ranks[c.Size-1])
	add(int(header.Kind), int(c.Type), int(c.Operator), int(c.ElemSize), int(header.Root), c.Count)
	for region := range c.Regions {
		if add(region.Bytes); region.Bytes > 0 && region.OnDevice() {
			layout := region.Layout
			add(int(uintptr(region.Ptr)), layout.Width, layout.Stride, layout.Skip, int(region.Mem.GPU.ID), int(uintptr(unsafe.Pointer(region.Stream))))
		}
	}
	r.cacheKey = key
}

// lookUp sets r.cached and r.Call.CacheID if the call has an entry whose mappings are all still open.
func (c *executableCache) lookUp(r *Run) {
	r.setCacheKey()
	c.mu.Lock()
	defer c.mu.Unlock()
	if element := c.entries[string(r.cacheKey)]; element != nil {
		if e := element.Value.(*cacheEntry).executable; e.TryAcquire() {
			c.order.MoveToFront(element)
			r.cached, r.Call.CacheID = (*ipcExecutable)(e), e.GetID()
		}
	}
}

func (c *executableCache) insert(r *Run, e *ipc.Executable) {
	e.Ref()
	c.mu.Lock()
	defer c.mu.Unlock()
	if element := c.entries[string(r.cacheKey)]; element != nil {
		entry := element.Value.(*cacheEntry)
		entry.executable.Unref()
		entry.executable = e
		c.order.MoveToFront(element)
		return
	}
	if c.entries == nil {
		c.entries = map[string]*list.Element{}
	}
	entry := &cacheEntry{key: string(r.cacheKey), executable: e}
	for region := range r.Call.Regions {
		entry.streams = append(entry.streams, region.Stream)
	}
	if c.entries[entry.key] = c.order.PushFront(entry); len(c.entries) > maxCachedExecutables {
		oldest := c.order.Remove(c.order.Back()).(*cacheEntry)
		delete(c.entries, oldest.key)
		oldest.executable.Unref()
	}
}
