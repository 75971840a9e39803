/* project: blocks of up to BLOCK_ROWS tokens by BLOCK_VECTORS vectors of outputs, in registers.
 * The kernel file gives dot_bytes and dot_halves: each adds to a lane the products of the four
 * bytes, or two 16-bit halves, that the operand and the weights have in that lane. */

enum { PANEL_WIDTH = BLOCK_VECTORS * LANES, VECTOR_SIZE = 4 * LANES };
/* A tile's tokens all pass over this many bytes of weights while they are in the L2 cache. */
enum { STRETCH = 384 * 1024 };

typedef struct {
  const uint8_t *operand; /* the first token's header */
  size_t stride, depth, run, output_size, width;
  uint8_t *const *addends, *const *outputs;
  uint8_t *const *inputs; /* NULL unless the output is the input plus the update */
  uint32_t from_q24;
} projection;

typedef ints block[BLOCK_ROWS][BLOCK_VECTORS];

/* Rescales one token's sums to Q24, adds the addend and, if asked, the input. */
INLINE void finish_row(const projection *p, size_t r, const floats sums[BLOCK_VECTORS], int vectors,
                       const uint8_t *panel, size_t first) {
  const floats token = (floats)splat(read_u32(p->operand + r * p->stride));
  const uint8_t *addend = p->addends[r];
  uint8_t *output = p->outputs[r];
  const size_t n = vectors == 1 ? smaller(LANES, p->width - first) : LANES;
  floats results[BLOCK_VECTORS];
  UNROLLED for (int v = 0; v < vectors; v++) {
    floats scale = (floats)load(panel, (size_t)(vectors + v) * LANES, LANES);
    results[v] =
        round_even(sums[v] * scale * token) + (floats)load(addend, first + (size_t)v * LANES, n);
  }
  if (p->inputs) {
    const uint8_t *input = p->inputs[r];
    UNROLLED for (int v = 0; v < vectors; v++) results[v] = exact_product_plus(
        results[v], (floats)splat(p->from_q24), (floats)load(input, first + (size_t)v * LANES, n));
  }
  UNROLLED for (int v = 0; v < vectors; v++)
      store(output, first + (size_t)v * LANES, n, (ints)results[v]);
}

/* One half of a step of 8 channels, for vector `v` of a panel. */
INLINE ints byte_weights(const uint8_t *step, holding held, int vectors, int v, int half) {
  if (held == HELD_BYTES) return load(step, (size_t)(half * vectors + v) * LANES, LANES);
  words both = (words)load(step, (size_t)v * LANES, LANES);
  return (ints)((half ? both : both << 4) & 0xf0f0f0f0);
}

INLINE void multiply_bytes(block sums, int rows, int vectors, holding held, const uint8_t *operand,
                           size_t stride, const uint8_t *panel, size_t depth) {
  UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] =
      load(panel, (size_t)v * LANES, LANES);
  const uint8_t *step = panel + 2 * vectors * VECTOR_SIZE, *end = operand + depth;
  const size_t step_size = (size_t)vectors * VECTOR_SIZE * (held == HELD_BYTES ? 2 : 1);
#ifdef HAS_ROW_PAIRS
  if (rows % 2 == 0) {
    for (; operand < end; operand += 8, step += step_size)
      UNROLLED for (int v = 0; v < vectors; v++) UNROLLED for (int r = 0; r < rows; r += 2)
          dot_row_pair(&sums[r][v], &sums[r + 1][v], operand + (size_t)r * stride, stride,
                       byte_weights(step, held, vectors, v, 0),
                       byte_weights(step, held, vectors, v, 1));
    UNROLLED for (int r = 0; r < rows; r += 2) UNROLLED for (int v = 0; v < vectors; v++)
        separate_row_pair(&sums[r][v], &sums[r + 1][v]);
    return;
  }
#endif
  do {
    UNROLLED for (int half = 0; half < 2; half++) {
      ints weights[BLOCK_VECTORS];
      UNROLLED for (int v = 0; v < vectors; v++) weights[v] =
          byte_weights(step, held, vectors, v, half);
      UNROLLED for (int r = 0; r < rows; r++) {
        ints four = splat(read_u32(operand + (size_t)r * stride + 4 * half));
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] =
            dot_bytes(sums[r][v], four, weights[v]);
      }
    }
    operand += 8, step += step_size;
  } while (operand < end);
}

INLINE void byte_block(const projection *p, size_t row, int rows, int vectors, holding held,
                       const uint8_t *panel, size_t first) {
  block sums;
  multiply_bytes(sums, rows, vectors, held, p->operand + row * p->stride + sizeof(operand_header),
                 p->stride, panel, p->depth);
  UNROLLED for (int r = 0; r < rows; r++) {
    floats trimmed[BLOCK_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) trimmed[v] = CONVERT(sums[r][v], floats);
    finish_row(p, row + (size_t)r, trimmed, vectors, panel, first);
  }
}

/* One escaped token: its limbs are the rows, and doubles join their sums exactly. */
INLINE void limb_block(const projection *p, size_t row, int vectors, holding held,
                       const uint8_t *panel, size_t first) {
  block sums;
  multiply_bytes(sums, LIMBS, vectors, held, p->operand + row * p->stride + sizeof(operand_header),
                 round_up(p->depth, ALIGNMENT), panel, p->depth);
  floats trimmed[BLOCK_VECTORS];
  UNROLLED for (int v = 0; v < vectors; v++) {
    doubles total = {0};
    UNROLLED for (int limb = 0; limb < LIMBS; limb++) total =
        total * (double)(1 << LIMB_BITS) + CONVERT(sums[limb][v], doubles);
    trimmed[v] = CONVERT(total, floats);
  }
  finish_row(p, row, trimmed, vectors, panel, first);
}

