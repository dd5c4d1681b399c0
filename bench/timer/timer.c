// The C counterpart of `gpucomm bench`: it times MPI with the method of internal/bench, checks the results
// and prints the same JSON. `go run ./bench` compiles and runs it.
//
//   mpirun -n 2 timer SECONDS CELL...
//
// A CELL is OPERATION,BYTES,MODE,VERB,MEMORY,TYPE,OPERATOR,IN_PLACE,UNALIGNED,PERSISTENT, such as
// AllReduce,1200,fresh,do,slice,float32,Sum,0,0,0. Device memory needs -DWITH_CUDA and -lcuda.
// A persistent cell is left out if the library has no such form.
#include <limits.h>
#include <malloc.h>

#include "cell.h"
#include "check.h"
#include "fresh.h"
#include "operations.h"

#ifdef SPIN
// MPICH 5 yields after every poll, whatever its settings say, which is most of a short message's time.
int sched_yield(void) { return 0; }
#endif

enum { MIN_BATCHES = 3, MAX_BATCHES = 5 };

// batch returns the seconds that the slowest rank took for that many calls.
static double batch(struct cell *c, long calls) {
  MPI_Barrier(MPI_COMM_WORLD);
  double elapsed = -MPI_Wtime();
  for (long i = 0; i < calls; i++) {
    const struct arguments *t = &c->arguments[c->root];
    if (c->fresh) rewrite(c, t->input);
    c->operation->call(c, t);
    if (c->fresh) consume(c, t->output);
    if (++c->root == ranks) c->root = 0;
  }
  if (c->device) device_wait();
  elapsed += MPI_Wtime();
  MPI_Allreduce(MPI_IN_PLACE, &elapsed, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return elapsed;
}

static int ascending(const void *a, const void *b) {
  double x = *(const double *)a, y = *(const double *)b;
  return (x > y) - (x < y);
}

// measure returns the median seconds per call. The batches that find the count are the warm-up.
static double measure(struct cell *c, double budget) {
  double share = budget / (MAX_BATCHES + 1), times[MAX_BATCHES], spent = 0;
  long calls = 1;
  batch(c, c->persistent ? ranks : calls); // which makes each root's persistent requests
  for (double t; (t = batch(c, calls)) < share / 2;) calls = (long)(calls * MIN(share / t, 16));
  int n = 0;
  while (n < MIN_BATCHES || (n < MAX_BATCHES && spent < budget)) spent += times[n++] = batch(c, calls);
  qsort(times, n, sizeof *times, ascending);
  return times[n / 2] / calls;
}

// measure_pull returns the time of the faster way to exchange, or -1 if either gives a wrong result.
static double measure_pull(struct cell *c, double budget) {
  if (c->device || c->in_place) fail("%s takes two buffers on the host", c->operation->name);
  double seconds = 1e9;
  int form_count = c->persistent && !HAS_PERSISTENT_COLLECTIVES ? 1 : 2;
  for (plan.by_graph = 0; plan.by_graph < form_count && seconds > 0; plan.by_graph++) {
    make_plan(c);
    if (c->persistent) init_pull(c->type->size, c->type->mpi, c->arguments[0].recv);
    double taken = measure(c, budget);
    seconds = verify_result(c) ? MIN(seconds, taken) : -1;
    free_plan();
  }
  return seconds;
}

static void parse(struct cell *c, const char *text) {
  char operation[32], type[32], operator[32];
  if (sscanf(text, "%31[^,],%zu,%7[a-z],%7[a-z],%7[a-z],%31[^,],%31[^,],%d,%d,%d", operation, &c->bytes, c->mode, c->verb,
             c->memory, type, operator, &c->in_place, &c->unaligned, &c->persistent) != 10)
    fail("%s is not OPERATION,BYTES,MODE,VERB,MEMORY,TYPE,OPERATOR,IN_PLACE,UNALIGNED,PERSISTENT", text);
  FIND(c->operation, operations, operation);
  FIND(c->type, types, type);
  FIND(c->operator, operators, operator);
  c->fresh = is_second(c->mode, "reused", "fresh");
  c->start = is_second(c->verb, "do", "start");
  c->device = is_second(c->memory, "slice", "device");
  if (c->device && !HAS_CUDA) fail("device memory needs a timer built with -DWITH_CUDA");
  if (c->bytes % c->type->size || c->bytes / c->type->size > (size_t)INT_MAX / ranks)
    fail("%zu bytes are no whole number of %s, or too many for MPI's counts", c->bytes, type);
  c->count = c->bytes / c->type->size;
}

// print ends its line, as Open MPI 5's launcher can move an unfinished line of stdout to stderr.
static void print(const struct cell *c, double seconds, const char *before) {
  printf("%s{\"side\":\"mpi\",\"ranks\":%d,\"operation\":\"%s\",\"bytes\":%zu,\"mode\":\"%s\",\"verb\":\"%s\","
         "\"memory\":\"%s\",\"type\":\"%s\",\"operator\":\"%s\",\"in_place\":%s,\"unaligned\":%s,\"prepared\":%s,\"microseconds\":%.6g}\n",
         before, ranks, c->operation->name, c->bytes, c->mode, c->verb, c->memory, c->type->name, c->operator->name,
         c->in_place ? "true" : "false", c->unaligned ? "true" : "false", c->persistent ? "true" : "false", seconds * 1e6);
  fflush(stdout);
}

int main(int argc, char **argv) {
  // MPI allocates scratch in every large call. Keeping freed memory spares it the page faults.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
  device_open();
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  double budget = argc > 2 ? atof(argv[1]) : 0;
  if (!(budget > 0)) fail("usage: %s SECONDS CELL...", argv[0]);

  // The same warm-up as gpucomm bench has.
  for (double began = MPI_Wtime(), spent = 0; spent < 0.04;) {
    spent = MPI_Wtime() - began;
    MPI_Allreduce(MPI_IN_PLACE, &spent, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  }

  int printed = 0, wrong = 0;
  if (rank == 0) puts("[");
  for (int i = 2; i < argc; i++) {
    struct cell c = {0};
    parse(&c, argv[i]);
    if (c.persistent && !HAS_PERSISTENT_COLLECTIVES && !(c.operation->shape & (RING | SPARSE))) continue;
    allocate_buffers(&c);
    fill_pattern(&c, source, PIECE / c.type->size, 0);
    fill_inputs(&c, 0);
    double seconds = c.operation->shape & SPARSE ? measure_pull(&c, budget) : measure(&c, budget);
    if (seconds < 0 || !(c.operation->shape & SPARSE || verify_result(&c))) {
      wrong = 1;
      if (rank == 0) fprintf(stderr, "timer: %s gave a wrong result\n", argv[i]);
    } else if (rank == 0) {
      print(&c, c.operation->shape & SERIAL ? seconds / ranks : seconds, printed++ ? "," : "");
    }
    free_buffers(&c);
  }
  if (rank == 0) puts("]");
  MPI_Finalize();
  return wrong;
}
