//go:build !nocuda

package cuda

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"

	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/ffi"
)

// The driver packs small allocations into 2 MiB blocks, and a peer maps the whole block. A
// CUipcMemHandle still names one allocation, and opening it gives that allocation's first byte, so no
// offset travels. The driver counts references, and unmaps a block with the last of them.

// export is the content of a driver.Handle. A checksum follows it.
type export struct {
	IPC      [64]byte // the CUipcMemHandle
	Process  uint64
	Base, ID uint64
}

const exportBytes = 88

// thisProcess tells this process from others, which a process ID cannot do across containers.
var thisProcess = rand.Uint64()

func checksum(h *driver.Handle) uint64 {
	const mark = 0x63756461 << 32 // "cuda", so that another back end's handle is refused
	return mark | uint64(crc32.ChecksumIEEE(h[:exportBytes]))
}

func (g *gpu) Export(base uintptr) (h driver.Handle, err error) {
	a, err := g.Lookup(base)
	switch {
	case err != nil:
		return h, err
	case a.Base != base:
		return h, fmt.Errorf("cuda: %#x is not the start of its allocation, %#x", base, a.Base)
	case !a.Exportable:
		return h, fmt.Errorf("cuda: %#x cannot be exported: it is managed, from a pool, or mapped by the virtual memory calls", base)
	}
	e := export{Process: thisProcess, Base: uint64(base), ID: a.ID}
	if err := g.call(cuIpcGetMemHandle, ffi.Addr(&e.IPC), base); err != nil {
		return h, err
	}
	_, err = binary.Encode(h[:], binary.LittleEndian, &e)
	binary.LittleEndian.PutUint64(h[exportBytes:], checksum(&h))
	return h, err
}

func (g *gpu) Import(h *driver.Handle) (uintptr, error) {
	const lazyEnablePeerAccess = 1 // CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
	var e export
	if _, err := binary.Decode(h[:], binary.LittleEndian, &e); err != nil || binary.LittleEndian.Uint64(h[exportBytes:]) != checksum(h) {
		return 0, errors.New("cuda: the handle is damaged, or from another back end")
	}
	if e.Process == thisProcess {
		return g.importLocal(uintptr(e.Base), uintptr(e.ID))
	}

	if err := g.enter(); err != nil {
		return 0, err
	}
	defer leaveRelaxed(relaxCaptureMode())
	var base uintptr
	result := cuIpcOpenMemHandle.IntWithStruct([]uintptr{ffi.Addr(&base)}, e.IPC[:], lazyEnablePeerAccess)
	if err := cuIpcOpenMemHandle.check(result); err != nil {
		return 0, err
	}
	g.hold(resource{cuIpcCloseMemHandle, base})
	return base, nil
}

// importLocal serves ranks that are goroutines. A process cannot open its own handles, and need not:
// all its contexts share one address space.
func (g *gpu) importLocal(base, id uintptr) (uintptr, error) {
	facts, err := g.describe(base, len(pointerAttributes)-1) // it may not be reachable yet
	if err != nil {
		return 0, err
	}
	if facts.memoryType != memoryDevice || facts.id != id {
		return 0, fmt.Errorf("cuda: the exported allocation at %#x has been freed", base)
	}
	if facts.context != g.info.Context {
		err := g.call(cuCtxEnablePeerAccess, facts.context, 0)
		if err != nil && !failedWith(err, errorPeerAccessAlreadyEnabled) {
			return 0, err
		}
	}
	g.hold(resource{nil, base})
	return base, nil
}

func (g *gpu) Unimport(base uintptr) error {
	if g.drop(resource{nil, base}) {
		return nil
	}
	return g.release(resource{cuIpcCloseMemHandle, base}, "an import")
}
