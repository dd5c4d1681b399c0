package mpi

import "fmt"

// Support says whether one class of operation takes device pointers.
type Support struct {
	// Device is true only where it is known to. In doubt it is false.
	Device bool
	// Crashes is true where a device pointer is known to crash the process.
	Crashes bool
	// Evidence is a sentence that gives the reason.
	Evidence string
}

// Capabilities describes the library that was loaded, as it is set up on this rank. It does not
// depend on [Config.Awareness], except that under [AwareNo] no device is opened to find out.
type Capabilities struct {
	Name, Version, Path string
	// PointToPoint covers StartSend and StartRecv, and so every collective that only moves data.
	PointToPoint Support
	// Reductions covers StartAllReduce and StartReduce.
	Reductions Support
	// AllCrashes is the reason why [AwareAll] is refused, or "".
	AllCrashes string
}

// libraryInfo are all that the capabilities depend on. None is found by trying a device pointer.
type libraryInfo struct {
	identity
	builtWithCUDA bool   // opal_built_with_cuda_support
	cudaEnabled   bool   // opal_cuda_support
	hasQuery      bool   // MPIX_Query_cuda_support exists
	query         bool   // and its answer after MPI_Init
	pml           string // Open MPI's point-to-point layer
	hostOnlyShm   bool   // ob1 reaches the node's other ranks through a BTL other than smcuda
	ucxHasCUDA    bool   // a UCX context lists CUDA among its memory types
	crayGPU       bool   // MPICH_GPU_SUPPORT_ENABLED=1, and so the GTL library is loaded
	mvapichCUDA   bool   // the variable that getCUDAVariable names is positive
	noDevice      string // why the rank has no CUDA context, if it needs one
}

func makeSupported(format string, args ...any) Support {
	return Support{Device: true, Evidence: fmt.Sprintf(format, args...)}
}

func makeUnsupported(format string, args ...any) Support {
	return Support{Evidence: fmt.Sprintf(format, args...)}
}

func makeUnsafe(format string, args ...any) Support {
	return Support{Crashes: true, Evidence: fmt.Sprintf(format, args...)}
}

func detectCapabilities(f libraryInfo) Capabilities {
	c := Capabilities{Name: f.name, Version: f.version, PointToPoint: f.checkPointToPoint()}
	if c.PointToPoint.Device && f.noDevice != "" {
		c.PointToPoint = makeUnsupported("%s has CUDA support, but this rank has no CUDA context: %s.", f.title(), f.noDevice)
	}
	c.Reductions = f.checkReductions(c.PointToPoint)
	if c.Reductions.Crashes { // as they do wherever messages do, and for the same reason
		c.AllCrashes = c.Reductions.Evidence
	}
	return c
}

const ucxLacksCUDA = "%s sends through UCX, which lists no CUDA memory type here: it lacks its CUDA modules or a GPU, or UCX_TLS leaves them out."

func (f libraryInfo) checkPointToPoint() Support {
	switch {
	case f.name == nameOpenMPI:
		return f.checkOpenMPIPointToPoint()
	case f.name == nameCray && f.crayGPU:
		return makeSupported("%s runs with %s=1 and its GTL library.", f.title(), crayGPUVariable)
	case f.name == nameCray:
		return makeUnsafe("%s takes only host memory unless %s=1.", f.title(), crayGPUVariable)
	case !f.hasQuery:
		return makeUnsupported("%s has no MPIX_Query_cuda_support to ask.", f.title())
	case f.name != nameMPICH && f.name != nameMVAPICH:
		return makeUnsupported("What MPIX_Query_cuda_support covers in %s is not known.", f.title())
	case !f.query:
		return makeUnsafe("%s takes only host memory: MPIX_Query_cuda_support says no.", f.title())
	case f.getCUDAVariable() != "" && !f.mvapichCUDA: // a configuration file or a site's default may still enable it
		return makeUnsupported("%s was built with CUDA, but %s=1, which turns it on, is not set.", f.title(), f.getCUDAVariable())
	case f.overUCX && !f.ucxHasCUDA:
		return makeUnsupported(ucxLacksCUDA, f.title()) // a build with several network modules may be using another
	}
	return makeSupported("%s was built with CUDA and has it on: MPIX_Query_cuda_support says yes.", f.title())
}

// checkOpenMPIPointToPoint does not rest on MPIX_Query_cuda_support: 4.1 answers with a build constant,
// and 5.0 with its accelerator component, whatever the layer that moves the bytes can do.
func (f libraryInfo) checkOpenMPIPointToPoint() Support {
	switch {
	case f.pml == "ucx" && !f.ucxHasCUDA:
		return makeUnsafe(ucxLacksCUDA, f.title())
	case f.pml == "ucx" && (!f.builtWithCUDA || !f.cudaEnabled || !f.query):
		return makeUnsupported("UCX has CUDA, but %s itself has it off, and copies some messages without UCX.", f.title())
	case f.pml == "ucx":
		return makeSupported("%s has CUDA on and sends through UCX, which lists CUDA among its memory types.", f.title())
	case !f.builtWithCUDA:
		return makeUnsafe("%s was built without CUDA, so it takes only host memory.", f.title())
	case !f.cudaEnabled:
		return makeUnsafe("%s was built with CUDA but has it off; OMPI_MCA_opal_cuda_support=1 turns it on.", f.title())
	case !f.query:
		return makeUnsafe("%s was built with CUDA but found no GPU: MPIX_Query_cuda_support says no.", f.title())
	case f.pml != "ob1":
		return makeUnsupported("%s has CUDA on, but whether its %q layer takes device memory depends on the network provider.", f.title(), f.pml)
	case f.hostOnlyShm:
		return makeUnsupported("%s has CUDA on, but uses shared memory without its smcuda component.", f.title())
	}
	return makeSupported("%s has CUDA on and sends through its own ob1 layer, which handles device memory.", f.title())
}

func (f libraryInfo) checkReductions(p2p Support) Support {
	switch {
	case p2p.Crashes:
		return p2p
	case f.name == nameOpenMPI:
		return makeUnsafe("The non-blocking reductions of %s do CPU arithmetic on the address they are given.", f.title())
	case !p2p.Device:
		return p2p
	}
	return makeUnsupported("Non-blocking reductions on device memory are not known to work for every type in %s.", f.title())
}
