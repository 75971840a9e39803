/* project: blocks of up to BLOCK_ROWS tokens by BLOCK_VECTORS vectors of outputs, in registers.
 * The kernel file gives dot_bytes and dot_halves: each adds to a lane the products of the four
 * bytes, or two 16-bit halves, that the operand and the weights have in that lane. */

enum { MOST_ROWS = (2 * BLOCK_ROWS + 2) / 3 };
enum { PANEL_WIDTH = BLOCK_VECTORS * LANES, VECTOR_SIZE = 4 * LANES };
/* A tile's tokens all pass over this many bytes of weights while they are in the L2 cache. */
enum { STRETCH = 384 * 1024 };

typedef struct {
  const uint8_t *addend, *input;
  uint8_t *output;
  uint32_t exponent_field; /* added to a float32's bits, it multiplies by 2^exponent */
} token_rows;

typedef struct {
  const uint8_t *operand; /* the first token's elements */
  size_t stride, depth, run, output_size, width;
  uint32_t from_q24; /* float32 bits; zero unless the output is the input plus the update */
  token_rows tokens[TILE_ROWS];
} projection;

typedef ints block[BLOCK_ROWS][BLOCK_VECTORS];

#define EACH_SUM(r, v) \
  UNROLLED(r, rows)    \
    UNROLLED(v, vectors)

/* Takes a block of trimmed sums, as float32 bits. Rescales them to Q24, adds the addend and, if
 * asked, the input. Every load comes before any store: rows are often a multiple of 4 KiB apart,
 * and a CPU holds back a load that follows a store to the same place in another page. */
INLINE void finish(block sums, const projection *p, size_t row, int rows, int vectors,
                   const uint8_t *panel, size_t first) {
  const size_t n = vectors == 1 ? smaller(LANES, p->width - first) : LANES;
  const token_rows *tokens = p->tokens + row;
  EACH_SUM(r, v) {
    size_t c = (size_t)v * LANES;
    /* A zero scale turns into a power of two so small that the product still rounds to zero. */
    ints scale = load(panel, (size_t)vectors * LANES + c, LANES) + splat(tokens[r].exponent_field);
    floats addend = (floats)load(tokens[r].addend, first + c, n);
    sums[r][v] = (ints)(round_even((floats)sums[r][v] * (floats)scale) + addend);
  }
  if (p->from_q24) {
    EACH_SUM(r, v) {
      floats input = (floats)load(tokens[r].input, first + (size_t)v * LANES, n);
      sums[r][v] = (ints)exact_product_plus((floats)sums[r][v], (floats)splat(p->from_q24), input);
    }
  }
  UNROLLED(r, rows) {
    uint8_t *output = tokens[r].output;
    UNROLLED(v, vectors) store(output, first + (size_t)v * LANES, n, sums[r][v]);
  }
}

/* Vector `v` of one half of a step of 8 channels. */
INLINE ints byte_weights(const uint8_t *step, holding held, int vectors, int v, int half) {
  if (held == HELD_BYTES) return load(step, (size_t)(half * vectors + v) * LANES, LANES);
  words both = (words)load(step, (size_t)v * LANES, LANES);
  return (ints)((half ? both : both << 4) & 0xf0f0f0f0);
}

INLINE void multiply_step(block sums, int rows, int vectors, holding held, const uint8_t *operand,
                          size_t stride, const uint8_t *step) {
#ifdef HAS_ROW_PAIRS
  if (rows % 2 == 0) {
    EACH_SUM(r, v)
      if (r % 2)
        dot_row_pair(&sums[r - 1][v], &sums[r][v], operand + (size_t)(r - 1) * stride, stride,
                     byte_weights(step, held, vectors, v, 0),
                     byte_weights(step, held, vectors, v, 1));
    return;
  }
#endif
  UNROLLED(half, 2) {
    ints weights[BLOCK_VECTORS];
    UNROLLED(v, vectors) weights[v] = byte_weights(step, held, vectors, v, half);
    /* A lone token has a row of sums for each half, which hides the instruction's latency. */
    ints(*to)[BLOCK_VECTORS] = rows == 1 ? sums + half : sums;
    EACH_SUM(r, v)
      to[r][v] = dot_half_step(to[r][v], operand + (size_t)r * stride, half, weights[v]);
  }
}

