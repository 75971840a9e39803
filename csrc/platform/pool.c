/* A thread pool. Workers spin briefly after a job, since another tends to follow, then sleep.
 * The caller works too, so a job never waits for a worker that has not begun. */
#include "features.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "platform.h"

#ifdef __wasi__ /* no threads */
void hdcc_relax(unsigned *spins) { (void)spins; }

hdcc_status hdcc_pool_create(unsigned count, hdcc_threads **created) {
  static hdcc_threads alone = {1, NULL, NULL};
  if (!created || count < 1 || count > MAX_THREADS) return HDCC_BAD_ARGUMENT;
  *created = &alone;
  return HDCC_OK;
}

void hdcc_pool_free(hdcc_threads *threads) { (void)threads; }

#else
#include "threads.h"

enum { SPINS_BEFORE_YIELD = 64, SPIN_NANOSECONDS = 200 * 1000 };

typedef struct {
  hdcc_threads threads;
  void *allocation;
  atomic_int owner; /* the process whose threads these are */
  atomic_uint busy; /* a whole word: on RISC-V, exchanging a byte would need libatomic */
  atomic_uint sleepers;
  /* Idle workers watch the job and the caller watches the count, so each has its own cache line. */
  _Alignas(2 * ALIGNMENT) atomic_uint unfinished;
  _Alignas(2 * ALIGNMENT) atomic_bool closing;
  atomic_int unclaimed; /* a decrement from above 0 claims a task, and makes the job safe to read */
  hdcc_task *task;
  void *argument;
  unsigned tasks, started;
  mutex guard;
  condition wake;
  thread_handle workers[];
} pool;

static inline void spin_once(void) {
#if defined(__x86_64__) || defined(__i386__)
  __asm__ volatile("pause");
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

void hdcc_relax(unsigned *spins) {
  if (++*spins < SPINS_BEFORE_YIELD)
    spin_once();
  else
    yield_core();
}

static void work(pool *p) {
  for (int left; p->unclaimed > 0 && (left = p->unclaimed--) > 0; p->unfinished--)
    p->task(p->argument, p->tasks - (unsigned)left);
}

static bool idle(const pool *p) { return p->unclaimed <= 0 && !p->closing; }

static void serve(void *argument) {
  pool *p = argument;
  while (!p->closing) {
    work(p);
    unsigned spins = 0; /* yields: with more threads than cores, a busy one needs this core */
    for (int64_t until = nanoseconds() + SPIN_NANOSECONDS; idle(p) && nanoseconds() < until;)
      hdcc_relax(&spins);
    if (!idle(p)) continue;
    lock_mutex(&p->guard);
    p->sleepers++;
    if (idle(p)) sleep_on(&p->wake, &p->guard);
    p->sleepers--;
    unlock_mutex(&p->guard);
  }
}

static void wake_all(pool *p) {
  lock_mutex(&p->guard);
  unlock_mutex(&p->guard); /* a worker that was about to sleep is now asleep */
  broadcast(&p->wake);
}

/* Also runs in the child of a fork, where the workers are gone and the rest is in any state. */
static void start_workers(pool *p) {
  p->sleepers = p->unfinished = p->started = 0;
  p->unclaimed = 0;
  p->guard = NEW_MUTEX;
  p->wake = NEW_CONDITION;
  while (p->started + 1 < p->threads.count && start_thread(&p->workers[p->started], p))
    p->started++;
}

static void run(void *context, hdcc_task *task, void *argument, unsigned count) {
  pool *p = context;
  if (atomic_exchange(&p->busy, true)) {
    for (unsigned i = 0; i < count; i++) task(argument, i);
    return;
  }
  const int process = this_process();
  if (atomic_exchange(&p->owner, process) != process) start_workers(p);
  p->task = task;
  p->argument = argument;
  p->unfinished = p->tasks = count;
  p->unclaimed = (int)count - 1;
  if (p->sleepers) wake_all(p);
  if (count) task(argument, 0), p->unfinished--;
  work(p);
  for (unsigned spins = 0; p->unfinished;) hdcc_relax(&spins);
  p->busy = false;
}

hdcc_status hdcc_pool_create(unsigned count, hdcc_threads **created) {
  if (!created || count < 1 || count > MAX_THREADS) return HDCC_BAD_ARGUMENT;
  *created = NULL;
  void *allocation = calloc(1, _Alignof(pool) + sizeof(pool) + count * sizeof(thread_handle));
  if (!allocation) return HDCC_NO_MEMORY;
  pool *p = (pool *)round_up((uintptr_t)allocation, _Alignof(pool));
  p->allocation = allocation;
  p->threads = (hdcc_threads){count, run, p};
  p->owner = this_process();
  start_workers(p);
  if (p->started + 1 < count) {
    hdcc_pool_free(&p->threads);
    return HDCC_NO_MEMORY;
  }
  *created = &p->threads;
  return HDCC_OK;
}

void hdcc_pool_free(hdcc_threads *threads) {
  if (!threads) return;
  pool *p = threads->context;
  if (p->owner == this_process()) {
    p->closing = true;
    wake_all(p);
    while (p->started) join_thread(p->workers[--p->started]);
    destroy_both(&p->wake, &p->guard);
  }
  free(p->allocation);
}
#endif
