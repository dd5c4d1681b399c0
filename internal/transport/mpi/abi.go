package mpi

// abi is one of the binary interfaces that MPI libraries have, and a column of [constants].
type abi uint8

const (
	abiOpenMPI  abi = iota // Open MPI 4 and 5: handles are addresses of the library's variables
	abiMPICH               // MPICH, MVAPICH, Intel MPI and Cray MPICH: handles are ints
	abiStandard            // the ABI of MPI 5: handles are small numbers in pointers
)

// constant is a row of [constants].
type constant uint8

const (
	handleSize constant = iota
	statusSize
	statusErrorOffset
	anySource
	inPlace
	errInStatus
	threadSerialized
	threadMultiple
	commWorld
	commSelf
	commNull
	errorsReturn
	typeByte
	typeInt8
	typeInt16
	typeInt32
	typeInt64
	typeUint8
	typeUint16
	typeUint32
	typeUint64
	typeFloat
	typeDouble
	opSum
	opProd
	opMin
	opMax
	opAnd
	opOr
	opXor
	constantCount
)

// constants holds every difference between the ABIs.
var constants = [constantCount]struct {
	c             string // the expression in C
	openMPISymbol string // replaces the value for Open MPI
	values        [3]int // by abi
}{
	handleSize:        {"sizeof(MPI_Request)", "", [3]int{8, 4, 8}},
	statusSize:        {"sizeof(MPI_Status)", "", [3]int{24, 20, 32}},
	statusErrorOffset: {"offsetof(MPI_Status, MPI_ERROR)", "", [3]int{8, 16, 8}},
	anySource:         {"MPI_ANY_SOURCE", "", [3]int{-1, -2, -1}},
	inPlace:           {"MPI_IN_PLACE", "", [3]int{1, -1, 1}},
	errInStatus:       {"MPI_ERR_IN_STATUS", "", [3]int{18, 17, 19}},
	threadSerialized:  {"MPI_THREAD_SERIALIZED", "", [3]int{2, 2, 2048}},
	threadMultiple:    {"MPI_THREAD_MULTIPLE", "", [3]int{3, 3, 4096}},
	commWorld:         {"MPI_COMM_WORLD", "ompi_mpi_comm_world", [3]int{0, 0x44000000, 0x101}},
	commSelf:          {"MPI_COMM_SELF", "ompi_mpi_comm_self", [3]int{0, 0x44000001, 0x102}},
	commNull:          {"MPI_COMM_NULL", "ompi_mpi_comm_null", [3]int{0, 0x04000000, 0x100}},
	errorsReturn:      {"MPI_ERRORS_RETURN", "ompi_mpi_errors_return", [3]int{0, 0x54000001, 0x143}},
	typeByte:          {"MPI_BYTE", "ompi_mpi_byte", [3]int{0, 0x4c00010d, 0x247}},
	typeInt8:          {"MPI_INT8_T", "ompi_mpi_int8_t", [3]int{0, 0x4c000137, 0x240}},
	typeInt16:         {"MPI_INT16_T", "ompi_mpi_int16_t", [3]int{0, 0x4c000238, 0x248}},
	typeInt32:         {"MPI_INT32_T", "ompi_mpi_int32_t", [3]int{0, 0x4c000439, 0x250}},
	typeInt64:         {"MPI_INT64_T", "ompi_mpi_int64_t", [3]int{0, 0x4c00083a, 0x258}},
	typeUint8:         {"MPI_UINT8_T", "ompi_mpi_uint8_t", [3]int{0, 0x4c00013b, 0x241}},
	typeUint16:        {"MPI_UINT16_T", "ompi_mpi_uint16_t", [3]int{0, 0x4c00023c, 0x249}},
	typeUint32:        {"MPI_UINT32_T", "ompi_mpi_uint32_t", [3]int{0, 0x4c00043d, 0x251}},
	typeUint64:        {"MPI_UINT64_T", "ompi_mpi_uint64_t", [3]int{0, 0x4c00083e, 0x259}},
	typeFloat:         {"MPI_FLOAT", "ompi_mpi_float", [3]int{0, 0x4c00040a, 0x210}},
	typeDouble:        {"MPI_DOUBLE", "ompi_mpi_double", [3]int{0, 0x4c00080b, 0x214}},
	opSum:             {"MPI_SUM", "ompi_mpi_op_sum", [3]int{0, 0x58000003, 0x21}},
	opProd:            {"MPI_PROD", "ompi_mpi_op_prod", [3]int{0, 0x58000004, 0x24}},
	opMin:             {"MPI_MIN", "ompi_mpi_op_min", [3]int{0, 0x58000002, 0x22}},
	opMax:             {"MPI_MAX", "ompi_mpi_op_max", [3]int{0, 0x58000001, 0x23}},
	opAnd:             {"MPI_BAND", "ompi_mpi_op_band", [3]int{0, 0x58000006, 0x28}},
	opOr:              {"MPI_BOR", "ompi_mpi_op_bor", [3]int{0, 0x58000008, 0x29}},
	opXor:             {"MPI_BXOR", "ompi_mpi_op_bxor", [3]int{0, 0x5800000a, 0x2a}},
}

// Sizes that hold under every ABI.
const (
	maxStatus = 32   // bytes of an MPI_Status
	maxText   = 8192 // MPI_MAX_LIBRARY_VERSION_STRING, which is more than MPI_MAX_ERROR_STRING
)

// status is space for an MPI_Status.
type status [maxStatus / 8]uint64
