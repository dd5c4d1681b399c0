//go:build !nocuda

package nvml

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/ffi"
	"github.com/gpucomm/gpucomm/internal/testing/blackbox"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
)

// buildMock compiles testdata/nvml.c with the macros, each NAME=value, and returns the library's path.
func buildMock(t *testing.T, macros ...string) string {
	t.Helper()
	if testing.Short() {
		t.Skip("-short compiles nothing")
	}
	if _, err := exec.LookPath("gcc"); err != nil {
		testenv.Missing(t, "gcc")
	}
	headers, err := filepath.Glob(filepath.Join(testenv.Tool(t, "nvml", "targets"), "*", "include", "nvml.h"))
	require.NoError(t, err)
	require.NotEmpty(t, headers)
	path := filepath.Join(t.TempDir(), "libnvidia-ml.so.1")
	argv := []string{
		"gcc", "-shared", "-fPIC", "-Wall", "-Werror", "-isystem", filepath.Dir(headers[0]), "-o", path, "testdata/nvml.c",
		fmt.Sprint("-DGO_PCI_INFO_BYTES=", unsafe.Sizeof(pciInfo{})),
		fmt.Sprint("-DGO_MEMORY_INFO_BYTES=", unsafe.Sizeof(memoryInfo{})),
		fmt.Sprint("-DGO_MAX_NVLINKS=", maxNVLinks),
	}
	for _, macro := range macros {
		argv = append(argv, "-D"+macro)
	}
	blackbox.Shell{}.Run(t, argv...)
	return path
}

// queryMock queries a new mock, and requires one nvmlShutdown for each successful nvmlInit.
func queryMock(t *testing.T, macros ...string) (Topology, error) {
	t.Helper()
	path := buildMock(t, macros...)
	topology, queryErr := queryLibrary(path)
	mock, err := ffi.Open(path)
	require.NoError(t, err)
	require.Zero(t, ffi.Func(mock.Lookup("get_reference_count")).Int())
	return topology, queryErr
}

func TestEightGPUsOnAnNVSwitch(t *testing.T) {
	topology, err := queryMock(t, "NVLINK_COUNT=12", "REMOTE_TYPE=NVML_NVLINK_DEVICE_TYPE_SWITCH")
	require.NoError(t, err)
	require.Equal(t, "550.54", topology.Driver)
	require.Len(t, topology.GPUs, 8)
	require.Equal(t, GPU{
		Index: 7, Name: "Mock 7", UUID: "GPU-7", BusID: "0001:17:02.0", MemoryBytes: 40 << 30, CPUs: "48-65",
	}, topology.GPUs[7])
	require.Equal(t, "0-15,72", topology.GPUs[0].CPUs)
	require.Len(t, topology.Links, 28)
	for _, link := range topology.Links {
		require.Equal(t, "12 x NVLink", link.String())
	}
}

func TestBridgedPairs(t *testing.T) {
	for _, driver := range []string{"CURRENT_DRIVER", "OLD_DRIVER"} {
		topology, err := queryMock(t, "NVLINK_COUNT=4", driver)
		require.NoError(t, err)
		require.Subset(t, topology.Links, []Link{
			{0, 1, 4, SameBoard}, {0, 2, 0, OneSwitch}, {0, 3, 0, SeveralSwitches}, {0, 4, 0, HostBridge},
			{0, 5, 0, SameNUMANode}, {0, 6, 0, AcrossNUMANodes}, {0, 7, 0, UnknownPath}, {6, 7, 4, SameBoard},
		}, driver)
	}
}

func TestLinkJSON(t *testing.T) {
	text, err := json.Marshal(Link{0, 1, 4, OneSwitch})
	require.NoError(t, err)
	require.JSONEq(t, `{"from": 0, "to": 1, "nvlinks": 4, "pcie": "one switch"}`, string(text))
}

func TestInaccessibleGPUsAndUnsupportedAttributesAreOmitted(t *testing.T) {
	topology, err := queryMock(t, "NVLINK_COUNT=4", "ATTRIBUTE_STATUS=NVML_ERROR_NOT_SUPPORTED",
		"HANDLE_STATUS=(index == 2 || index == 3 ? NVML_SUCCESS : NVML_ERROR_NO_PERMISSION)")
	require.NoError(t, err)
	require.Equal(t, Topology{GPUs: []GPU{{Index: 2}, {Index: 3}}, Links: []Link{{2, 3, 0, UnknownPath}}}, topology)
	require.Equal(t, "PCIe (unknown)", topology.Links[0].String())
}

func TestLoadErrorsNameTheLibrary(t *testing.T) {
	_, err := queryLibrary("libgpucomm-absent.so")
	require.ErrorContains(t, err, "nvml: load libgpucomm-absent.so")
	_, err = queryLibrary("libm.so.6")
	require.ErrorContains(t, err, "libm.so.6 lacks nvmlDeviceGetCount_v2")
}

func TestDriverErrorsNameTheCause(t *testing.T) {
	for macro, expected := range map[string]string{
		"INIT_STATUS=NVML_ERROR_DRIVER_NOT_LOADED":                           "libnvidia-ml.so.1: Driver Not Loaded",
		"COUNT_STATUS=NVML_ERROR_UNKNOWN":                                    "counting GPUs: Unknown Error",
		"HANDLE_STATUS=(index == 3 ? NVML_ERROR_GPU_IS_LOST : NVML_SUCCESS)": "opening GPU 3: GPU is lost",
	} {
		_, err := queryMock(t, macro)
		require.ErrorContains(t, err, expected)
	}
}

// The command inherits this test's CGO_ENABLED, which the matrix sets to both values.
func TestInfoReportsTheTopologyUnderImmediateBinding(t *testing.T) {
	libraryDirectory := filepath.Dir(buildMock(t))
	blackbox.ForgetSettings(t)
	sh, command := blackbox.Checkout(t), filepath.Join(t.TempDir(), "gpucomm")
	sh.Run(t, "go", "build", "-o", command, "./cmd/gpucomm")
	output := sh.With("LD_LIBRARY_PATH="+libraryDirectory, "LD_BIND_NOW=1", "GPUCOMM_DEVICE=sim").Run(t, command, "info", "--json")
	topology := blackbox.Decode[struct{ Topology Topology }](t, output).Topology
	require.Equal(t, "550.54", topology.Driver)
	require.Len(t, topology.GPUs, 8)
}

func TestNVIDIAsStubLibraryExportsEverySymbol(t *testing.T) {
	if testing.Short() {
		t.Skip("-short loads no library")
	}
	l, err := loadLibrary(testenv.Tool(t, "nvml", "lib", "stubs", "libnvidia-ml.so"))
	require.NoError(t, err)
	require.NotZero(t, l.getNVLinkRemoteDeviceType)
}
