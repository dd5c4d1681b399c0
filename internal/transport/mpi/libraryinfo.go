package mpi

import (
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// mayTakeDevice reports, before MPI_Init, whether the library could turn out to be GPU-aware.
func (l *library) mayTakeDevice(env environment) bool {
	switch l.name {
	case nameOpenMPI:
		off := slices.Contains([]string{"0", "false", "no", "disabled"}, strings.ToLower(env("OMPI_MCA_opal_cuda_support")))
		return l.readFlag("opal_built_with_cuda_support") && !off
	case nameCray:
		return env(crayGPUVariable) == "1"
	}
	// MPICH cannot be asked yet, but its CUDA builds link the driver.
	return l.lookup("cuInit") != 0
}

// queryLibraryInfo is called after MPI_Init.
func (l *library) queryLibraryInfo(env environment) libraryInfo {
	f := libraryInfo{identity: l.identity, crayGPU: env(crayGPUVariable) == "1"}
	if query := cFunc(l.lookup("MPIX_Query_cuda_support")); query != 0 {
		f.hasQuery, f.query = true, query.Int() != 0
	}
	if variable := l.getCUDAVariable(); variable != "" {
		value, _ := strconv.Atoi(env(variable)) // 0 unless it is a number
		f.mvapichCUDA = value > 0
	}
	if l.name == nameOpenMPI {
		f.builtWithCUDA, f.cudaEnabled = l.readFlag("opal_built_with_cuda_support"), l.readFlag("opal_cuda_support")
		f.pml = l.getComponentName("mca_pml_base_selected_component")
		f.hostOnlyShm = env("OMPI_COMM_WORLD_LOCAL_SIZE") != "1" && !l.hasBTL("smcuda") && (l.hasBTL("sm") || l.hasBTL("vader"))
	}
	if f.pml == "ucx" || f.overUCX && f.query {
		f.ucxHasCUDA = l.ucxMemoryTypes()&(1<<ucxMemoryCUDA) != 0
	}
	return f
}

// readFlag reads a C bool of the library, which is false if it is absent.
func (l *library) readFlag(name string) bool {
	variable := l.lookup(name)
	return variable != 0 && *at[byte](variable) != 0
}

// componentNameOffset is that of mca_component_name in Open MPI's mca_base_component_t.
const componentNameOffset = 84

func (l *library) getComponentName(variable string) string {
	component := l.lookup(variable)
	if component == 0 {
		return "unknown"
	}
	return unix.ByteSliceToString(at[[64]byte](component + componentNameOffset)[:])
}

// hasBTL reports whether a shared-memory component is open: closing one withdraws its parameters.
func (l *library) hasBTL(name string) bool {
	find := cFunc(l.lookup("mca_base_var_find_by_name"))
	copy(l.out.text[:], "btl_"+name+"_free_list_num\x00")
	return find != 0 && find.Int(address(&l.out.text), address(&l.out.ints[0])) == 0
}

// From ucp.h and memory_type.h.
const (
	ucxParamFeatures   = 1 << 0
	ucxFeatureTag      = 1 << 0
	ucxAttrMemoryTypes = 1 << 2
	ucxMemoryHost      = 0
	ucxMemoryCUDA      = 1
)

// ucxQuery holds the leading fields of ucp_params_t and ucp_context_attr_t; UCX touches only the
// fields that a mask names.
type ucxQuery struct {
	config, context uintptr
	params          struct{ mask, features uint64 }
	attr            struct{ mask, requestSize, threadMode, memoryTypes uint64 }
}

// ucxMemoryTypes returns the set of memory types of a UCX context that is configured as MPI's own,
// or 0 if UCX does not tell.
func (l *library) ucxMemoryTypes() uint64 {
	ucp := l.lookup
	if ucp("ucp_init_version") == 0 { // a plugin has loaded it privately
		path := mappedFile(func(m mapping) bool { return strings.Contains(m.path, "/libucp.so") })
		if _, err := dlopen(path); err != nil || ucp("ucp_init_version") == 0 {
			return 0
		}
	}
	q, err := mapValue[ucxQuery]()
	if err != nil {
		return 0
	}
	defer func() { _ = unmapValue(q) }()

	var prefix uintptr
	if l.name == nameOpenMPI { // it also reads UCX_MPI_TLS and the like
		copy(l.out.text[:], "MPI\x00")
		prefix = address(&l.out.text)
	}
	if cFunc(ucp("ucp_config_read")).Int(prefix, 0, address(&q.config)) != 0 {
		return 0
	}
	defer cFunc(ucp("ucp_config_release")).Int(q.config)
	const major, minor = 1, 10 // the first API with memory_types
	q.params.mask, q.params.features = ucxParamFeatures, ucxFeatureTag
	if cFunc(ucp("ucp_init_version")).Int(major, minor, address(&q.params), q.config, address(&q.context)) != 0 {
		return 0
	}
	defer cFunc(ucp("ucp_cleanup")).Int(q.context)
	q.attr.mask = ucxAttrMemoryTypes
	cFunc(ucp("ucp_context_query")).Int(q.context, address(&q.attr))
	return q.attr.memoryTypes
}
