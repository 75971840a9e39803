/* The products of `project` for several tokens of a model, whose weights come from memory.
 *
 * A whole panel is taken a chunk of channels at a time, by one group of tokens after another, so
 * that the chunk stays in a cache however deep the matrix is. From one chunk to the next, the sums
 * wait in the thread's scratch. Meanwhile each group fetches its share of the next chunk, which
 * keeps the memory evenly busy while the products are made. */

enum { SUMS_SIZE = 4 * PANEL_WIDTH }; /* the bytes of a row of sums */

/* Some rows of activations, and the chunk that they are to be multiplied by. */
typedef struct {
  const uint8_t *activation, *weights;
  size_t stride, depth, short_run;
  const uint8_t *starts; /* what the sums start from, in rows that are `apart` */
  size_t apart;
  uint8_t *sums;
  uintptr_t ahead; /* what to fetch: `pace` bytes for every 8 channels */
  size_t pace;
} chunk_product;

/* Without in_register at both ends, gcc keeps two copies of each sum, and runs out of registers. */
INLINE void resume_sums(block sums, const chunk_product *job, int rows, int vectors) {
  load_sums(sums, job->starts, job->apart, rows, vectors);
  EACH_SUM(r, v) sums[r][v] = in_register(sums[r][v]);
}

INLINE void keep_sums(block sums, uint8_t *to, int rows, int vectors) {
  EACH_SUM(r, v) store(to + r * SUMS_SIZE, (size_t)v * LANES, LANES, in_register(sums[r][v]));
}

INLINE prefetcher prefetcher_for(const chunk_product *job, int lines) {
  return (prefetcher){job->ahead, (job->pace + (size_t)lines - 1) / (size_t)lines, lines};
}

INLINE void multiply_fetching(const chunk_product *job, int rows, holding held, int lines) {
  block sums;
  resume_sums(sums, job, rows, BLOCK_VECTORS);
  multiply_steps(sums, rows, BLOCK_VECTORS, held, job->activation, job->stride, job->weights,
                 job->depth, job->short_run, prefetcher_for(job, lines));
  keep_sums(sums, job->sums, rows, BLOCK_VECTORS);
}

/* To fetch a line again while it is on its way is slow, and a branch in the loop makes gcc spill
 * the sums. So there is a copy of the loop for each of a few numbers of lines. */
INLINE void multiply_chunk(const chunk_product *job, int rows, holding held) {
  const int most = held == HELD_NIBBLES ? (STEP_LINES + 1) / 2 : STEP_LINES;
  if (job->pace <= (size_t)(most / 4 * ALIGNMENT) && most >= 4)
    multiply_fetching(job, rows, held, (most + 3) / 4);
  else if (job->pace <= (size_t)(most / 2 * ALIGNMENT) && most >= 2)
    multiply_fetching(job, rows, held, (most + 1) / 2);
  else
    multiply_fetching(job, rows, held, most);
}

/* For each way of holding weights, a table of functions by their number of rows. */
typedef void chunk_kernel(const chunk_product *job);
#define CHUNK_KERNEL(name, rows, held)                  \
  KERNEL void name##_##rows(const chunk_product *job) { \
    enum { ROWS = rows <= BLOCK_ROWS ? rows : 1 };      \
    if (ROWS == rows) multiply_chunk(job, ROWS, held);  \
  }
#define CHUNK_KERNELS(name, held)                                              \
  CHUNK_KERNEL(name, 1, held)                                                  \
  CHUNK_KERNEL(name, 2, held)                                                  \
  CHUNK_KERNEL(name, 3, held)                                                  \
  CHUNK_KERNEL(name, 4, held)                                                  \
  CHUNK_KERNEL(name, 5, held)                                                  \
  CHUNK_KERNEL(name, 6, held)                                                  \
  static chunk_kernel *const name[] = {NULL,     name##_1, name##_2, name##_3, \
                                       name##_4, name##_5, name##_6};
_Static_assert(BLOCK_ROWS <= 6, "there is a kernel for each number of rows");
CHUNK_KERNELS(byte_chunks, HELD_BYTES)
CHUNK_KERNELS(nibble_chunks, HELD_NIBBLES)
#if HAS_7_BIT_DOT
CHUNK_KERNELS(short_byte_chunks, HELD_7_BIT)
#endif

static inline chunk_kernel *const *chunk_kernels(holding held) {
#if HAS_7_BIT_DOT
  if (held == HELD_7_BIT) return short_byte_chunks;
#endif
  return held == HELD_NIBBLES ? nibble_chunks : byte_chunks;
}

/* How many of `plain` tokens to take at once. One or two left over would wait for their loads. */
static inline size_t rows_at_once(size_t plain) {
  if (plain <= BLOCK_ROWS) return plain;
  return BLOCK_ROWS > 4 && plain <= BLOCK_ROWS + 2 ? BLOCK_ROWS - 2 : BLOCK_ROWS;
}

/* Writes `count` tokens' outputs for the whole panel of output `first`, from their sums. An
 * `escaped` token has a row of sums for each limb. */
KERNEL void finish_group(const projection *p, const token_rows *tokens, size_t count, bool escaped,
                         const uint8_t *sums, const uint8_t *panel, size_t first) {
  for (size_t r = 0; r < count; r++) {
    trimmed_block trimmed;
    block own;
    if (escaped) {
      load_sums(own, sums, SUMS_SIZE, LIMBS, BLOCK_VECTORS);
      UNROLLED(v, BLOCK_VECTORS) trimmed[0][v] = joined_limbs(own, v);
    } else {
      load_sums(own, sums + r * SUMS_SIZE, SUMS_SIZE, 1, BLOCK_VECTORS);
      UNROLLED(v, BLOCK_VECTORS) trimmed[0][v] = CONVERT(own[0][v], floats);
    }
    finish(trimmed, p, tokens + r, 1, BLOCK_VECTORS, panel + SUMS_SIZE, first, LANES);
  }
}
