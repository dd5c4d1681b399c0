// Pull as a careful C program does it: pack for each neighbour, exchange, copy the rank's own elements
// meanwhile, and unpack unless the copies are in the order in which they arrive.
#pragma once
#include "cell.h"

// A side is the elements that go to, or come from, each neighbour.
struct side {
  int neighbours, total;
  int *ranks, *counts, *displacements, *index;
  char *packed;
};

static struct {
  int *owner, *index; // of each copy
  struct side out, in;
  int own, *own_from, *own_to;
  int in_order;
  MPI_Comm graph;
  MPI_Request *requests; // 2 * ranks, which are null unless they are persistent or active
  int by_graph; // Neighbor_alltoallv in place of Isend and Irecv
} plan;

static struct side new_side(const int *counts, size_t size) {
  struct side s = {0, 0, calloc(ranks, sizeof(int)), calloc(ranks, sizeof(int)), calloc(ranks, sizeof(int)), 0, 0};
  for (int r = 0; r < ranks; r++) {
    if (!counts[r]) continue;
    s.ranks[s.neighbours] = r, s.counts[s.neighbours] = counts[r], s.displacements[s.neighbours++] = s.total;
    s.total += counts[r];
  }
  s.index = calloc(s.total + 1, sizeof(int));
  s.packed = aligned_alloc(4096, roundup(s.total * size + 1, 4096));
  return s;
}

static int *integers(int n) { return calloc(n + 1, sizeof(int)); }

// make_plan draws the copies as internal/conformance does: each from any rank, or as ghosts.
static void make_plan(const struct cell *c) {
  int n = c->count, *recv_counts = integers(ranks), *send_counts = integers(ranks);
  plan.in_order = c->operation->shape & GHOSTS && ranks > 1;
  plan.owner = integers(n), plan.index = integers(n), plan.own_from = integers(n), plan.own_to = integers(n), plan.own = 0;
  srandom(1 + rank);
  for (int i = 0; i < n; i++) {
    int other = (long)i * (ranks - 1) / n;
    plan.owner[i] = plan.in_order ? other + (other >= rank) : random() % ranks;
    plan.index[i] = random() % n;
    if (plan.owner[i] == rank) plan.own_from[plan.own] = plan.index[i], plan.own_to[plan.own++] = i;
    else recv_counts[plan.owner[i]]++;
  }
  MPI_Alltoall(recv_counts, 1, MPI_INT, send_counts, 1, MPI_INT, MPI_COMM_WORLD);
  struct side *in = &plan.in, *out = &plan.out;
  *in = new_side(recv_counts, c->type->size), *out = new_side(send_counts, c->type->size);
  int *requests = integers(n);
  for (int k = 0, at = 0; k < in->neighbours; k++)
    for (int i = 0; i < n; i++)
      if (plan.owner[i] == in->ranks[k]) requests[at] = plan.index[i], in->index[at++] = i;
  plan.requests = calloc(2 * ranks, sizeof *plan.requests);
  for (int i = 0; i < 2 * ranks; i++) plan.requests[i] = MPI_REQUEST_NULL;
  MPI_Request *next = plan.requests;
  for (int k = 0; k < out->neighbours; k++) MPI_Irecv(out->index + out->displacements[k], out->counts[k], MPI_INT, out->ranks[k], 1, MPI_COMM_WORLD, next++);
  for (int k = 0; k < in->neighbours; k++) MPI_Send(requests + in->displacements[k], in->counts[k], MPI_INT, in->ranks[k], 1, MPI_COMM_WORLD);
  while (next > plan.requests) MPI_Wait(--next, MPI_STATUS_IGNORE);
  MPI_Dist_graph_create_adjacent(MPI_COMM_WORLD, in->neighbours, in->ranks, in->counts, out->neighbours, out->ranks, out->counts, MPI_INFO_NULL, 0, &plan.graph);
  free(recv_counts), free(send_counts), free(requests);
}

