package mpi

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// symbols returns the address of a function or variable, or 0.
type symbols func(name string) uintptr

// library is a loaded MPI library. Its users make one call at a time.
type library struct {
	// lookup searches the global scope, not the library's own: a C program that is linked with
	// Open MPI holds the live copies of its variables.
	lookup   symbols
	abi      abi
	constant [constantCount]uintptr
	identity
	path string
	out  *outputs

	initThread, initialized, queryThread, finalize, finalized, errorString cFunc
	commDup, commFree, commRank, commSize, commTestInter, setErrhandler    cFunc
	isend, issend, irecv, improbe, imrecv, test, testsome, cancel          cFunc
	ibarrier, iallgather, ireduce, iallreduce                              cFunc
}

// outputs holds the out-parameters of calls, off the Go heap.
type outputs struct {
	handle uint64
	ints   [2]int32
	status status
	text   [maxText]byte
}

// load finds the library and binds it. It does not initialise MPI.
func load(config Config, launch Launch, env environment) (*library, error) {
	defer saveSignals().restore()
	global, err := dlopen("")
	if err != nil {
		return nil, err
	}
	var gtlErr error
	if env(crayGPUVariable) == "1" {
		gtlErr = loadGTL(env)
	}
	if err := locate(global, config, launch, env); err != nil {
		return nil, err
	}
	libcMadvise.Store(global("madvise"))
	l := &library{lookup: global}
	if l.out, err = mapValue[outputs](); err != nil {
		return nil, err
	}
	if err = l.bind(); err == nil && l.name == nameCray {
		err = gtlErr
	}
	if err != nil {
		_ = unmapValue(l.out)
		return nil, err
	}
	return l, nil
}

func (l *library) bind() error {
	var missing []string
	need := func(name string) uintptr {
		found := l.lookup(name)
		if found == 0 {
			missing = append(missing, name)
		}
		return found
	}
	var getVersion cFunc
	for name, f := range map[string]*cFunc{
		"MPI_Get_library_version": &getVersion, "MPI_Error_string": &l.errorString,
		"MPI_Init_thread": &l.initThread, "MPI_Initialized": &l.initialized, "MPI_Query_thread": &l.queryThread,
		"MPI_Finalize": &l.finalize, "MPI_Finalized": &l.finalized,
		"MPI_Comm_dup": &l.commDup, "MPI_Comm_free": &l.commFree, "MPI_Comm_rank": &l.commRank, "MPI_Comm_size": &l.commSize,
		"MPI_Comm_test_inter": &l.commTestInter, "MPI_Comm_set_errhandler": &l.setErrhandler,
		"MPI_Isend": &l.isend, "MPI_Issend": &l.issend, "MPI_Irecv": &l.irecv, "MPI_Improbe": &l.improbe, "MPI_Imrecv": &l.imrecv,
		"MPI_Test": &l.test, "MPI_Testsome": &l.testsome, "MPI_Cancel": &l.cancel,
		"MPI_Ibarrier": &l.ibarrier, "MPI_Iallgather": &l.iallgather,
		"MPI_Ireduce": &l.ireduce, "MPI_Iallreduce": &l.iallreduce,
	} {
		*f = cFunc(need(name))
	}
	entry := uintptr(l.initThread)
	l.path = mappedFile(func(m mapping) bool { return m.start <= entry && entry < m.end })
	if missing == nil {
		getVersion.Int(address(&l.out.text), address(&l.out.ints[0]))
		l.identity = identify(unix.ByteSliceToString(l.out.text[:]))
		if err := l.chooseABI(); err != nil {
			return err
		}
		for i, row := range constants {
			l.constant[i] = uintptr(row.values[l.abi])
			if l.abi == abiOpenMPI && row.openMPISymbol != "" {
				l.constant[i] = need(row.openMPISymbol)
			}
		}
	}
	if missing != nil {
		slices.Sort(missing)
		return fmt.Errorf("mpi: %s lacks %s; set %s to a library of MPI 3 or later", l.path, strings.Join(missing, ", "), libraryVariable)
	}
	return nil
}

func (l *library) chooseABI() error {
	// A library of MPI 5 with its own ABI has this function too, and answers -1.
	major := &l.out.ints[0]
	*major = -1
	if abiVersion := cFunc(l.lookup("MPI_Abi_get_version")); abiVersion != 0 {
		abiVersion.Int(address(major), address(&l.out.ints[1]))
	}
	switch {
	case *major == 1:
		l.abi = abiStandard
	case *major < 0 && strings.HasPrefix(filepath.Base(l.path), "libmpi_abi."): // its handles are pointers, and its constants are not final
		return fmt.Errorf("mpi: %s lacks MPI_Abi_get_version, so it has an unsupported draft of the MPI 5 ABI; set %s to that installation's libmpi.so.12", l, libraryVariable)
	case *major < 0 && l.lookup(constants[commWorld].openMPISymbol) != 0:
		l.abi, l.name = abiOpenMPI, nameOpenMPI // vendors' builds rename it
	case *major < 0 && l.known() && l.name != nameOpenMPI:
		l.abi = abiMPICH
	default:
		return fmt.Errorf("mpi: %s has none of the ABIs of Open MPI, MPICH and MPI 5; set %s to a library that has one", l, libraryVariable)
	}
	return nil
}