/* trim(total), from its low 32 bits and an `upper` that is a little below total / 2^16.
 * After at most 256 runs both parts are exact as float32. */
INLINE floats joined(ints whole, ints upper, bool few_runs) {
  ints lower = (ints)((words)whole - ((words)upper << 16));
  if (few_runs)
    return exact_product_plus(CONVERT(upper, floats), power_of_two(16), CONVERT(lower, floats));
  return CONVERT(CONVERT(upper, doubles) * 65536.0 + CONVERT(lower, doubles), floats);
}

#define EACH_SUM(statement) \
  UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++) statement

/* Channels `start` to `stop - 1`, at most one run. */
INLINE void multiply_halves(block sums, int rows, int vectors, const uint8_t *operand,
                            size_t stride, const uint8_t *panel, size_t start, size_t stop) {
  const uint8_t *step = panel + (2 + start / 2) * (size_t)vectors * VECTOR_SIZE,
                *end = operand + 2 * stop;
  EACH_SUM(sums[r][v] = splat(0));
  operand += 2 * start;
  do {
    ints weights[BLOCK_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) weights[v] = load(step, (size_t)v * LANES, LANES);
    EACH_SUM(sums[r][v] =
                 dot_halves(sums[r][v], splat(read_u32(operand + (size_t)r * stride)), weights[v]));
    operand += 4, step += vectors * VECTOR_SIZE;
  } while (operand < end);
}

/* Each run is summed in 32 bits. The runs' sums are added twice over: whole, which wraps but keeps
 * the low bits, and without their low 16 bits, which cannot wrap. Together they give the total. */
INLINE void half_block(const projection *p, size_t row, int rows, int vectors, const uint8_t *panel,
                       size_t first) {
  const uint8_t *operand = p->operand + row * p->stride + sizeof(operand_header);
  const size_t stride = p->stride, depth = p->depth, run = p->run;
  block sums, whole, upper;
  multiply_halves(sums, rows, vectors, operand, stride, panel, 0, smaller(run, depth));
  EACH_SUM(whole[r][v] = sums[r][v]);
  EACH_SUM(upper[r][v] = sums[r][v] >> 16);
  for (size_t start = run; start < depth; start += run) {
    multiply_halves(sums, rows, vectors, operand, stride, panel, start,
                    smaller(start + run, depth));
    EACH_SUM(whole[r][v] = (ints)((words)whole[r][v] + (words)sums[r][v]));
    EACH_SUM(upper[r][v] += sums[r][v] >> 16);
  }
  for (int r = 0; r < rows; r++) {
    floats trimmed[BLOCK_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) trimmed[v] =
        run >= depth ? CONVERT(whole[r][v], floats)
                     : joined(whole[r][v], upper[r][v], depth <= 256 * run);
    finish_row(p, row + (size_t)r, trimmed, vectors, panel, first);
  }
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
  SWEEP(name##_two, 2, held)           \
  SWEEP(name##_one, 1, held)
SWEEPS(bytes, HELD_BYTES)
SWEEPS(nibbles, HELD_NIBBLES)
SWEEPS(halves, HELD_HALVES)
SWEEP(bytes_escaped, 0, HELD_BYTES)
SWEEP(nibbles_escaped, 0, HELD_NIBBLES)

static const struct {
  sweep *full, *two, *one, *escaped;
} SWEEPS_FOR[] = {
    [HELD_BYTES] = {bytes_full, bytes_two, bytes_one, bytes_escaped},
    [HELD_NIBBLES] = {nibbles_full, nibbles_two, nibbles_one, nibbles_escaped},
    [HELD_HALVES] = {halves_full, halves_two, halves_one, NULL},
};

KERNEL void project(const tile *t, const operation *op, uint32_t begin, uint32_t end) {
  const operation *operand = op->arguments[0];
  bool fused = t->fused && op == last_operation(t->program);
  const projection p = {
      .operand = rows_of(t, operand)[0],
      .stride = operand->stride,
      .depth = op->depth,
      .run = op->run,
      .output_size = bytes_per_output(op),
      .width = op->width,
      .addends = rows_of(t, op->arguments[1]),
      .outputs = fused ? t->output : rows_of(t, op),
      .inputs = fused ? rows_of(t, t->program->operations) : NULL,
      .from_q24 = power_bits(t->program->info.exponent - 24),
  };
  uint64_t escaped = (uint64_t)1 << t->count; /* the top bit ends the last run of plain tokens */
  for (size_t r = 0; op->weights != HELD_HALVES && r < t->count; r++)
    escaped |= (uint64_t)((const operand_header *)(p.operand + r * p.stride))->escaped << r;

  size_t stretch = round_up(STRETCH / p.output_size + 1, PANEL_WIDTH);
  for (size_t first = begin; first < end; first += stretch) {
    const uint8_t *panel = op->data + first * p.output_size;
    for (size_t row = 0, rows; row < t->count; row += rows) {
      size_t plain = (size_t)__builtin_ctzll(escaped >> row);
      rows = plain >= BLOCK_ROWS ? BLOCK_ROWS : plain >= 2 ? 2 : 1;
      sweep *chosen = !plain      ? SWEEPS_FOR[op->weights].escaped
                      : rows == 1 ? SWEEPS_FOR[op->weights].one
                      : rows == 2 ? SWEEPS_FOR[op->weights].two
                                  : SWEEPS_FOR[op->weights].full;
      chosen(&p, row, panel, first, smaller(first + stretch, end));
    }
  }
}
