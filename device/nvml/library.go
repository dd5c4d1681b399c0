//go:build !nocuda

package nvml

import (
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/internal/ffi"
)

// Constants of nvml.h.
const (
	statusSuccess      = 0
	statusNoPermission = 4
	featureEnabled     = 1
	deviceTypeSwitch   = 2
	maxNVLinks         = 36
	maxStringBytes     = 96 // of a name, a UUID or the driver's version
)

// topologyPaths maps each nvmlGpuTopologyLevel_t to its Path.
var topologyPaths = map[int32]Path{
	0: SameBoard, 10: OneSwitch, 20: SeveralSwitches, 30: HostBridge, 40: SameNUMANode, 50: AcrossNUMANodes,
}

// pciInfo is nvmlPciInfo_t.
type pciInfo struct {
	_                   [16]byte
	domain, bus, device uint32
	_                   [2]uint32
	_                   [32]byte
}

// memoryInfo is nvmlMemory_t.
type memoryInfo struct {
	totalBytes uint64
	_          [2]uint64
}

// library holds NVML's functions. All but errorString return an nvmlReturn_t.
type library struct {
	init, shutdown, errorString, getDriverVersion, getCount, getHandle ffi.Func
	getName, getUUID, getPCIInfo, getMemoryInfo, getCPUAffinity        ffi.Func
	getCommonAncestor, getNVLinkState, getNVLinkRemotePCIInfo          ffi.Func

	getNVLinkRemoteDeviceType ffi.Func // 0 with an older driver
}

// loadLibrary binds each function under the versioned symbol to which nvml.h resolves its name.
func loadLibrary(name string) (*library, error) {
	shared, err := ffi.Open(name)
	if err != nil {
		return nil, err
	}
	l := &library{getNVLinkRemoteDeviceType: ffi.Func(shared.Lookup("nvmlDeviceGetNvLinkRemoteDeviceType"))}
	return l, shared.Resolve(ffi.Symbols{
		"nvmlInit_v2":                         &l.init,
		"nvmlShutdown":                        &l.shutdown,
		"nvmlErrorString":                     &l.errorString,
		"nvmlSystemGetDriverVersion":          &l.getDriverVersion,
		"nvmlDeviceGetCount_v2":               &l.getCount,
		"nvmlDeviceGetHandleByIndex_v2":       &l.getHandle,
		"nvmlDeviceGetName":                   &l.getName,
		"nvmlDeviceGetUUID":                   &l.getUUID,
		"nvmlDeviceGetPciInfo_v3":             &l.getPCIInfo,
		"nvmlDeviceGetMemoryInfo":             &l.getMemoryInfo,
		"nvmlDeviceGetCpuAffinity":            &l.getCPUAffinity,
		"nvmlDeviceGetTopologyCommonAncestor": &l.getCommonAncestor,
		"nvmlDeviceGetNvLinkState":            &l.getNVLinkState,
		"nvmlDeviceGetNvLinkRemotePciInfo_v2": &l.getNVLinkRemotePCIInfo,
	})
}

func (l *library) formatStatus(status int32) string {
	return ffi.GoString(l.errorString.Call(uintptr(status)))
}

// getValue calls f with args and a final out-parameter of type T.
func getValue[T any](f ffi.Func, args ...uintptr) (T, int32) {
	value := new(T)
	status := f.Int(append(args, ffi.Addr(value))...)
	return *value, status
}

// getOptional is getValue for an attribute that a driver may not report. It then returns T's zero value and false.
func getOptional[T any](f ffi.Func, args ...uintptr) (zero T, ok bool) {
	if f != 0 {
		if value, status := getValue[T](f, args...); status == statusSuccess {
			return value, true
		}
	}
	return zero, false
}

// getString calls f with args, a buffer and its length. It returns "" if the call fails.
func getString(f ffi.Func, args ...uintptr) string {
	var text [maxStringBytes]byte
	defer runtime.KeepAlive(&text)
	if f.Int(append(args, ffi.Addr(&text), maxStringBytes)...) != statusSuccess {
		return ""
	}
	return unix.ByteSliceToString(text[:])
}