func (l *library) String() string { return fmt.Sprintf("%s (%s)", l.title(), l.path) }

// Error is a failure that the MPI library reported.
type Error struct {
	Call string // the function that failed, such as MPI_Isend
	Code int
	Text string // from MPI_Error_string
}

func (e *Error) Error() string { return fmt.Sprintf("mpi: %s: %s", e.Call, e.Text) }

// check turns a call's return code into an error.
func (l *library) check(call string, code int32) error {
	if code == 0 {
		return nil
	}
	text := fmt.Sprint("error ", code)
	if l.errorString.Int(uintptr(code), address(&l.out.text), address(&l.out.ints[0])) == 0 {
		text = strings.Join(strings.Fields(unix.ByteSliceToString(l.out.text[:])), " ")
	}
	return &Error{Call: call, Code: int(code), Text: text}
}

// queryInt calls a function whose last parameter receives an int.
func (l *library) queryInt(call string, f cFunc, args ...uintptr) (int, error) {
	err := l.check(call, f.Int(append(args, address(&l.out.ints[0]))...))
	return int(l.out.ints[0]), err
}

// handleAt reads the handle at p.
func (l *library) handleAt(p unsafe.Pointer) uintptr {
	if l.constant[handleSize] == 4 {
		return uintptr(*(*uint32)(p))
	}
	return *(*uintptr)(p)
}

func (l *library) setHandleAt(p unsafe.Pointer, handle uintptr) {
	if l.constant[handleSize] == 4 {
		*(*uint32)(p) = uint32(handle)
	} else {
		*(*uintptr)(p) = handle
	}
}

// handleOut is the argument through which a call returns a handle, for [library.result] to read.
func (l *library) handleOut() uintptr { return address(&l.out.handle) }

// handleIn is the argument of a call that takes a pointer to a handle.
func (l *library) handleIn(handle uintptr) uintptr {
	l.setHandleAt(unsafe.Pointer(&l.out.handle), handle)
	return l.handleOut()
}

// getHandleResult returns the handle that a call wrote to [library.handleOut].
func (l *library) getHandleResult(call string, code int32) (uintptr, error) {
	return l.handleAt(unsafe.Pointer(&l.out.handle)), l.check(call, code)
}

// testRequest tests a request, which means nothing once it has ended.
func (l *library) testRequest(request uintptr) (bool, error) {
	flag := &l.out.ints[0]
	code := l.test.Int(l.handleIn(request), address(flag), address(&l.out.status))
	return *flag != 0, l.check("MPI_Test", code)
}

// The implementations that are told apart.
const (
	nameOpenMPI = "Open MPI"
	nameMPICH   = "MPICH"
	nameMVAPICH = "MVAPICH"
	nameIntel   = "Intel MPI"
	nameCray    = "Cray MPICH"
)

// identity is what a library says about itself.
type identity struct {
	name, version string
	overUCX       bool // an MPICH built on the ch4:ucx device
}

// banners is in order of precedence, since MPICH's descendants mention MPICH.
var banners = []struct{ mark, name string }{
	{"Open MPI", nameOpenMPI}, {"CRAY MPICH", nameCray}, {"Intel(R) MPI", nameIntel}, {"MVAPICH", nameMVAPICH}, {"MPICH", nameMPICH},
}

var versionNumber = regexp.MustCompile(`\d+(\.\d+)+\w*`)

// identify reads the text of MPI_Get_library_version.
func identify(banner string) identity {
	first, _, _ := strings.Cut(strings.TrimSpace(banner), "\n")
	for _, b := range banners {
		if strings.Contains(first, b.mark) {
			return identity{b.name, versionNumber.FindString(first), strings.Contains(banner, "ch4:ucx")}
		}
	}
	return identity{name: first}
}

func (id identity) known() bool {
	return slices.ContainsFunc(banners, func(b struct{ mark, name string }) bool { return b.name == id.name })
}

func (id identity) title() string { return strings.TrimSpace(id.name + " " + id.version) }

// needsThreadMultiple reports whether MPI_THREAD_SERIALIZED is unsafe for calls from several threads.
// Before 4.1.7 and 5.0.4, Open MPI creates a single-thread UCX worker at that level.
func (id identity) needsThreadMultiple() bool {
	version, suffix := make([]int, 3), ""
	_, _ = fmt.Sscanf(id.version, "%d.%d.%d%s", &version[0], &version[1], &version[2], &suffix) // the suffix is optional
	fixedIn := []int{4, 1, 7}
	if version[0] >= 5 {
		fixedIn = []int{5, 0, 4}
	}
	order := slices.Compare(version, fixedIn)
	return id.name == nameOpenMPI && (order < 0 || order == 0 && strings.HasPrefix(suffix, "a")) // an alpha may predate the fix
}

// getCUDAVariable returns the variable that turns CUDA on in an MVAPICH whose MPIX_Query_cuda_support
// is a build constant, or "" for any other library.
func (id identity) getCUDAVariable() string {
	switch {
	case id.name != nameMVAPICH || id.major() > 3:
		return ""
	case id.major() == 3:
		return "MVP_USE_CUDA"
	}
	return "MV2_USE_CUDA"
}

func (id identity) major() (major int) {
	_, _ = fmt.Sscanf(id.version, "%d", &major) // 0 if there is no version
	return major
}
