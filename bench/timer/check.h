// Inputs and their expected results. Both repeat with a prime period, so that filling and checking
// run at the speed of memory.
#pragma once
#include "operations.h"

enum { PERIOD = 1021, LARGEST_ELEMENT = 16 };

// value is element i of the block that one rank has for another: so small that every sum is exact.
static long value(int from, int block, size_t i) { return 1 + (3 * from + 5 * block + i % PERIOD) % 13; }

static void fill_pattern(const struct cell *c, char *at, size_t count, int block) {
  size_t size = c->type->size, done = MIN(count, PERIOD);
  for (size_t i = 0; i < done; i++) c->type->store(at, i, value(rank, block, i));
  for (; done < count; done += PERIOD) memcpy(at + done * size, at, MIN(PERIOD, count - done) * size);
}

static char *get_host_buffer(const struct cell *c, struct span s) { return c->device ? malloc(s.bytes + 1) : s.at; }

static void copy_from_host(const struct cell *c, struct span s, char *host) {
  if (!c->device) return;
  upload(s.at, host, s.bytes);
  free(host);
}

// fill_inputs readies the buffers for a call with that root. No result is zero, so outputs start so.
static void fill_inputs(const struct cell *c, int root) {
  const struct arguments *t = &c->arguments[root];
  char *host = get_host_buffer(c, t->output);
  memset(host, 0, t->output.bytes);
  copy_from_host(c, t->output, host);
  host = get_host_buffer(c, t->input);
  for (int block = 0; block * c->bytes < t->input.bytes; block++) fill_pattern(c, host + block * c->bytes, c->count, block);
  copy_from_host(c, t->input, host);
  if (c->device) device_copy(c->spare[0], t->input.at, t->input.bytes);
}

static long expected(const struct cell *c, int root, int block, size_t i) {
  int shape = c->operation->shape, mine = shape & SRC_SPLIT ? rank : 0;
  if (shape & LOCAL) return value(rank, 0, i);
  if (shape & RING) return value((rank + ranks - 1) % ranks, 0, i);
  if (!(shape & REDUCES)) return value(shape & FROM_ROOT ? root : block, mine, i);
  int end = shape & NOT_SELF ? rank : shape & PREFIX ? rank + 1 : ranks;
  long result = value(0, mine, i);
  for (int from = 1; from < end; from++) result = c->operator->apply(result, value(from, mine, i));
  return result;
}

// verify_result makes one more call, and reports whether every rank got what it should.
static int verify_result(const struct cell *c) {
  if (c->operation->call == idle) return 1;
  const struct arguments *t = &c->arguments[ranks - 1];
  fill_inputs(c, t->root);
  if (c->device) device_wait();
  c->operation->call(c, t);
  char *host = get_host_buffer(c, t->output);
  if (c->device) download(host, t->output.at, t->output.bytes);
  int correct = 1;
  size_t period = PERIOD * c->type->size;
  _Alignas(LARGEST_ELEMENT) char expected_values[PERIOD * LARGEST_ELEMENT];
  int sparse = c->operation->shape & SPARSE;
  for (int i = 0; sparse && i < c->count; i++) {
    c->type->store(expected_values, 0, value(plan.owner[i], 0, plan.index[i]));
    correct &= !memcmp(host + i * c->type->size, expected_values, c->type->size);
  }
  for (int block = 0; !sparse && block * c->bytes < t->output.bytes; block++) {
    for (size_t i = 0; i < PERIOD; i++) c->type->store(expected_values, i, expected(c, t->root, block, i));
    for (size_t at = 0; at < c->bytes; at += period) correct &= !memcmp(host + block * c->bytes + at, expected_values, MIN(period, c->bytes - at));
  }
  if (c->device) free(host);
  MPI_Allreduce(MPI_IN_PLACE, &correct, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
  return correct;
}
