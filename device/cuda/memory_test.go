//go:build !nocuda

package cuda_test

import (
	"bytes"
	"encoding/hex"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/device/cuda"
	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/reduceops"
)

func (r *rig) mmap(bytes int) []byte {
	host, err := unix.Mmap(-1, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	require.NoError(r.t, err)
	r.t.Cleanup(func() {
		require.NoError(r.t, r.dev.Close()) // which unregisters
		require.NoError(r.t, unix.Munmap(host))
	})
	return host
}

func (r *rig) register(bytes int) []byte {
	host := r.mmap(bytes)
	_, err := r.gpu.Register(unsafe.Pointer(&host[0]), bytes)
	require.NoError(r.t, err)
	return host
}

const sharedBytes = 100

// importAndDouble is the other process of TestIPCBetweenProcesses. It opens every handle twice, and
// closes it once before use.
func importAndDouble(handles []string) {
	dev, err := cuda.Open(0)
	check(err)
	s, err := dev.NewStream()
	check(err)
	var mapped []uintptr
	for _, text := range append(handles, handles...) {
		var h driver.Handle
		_, err := hex.Decode(h[:], []byte(text))
		check(err)
		ptr, err := dev.Driver().Import(&h)
		check(err)
		mapped = append(mapped, ptr)
	}
	for i, ptr := range mapped[len(handles):] {
		check(dev.Driver().Unimport(mapped[i]))
		view := []driver.View{{Ptr: ptr}, {Ptr: ptr}}
		check(s.Driver().Combine(reduceops.TypeUint8, reduceops.OpSum, view[:1], view, sharedBytes))
		check(s.Sync())
		check(dev.Driver().Unimport(ptr))
	}
	check(dev.Close())
}

func TestIPCBetweenProcesses(t *testing.T) {
	r := open(t, 0)
	var ptrs []uintptr
	var handles []string
	for i, size := range []int{sharedBytes, sharedBytes, 4096, 3 << 20} { // the small ones share a block
		ptr := r.write(r.alloc(size), bytes.Repeat([]byte{byte(i + 1)}, sharedBytes))
		h, err := r.gpu.Export(ptr)
		require.NoError(t, err)
		ptrs, handles = append(ptrs, ptr), append(handles, hex.EncodeToString(h[:]))
	}
	output, err := runChild(t, "importer", sameDriver(t), handles...)
	require.NoError(t, err, output)
	for i, ptr := range ptrs {
		require.Equal(t, bytes.Repeat([]byte{byte(2 * (i + 1))}, sharedBytes), r.read(ptr, sharedBytes))
	}
}

func TestImportFromAnotherGPUOfThisProcess(t *testing.T) {
	driverState, owner, peer := standIn(t), open(t, 0), open(t, 1)
	require.NotEqual(t, owner.dev.Info().UUID, peer.dev.Info().UUID)
	ptr := owner.upload([]byte{4, 5, 6})
	h, err := owner.gpu.Export(ptr)
	require.NoError(t, err)
	_, err = peer.gpu.Lookup(ptr)
	require.ErrorContains(t, err, "another context")

	driverState.FailNext("cuCtxEnablePeerAccess", 217)
	_, err = peer.gpu.Import(&h)
	require.ErrorContains(t, err, "PEER_ACCESS_UNSUPPORTED")

	opened := driverState.Calls("cuIpcOpenMemHandle_v2")
	for range 2 {
		mapped, err := peer.gpu.Import(&h)
		require.NoError(t, err)
		require.Equal(t, []byte{4, 5, 6}, peer.read(mapped, 3))
		require.NoError(t, peer.gpu.Unimport(mapped))
	}
	require.Equal(t, opened, driverState.Calls("cuIpcOpenMemHandle_v2"))
	require.ErrorContains(t, peer.gpu.Unimport(ptr), "not an import")
}

func TestImportRefusesDamagedAndStaleHandles(t *testing.T) {
	r := open(t, 0)
	ptr := r.alloc(4 << 20)
	h, err := r.gpu.Export(ptr)
	require.NoError(t, err)
	for i := range h {
		damaged := h
		damaged[i] ^= 1
		_, err := r.gpu.Import(&damaged)
		require.ErrorContains(t, err, "damaged")
	}
	require.NoError(t, r.gpu.Free(ptr))
	r.alloc(4 << 20) // likely at the same address
	_, err = r.gpu.Import(&h)
	require.ErrorContains(t, err, "has been freed")
}

func TestManagedAndPoolMemoryIsUsableButNotExportable(t *testing.T) {
	r := open(t, 0)
	release, err := cuda.Bind(r.dev)
	require.NoError(t, err)
	defer release()
	const attachGlobal = 1
	for _, ptr := range []uintptr{
		foreignHandle(t, "cuMemAllocManaged", 4096, attachGlobal),
		foreignHandle(t, "cuMemAllocAsync", 4096, r.stream.Handle()),
	} {
		require.Equal(t, []byte{7}, r.read(r.write(ptr, []byte{7}), 1))
		a, err := r.gpu.Lookup(ptr + 4095)
		require.NoError(t, err)
		require.False(t, a.Exportable)
		_, err = r.gpu.Export(a.Base)
		require.ErrorContains(t, err, "cannot be exported")
		foreign(t, "cuMemFree_v2", ptr)
	}
}

func TestOnlyCopiesOfPageableMemoryWait(t *testing.T) {
	driverState, r := standIn(t), open(t, 0)
	ptr, first, second := r.alloc(8), r.register(4096), r.register(8192)
	waits := func(host []byte) int {
		before := driverState.Calls("cuStreamSynchronize")
		r.write(ptr, host[len(host)-8:])
		require.NoError(t, r.queue.Download(unsafe.Pointer(&host[0]), ptr, driver.Bytes(8)))
		return driverState.Calls("cuStreamSynchronize") - before
	}
	require.Equal(t, []int{0, 0, 2}, []int{waits(first), waits(second), waits(make([]byte, 8))})
	require.NoError(t, r.gpu.Unregister(unsafe.Pointer(&first[0])))
	require.Equal(t, []int{2, 0}, []int{waits(first), waits(second)})
}

func TestCopyWithAPitchPastTheDriversLimit(t *testing.T) {
	const pitch = 1<<31 + 8
	r := open(t, 0)
	host, ptr := r.mmap(pitch+2), r.upload([]byte{1, 2, 3, 4})
	require.NoError(t, r.queue.Download(unsafe.Pointer(&host[0]), ptr, driver.Rows{Count: 2, Width: 2, DstStride: pitch, SrcStride: 2}))
	require.Equal(t, []byte{1, 2, 0, 3, 4}, append(host[:3:3], host[pitch:]...))
}

func TestCopyWithAPitchThatTheDriverRefuses(t *testing.T) {
	driverState, r := standIn(t), open(t, 0)
	dst, src := r.upload(make([]byte, 5)), r.upload([]byte{1, 2, 3, 4})
	before := driverState.Calls("permute_1")
	require.NoError(t, r.queue.Copy(dst, src, driver.Rows{Count: 2, Width: 2, DstStride: 3, SrcStride: 2}))
	require.Equal(t, []byte{1, 2, 0, 3, 4}, r.read(dst, 5))
	require.Error(t, r.queue.Copy(dst, src, driver.Rows{Count: 3, Width: 2, DstStride: 3, SrcStride: 2}), "past the end")
	require.Equal(t, before+1, driverState.Calls("permute_1"))
}

func TestStandInFaultsOnASecondCloseOfAMapping(t *testing.T) {
	standIn(t)
	dev, err := cuda.WrapContext(foreignContext(t))
	require.NoError(t, err)
	r := newRig(t, dev)
	require.NoError(t, r.stream.Close())
	require.NoError(t, r.callForeign(false, "cuIpcCloseMemHandle", 1<<20)())
	_, _, err = r.gpu.Memory()
	require.ErrorContains(t, err, "CUDA_ERROR_ILLEGAL_STATE")
}
