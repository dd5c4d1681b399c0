package comm

import (
	"strconv"
	"time"

	"github.com/gpucomm/gpucomm/device"
	"github.com/gpucomm/gpucomm/internal/config"
)

// Option changes a setting for [Join] or [Run]. It overrides the environment variable that it names.
type Option func(*config.Options)

func collectOptions(opts []Option) config.Options {
	options := config.Options{Values: map[string]string{}}
	for _, opt := range opts {
		if opt != nil {
			opt(&options)
		}
	}
	return options
}

func setValue(name, value string) Option { return func(o *config.Options) { o.Values[name] = value } }

// The values of [WithGPUAware].
const (
	// AwareAuto passes device pointers wherever the transport is known to take them.
	AwareAuto = config.AwareAuto
	// AwareAll passes them to every operation. Join refuses it for an MPI that is known to crash.
	AwareAll = config.AwareAll
	// AwareNoReduceOps sets the capability flag NO_GPU_REDUCE_OPS: every reduction on device memory
	// is staged, and the rest passes straight through.
	AwareNoReduceOps = config.AwareNoReduceOps
	// AwareNo stages everything.
	AwareNo = config.AwareNo
)

// WithGPUAware is GPUCOMM_GPU_AWARE. It binds every transport, and where ranks differ the most
// cautious holds.
func WithGPUAware(awareness string) Option { return setValue(config.EnvGPUAware, awareness) }

// The values of [WithTransport].
const (
	// TransportAuto is shared memory inside a node and MPI between nodes.
	TransportAuto = config.TransportAuto
	// TransportSHM is shared memory, for a job on one node.
	TransportSHM = config.TransportSHM
	// TransportMPI sends everything through MPI, even on one node.
	TransportMPI = config.TransportMPI
	// TransportNCCL is as TransportAuto, with NCCL for the all-device collectives that it computes rightly.
	TransportNCCL = config.TransportNCCL
)

// WithTransport is GPUCOMM_TRANSPORT. All ranks must have the same.
func WithTransport(transport string) Option { return setValue(config.EnvTransport, transport) }

// The values of [WithBackend].
const (
	// BackendCUDA is the real GPU.
	BackendCUDA = config.BackendCUDA
	// BackendSim is the simulation of package sim.
	BackendSim = config.BackendSim
)

// WithBackend is GPUCOMM_DEVICE: the kind of GPU that [Comm.Device] opens.
func WithBackend(backend string) Option { return setValue(config.EnvDevice, backend) }

// WithDevice makes d the rank's GPU.
func WithDevice(d *device.Device) Option {
	return WithDevices(func(int) (*device.Device, error) { return d, nil })
}

// WithDevices has open give each rank its GPU, on first use.
func WithDevices(open func(localRank int) (*device.Device, error)) Option {
	return func(o *config.Options) { o.OpenDevice = open }
}

// WithStagingLimit is GPUCOMM_STAGING_LIMIT: the most pinned memory that a rank holds for staging.
// Where ranks differ the least holds.
func WithStagingLimit(bytes int) Option { return setValue(config.EnvStagingLimit, strconv.Itoa(bytes)) }

// WithUnmatchedLimit is GPUCOMM_UNMATCHED_LIMIT: the most memory that a rank spends on messages that
// have arrived while it waits for others. Beyond it the communicator that holds the most breaks.
func WithUnmatchedLimit(bytes int) Option {
	return setValue(config.EnvUnmatchedLimit, strconv.Itoa(bytes))
}

// WithStallWarning is GPUCOMM_STALL_WARNING: how long an operation waits before it logs, once, whom
// it is waiting for. Zero means never.
func WithStallWarning(d time.Duration) Option { return setValue(config.EnvStallWarning, d.String()) }

// Reproducible is GPUCOMM_REPRODUCIBLE=yes: reductions give the bits of a run on one node, on any
// transport. It holds if any rank has it.
func Reproducible() Option { return setValue(config.EnvReproducible, "yes") }

// WithMPILibrary is GPUCOMM_MPI_LIBRARY: the path of the MPI library, where the launcher's own
// cannot be found.
func WithMPILibrary(path string) Option { return setValue(config.EnvMPILibrary, path) }

// WithNCCLLibrary is GPUCOMM_NCCL_LIBRARY: the path of NCCL, where the loader does not find libnccl.so.2.
func WithNCCLLibrary(path string) Option { return setValue(config.EnvNCCLLibrary, path) }

// WithMPIComm joins the ranks of a communicator of a running MPI program, given as MPI_Comm_c2f of
// it. The program must have asked for MPI_THREAD_MULTIPLE, and keeps MPI_Init and MPI_Finalize.
func WithMPIComm(fortranHandle int) Option {
	return func(o *config.Options) { o.MPIComm = &fortranHandle }
}

// WithTrace is GPUCOMM_TRACE: the file for a Chrome trace of the whole job, which Perfetto opens.
// Joining replaces the file. An empty path turns tracing off.
func WithTrace(path string) Option { return setValue(config.EnvTrace, path) }
