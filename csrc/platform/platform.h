/* What the library takes from the machine: memory, files, threads, hashing and messages. */
#ifndef HDCC_PLATFORM_H
#define HDCC_PLATFORM_H

#include "../hdcc.h"
#include "integers.h"

#pragma GCC visibility push(hidden)

enum { DIGEST_SIZE = 32, MAX_THREADS = 256, HUGE_PAGE = 2 << 20 };

enum {
  CPU_AVX2 = 1 << 0, /* with FMA */
  CPU_AVX_VNNI = 1 << 1,
  CPU_AVX512_VNNI = 1 << 2, /* with F, BW, DQ and VL */
  CPU_SHA = 1 << 3,
  CPU_DOTPROD = 1 << 4,
  CPU_I8MM = 1 << 5,
  CPU_AVX512_VBMI = 1 << 6
};

/* What this CPU, and the system that runs on it, can do. */
unsigned hdcc_cpu_features(void);

/* The caller's allocator, or else the C library's. */
void *hdcc_allocate(const hdcc_options *options, size_t size);
/* For what every token reads: in huge pages, if it would fill a good part of one. */
void *hdcc_allocate_large(const hdcc_options *options, size_t size);
void hdcc_release(const hdcc_options *options, void *memory);

/* A block is aligned memory with a count of references, which any thread may change. It starts with
 * one reference and arbitrary bytes. Sharing, costing or releasing NULL does nothing. */
void *hdcc_block_create(const hdcc_options *options, size_t size);
void *hdcc_block_share(void *block);
bool hdcc_block_is_shared(const void *block);
/* The bytes that it takes from the allocator or the system, with its part of any padding. */
size_t hdcc_block_cost(const void *block);
void hdcc_block_release(const hdcc_options *options, void *block);

/* Hands out aligned pieces of one block. With no block, it only measures. */
typedef struct {
  uint8_t *base;
  uint64_t used;
} arena;

static inline void *take(arena *from, size_t size) {
  uint8_t *start = from->base ? from->base + from->used : NULL;
  from->used += round_up(size, ALIGNMENT);
  return start;
}

hdcc_status hdcc_file_size(const char *path, uint64_t *size, hdcc_detail *detail);
/* Whether it read all `size` bytes. */
bool hdcc_read_file(const char *path, uint64_t at, size_t size, uint8_t *into);

/* Waits a little for another thread; `spins` counts the calls so far. */
void hdcc_relax(unsigned *spins);

void hdcc_sha256(const uint8_t *bytes, size_t size, uint8_t digest[DIGEST_SIZE]);
/* Whether the last DIGEST_SIZE bytes are the SHA-256 of those before. */
bool hdcc_is_sealed(const uint8_t *bytes, size_t size);

/* Writes the status in words, and then the rest, to `detail` if there is one. Returns the status.
 */
hdcc_status hdcc_refuse(hdcc_detail *detail, hdcc_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

#pragma GCC visibility pop
#endif