INLINE void multiply_bytes(block sums, int rows, int vectors, holding held, const uint8_t *operand,
                           size_t stride, const uint8_t *panel, size_t depth) {
  const uint8_t *step = panel + 2 * vectors * VECTOR_SIZE, *end = operand + depth;
  /* Sums start from what undoes OPERAND_OFFSET. Unless they look unrelated, gcc spills them. */
  EACH_SUM(r, v) sums[r][v] = in_register(load(panel, (size_t)v * LANES, LANES));
  EACH_SUM(r, v)
    if (rows == 1) sums[1][v] = splat(0);
  do {
    multiply_step(sums, rows, vectors, held, operand, stride, step);
    step += vectors * VECTOR_SIZE * (held == HELD_BYTES ? 2 : 1);
  } while ((operand += 8) < end);
#ifdef HAS_ROW_PAIRS
  EACH_SUM(r, v)
    if (rows % 2 == 0 && r % 2) separate_row_pair(&sums[r - 1][v], &sums[r][v]);
#endif
  EACH_SUM(r, v)
    if (rows == 1) sums[0][v] += sums[1][v];
}

INLINE void byte_block(const projection *p, size_t row, int rows, int vectors, holding held,
                       const uint8_t *panel, size_t first) {
  block sums;
  multiply_bytes(sums, rows, vectors, held, p->operand + row * p->stride, p->stride, panel,
                 p->depth);
  EACH_SUM(r, v) sums[r][v] = (ints)CONVERT(sums[r][v], floats);
  finish(sums, p, row, rows, vectors, panel, first);
}

/* One escaped token: its limbs are the rows, and doubles join their sums exactly. */
INLINE void limb_block(const projection *p, size_t row, int vectors, holding held,
                       const uint8_t *panel, size_t first) {
  block sums;
  multiply_bytes(sums, LIMBS, vectors, held, p->operand + row * p->stride,
                 round_up(p->depth, ALIGNMENT), panel, p->depth);
  UNROLLED(v, vectors) {
    doubles total = {0};
    UNROLLED(limb, LIMBS)
      total = total * (double)(1 << LIMB_BITS) + CONVERT(sums[limb][v], doubles);
    sums[0][v] = (ints)CONVERT(total, floats);
  }
  finish(sums, p, row, 1, vectors, panel, first);
}

/* trim(total), from its low 32 bits and an `upper` that is a little below total / 2^16.
 * After at most 256 runs both parts are exact as float32. */
INLINE floats joined(ints whole, ints upper, bool few_runs) {
  ints lower = (ints)((words)whole - ((words)upper << 16));
  if (few_runs)
    return exact_product_plus(CONVERT(upper, floats), power_of_two(16), CONVERT(lower, floats));
  return CONVERT(CONVERT(upper, doubles) * 65536.0 + CONVERT(lower, doubles), floats);
}

/* Channels `start` to `stop - 1`, at most one run. */
INLINE void multiply_halves(block sums, int rows, int vectors, const uint8_t *operand,
                            size_t stride, const uint8_t *panel, size_t start, size_t stop) {
  const uint8_t *step = panel + (2 + start / 2) * (size_t)vectors * VECTOR_SIZE,
                *end = operand + 2 * stop;
  EACH_SUM(r, v) sums[r][v] = splat(0);
  operand += 2 * start;
  do {
    ints weights[BLOCK_VECTORS];
    UNROLLED(v, vectors) weights[v] = load(step, (size_t)v * LANES, LANES);
    EACH_SUM(r, v)
      sums[r][v] =
          dot_halves(sums[r][v], splat(read_u32(operand + (size_t)r * stride)), weights[v]);
    operand += 4, step += vectors * VECTOR_SIZE;
  } while (operand < end);
}

/* Each run is summed in 32 bits. The runs' sums are added twice over: whole, which wraps but keeps
 * the low bits, and without their low 16 bits, which cannot wrap. Together they give the total. */
INLINE void half_block(const projection *p, size_t row, int rows, int vectors, const uint8_t *panel,
                       size_t first) {
  const uint8_t *operand = p->operand + row * p->stride;
  const size_t stride = p->stride, depth = p->depth, run = p->run;
  block sums;
  multiply_halves(sums, rows, vectors, operand, stride, panel, 0, smaller(run, depth));
  if (run >= depth) {
    EACH_SUM(r, v) sums[r][v] = (ints)CONVERT(sums[r][v], floats);
  } else {
    block whole, upper;
    EACH_SUM(r, v) whole[r][v] = sums[r][v];
    EACH_SUM(r, v) upper[r][v] = sums[r][v] >> 16;
    for (size_t start = run; start < depth; start += run) {
      multiply_halves(sums, rows, vectors, operand, stride, panel, start,
                      smaller(start + run, depth));
      EACH_SUM(r, v) whole[r][v] = (ints)((words)whole[r][v] + (words)sums[r][v]);
      EACH_SUM(r, v) upper[r][v] += sums[r][v] >> 16;
    }
    EACH_SUM(r, v) sums[r][v] = (ints)joined(whole[r][v], upper[r][v], depth <= 256 * run);
  }
  finish(sums, p, row, rows, vectors, panel, first);
}

