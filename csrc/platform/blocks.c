/* Blocks of memory with reference counts: what streams, their pages and their snapshots live in.
 *
 * Attention reads every page of a KV cache for every token, so pages belong in huge pages, which
 * one alone would fill badly. Blocks of one size are therefore cut from slabs. A freed block is
 * used again before another slab is mapped, and a slab goes back to the system with its last block.
 * Small blocks, and all those from a caller's allocator, are allocated one by one instead. */
#include "features.h"

#include <stdatomic.h>
#ifdef __linux__
#include <pthread.h>
#include <sys/mman.h>
#endif

#include "platform.h"

typedef struct slab slab;

/* It lies just before the block's bytes. */
typedef struct {
  _Alignas(ALIGNMENT) atomic_size_t references;
  size_t cost;
  slab *home;       /* or NULL */
  void *allocation; /* if it has no slab */
} block_header;

static block_header *header_of(const void *block) { return (block_header *)(uintptr_t)block - 1; }

#ifdef MADV_HUGEPAGE
enum { LEAST_IN_SLAB = 1 << 16, MOST_BLOCKS = 63 };

struct slab {
  _Alignas(ALIGNMENT) slab *next; /* in the list of those with room */
  slab **link;                    /* what points to it, in that list */
  uint8_t *first;
  size_t size, stride, count;
  uint64_t taken; /* a bit for each block */
};

static slab *slabs_with_room;
static pthread_mutex_t slabs_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock_slabs(void) { pthread_mutex_lock(&slabs_lock); }
static void unlock_slabs(void) { pthread_mutex_unlock(&slabs_lock); }

/* A fork waits for the lock, or its child could inherit it from a thread that no longer exists. */
static void guard_forks(void) { pthread_atfork(lock_slabs, unlock_slabs, unlock_slabs); }

static bool is_full(const slab *s) { return s->taken + 1 == (uint64_t)1 << s->count; }

static void list_slab(slab *s) {
  if ((s->next = slabs_with_room)) s->next->link = &s->next;
  *(s->link = &slabs_with_room) = s;
}

static void unlist_slab(slab *s) {
  if ((*s->link = s->next)) s->next->link = s->link;
}

/* It has the fewest blocks that waste no more than a sixteenth of their huge pages. */
static slab *map_slab(size_t stride) {
  size_t count = 0, used = sizeof(slab), size;
  do count++, used += stride, size = round_up(used, HUGE_PAGE);
  while (size - used > size / 16 && count < MOST_BLOCKS);
  uint8_t *mapped =
      mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return NULL;
  const size_t before = -(uintptr_t)mapped % HUGE_PAGE;
  uint8_t *start = mapped + before;
  if (before) munmap(mapped, before);
  munmap(start + size, HUGE_PAGE - before);
  madvise(start, size, MADV_HUGEPAGE);
  /* Each slab begins its blocks elsewhere, or one head's keys would collide in the CPU's caches. */
  const uint32_t hash = (uint32_t)((uintptr_t)start / HUGE_PAGE) * 2654435761u;
  const size_t shift = (hash >> 16) % ((size - used) / ALIGNMENT + 1) * ALIGNMENT;
  slab *s = (slab *)start;
  *s = (slab){.first = start + sizeof *s + shift, .size = size, .stride = stride, .count = count};
  return s;
}

static block_header *take_from_slab(size_t stride) {
  static pthread_once_t guarded = PTHREAD_ONCE_INIT;
  pthread_once(&guarded, guard_forks);
  lock_slabs();
  slab *s = slabs_with_room;
  while (s && s->stride != stride) s = s->next;
  if (!s) {
    unlock_slabs();
    if (!(s = map_slab(stride))) return NULL;
    lock_slabs();
    list_slab(s);
  }
  const size_t index = (size_t)__builtin_ctzll(~s->taken);
  s->taken |= (uint64_t)1 << index;
  if (is_full(s)) unlist_slab(s);
  unlock_slabs();
  block_header *header = (block_header *)(s->first + index * stride);
  *header = (block_header){1, (s->size + s->count - 1) / s->count, s, NULL};
  return header;
}

static void return_to_slab(const block_header *header) {
  slab *s = header->home;
  const size_t index = (size_t)((const uint8_t *)header - s->first) / s->stride;
  lock_slabs();
  if (is_full(s)) list_slab(s);
  const bool empty = !(s->taken &= ~((uint64_t)1 << index));
  if (empty) unlist_slab(s);
  unlock_slabs();
  if (empty) munmap(s, s->size);
}
#endif

void *hdcc_block_create(const hdcc_options *options, size_t size) {
  const size_t stride = sizeof(block_header) + round_up(size, ALIGNMENT);
  block_header *header;
#ifdef MADV_HUGEPAGE
  if (!options->allocate && size >= LEAST_IN_SLAB)
    return (header = take_from_slab(stride)) ? header + 1 : NULL;
#endif
  void *allocation = hdcc_allocate(options, stride + ALIGNMENT);
  if (!allocation) return NULL;
  header = (block_header *)aligned(allocation);
  *header = (block_header){1, stride + ALIGNMENT, NULL, allocation};
  return header + 1;
}

void *hdcc_block_share(void *block) {
  if (block) header_of(block)->references++;
  return block;
}

bool hdcc_block_is_shared(const void *block) { return header_of(block)->references > 1; }

size_t hdcc_block_cost(const void *block) { return block ? header_of(block)->cost : 0; }

void hdcc_block_release(const hdcc_options *options, void *block) {
  if (!block || --header_of(block)->references) return;
  if (header_of(block)->allocation) hdcc_release(options, header_of(block)->allocation);
#ifdef MADV_HUGEPAGE
  else
    return_to_slab(header_of(block));
#endif
}
