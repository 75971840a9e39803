/* The operations that move or combine channels within a token. */

INLINE void copy_row(uint8_t *to, holding wanted, const uint8_t *from, const operation *source,
                     floats to_q24) {
  size_t width = source->width;
  holding held = source->held;
  if (held == wanted)
    EACH_VECTOR(width, store(to, c, n, load(from, c, n)););
  else
    EACH_VECTOR(width, store(to, c, n, (ints)load_q64(from, c, n, held, to_q24)););
}

KERNEL void gather(tile *t, const operation *op) {
  uint8_t **out = rows_of(t, op), **in = rows_of(t, op->arguments[0]);
  const uint8_t *indices = op->data;
  size_t width = op->width;
  for (uint32_t r = 0; r < t->count; r++) {
    if (op->borrows) {
      out[r] = in[r] + 4 * read_u32(indices);
      continue;
    }
    uint8_t *to = out[r];
    const uint8_t *from = in[r];
    for (size_t c = 0; c < width; c++) memcpy(to + 4 * c, from + 4 * read_u32(indices + 4 * c), 4);
  }
  for (uint32_t r = 0; op->arguments[0]->held == HELD_RAW && r < t->count; r++)
    EACH_VECTOR(width,
                store(out[r], c, n, (ints)load_q64(out[r], c, n, HELD_RAW, to_q24_factor(t))););
}

KERNEL void concatenate(tile *t, const operation *op) {
  uint8_t **out = rows_of(t, op);
  floats to_q24 = to_q24_factor(t);
  for (size_t i = 0, at = 0; i < op->count; at += 4 * op->arguments[i++]->width) {
    const operation *part = op->arguments[i];
    if (part->home == op && part->home_at == at) continue;
    uint8_t **in = rows_of(t, part);
    for (uint32_t r = 0; r < t->count; r++) copy_row(out[r] + at, op->held, in[r], part, to_q24);
  }
}

KERNEL void select_first(tile *t, const operation *op) {
  uint8_t **out = rows_of(t, op);
  for (uint32_t r = 0; r < t->count; r++) {
    const operation *chosen = op->arguments[t->position[r] == 0];
    uint8_t *from = chosen ? rows_of(t, chosen)[r] : t->zeros;
    if (op->borrows)
      out[r] = from;
    else
      copy_row(out[r], op->held, from, chosen ? chosen : op, to_q24_factor(t));
  }
}

/* Stores `result` for each vector. It may use A and B, the arguments' lanes as they are held,
 * and A_Q64 and B_Q64. With one argument, B is A. */
#define MAP(result)                                                                    \
  do {                                                                                 \
    const operation *left = op->arguments[0], *right = op->arguments[op->count - 1];   \
    uint8_t **out = rows_of(t, op), **as = rows_of(t, left), **bs = rows_of(t, right); \
    const holding held[2] = {left->held, right->held};                                 \
    const floats to_q24 = to_q24_factor(t);                                            \
    const size_t width = op->width;                                                    \
    for (uint32_t r = 0, count = t->count; r < count; r++) {                           \
      uint8_t *to = out[r];                                                            \
      const uint8_t *from[2] = {as[r], bs[r]};                                         \
      EACH_VECTOR(width, store(to, c, n, (ints)(result)););                            \
    }                                                                                  \
    (void)held, (void)to_q24;                                                          \
  } while (0)
#define A load(from[0], c, n)
#define B load(from[1], c, n)
#define A_Q64 load_q64(from[0], c, n, held[0], to_q24)
#define B_Q64 load_q64(from[1], c, n, held[1], to_q24)

INLINE floats clip_q64(floats v, int bits) {
  return (floats)(smaller_ints(unsigned_bits(v), (ints)power_of_two(bits)) | ((ints)v & INT32_MIN));
}

KERNEL void add(tile *t, const operation *op) {
  if (op->held == HELD_Q32)
    MAP(A + B);
  else
    MAP(A_Q64 + B_Q64);
}

KERNEL void clip(tile *t, const operation *op) {
  const int bits = op->parameters[0];
  const ints bound = splat(1u << bits);
  if (op->arguments[0]->held == HELD_Q32)
    MAP(larger_ints(smaller_ints(A, bound), -bound));
  else
    MAP(CONVERT(clip_q64(A_Q64, bits), ints));
}

KERNEL void relu(tile *t, const operation *op) {
  if (op->held == HELD_Q32)
    MAP(larger_ints(A, splat(0)));
  else
    MAP(larger_ints((ints)A_Q64, splat(0)));
}

KERNEL void bind_rows(tile *t, const operation *op) {
  MAP(round_even(A_Q64 * B_Q64 * power_of_two(-24)) + 0.0f);
}

static uint64_t floor_square_root(uint64_t n) {
  uint64_t root = (uint64_t)1 << (bit_length(n) + 1) / 2;
  for (uint64_t next; (next = (root + n / root) / 2) < root;) root = next;
  return root;
}

/* The sum of a row's squares, each channel first rounded to units of 2^exponent: at most 2^12. */
INLINE uint64_t sum_of_squares(const uint8_t *row, size_t width, holding held, floats to_q24,
                               int exponent) {
  enum { BLOCK = 128 * LANES }; /* so that a lane stays within 2^31 */
  const floats factor = power_of_two(-exponent), lift = power_of_two(23) * 1.5f;
  uint64_t total = 0;
  for (size_t start = 0; start < width; start += BLOCK) {
    words sums = {0};
    size_t block = smaller(BLOCK, width - start);
    EACH_VECTOR(block, {
      floats v = load_q64(row, start + c, n, held, to_q24);
      ints rounded = (ints)exact_product_plus(v, factor, lift) - (ints)lift;
      sums += (words)(rounded * rounded);
    });
    UNROLLED(i, LANES) total += sums[i];
  }
  return total;
}

/* Float32 bits of 2^24 over the row's root mean square, or of zero for a row of zeros. */
INLINE uint32_t reciprocal_rms(const tile *t, const operation *reference, uint32_t r) {
  const uint8_t *row = rows_of(t, reference)[r];
  const floats to_q24 = to_q24_factor(t);
  size_t width = reference->width;
  bool raw = reference->held == HELD_RAW;
  uint32_t peak = raw ? (uint32_t)((ints)round_even((floats)splat(t->peak[r]) * to_q24))[0]
                      : peak_of(row, width, reference->held, to_q24);
  if (!peak) return 0;
  int exponent = (int)(peak >> 23) - 126 - 12;
  uint64_t squares = raw ? sum_of_squares(row, width, HELD_RAW, to_q24, exponent)
                         : sum_of_squares(row, width, reference->held, to_q24, exponent);
  uint64_t root = floor_square_root((squares << 22) / width);
  return float_bits((int64_t)((((uint64_t)1 << 46) + root / 2) / root), -11 - exponent);
}

KERNEL void normalise(tile *t, const operation *op) {
  uint32_t factors[TILE_ROWS];
  for (uint32_t r = 0; r < t->count; r++) factors[r] = reciprocal_rms(t, op->arguments[1], r);
  MAP(clip_q64(round_even(A_Q64 * (floats)splat(factors[r])), NORMALISED_BITS) + 0.0f);
}

#undef MAP
#undef A
#undef B
#undef A_Q64
#undef B_Q64
