/* The products of `project`: blocks of up to BLOCK_ROWS tokens by BLOCK_VECTORS vectors of
 * outputs, in registers. The kernel file gives dot_bytes and dot_halves: each adds to a lane the
 * products of its four bytes, or two 16-bit halves, of the activation and of the weights. */

enum { MOST_ROWS = (2 * BLOCK_ROWS + 2) / 3 };
enum { PANEL_WIDTH = BLOCK_VECTORS * LANES, VECTOR_SIZE = 4 * LANES };
/* A tile's tokens all pass over this many bytes of weights while they are in the L2 cache. */
enum { STRETCH = 384 * 1024 };

/* A step of 8 channels has so many cache lines of bytes. A lone token fetches so far ahead. */
enum { STEP_LINES = (8 * PANEL_WIDTH + ALIGNMENT - 1) / ALIGNMENT, FETCH_AHEAD = 8192 };

/* Prefetches by an integer address, since it may lie past the weights, where a pointer may not. */
INLINE void fetch(const uint8_t *from, size_t ahead) {
  __builtin_prefetch((const void *)((uintptr_t)from + ahead), 0, 3);
}

/* In each step of 8 channels, it fetches `lines` addresses that are `stride` apart. */
typedef struct {
  uintptr_t at;
  size_t stride;
  int lines;
} prefetcher;

INLINE void prefetch_step(prefetcher *next) {
  UNROLLED(line, STEP_LINES)
    if (line < next->lines) fetch(NULL, next->at += next->stride);
}

/* A token's output is its result times `unit`, plus `input`. Those are 1 and zeros, except where
 * the last operation writes the caller's rows. */
typedef struct {
  const uint8_t *addend, *input;
  uint8_t *output;
  uint32_t step; /* of its activation, as float32 bits */
} token_rows;

typedef struct {
  const uint8_t *activation; /* the first token's elements */
  size_t stride, depth, run, output_size, width;
  holding weights;
  size_t short_run; /* so many channels' products fit in 16 bits, if that is a step or more */
  limits bounds;
  uint32_t unit; /* float32 bits */
  bool far;      /* the weights come from memory, and not from a cache */
  token_rows tokens[TILE_ROWS];
} projection;

/* Prefetches a token's addend and output, for the panel of output `first`. */
INLINE void fetch_ends(const projection *p, size_t row, size_t first) {
  UNROLLED(line, (4 * PANEL_WIDTH + ALIGNMENT - 1) / ALIGNMENT) {
    const size_t at = 4 * first + (size_t)line * ALIGNMENT;
    fetch(p->tokens[row].addend, at), fetch(p->tokens[row].output, at);
  }
}

/* As a panel begins, this prefetches the lines of weights that the loop's own prefetches skip. */
INLINE void fetch_skipped(const uint8_t *panel) {
  UNROLLED(line, STEP_LINES) fetch(panel, FETCH_AHEAD + (size_t)line * ALIGNMENT);
}

typedef ints block[BLOCK_ROWS][BLOCK_VECTORS];
typedef floats trimmed_block[BLOCK_ROWS][BLOCK_VECTORS];

#define EACH_SUM(r, v) \
  UNROLLED(r, rows)    \
    UNROLLED(v, vectors)

/* Rescales a block's sums to Q24, adds the addends, and writes the outputs from `first` on, of `n`
 * lanes each. Every load comes before any store: rows are often a multiple of 4 kB apart, and a CPU
 * stalls on a load that seems to alias a store just before it. */