/* A sweep takes `rows` tokens (0: one escaped token) across outputs `first` to `end - 1`. */
typedef void sweep(const projection *p, size_t row, const uint8_t *panel, size_t first, size_t end);

INLINE void any_block(const projection *p, size_t row, int rows, int vectors, holding held,
                      const uint8_t *panel, size_t first) {
  if (held == HELD_HALVES)
    half_block(p, row, rows, vectors, panel, first);
  else if (rows)
    byte_block(p, row, rows, vectors, held, panel, first);
  else
    limb_block(p, row, vectors, held, panel, first);
}

#define SWEEP(name, rows, held)                                                         \
  KERNEL void name(const projection *p, size_t row, const uint8_t *panel, size_t first, \
                   size_t end) {                                                        \
    for (; first + PANEL_WIDTH <= end;                                                  \
         first += PANEL_WIDTH, panel += PANEL_WIDTH * p->output_size)                   \
      any_block(p, row, rows, BLOCK_VECTORS, held, panel, first);                       \
    for (; first < end; first += LANES, panel += LANES * p->output_size)                \
      any_block(p, row, rows, 1, held, panel, first);                                   \
  }
#define SWEEPS(name, held)             \
  SWEEP(name##_full, BLOCK_ROWS, held) \
  SWEEP(name##_most, MOST_ROWS, held)  \
  SWEEP(name##_two, 2, held)           \
  SWEEP(name##_one, 1, held)
SWEEPS(bytes, HELD_BYTES)
SWEEPS(nibbles, HELD_NIBBLES)
SWEEPS(halves, HELD_HALVES)
SWEEP(bytes_escaped, 0, HELD_BYTES)
SWEEP(nibbles_escaped, 0, HELD_NIBBLES)

enum { SWEEP_SIZES = 5 };
static const size_t SWEEP_ROWS[SWEEP_SIZES] = {BLOCK_ROWS, MOST_ROWS, 2, 1, 0};
static sweep *const SWEEPS_FOR[][SWEEP_SIZES] = {
    [HELD_BYTES] = {bytes_full, bytes_most, bytes_two, bytes_one, bytes_escaped},
    [HELD_NIBBLES] = {nibbles_full, nibbles_most, nibbles_two, nibbles_one, nibbles_escaped},
    [HELD_HALVES] = {halves_full, halves_most, halves_two, halves_one, NULL},
};

KERNEL void project(const tile *t, const operation *op, uint32_t begin, uint32_t end) {
  const operation *operand = op->arguments[0];
  bool fused = t->fused && op == last_operation(t->program);
  projection p; /* not zeroed: most of it is unused in a short call */
  p.operand = rows_of(t, operand)[0] + sizeof(operand_header);
  p.stride = operand->stride;
  p.depth = op->depth;
  p.run = op->run;
  p.output_size = bytes_per_output(op);
  p.width = op->width;
  p.from_q24 = fused ? power_bits(t->program->info.exponent - 24) : 0;
  uint64_t escaped = (uint64_t)1 << t->count; /* the top bit ends the last run of plain tokens */
  for (size_t r = 0; r < t->count; r++) {
    const operand_header *header = (const operand_header *)rows_of(t, operand)[r];
    p.tokens[r] =
        (token_rows){rows_of(t, op->arguments[1])[r], rows_of(t, t->program->operations)[r],
                     fused ? t->output[r] : rows_of(t, op)[r], (uint32_t)header->exponent << 23};
    escaped |= (uint64_t)(header->escaped && op->weights != HELD_HALVES) << r;
  }

  size_t stretch = round_up(STRETCH / p.output_size + 1, PANEL_WIDTH);
  for (size_t first = begin; first < end; first += stretch) {
    const uint8_t *panel = op->data + first * p.output_size;
    for (size_t row = 0; row < t->count;) {
      size_t plain = (size_t)__builtin_ctzll(escaped >> row), size = 0;
      while (SWEEP_ROWS[size] > plain) size++;
      SWEEPS_FOR[op->weights][size](&p, row, panel, first, smaller(first + stretch, end));
      row += plain ? SWEEP_ROWS[size] : 1;
    }
  }
}
