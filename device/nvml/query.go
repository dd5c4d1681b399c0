//go:build !nocuda

package nvml

import (
	"cmp"
	"fmt"
	"math/bits"
	"strconv"
	"strings"

	"github.com/gpucomm/gpucomm/internal/ffi"
)

// Query asks the driver's NVML library.
func Query() (Topology, error) { return queryLibrary("libnvidia-ml.so.1") }

func queryLibrary(name string) (Topology, error) {
	l, err := loadLibrary(name)
	if err != nil {
		return Topology{}, fmt.Errorf("nvml: %w", err)
	}
	if status := l.init.Int(); status != statusSuccess {
		return Topology{}, fmt.Errorf("nvml: initializing %s: %s", name, l.formatStatus(status))
	}
	defer l.shutdown.Int()

	gpuCount, status := getValue[uint32](l.getCount)
	if status != statusSuccess {
		return Topology{}, fmt.Errorf("nvml: counting GPUs: %s", l.formatStatus(status))
	}
	t := Topology{Driver: getString(l.getDriverVersion), GPUs: []GPU{}, Links: []Link{}}
	var endpoints []endpoint
	for index := range int(gpuCount) {
		handle, status := getValue[uintptr](l.getHandle, uintptr(index))
		if status == statusNoPermission { // the scheduler gave it to another job
			continue
		}
		if status != statusSuccess {
			return Topology{}, fmt.Errorf("nvml: opening GPU %d: %s", index, l.formatStatus(status))
		}
		e := l.queryEndpoint(index, handle)
		for _, earlier := range endpoints {
			t.Links = append(t.Links, l.queryLink(earlier, e))
		}
		endpoints, t.GPUs = append(endpoints, e), append(t.GPUs, e.GPU)
	}
	return t, nil
}

// endpoint is a GPU with the number of its active NVLinks to each remote device.
type endpoint struct {
	GPU
	handle   uintptr
	toSwitch int
	toGPU    map[string]int // by bus ID
}

func (l *library) queryEndpoint(index int, handle uintptr) endpoint {
	const maskWords = 4096 / bits.UintSize
	memory, _ := getOptional[memoryInfo](l.getMemoryInfo, handle)
	cpuMask, _ := getOptional[[maskWords]uint](l.getCPUAffinity, handle, maskWords)
	e := endpoint{handle: handle, toGPU: map[string]int{}, GPU: GPU{
		Index:       index,
		Name:        getString(l.getName, handle),
		UUID:        getString(l.getUUID, handle),
		BusID:       getBusID(l.getPCIInfo, handle),
		MemoryBytes: memory.totalBytes,
		CPUs:        formatCPUList(cpuMask[:]),
	}}
	for link := range uintptr(maxNVLinks) {
		if state, _ := getOptional[int32](l.getNVLinkState, handle, link); state != featureEnabled {
			continue
		}
		if deviceType, _ := getOptional[int32](l.getNVLinkRemoteDeviceType, handle, link); deviceType == deviceTypeSwitch {
			e.toSwitch++
		} else if remote := getBusID(l.getNVLinkRemotePCIInfo, handle, link); remote != "" {
			e.toGPU[remote]++
		}
	}
	return e
}

// getBusID formats the nvmlPciInfo_t that f returns for args. It returns "" if the call fails.
func getBusID(f ffi.Func, args ...uintptr) string {
	pci, ok := getOptional[pciInfo](f, args...)
	if !ok {
		return ""
	}
	return fmt.Sprintf("%04x:%02x:%02x.0", pci.domain, pci.bus, pci.device)
}

func (l *library) queryLink(a, b endpoint) Link {
	link := Link{From: a.Index, To: b.Index, NVLinks: a.toGPU[b.BusID] + min(a.toSwitch, b.toSwitch), PCIe: UnknownPath}
	if level, ok := getOptional[int32](l.getCommonAncestor, a.handle, b.handle); ok {
		link.PCIe = cmp.Or(topologyPaths[level], UnknownPath)
	}
	return link
}

func formatCPUList(mask []uint) string {
	has := func(cpu int) bool {
		word := cpu / bits.UintSize
		return word < len(mask) && mask[word]>>(cpu%bits.UintSize)&1 != 0
	}
	var runs []string
	for cpu := 0; cpu < len(mask)*bits.UintSize; cpu++ {
		if !has(cpu) {
			continue
		}
		run := strconv.Itoa(cpu)
		if has(cpu + 1) {
			for has(cpu + 1) {
				cpu++
			}
			run += "-" + strconv.Itoa(cpu)
		}
		runs = append(runs, run)
	}
	return strings.Join(runs, ",")
}