INLINE void finish(trimmed_block values, const projection *p, const token_rows *tokens, int rows,
                   int vectors, const uint8_t *scales, size_t first, size_t n) {
  UNROLLED(r, rows) {
    const uint8_t *addend = opaque(tokens[r].addend + 4 * first);
    UNROLLED(v, vectors) {
      floats scale = (floats)load(scales, (size_t)v * LANES, LANES) * (floats)splat(tokens[r].step);
      values[r][v] = round_even(values[r][v] * scale) + (floats)load(addend, (size_t)v * LANES, n);
    }
  }
  if (p->bounds.ceiling) {
    EACH_SUM(r, v) values[r][v] = (floats)clipped(values[r][v], p->bounds);
  } else {
    UNROLLED(r, rows) {
      const uint8_t *input = opaque(tokens[r].input + 4 * first);
      UNROLLED(v, vectors)
        values[r][v] = exact_product_plus(values[r][v], (floats)splat(p->unit),
                                          (floats)load(input, (size_t)v * LANES, n));
    }
  }
  UNROLLED(r, rows) {
    uint8_t *output = opaque(tokens[r].output + 4 * first);
    UNROLLED(v, vectors) store(output, (size_t)v * LANES, n, (ints)values[r][v]);
  }
}

/* The same for a last panel, whose last vector is not full. */
KERNEL void finish_ragged(trimmed_block values, const projection *p, const token_rows *tokens,
                          size_t rows, const uint8_t *scales, size_t first) {
  for (size_t r = 0; r < rows; r++)
    EACH_VECTOR(p->width - first, {
      trimmed_block one;
      one[0][0] = values[r][c / LANES];
      finish(one, p, tokens + r, 1, 1, scales + 4 * c, first + c, n);
    });
}

/* Vector `v` of one half of a step of 8 channels. */
INLINE ints byte_weights(const uint8_t *step, holding held, int vectors, int v, int half) {
  if (held == HELD_NIBBLES) return from_nibbles(load(step, (size_t)v * LANES, LANES), half);
  return load(step, (size_t)(half * vectors + v) * LANES, LANES);
}

INLINE ints dot(ints sums, const uint8_t *eight, int half, ints weights, holding held) {
#if HAS_7_BIT_DOT
  if (held != HELD_BYTES) return dot_7_bit(sums, splat(read_u32(eight + 4 * half)), weights);
#endif
  (void)held;
  return dot_half_step(sums, eight, half, weights);
}

INLINE void multiply_step(block sums, int rows, int vectors, holding held,
                          const uint8_t *activation, size_t stride, const uint8_t *step) {
#ifdef HAS_ROW_PAIRS
  if (rows % 2 == 0) {
    UNROLLED(pair, rows / 2)
      UNROLLED(v, vectors) {
        dot_row_pair(&sums[2 * pair][v], &sums[2 * pair + 1][v],
                     activation + (size_t)pair * 2 * stride, stride,
                     byte_weights(step, held, vectors, v, 0),
                     byte_weights(step, held, vectors, v, 1));
      }
    return;
  }
#endif
  UNROLLED(half, 2) {
    ints weights[BLOCK_VECTORS];
    UNROLLED(v, vectors) weights[v] = in_register(byte_weights(step, held, vectors, v, half));
    /* A lone token has a row of sums for each half, which hides the instruction's latency. */
    ints(*to)[BLOCK_VECTORS] = rows == 1 ? sums + half : sums;
    EACH_SUM(r, v)
      to[r][v] = dot(to[r][v], activation + (size_t)r * stride, half, weights[v], held);
  }
}

#if HAS_7_BIT_DOT
/* Widening a sum to 32 bits costs as much as its products, so small weights put it off. */
INLINE void multiply_in_short_runs(block sums, int rows, int vectors, holding held,
                                   const uint8_t *activation, size_t stride, const uint8_t *step,
                                   size_t depth, size_t short_run, prefetcher next) {
  const size_t step_size = (size_t)vectors * VECTOR_SIZE * (held == HELD_NIBBLES ? 1 : 2);
  for (const uint8_t *end = activation + depth; activation < end;) {
    const uint8_t *stop = activation + smaller(short_run, (size_t)(end - activation));
    block pairs;
    EACH_SUM(r, v) pairs[r][v] = splat(0);
    do {
      UNROLLED(half, 2) {
        ints weights[BLOCK_VECTORS];
        UNROLLED(v, vectors) weights[v] = in_register(byte_weights(step, held, vectors, v, half));
        EACH_SUM(r, v) {
          const ints four = splat(read_u32(activation + (size_t)r * stride + 4 * half));
          pairs[r][v] = dot_to_halves(pairs[r][v], four, weights[v]);
        }
      }
      prefetch_step(&next);
      step += step_size;
    } while ((activation += 8) < stop);
    EACH_SUM(r, v) sums[r][v] = dot_halves(sums[r][v], pairs[r][v], splat(0x00010001));
  }
}
#endif

