package ipc

import (
	"fmt"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/gpucomm/gpucomm/internal/ffi"
	"github.com/gpucomm/gpucomm/internal/freelist"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
	"github.com/gpucomm/gpucomm/internal/transport/shm"
	"github.com/gpucomm/gpucomm/reduceops"
)

// Executable is an operation on the direct route whose buffers are mapped and whose kernels are
// loaded. It reaches its peers through any team, so it serves lanes and messages as well.
//
// Of the ranks on one GPU only the first launches, since switching a GPU between processes takes
// longer than most operations.
type Executable struct {
	cache    *RegistrationCache
	refCount atomic.Int32
	runCount atomic.Uint64

	ranks      []int // in the job
	rank       int
	infos      []byte // every rank's peerInfo, each followed by its blocks
	blockCount int    // of one rank
	launchers  []int
	worker     transport.Worker
	schedule   transport.Schedule
	mappings   []*mapping
	signal     signal // its word is -1 without one
	hasSignals bool   // on every rank

	// Only during Init.
	call      *transport.Call
	step      transport.Call
	importErr error // no import is tried after one has failed
}

// NewExecutable returns an acquired executable, which is ready for Init.
func (c *RegistrationCache) NewExecutable() *Executable {
	e := freelist.GetOrNew(&c.idleExecutables)
	e.cache, e.signal = c, signal{word: -1}
	e.Ref()
	return e
}

// Init maps what this rank needs for c, and reports whether every rank could.
func (e *Executable) Init(w *transport.Waiter, team transport.Team, ranks []int, c *transport.Call) (mapped bool, err error) {
	e.call, e.ranks, e.rank, e.blockCount = c, append(e.ranks[:0], ranks...), c.Rank, c.SrcBlocks()+c.DstBlocks()
	defer func() { e.call, e.importErr = nil, nil }()
	e.cache.words.take(e.cache.gpu.Device.Driver(), e.cache.node, &e.signal)
	n := e.getInfoBytes()
	e.infos = append(e.infos[:0], make([]byte, n*c.Size)...)
	all := memory.Of(e.infos)
	e.step.SetBytes(c, transport.AllGather, n, all, all.Window(c.Rank*n, n))
	if e.describe() != nil {
		e.step.Flags |= transport.Unexportable
	}
	if err := transport.Do(team, w, &e.step); err != nil || e.step.All&transport.Unexportable != 0 {
		return false, err
	}
	if err := e.checkSignals(); err != nil {
		return false, err
	}
	var vote transport.Flags
	if e.assign() && (e.schedule.Build(c, &e.worker, e) != nil || e.loadKernels() != nil) {
		vote = transport.Unexportable
	}
	vote, err = transport.AllReduceFlags(team, w, c, &e.step, vote)
	return err == nil && vote == 0, err
}

// GetID returns a number that is the same on all ranks, and that no other executable has.
func (e *Executable) GetID() uint64 {
	first, _ := e.getInfo(0)
	return first.id
}

// HasSignals reports whether every rank has signal words. Without them runs need barriers on the host.
func (e *Executable) HasSignals() bool { return e.hasSignals }

func (e *Executable) checkSignals() error {
	e.hasSignals = true
	for rank := range e.ranks {
		info, _ := e.getInfo(rank)
		if word := info.signal.word; word < -1 || word > shm.WordsPerRank-2 {
			return fmt.Errorf("rank %d: signal index=%d is out of range [-1, %d]", e.ranks[rank], word, shm.WordsPerRank-2)
		}
		e.hasSignals = e.hasSignals && info.signal.word >= 0
	}
	return nil
}

// peerInfo is what a rank tells the others of itself.
type peerInfo struct {
	id     uint64 // rank 0's identifies the executable
	gpu    [16]byte
	signal signal
}

// block is where one block of a rank's src or dst lies.
type block struct {
	descriptor
	base          uintptr // for the rank itself, when it sends to itself
	offset, bytes int
	layout        memory.Layout
}