static void free_plan(void) {
  for (struct side *s = &plan.out; s; s = s == &plan.out ? &plan.in : 0) free(s->ranks), free(s->counts), free(s->displacements), free(s->index), free(s->packed);
  free(plan.owner), free(plan.index), free(plan.own_from), free(plan.own_to);
  free_requests(plan.requests, 2 * ranks);
  MPI_Comm_free(&plan.graph);
}

// MOVE sets to[to_index] to from[from_index] for each i below n, with a plain move for the usual sizes.
#define MOVE_AS(size, to, to_index, from, from_index, n) \
  _Pragma("GCC unroll 4") for (int i = 0; i < (n); i++) memcpy((to) + (size) * (size_t)(to_index), (from) + (size) * (size_t)(from_index), size)
#define MOVE(size, to, to_index, from, from_index, n)                     \
  if ((size) == 8) { MOVE_AS(8, to, to_index, from, from_index, n); }      \
  else if ((size) == 4) { MOVE_AS(4, to, to_index, from, from_index, n); } \
  else { MOVE_AS(size, to, to_index, from, from_index, n); }

static void gather(size_t size, char *to, const char *from, const int *index, int n) { MOVE(size, to, i, from, index[i], n) }
static void scatter(size_t size, char *to, const int *index, const char *from, int n) { MOVE(size, to, index[i], from, i, n) }
static void permute(size_t size, char *to, const int *at, const char *from, const int *index, int n) { MOVE(size, to, at[i], from, index[i], n) }

// init_pull makes the persistent requests: the graph's, or those of the messages in the order of their use.
static void init_pull(size_t size, MPI_Datatype type, char *recv) {
  const struct side *in = &plan.in, *out = &plan.out;
  char *destination = plan.in_order ? recv : in->packed;
  MPI_Request *next = plan.requests;
  if (plan.by_graph) {
    INIT_COLLECTIVE(Neighbor_alltoallv, next, out->packed, out->counts, out->displacements, type, destination, in->counts, in->displacements, type, plan.graph);
    return;
  }
  for (int k = 0; k < in->neighbours; k++) MPI_Recv_init(destination + size * in->displacements[k], in->counts[k], type, in->ranks[k], 0, MPI_COMM_WORLD, next++);
  for (int k = 0; k < out->neighbours; k++) MPI_Send_init(out->packed + size * out->displacements[k], out->counts[k], type, out->ranks[k], 0, MPI_COMM_WORLD, next++);
}

static void pull(const struct cell *c, const struct arguments *t) {
  const struct side *in = &plan.in, *out = &plan.out;
  size_t size = c->type->size;
  MPI_Datatype type = c->type->mpi;
  char *destination = plan.in_order ? t->recv : in->packed;
  MPI_Request *next = plan.requests;
  if (plan.by_graph) {
    gather(size, out->packed, t->send, out->index, out->total);
    if (c->persistent) MPI_Start(next++);
    else MPI_Neighbor_alltoallv(out->packed, out->counts, out->displacements, type, destination, in->counts, in->displacements, type, plan.graph);
  } else {
    for (int k = 0; k < in->neighbours; k++)
      if (c->persistent) MPI_Start(next++);
      else MPI_Irecv(destination + size * in->displacements[k], in->counts[k], type, in->ranks[k], 0, MPI_COMM_WORLD, next++);
    for (int k = 0; k < out->neighbours; k++) {
      char *packed = out->packed + size * out->displacements[k];
      gather(size, packed, t->send, out->index + out->displacements[k], out->counts[k]);
      if (c->persistent) MPI_Start(next++);
      else MPI_Isend(packed, out->counts[k], type, out->ranks[k], 0, MPI_COMM_WORLD, next++);
    }
  }
  permute(size, t->recv, plan.own_to, t->send, plan.own_from, plan.own);
  while (next > plan.requests) MPI_Wait(--next, MPI_STATUS_IGNORE);
  if (!plan.in_order) scatter(size, t->recv, in->index, in->packed, in->total);
}
