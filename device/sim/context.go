package sim

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/exports"
	"github.com/gpucomm/gpucomm/reduceops"
)

var errContextClosed = fmt.Errorf("the context is %w", device.ErrClosed)

// lastID numbers contexts, streams and allocations across the process.
var lastID atomic.Uint64

// context is the simulation's driver.Device.
type context struct {
	config Config
	gpu    *gpu
	info   driver.Info

	closed atomic.Bool
	fault  atomic.Pointer[error] // the first failure of queued work
	// running is read-locked by work that touches memory, so that a release can wait it out.
	running sync.RWMutex

	// mu guards the rest, and the context's queues, streams and events.
	mu       sync.Mutex
	progress sync.Cond // broadcast when work moves on
	random   *rand.Rand
	queued   uint64   // the ticket of the latest work
	busy     []*queue // those with unfinished work
	shared   *queue   // every stream's queue under OneQueue
	operands []span   // of the work being drafted
	loaded   [256]bool

	space   addressSpace
	regions table // by device address
	pins    table // the registered regions, by host address
	slab    *slab // where the next small allocation goes

	counters Counters
	calls    [callCount]int
	faults   []Fault
	// checkFaults is a no-op until Controls.Fail, so that a program without it links no fault injection.
	checkFaults func(c *context, call Call, async bool) error
	hidden      map[int]bool
}

func newContext(config Config, g *gpu) *context {
	uuid := sha256.Sum256(fmt.Append(nil, "gpucomm sim ", g.index))
	c := &context{
		config: config,
		gpu:    g,
		info: driver.Info{
			Backend: "sim", Name: "Simulated GPU", UUID: [16]byte(uuid[:]),
			Context: uintptr(lastID.Add(1)), Isolated: true, NoStreamMemOps: config.NoStreamMemOps,
		},
		random:      rand.New(rand.NewPCG(config.Seed, uint64(g.index)<<32|g.opened.Add(1))),
		hidden:      map[int]bool{},
		checkFaults: func(*context, Call, bool) error { return nil },
	}
	c.progress.L = &c.mu
	if config.OneQueue {
		c.shared = newQueue(c)
	}
	return c
}

func (c *context) Info() driver.Info { return c.info }

// usable says why the context takes no more calls.
func (c *context) usable() error {
	if c.closed.Load() {
		return errContextClosed
	}
	if err := c.fault.Load(); err != nil {
		return *err
	}
	return nil
}

// setFault breaks the context, unless it is broken already.
func (c *context) setFault(cause error) {
	fault := fmt.Errorf("the context is broken: %w", cause)
	c.fault.CompareAndSwap(nil, &fault)
}

// enter counts a driver call, and returns the error that refuses it.
func (c *context) enter(call Call) error {
	if err := c.usable(); err != nil {
		return err
	}
	c.calls[call]++
	c.counters.Calls++
	return c.checkFaults(c, call, false)
}

// do runs the body of a driver call under the lock, and names the call in its error.
func (c *context) do(call Call, body func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.enter(call)
	if err == nil {
		err = body()
	}
	return call.failed(err)
}

// drain waits for all the work that is queued now.
func (c *context) drain() error {
	c.counters.Syncs++
	c.waitForAll()
	return c.usable()
}

func (c *context) waitForAll() {
	last := c.queued
	for slices.ContainsFunc(c.busy, func(q *queue) bool { return q.work.first().ticket <= last }) {
		c.progress.Wait()
	}
}

func (c *context) LoadKernels(t reduceops.Type) error {
	return c.do(callLoadKernels, func() error { return c.load(t) })
}

func (c *context) load(t reduceops.Type) error {
	if c.loaded[t] {
		return nil
	}
	if t != reduceops.TypeOpaque && !slices.Contains(reduceops.Types(), t) {
		return fmt.Errorf("there are no kernels for type %d", t)
	}
	err := c.drain()
	c.loaded[t] = err == nil
	return err
}

func (c *context) NewStream() (s driver.Stream, err error) {
	err = c.do(callNewStream, func() error {
		q := c.shared
		if q == nil {
			q = newQueue(c)
		}
		s = &stream{context: c, handle: uintptr(lastID.Add(1)), end: mark{queue: q}}
		c.counters.Streams++
		return nil
	})
	return s, err
}

func (c *context) NewEvent() (e driver.Event, err error) {
	err = c.do(CallNewEvent, func() error {
		e = &event{context: c}
		c.counters.Events++
		return nil
	})
	return e, err
}

// closeObject closes a stream or an event. It succeeds on a broken or closed context, and takes
// effect even if a failure is injected, since nobody retries a Close.
func (c *context) closeObject(call Call, closed *bool, live *int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if *closed {
		return nil
	}
	*closed = true
	*live--
	if c.usable() != nil {
		return nil
	}
	return call.failed(c.enter(call))
}

// Close lets queued work run up to the first stall, drops the rest, and releases all memory. It closes
// its own imports before it waits for those of its peers, which may be closing too.
func (c *context) Close() error {
	if c.closed.Swap(true) {
		return nil
	}
	allocations := c.closeAllButAllocations()
	var bases []uintptr
	for _, r := range allocations {
		bases = append(bases, r.base)
	}
	release := func() (err error) {
		for _, r := range allocations {
			err = errors.Join(err, r.release())
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		c.space.release()
		return err
	}
	unmapped := exports.WaitOnClose(bases, func() {
		if err := release(); err != nil {
			slog.Warn("sim: releasing a closed device failed", "error", err)
		}
	})
	if !unmapped {
		return nil
	}
	return release()
}

func (c *context) closeAllButAllocations() (allocations []*region) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.progress.Broadcast()
	c.waitForAll()
	for _, r := range c.regions {
		if r.origin == allocated {
			allocations = append(allocations, r.region)
		} else {
			_ = r.release() // fails only for an allocation
		}
	}
	c.regions, c.pins = nil, nil
	c.progress.Broadcast()
	if c.slab != nil {
		c.slab.release()
	}
	return allocations
}