/* Rows of sums that are `apart` bytes from each other. A lone token gets its second row too. */
INLINE void load_sums(block sums, const uint8_t *from, size_t apart, int rows, int vectors) {
  UNROLLED(r, rows) {
    const uint8_t *own = opaque(from + (size_t)r * apart);
    UNROLLED(v, vectors) sums[r][v] = load(own, (size_t)v * LANES, LANES);
  }
  EACH_SUM(r, v)
    if (rows == 1) sums[1][v] = splat(0);
}

/* Turns rows of sums into those of dot_row_pair, or back. */
INLINE void swap_row_pairs(block sums, int rows, int vectors) {
#ifdef HAS_ROW_PAIRS
  EACH_SUM(r, v)
    if (rows % 2 == 0 && r % 2) separate_row_pair(&sums[r - 1][v], &sums[r][v]);
#endif
  (void)sums, (void)rows, (void)vectors;
}

/* Adds the products of `depth` channels, which is at least 8, to the sums. */
INLINE void multiply_steps(block sums, int rows, int vectors, holding held,
                           const uint8_t *activation, size_t stride, const uint8_t *step,
                           size_t depth, size_t short_run, prefetcher next) {
#if HAS_7_BIT_DOT
  if (rows > 1 && (held == HELD_NIBBLES || (held == HELD_7_BIT && short_run >= 8))) {
    multiply_in_short_runs(sums, rows, vectors, held, activation, stride, step, depth, short_run,
                           next);
    return;
  }
#endif
  (void)short_run;
  const uint8_t *end = activation + depth;
  swap_row_pairs(sums, rows, vectors);
  do {
    multiply_step(sums, rows, vectors, held, activation, stride, step);
    prefetch_step(&next);
    step += (size_t)vectors * VECTOR_SIZE * (held == HELD_NIBBLES ? 1 : 2);
  } while ((activation += 8) < end);
  swap_row_pairs(sums, rows, vectors);
  EACH_SUM(r, v)
    if (rows == 1) sums[0][v] += sums[1][v];
}

INLINE void multiply_bytes(block sums, const projection *p, int rows, int vectors, holding held,
                           const uint8_t *activation, size_t stride, const uint8_t *panel) {
  const uint8_t *step = panel + 2 * vectors * VECTOR_SIZE, *end = activation + p->depth;
  load_sums(sums, panel, 0, rows, vectors); /* what undoes the activation's offset */
  const int step_size = vectors * VECTOR_SIZE * (held == HELD_NIBBLES ? 1 : 2);
  const int lines = (step_size + ALIGNMENT - 1) / ALIGNMENT;
  if (rows == 1 && vectors == BLOCK_VECTORS && p->far)
    for (;; activation += 8, step += step_size) {
      UNROLLED(line, lines) fetch(step, FETCH_AHEAD + (size_t)line * ALIGNMENT);
      if (activation + 8 >= end) break;
      multiply_step(sums, rows, vectors, held, activation, stride, step);
    }
  multiply_steps(sums, rows, vectors, held, activation, stride, step, (size_t)(end - activation),
                 p->short_run, (prefetcher){0, 0, 0});
}