func (e *Executable) getInfoBytes() int {
	return int(unsafe.Sizeof(peerInfo{})) + e.blockCount*int(unsafe.Sizeof(block{}))
}

func (e *Executable) getInfo(rank int) (*peerInfo, []block) {
	c := unsafe.Pointer(&e.infos[rank*e.getInfoBytes()])
	return (*peerInfo)(c), unsafe.Slice((*block)(unsafe.Add(c, unsafe.Sizeof(peerInfo{}))), e.blockCount)
}

func (e *Executable) describe() error {
	c := e.call
	mine, blocks := e.getInfo(c.Rank)
	*mine = peerInfo{uint64(e.cache.node.Rank()+1)<<48 | e.cache.executableCount.Add(1), e.cache.gpu.Device.Info().UUID, e.signal}
	var r memory.Region
	for i := range blocks {
		if from := i - c.SrcBlocks(); from < 0 {
			c.Out(&r, i)
		} else {
			c.In(&r, from)
		}
		if r.Bytes == 0 {
			continue
		}
		a := &r.Mem.GPU
		blocks[i] = block{base: a.Base, offset: int(uintptr(r.Ptr) - a.Base), bytes: r.Bytes, layout: r.Layout}
		if err := e.cache.exportAllocation(a, &blocks[i].descriptor); err != nil {
			return err
		}
	}
	return nil
}

// assign finds the launchers, and reports whether this rank is one. GPUs are told apart by UUID.
func (e *Executable) assign() bool {
	e.launchers, e.worker = e.launchers[:0], transport.Worker{Index: -1, Serves: e.worker.Serves[:0]}
	mine, _ := e.getInfo(e.call.Rank)
	for rank := range e.call.Size {
		theirs, _ := e.getInfo(rank)
		if !slices.ContainsFunc(e.launchers, func(launcher int) bool {
			other, _ := e.getInfo(launcher)
			return other.gpu == theirs.gpu
		}) {
			e.launchers = append(e.launchers, rank)
		}
		if theirs.gpu == mine.gpu {
			e.worker.Serves = append(e.worker.Serves, rank)
		}
	}
	e.worker.Index, e.worker.Count = slices.Index(e.launchers, e.call.Rank), len(e.launchers)
	return e.worker.Index >= 0
}

// Locate implements [transport.Locator].
func (e *Executable) Locate(r *memory.Region, rank int, dst bool, index, n int) error {
	if dst {
		index += e.call.SrcBlocks()
	}
	_, blocks := e.getInfo(rank)
	b := &blocks[index]
	*r = memory.Region{}
	if err := e.call.CheckBlock(b.bytes, n, b.layout); err != nil || b.bytes == 0 {
		return err
	}
	base := b.base
	if peer := e.ranks[rank]; peer != e.cache.node.Rank() {
		if e.importErr != nil {
			return e.importErr
		}
		found, err := e.cache.acquireMapping(peer, &b.descriptor)
		if e.importErr = err; err != nil {
			return err
		}
		e.mappings = append(e.mappings, found)
		if span, err := b.layout.Span(b.bytes); err != nil || b.offset < 0 || b.offset > found.bytes-span {
			return fmt.Errorf("rank %d: block (offset=%d, bytes=%d, layout=%+v) is outside its %d-byte allocation", peer, b.offset, b.bytes, b.layout, found.bytes)
		}
		base = found.base
	}
	*r = memory.Region{Ptr: ffi.Pointer(base + uintptr(b.offset)), Bytes: b.bytes, Layout: b.layout, Stream: memory.PeerStream}
	return nil
}

// loadKernels comes before any wait is queued, as loading waits for the device.
func (e *Executable) loadKernels() error {
	switch gpu := e.cache.gpu.Device.Driver(); {
	case e.call.Reduction != nil:
		return gpu.LoadKernels(e.call.Type)
	case e.call.All&transport.Strided != 0:
		return gpu.LoadKernels(reduceops.TypeOpaque)
	}
	return nil
}
