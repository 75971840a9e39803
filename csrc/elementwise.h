/* The operations that move or combine channels within a token. */

INLINE void copy_row(uint8_t *to, holding wanted, const uint8_t *from, const operation *source,
                     floats to_q24) {
  size_t width = source->width;
  holding held = source->held;
  if (held == wanted)
    copy_lanes(to, from, width);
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
    const limits bounds = limits_of(t, op);                                            \
    const size_t width = op->width;                                                    \
    for (uint32_t r = 0, count = t->count; r < count; r++) {                           \
      uint8_t *to = out[r];                                                            \
      const uint8_t *from[2] = {as[r], bs[r]};                                         \
      EACH_VECTOR(width, store(to, c, n, (ints)(result)););                            \
    }                                                                                  \
    (void)held, (void)to_q24, (void)bounds;                                            \
  } while (0)
#define A load(from[0], c, n)
#define B load(from[1], c, n)
#define A_Q64 load_q64(from[0], c, n, held[0], to_q24)
#define B_Q64 load_q64(from[1], c, n, held[1], to_q24)

INLINE ints finished(floats v, limits bounds) {
  return bounds.ceiling ? clipped(v, bounds) : (ints)v;
}

KERNEL void add(tile *t, const operation *op) {
  if (op->held == HELD_Q32)
    MAP(A + B);
  else
    MAP(finished(A_Q64 + B_Q64, bounds));
}

KERNEL void clip(tile *t, const operation *op) {
  const int bits = op->parameters[0];
  const ints bound = splat(1u << bits);
  const limits own = {power_bits(bits) | 1u << 31, power_bits(bits)};
  if (op->arguments[0]->held == HELD_Q32)
    MAP(larger_ints(smaller_ints(A, bound), -bound));
  else
    MAP(clipped(A_Q64, own));
}

KERNEL void relu(tile *t, const operation *op) {
  if (op->held == HELD_Q32)
    MAP(larger_ints(A, splat(0)));
  else
    MAP(larger_ints((ints)A_Q64, splat(0)));
}

KERNEL void bind_rows(tile *t, const operation *op) {
  MAP(finished(round_even(A_Q64 * B_Q64 * power_of_two(-24)) + 0.0f, bounds));
}

/* Of 1 to 2^46. Halving a double's bits gives its root within 7%, and each step squares that. */
INLINE int64_t floor_square_root(int64_t n) {
  const double whole = (double)n;
  double near;
  uint64_t bits;
  memcpy(&bits, &whole, sizeof bits);
  bits = (bits >> 1) + ((uint64_t)1023 << 51);
  memcpy(&near, &bits, sizeof near);
  UNROLLED(step, 3) near = (near + whole / near) * 0.5;
  int64_t root = (int64_t)(near + 0.5);
  return root - (root * root > n);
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
    total += sum_of_lanes(sums);
  }
  return total;
}

/* Float32 bits of 2^24 over each row's root mean square, or of zero for a row of zeros. Each stage
 * is a loop of its own, so that one row's long chain of divisions overlaps the next row's. */
INLINE void reciprocal_rms(const tile *t, const operation *op, holding held, uint32_t *factors) {
  uint8_t **rows = rows_of(t, op);
  const floats to_q24 = to_q24_factor(t);
  const size_t width = op->width, count = t->count;
  int exponents[TILE_ROWS];
  uint64_t squares[TILE_ROWS];
  for (size_t r = 0; r < count; r++) {
    uint32_t peak = held == HELD_RAW
                        ? (uint32_t)((ints)round_even((floats)splat(t->peak[r]) * to_q24))[0]
                        : peak_of(rows[r], width, held, to_q24);
    exponents[r] = peak ? (int)(peak >> 23) - 126 - 12 : 0;
  }
  for (size_t r = 0; r < count; r++)
    squares[r] = sum_of_squares(rows[r], width, held, to_q24, exponents[r]);
  for (size_t r = 0; r < count; r++) {
    factors[r] = 0;
    if (!squares[r]) continue;
    int64_t root = floor_square_root((int64_t)((squares[r] << 22) / width));
    factors[r] = float_bits((((int64_t)1 << 46) + root / 2) / root, -11 - exponents[r]);
  }
}

KERNEL void normalise(tile *t, const operation *op) {
  const operation *reference = op->arguments[1];
  const floats most = power_of_two(NORMALISED_BITS);
  uint32_t factors[TILE_ROWS];
  if (reference->held == HELD_RAW)
    reciprocal_rms(t, reference, HELD_RAW, factors);
  else
    reciprocal_rms(t, reference, reference->held == HELD_Q32 ? HELD_Q32 : HELD_Q64, factors);
  MAP(finished(clamp(round_even(A_Q64 * (floats)splat(factors[r])), -most, most) + 0.0f, bounds));
}

#undef MAP
#undef A
#undef B
#undef A_Q64
#undef B_Q64