/* An escaped token's limbs are rows of bytes, and doubles join their sums exactly. */
INLINE floats joined_limbs(block sums, int v) {
  doubles total = {0};
  UNROLLED(limb, LIMBS) total = total * (double)(1 << LIMB_BITS) + CONVERT(sums[limb][v], doubles);
  return CONVERT(total, floats);
}

/* Channels `start` to `stop - 1`, at most one run. */
INLINE void multiply_halves(block sums, int rows, int vectors, const uint8_t *activation,
                            size_t stride, const uint8_t *panel, size_t start, size_t stop) {
  const uint8_t *step = panel + (2 + start / 2) * (size_t)vectors * VECTOR_SIZE;
  const uint8_t *end = activation + 2 * stop;
  EACH_SUM(r, v) sums[r][v] = splat(0);
  activation += 2 * start;
  do {
    ints weights[BLOCK_VECTORS];
    UNROLLED(v, vectors) weights[v] = load(step, (size_t)v * LANES, LANES);
    EACH_SUM(r, v) {
      ints two = splat(read_u32(activation + (size_t)r * stride));
      sums[r][v] = dot_halves(sums[r][v], two, weights[v]);
    }
    activation += 4, step += vectors * VECTOR_SIZE;
  } while (activation < end);
}

/* trim(total), from its low 32 bits and an `upper` that is a little below total / 2^16.
 * After at most 256 runs both parts are exact as float32. */
INLINE floats joined_runs(ints whole, ints upper, bool few_runs) {
  ints lower = (ints)((words)whole - ((words)upper << 16));
  if (few_runs)
    return exact_product_plus(CONVERT(upper, floats), power_of_two(16), CONVERT(lower, floats));
  return CONVERT(CONVERT(upper, doubles) * 65536.0 + CONVERT(lower, doubles), floats);
}

/* Each run is summed in 32 bits. The runs' sums are added twice over: whole, which wraps but keeps
 * the low bits, and without their low 16 bits, which cannot wrap. Together they give the total. */
INLINE void multiply_runs(trimmed_block trimmed, const projection *p, int rows, int vectors,
                          const uint8_t *activation, const uint8_t *panel) {
  const size_t stride = p->stride, depth = p->depth, run = p->run;
  block sums, whole, upper;
  multiply_halves(sums, rows, vectors, activation, stride, panel, 0, smaller(run, depth));
  if (run >= depth) {
    EACH_SUM(r, v) trimmed[r][v] = CONVERT(sums[r][v], floats);
    return;
  }
  EACH_SUM(r, v) whole[r][v] = sums[r][v], upper[r][v] = sums[r][v] >> 16;
  for (size_t start = run; start < depth; start += run) {
    multiply_halves(sums, rows, vectors, activation, stride, panel, start,
                    smaller(start + run, depth));
    EACH_SUM(r, v) {
      whole[r][v] = (ints)((words)whole[r][v] + (words)sums[r][v]);
      upper[r][v] += sums[r][v] >> 16;
    }
  }
  trimmed_block joined;
  for (int r = 0; r < rows; r++)
    UNROLLED(v, vectors) joined[r][v] = joined_runs(whole[r][v], upper[r][v], depth <= 256 * run);
  EACH_SUM(r, v) trimmed[r][v] = joined[r][v];
}

