// Package nccl runs collectives on NVIDIA's NCCL, which it loads at run time.
package nccl

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/device/cuda"
	"github.com/gpucomm/gpucomm/internal/ffi"
)

// library is libnccl.
type library struct {
	version int32

	getErrorString, getLastError, getUniqueID, getVersion   ffi.Func
	initRankConfig, getAsyncError, finalize, destroy, abort ffi.Func
	broadcast, allGather, reduce, allReduce, reduceScatter  ffi.Func
	groupStart, groupEnd, send, recv                        ffi.Func
}

func (l *library) symbols() ffi.Symbols {
	return ffi.Symbols{
		"ncclGetErrorString": &l.getErrorString, "ncclGetLastError": &l.getLastError, "ncclGetVersion": &l.getVersion,
		"ncclGetUniqueId": &l.getUniqueID, "ncclCommInitRankConfig": &l.initRankConfig, "ncclCommGetAsyncError": &l.getAsyncError,
		"ncclCommFinalize": &l.finalize, "ncclCommDestroy": &l.destroy, "ncclCommAbort": &l.abort,
		"ncclBroadcast": &l.broadcast, "ncclAllGather": &l.allGather,
		"ncclReduce": &l.reduce, "ncclAllReduce": &l.allReduce, "ncclReduceScatter": &l.reduceScatter,
		"ncclGroupStart": &l.groupStart, "ncclGroupEnd": &l.groupEnd, "ncclSend": &l.send, "ncclRecv": &l.recv,
	}
}

func load(path string) (*library, error) {
	if leftOut {
		return nil, errors.New("the program was built with the tag nonccl")
	}
	file, err := ffi.Open(cmp.Or(path, "libnccl.so.2"))
	if err != nil {
		return nil, fmt.Errorf("%w; install NCCL, or give its path in GPUCOMM_NCCL_LIBRARY", err)
	}
	l := new(library)
	if err := file.Resolve(l.symbols()); err != nil {
		return nil, fmt.Errorf("NCCL 2.14 or later is needed: %w", err)
	}
	return l, l.check("to report its version", l.getVersion.Int(ffi.Addr(&l.version)))
}

// check turns an ncclResult_t into an error with NCCL's own words.
func (l *library) check(doing string, result int32) error {
	if result == success || result == inProgress {
		return nil
	}
	text := ffi.GoString(l.getErrorString.Call(uintptr(result)))
	if detail := ffi.GoString(l.getLastError.Call(0)); detail != "" {
		text += ": " + detail
	}
	return fmt.Errorf("NCCL failed %s: %s", doing, text)
}

// Engine is NCCL on a rank's GPU.
type Engine struct {
	// LaunchLock orders the launches of all the engine's communicators.
	LaunchLock LaunchLock

	lib    *library
	device *device.Device
}

// Open loads NCCL, from the dynamic linker's search path if path is empty, and then gets the GPU to run it on.
func Open(path string, gpu func() (*device.Device, error)) (*Engine, error) {
	l, err := load(path)
	if err != nil {
		return nil, err
	}
	if err := checkNonBlocking(); err != nil {
		return nil, err
	}
	d, err := gpu()
	if err != nil {
		return nil, err
	}
	if primary, err := cuda.IsPrimary(d); err != nil {
		return nil, err
	} else if !primary {
		return nil, fmt.Errorf("NCCL works only in a GPU's primary context, and %v is in another", d)
	}
	return &Engine{lib: l, device: d}, nil
}

// NewID is called by one rank of a new communicator, which passes the result to the others.
func (e *Engine) NewID(id *ID) error {
	defer runtime.KeepAlive(id)
	return e.call("to make an ID", func() int32 { return e.lib.getUniqueID.Int(ffi.Addr(id)) })
}

// call runs f on one thread, with the GPU's context current.
func (e *Engine) call(doing string, f func() int32) error {
	release, err := cuda.BindRelaxed(e.device)
	if err != nil {
		return err
	}
	defer release()
	return e.lib.check(doing, f())
}
