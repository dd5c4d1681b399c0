// Command solver is an MPI program that gives its even and its odd ranks to gpucomm, in reverse
// order and once for each transport, and sums their world ranks while it uses MPI itself.
package main

/*
#include <mpi.h>
#include <stdlib.h>

static int rank;

static int start(void) {
  int provided;
  MPI_Comm half;
  MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
  return MPI_Comm_c2f(half);
}

static int world_rank(void) { return rank; }
static int barrier(void) { return MPI_Barrier(MPI_COMM_WORLD); }
*/
import "C"

import (
	"context"
	"errors"
	"fmt"
	"log"
	"runtime"
	"slices"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/reduceops"
)

func main() {
	runtime.LockOSThread()
	ctx, half := context.Background(), int(C.start())
	var rank, size int
	var sums []any
	for _, transport := range []string{comm.TransportAuto, comm.TransportMPI} {
		c, err := comm.Join(ctx, comm.WithMPIComm(half), comm.WithTransport(transport))
		if err != nil {
			log.Fatal(err)
		}
		x := slices.Repeat([]int{int(C.world_rank())}, 100_000)
		request := c.Start(ctx, comm.AllReduce(buffer.Of(x), buffer.Of(x), reduceops.Sum))
		C.barrier()
		if err := errors.Join(request.Wait(), c.Close()); err != nil {
			log.Fatal(err)
		}
		rank, size, sums = c.Rank(), c.Size(), append(sums, x[len(x)-1])
	}
	fmt.Printf("%d/%d:%d,%d\n", rank, size, sums[0], sums[1])
	C.exit(C.MPI_Finalize()) // as a C program would, with its atexit handlers
}