/* Takes `rows` tokens (0: one escaped token) across the panels of outputs `first` to `end - 1`. */
INLINE void sweep_panels(const projection *p, size_t row, int rows, int vectors, holding held,
                         const uint8_t *panel, size_t first, size_t end) {
  const uint8_t *activation = p->activation + row * p->stride;
  const size_t across = (size_t)vectors * LANES;
  const int tokens = rows ? rows : 1;
  for (; first < end; first += across, panel += across * p->output_size) {
    block sums;
    trimmed_block trimmed, spilled;
    if (rows == 1 && vectors == BLOCK_VECTORS && p->far)
      fetch_ends(p, row, first), fetch_skipped(panel);
    if (held == HELD_HALVES) {
      multiply_runs(trimmed, p, rows, vectors, activation, panel);
    } else if (rows) {
      multiply_bytes(sums, p, rows, vectors, held, activation, p->stride, panel);
      EACH_SUM(r, v) trimmed[r][v] = CONVERT(sums[r][v], floats);
    } else {
      multiply_bytes(sums, p, LIMBS, vectors, held, activation, round_up(p->depth, ALIGNMENT),
                     panel);
      UNROLLED(v, vectors) trimmed[0][v] = joined_limbs(sums, v);
    }
    if (first + across <= p->width) {
      finish(trimmed, p, p->tokens + row, tokens, vectors, panel + 4 * across, first, LANES);
      continue;
    }
    UNROLLED(r, tokens)
      UNROLLED(v, vectors) spilled[r][v] = trimmed[r][v];
    finish_ragged(spilled, p, p->tokens + row, (size_t)tokens, panel + 4 * across, first);
  }
}

/* To keep the library small, sweeps of other sizes leave narrow panels to that of one token. */
static inline bool takes_narrow_panels(size_t rows) { return rows <= 1 || rows == BLOCK_ROWS; }

INLINE void sweep_rows(const projection *p, size_t row, int rows, holding held,
                       const uint8_t *panels, size_t first, size_t end) {
  UNROLLED(halving, BLOCK_VECTORS > 2 ? 3 : 2) {
    const int vectors = BLOCK_VECTORS >> halving;
    if (halving && !takes_narrow_panels((size_t)rows)) return;
    size_t stop = end - (end - first) % ((size_t)vectors * LANES);
    sweep_panels(p, row, rows, vectors, held, panels, first, stop);
    panels += (stop - first) * p->output_size;
    first = stop;
  }
}

/* `panels` begins with that of output `first`. */
typedef void sweep(const projection *p, size_t row, const uint8_t *panels, size_t first,
                   size_t end);

#define SWEEP(name, rows, held)                                                          \
  KERNEL void name(const projection *p, size_t row, const uint8_t *panels, size_t first, \
                   size_t end) {                                                         \
    sweep_rows(p, row, rows, held, panels, first, end);                                  \
  }
#define SWEEPS(name, held)             \
  SWEEP(name##_full, BLOCK_ROWS, held) \
  SWEEP(name##_most, MOST_ROWS, held)  \
  SWEEP(name##_two, 2, held)           \
  SWEEP(name##_one, 1, held)
SWEEPS(bytes, HELD_BYTES)
SWEEPS(nibbles, HELD_NIBBLES)
SWEEPS(halves, HELD_HALVES)
#if HAS_7_BIT_DOT
SWEEPS(short_bytes, HELD_7_BIT)
#endif
SWEEP(any_escaped, 0,
      p->weights == HELD_NIBBLES || (HAS_7_BIT_DOT && p->weights == HELD_7_BIT) ? p->weights
                                                                                : HELD_BYTES)

#define MOST(name) (MOST_ROWS > 2 ? name##_most : name##_two) /* so that no copy is kept */
enum { ONE_TOKEN = 3, SWEEP_SIZES = 5 };
static const size_t SWEEP_ROWS[SWEEP_SIZES] = {BLOCK_ROWS, MOST_ROWS, 2, 1, 0};
static sweep *const SWEEPS_FOR[][SWEEP_SIZES] = {
    [HELD_BYTES] = {bytes_full, MOST(bytes), bytes_two, bytes_one, any_escaped},
#if HAS_7_BIT_DOT
    [HELD_7_BIT] = {short_bytes_full, MOST(short_bytes), short_bytes_two, short_bytes_one,
                    any_escaped},
#endif
    [HELD_NIBBLES] = {nibbles_full, MOST(nibbles), nibbles_two, nibbles_one, any_escaped},
    [HELD_HALVES] = {halves_full, MOST(halves), halves_two, halves_one, NULL},
};
