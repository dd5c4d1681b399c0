// Sums float32 buffers with MPI alone, and prints the best time of a round in seconds.
// Its arguments are the bytes, the rounds and the calls in a round.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
  int rank, bytes = atoi(argv[1]), rounds = atoi(argv[2]), calls = atoi(argv[3]);
  void *src = memset(malloc(bytes), 0x3f, bytes), *dst = malloc(bytes);
  double best = 1e9;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  while (rounds--) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int i = 0; i < calls; i++) MPI_Allreduce(src, dst, bytes / 4, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    double time = MPI_Wtime() - start;
    if (time < best) best = time;
  }
  if (rank == 0) printf("%f\n", best);
  fflush(stdout);
  return MPI_Finalize();
}
