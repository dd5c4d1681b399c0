// Stands in front of MPICH and makes it report that it is a CUDA build of MVAPICH2.
#include <stdio.h>

int MPI_Get_library_version(char *text, int *length) {
  *length = sprintf(text, "MVAPICH2 Version      :\t2.3.7\n");
  return 0;
}

int MPIX_Query_cuda_support(void) { return 1; }
