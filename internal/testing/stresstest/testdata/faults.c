// Makes two ranks of an MPI job meet the fault that its argument names, and prints what each call gave.
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
  int rank;
  MPI_Init(&argc, &argv);
  MPI_Comm world = MPI_COMM_WORLD;
  MPI_Comm_rank(world, &rank);
  MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN);
  float in[200], out[200] = {0};
  for (int i = 0; i < 200; i++) in[i] = rank + 1;
  MPI_Barrier(world);
#define FAULT(name) (rank == 1 && strcmp(argv[1], name) == 0)
  if (FAULT("killed")) raise(SIGKILL);
  if (FAULT("exit")) exit(0);
  int code;
  if (FAULT("operation")) {
    code = MPI_Barrier(world);
  } else if (strcmp(argv[1], "root") == 0) {
    out[0] = in[0];
    code = MPI_Bcast(out, 100, MPI_FLOAT, rank, world);
  } else {
    code = MPI_Allreduce(in, out, FAULT("count") ? 200 : 100, FAULT("type") ? MPI_INT : MPI_FLOAT,
                         FAULT("operator") ? MPI_MAX : MPI_SUM, world);
  }
  char text[MPI_MAX_ERROR_STRING];
  int class, length;
  MPI_Error_class(code, &class);
  MPI_Error_string(class, text, &length);
  printf("rank %d: %s, value %g\n", rank, code ? text : "success", out[0]);
  fflush(stdout);
  MPI_Finalize();
  return 0;
}
