// What is timed, and its buffers.
#pragma once
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define fail(...) (fprintf(stderr, "timer: " __VA_ARGS__), fputc('\n', stderr), exit(2))

#include "device.h"

// FIND points found at the row of a table that has that name.
#define FIND(found, table, key)                                    \
  do {                                                                \
    for (size_t row = 0; row < sizeof(table) / sizeof *(table); row++) \
      if (!strcmp((table)[row].name, key)) found = &(table)[row];  \
    if (!found) fail("%s is not among the " #table, key);          \
  } while (0)

// Open MPI 5 has MPI 4's persistent collectives, though it reports MPI 3.1.
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
#define HAS_PERSISTENT_COLLECTIVES 1
#define INIT_COLLECTIVE(name, request, ...) MPI_##name##_init(__VA_ARGS__, MPI_INFO_NULL, request)
#else
#define HAS_PERSISTENT_COLLECTIVES 0
#define INIT_COLLECTIVE(name, request, ...) abort()
#endif

enum { PAGE = 4096 };

static int rank, ranks;

static int is_second(const char *word, const char *first, const char *second) {
  if (strcmp(word, first) && strcmp(word, second)) fail("%s is neither %s nor %s", word, first, second);
  return !strcmp(word, second);
}

// An operation's shape, as in internal/transport.
enum {
  FROM_ROOT = 1 << 0,
  TO_ROOT = 1 << 1,
  SRC_SPLIT = 1 << 2, // src has a block for each receiver
  DST_SPLIT = 1 << 3, // dst has a block for each sender
  REDUCES = 1 << 4,
  PREFIX = 1 << 5,   // a rank gets nothing from higher ranks
  NOT_SELF = 1 << 6, // nor from itself
  RING = 1 << 7,     // a rank gets the block of the one before it
  SERIAL = 1 << 8,   // and the messages go one after the other
  LOCAL = 1 << 9,    // a rank gets its own block
  SPARSE = 1 << 10,  // a rank gets scattered elements of all ranks
  GHOSTS = 1 << 11,  // of the other ranks only, in rank order
};

struct span {
  char *at;
  size_t bytes;
};

// This rank's arguments to a call with one root.
struct arguments {
  int root;
  void *send, *recv;         // MPI's arguments
  struct span input, output; // what the call reads and writes
  MPI_Request *persistent;   // two requests, which are null until the first persistent call
};

struct cell;
struct operation {
  const char *name;
  void (*call)(const struct cell *, const struct arguments *);
  int shape;
};
struct type {
  const char *name;
  MPI_Datatype mpi;
  size_t size;
  void (*store)(void *, size_t index, long value);
};
struct operator {
  const char *name;
  MPI_Op mpi;
  long (*apply)(long, long);
};

struct cell {
  const struct operation *operation;
  const struct type *type;
  const struct operator *operator;
  char mode[8], verb[8], memory[8];
  int fresh, start, device, in_place, unaligned, persistent;
  size_t bytes; // of one block
  int count;    // and its elements
  int *counts, *displacements;
  char *blocks[2], *spare[2];
  struct arguments *arguments; // by root
  MPI_Request *requests;       // two for each root
  int root;                    // of the next call
};

static struct arguments get_arguments(const struct cell *c, struct span dst, struct span src, int root) {
  int shape = c->operation->shape;
  int sends = !(shape & FROM_ROOT) || rank == root, receives = !(shape & TO_ROOT) || rank == root;
  struct arguments t = {root, src.at, dst.at, src, dst, &c->requests[shape & (FROM_ROOT | TO_ROOT) ? 2 * root : 0]};
  if (shape == FROM_ROOT) { // Broadcast has one buffer
    t.output = src;
    receives = !sends;
  } else if (c->in_place && sends && receives) {
    if (shape & DST_SPLIT) {
      t.send = MPI_IN_PLACE;
      t.input.at = dst.at + rank * c->bytes;
    } else if (shape & REDUCES) {
      t.send = MPI_IN_PLACE;
      t.recv = t.output.at = src.at;
    } else {
      t.recv = MPI_IN_PLACE;
      t.output.at = src.at + rank * c->bytes;
    }
  }
  if (!sends) t.input.bytes = 0;
  if (!receives || (shape & NOT_SELF && rank == 0)) t.output.bytes = 0;
  return t;
}

static void allocate_buffers(struct cell *c) {
  int shape = c->operation->shape;
  if (c->in_place && (shape & (RING | LOCAL) || (shape & SRC_SPLIT && shape & DST_SPLIT)))
    fail("%s has no in-place form", c->operation->name);
  struct span both[2] = {{0, c->bytes * (shape & DST_SPLIT ? ranks : 1)}, {0, c->bytes * (shape & SRC_SPLIT ? ranks : 1)}};
  for (int i = 0; i < 2; i++) {
    size_t capacity = both[i].bytes + 2 * PAGE;
    c->blocks[i] = c->device ? device_alloc(capacity) : malloc(capacity);
    if (!c->blocks[i]) fail("no memory for %zu bytes", capacity);
    // Buffers start mid-page. malloc tends to put MPI's scratch 16 bytes into one, and the kernel's copy
    // on AMD is far slower to an address just past its source's offset in the page.
    both[i].at = c->blocks[i] + (-(uintptr_t)c->blocks[i] % PAGE) + PAGE / 2 + (c->unaligned ? c->type->size : 0);
    if (c->device) c->spare[1 - i] = device_alloc(capacity);
  }
  c->counts = calloc(ranks, sizeof *c->counts);
  c->displacements = calloc(ranks, sizeof *c->displacements);
  c->arguments = calloc(ranks, sizeof *c->arguments);
  c->requests = calloc(2 * ranks, sizeof *c->requests);
  for (int r = 0; r < ranks; r++) {
    c->requests[2 * r] = c->requests[2 * r + 1] = MPI_REQUEST_NULL;
    c->counts[r] = c->count;
    c->displacements[r] = r * c->count;
    c->arguments[r] = get_arguments(c, both[0], both[1], r);
  }
}

static void free_requests(MPI_Request *requests, int count) {
  for (int i = 0; i < count; i++)
    if (requests[i] != MPI_REQUEST_NULL) MPI_Request_free(&requests[i]);
  free(requests);
}

static void free_buffers(struct cell *c) {
  free_requests(c->requests, 2 * ranks);
  for (int i = 0; i < 2; i++) {
    if (c->device) device_free(c->blocks[i]), device_free(c->spare[i]);
    else free(c->blocks[i]);
  }
  free(c->counts), free(c->displacements), free(c->arguments);
}
