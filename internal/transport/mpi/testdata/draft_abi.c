// Stands in for the libmpi_abi of MPICH 4.3, which lacks MPI_Abi_get_version and would crash on
// the integer handles of MPICH's own ABI.
#include <mpi.h>
#include <stdlib.h>

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided) { abort(); }
