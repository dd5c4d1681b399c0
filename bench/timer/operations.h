// The operations, element types and operators, under gpucomm's names.
#pragma once
#include "cell.h"
#include "pull.h"

static void start_and_wait(MPI_Request *request) {
  MPI_Start(request);
  MPI_Wait(request, MPI_STATUS_IGNORE);
}

// OPERATION defines a function that calls the persistent form, the I-form and Wait, or the blocking form.
#define OPERATION(blocking, started, init, ...)                           \
  static void blocking(const struct cell *c, const struct arguments *t) { \
    MPI_Request request;                                                  \
    if (c->persistent) {                                                  \
      if (*t->persistent == MPI_REQUEST_NULL) init;                       \
      start_and_wait(t->persistent);                                      \
    } else if (c->start) {                                                \
      MPI_##started(__VA_ARGS__, &request);                               \
      MPI_Wait(&request, MPI_STATUS_IGNORE);                              \
    } else {                                                              \
      MPI_##blocking(__VA_ARGS__);                                        \
    }                                                                     \
  }
#define COLLECTIVE(blocking, started, ...) \
  OPERATION(blocking, started, INIT_COLLECTIVE(blocking, t->persistent, __VA_ARGS__), __VA_ARGS__)
#define WORLD MPI_COMM_WORLD
#define BLOCK c->count, c->type->mpi
#define BLOCKS c->counts, c->displacements, c->type->mpi
#define REDUCTION t->send, t->recv, BLOCK, c->operator->mpi

COLLECTIVE(Barrier, Ibarrier, WORLD)
COLLECTIVE(Bcast, Ibcast, t->send, BLOCK, t->root, WORLD)
COLLECTIVE(Gather, Igather, t->send, BLOCK, t->recv, BLOCK, t->root, WORLD)
COLLECTIVE(Gatherv, Igatherv, t->send, BLOCK, t->recv, BLOCKS, t->root, WORLD)
COLLECTIVE(Scatter, Iscatter, t->send, BLOCK, t->recv, BLOCK, t->root, WORLD)
COLLECTIVE(Scatterv, Iscatterv, t->send, BLOCKS, t->recv, BLOCK, t->root, WORLD)
COLLECTIVE(Allgather, Iallgather, t->send, BLOCK, t->recv, BLOCK, WORLD)
COLLECTIVE(Allgatherv, Iallgatherv, t->send, BLOCK, t->recv, BLOCKS, WORLD)
COLLECTIVE(Alltoall, Ialltoall, t->send, BLOCK, t->recv, BLOCK, WORLD)
COLLECTIVE(Alltoallv, Ialltoallv, t->send, BLOCKS, t->recv, BLOCKS, WORLD)
COLLECTIVE(Reduce, Ireduce, REDUCTION, t->root, WORLD)
COLLECTIVE(Allreduce, Iallreduce, REDUCTION, WORLD)
COLLECTIVE(Reduce_scatter_block, Ireduce_scatter_block, REDUCTION, WORLD)
COLLECTIVE(Scan, Iscan, REDUCTION, WORLD)
COLLECTIVE(Exscan, Iexscan, REDUCTION, WORLD)

static int next_rank(void) { return rank + 1 == ranks ? 0 : rank + 1; }
static int previous_rank(void) { return (rank ? rank : ranks) - 1; }

static void init_send(const struct cell *c, const struct arguments *t) { MPI_Send_init(t->send, BLOCK, next_rank(), 0, WORLD, &t->persistent[0]); }
static void init_receive(const struct cell *c, const struct arguments *t) { MPI_Recv_init(t->recv, BLOCK, previous_rank(), 0, WORLD, &t->persistent[1]); }

OPERATION(Send, Isend, init_send(c, t), t->send, BLOCK, next_rank(), 0, WORLD)

