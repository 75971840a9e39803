/* What the tests of hdcc.h's promises share: a counting allocator, and ways to use threads. */
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "hdcc.h"

#define CHECK(condition) \
  if (!(condition)) printf("line %d: %s\n", __LINE__, #condition), exit(1)

enum { TOKENS = 150, CALLERS = 4 };

typedef struct {
  atomic_int allowed, live;
} ledger;

static void *lend(void *context, size_t bytes) {
  ledger *books = context;
  if (books->allowed-- <= 0) return NULL;
  books->live++;
  return malloc(bytes);
}

static void take_back(void *context, void *memory) {
  ((ledger *)context)->live--;
  free(memory);
}

static void run_backwards(void *calls, hdcc_task *task, void *argument, unsigned count) {
  ++*(unsigned *)calls;
  while (count--) task(argument, count);
}

static void call_together(void *(*function)(void *), void *argument) {
  pthread_t callers[CALLERS];
  for (int i = 0; i < CALLERS; i++) CHECK(!pthread_create(&callers[i], NULL, function, argument));
  for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
}
