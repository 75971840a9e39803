/* Memory from the caller's allocator, or else from the C library's. */
#include "features.h"

#include <stdlib.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "platform.h"

void *hdcc_allocate(const hdcc_options *options, size_t size) {
  return options->allocate ? options->allocate(options->context, size) : malloc(size);
}

/* One token reads every weight once. In small pages it misses each one's translation, and weights
 * that would just fit the L2 cache collide in it, by the luck of where the pages lie. */
void *hdcc_allocate_large(const hdcc_options *options, size_t size) {
#ifdef MADV_HUGEPAGE
  const size_t whole = round_up(size, HUGE_PAGE);
  if (!options->allocate && size >= HUGE_PAGE / 4) {
    void *memory = aligned_alloc(HUGE_PAGE, whole);
    if (memory) madvise(memory, whole, MADV_HUGEPAGE);
    return memory;
  }
#endif
  return hdcc_allocate(options, size);
}

void hdcc_release(const hdcc_options *options, void *memory) {
  if (!options->allocate)
    free(memory);
  else if (options->release && memory)
    options->release(options->context, memory);
}