static void receive(const struct cell *c, const struct arguments *t) {
  MPI_Request request;
  if (c->persistent) {
    if (t->persistent[1] == MPI_REQUEST_NULL) init_receive(c, t);
    start_and_wait(&t->persistent[1]);
  } else if (c->start) {
    MPI_Irecv(t->recv, BLOCK, previous_rank(), 0, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
  } else {
    MPI_Recv(t->recv, BLOCK, previous_rank(), 0, WORLD, MPI_STATUS_IGNORE);
  }
}

static void exchange(const struct cell *c, const struct arguments *t) {
  MPI_Request requests[2];
  MPI_Status statuses[2];
  if (c->persistent) {
    if (t->persistent[0] == MPI_REQUEST_NULL) init_send(c, t), init_receive(c, t);
    MPI_Start(&t->persistent[1]), MPI_Start(&t->persistent[0]);
    MPI_Waitall(2, t->persistent, statuses);
  } else if (c->start) {
    MPI_Irecv(t->recv, BLOCK, previous_rank(), 0, WORLD, &requests[0]);
    MPI_Isend(t->send, BLOCK, next_rank(), 0, WORLD, &requests[1]);
    MPI_Waitall(2, requests, statuses);
  } else {
    MPI_Sendrecv(t->send, BLOCK, next_rank(), 0, t->recv, BLOCK, previous_rank(), 0, WORLD, MPI_STATUS_IGNORE);
  }
}

static void ping_pong(const struct cell *c, const struct arguments *t) {
  if (ranks == 1) exchange(c, t);
  else if (rank == 0) Send(c, t), receive(c, t);
  else receive(c, t), Send(c, t);
}

static void copy(const struct cell *c, const struct arguments *t) {
  if (c->device) device_copy(t->recv, t->send, c->bytes);
  else memcpy(t->recv, t->send, c->bytes);
}

static void idle(const struct cell *c, const struct arguments *t) { (void)c, (void)t; }

static const struct operation operations[] = {
    {"Barrier", Barrier, 0},
    {"Broadcast", Bcast, FROM_ROOT},
    {"Gather", Gather, TO_ROOT | DST_SPLIT},
    {"GatherV", Gatherv, TO_ROOT | DST_SPLIT},
    {"Scatter", Scatter, FROM_ROOT | SRC_SPLIT},
    {"ScatterV", Scatterv, FROM_ROOT | SRC_SPLIT},
    {"AllGather", Allgather, DST_SPLIT},
    {"AllGatherV", Allgatherv, DST_SPLIT},
    {"AllToAll", Alltoall, SRC_SPLIT | DST_SPLIT},
    {"AllToAllV", Alltoallv, SRC_SPLIT | DST_SPLIT},
    {"Reduce", Reduce, REDUCES | TO_ROOT},
    {"AllReduce", Allreduce, REDUCES},
    {"ReduceScatter", Reduce_scatter_block, REDUCES | SRC_SPLIT},
    {"Scan", Scan, REDUCES | PREFIX},
    {"ExclusiveScan", Exscan, REDUCES | PREFIX | NOT_SELF},
    {"Pull", pull, SPARSE},
    {"Ghosts", pull, SPARSE | GHOSTS},
    {"SendRecv", exchange, RING},
    {"PingPong", ping_pong, RING | SERIAL},
    {"Copy", copy, LOCAL},
    {"Idle", idle, LOCAL},
};

#define EACH_TYPE(X)                                                                              \
  X(float32, float, MPI_FLOAT) X(float64, double, MPI_DOUBLE)                                     \
  X(complex64, float _Complex, MPI_C_FLOAT_COMPLEX) X(complex128, double _Complex, MPI_C_DOUBLE_COMPLEX) \
  X(int8, int8_t, MPI_INT8_T) X(int16, int16_t, MPI_INT16_T)                                      \
  X(int32, int32_t, MPI_INT32_T) X(int64, int64_t, MPI_INT64_T)                                   \
  X(uint8, uint8_t, MPI_UINT8_T) X(uint16, uint16_t, MPI_UINT16_T)                                \
  X(uint32, uint32_t, MPI_UINT32_T) X(uint64, uint64_t, MPI_UINT64_T)
#define STORE(name, T, mpi) \
  static void store_##name(void *p, size_t index, long value) { ((T *)p)[index] = (T)value; }
#define TYPE(name, T, mpi) {#name, mpi, sizeof(T), store_##name},

EACH_TYPE(STORE)
static const struct type types[] = {EACH_TYPE(TYPE)};

static long sum(long a, long b) { return a + b; }
static long least(long a, long b) { return MIN(a, b); }
static long greatest(long a, long b) { return MAX(a, b); }
static const struct operator operators[] = {{"Sum", MPI_SUM, sum}, {"Min", MPI_MIN, least}, {"Max", MPI_MAX, greatest}};
