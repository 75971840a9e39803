/* The operations that carry state from token to token. Each advances a span: rows of a tile that
 * are one sequence's. */

typedef struct {
  uint8_t *const *out, *const *in;
  uint8_t *memory;
  size_t count, width;
  uint32_t position;
} span;

/* Only a span's first rows come from the memory, and only its last go there. */
INLINE void lag_span(span s, uint32_t tokens) {
  const size_t row_size = 4 * s.width, first = s.position % tokens;
  for (size_t r = 0, slot = first; r < s.count; r++, slot = slot + 1 == tokens ? 0 : slot + 1) {
    uint8_t *kept = s.memory + row_size * slot;
    copy_lanes(s.out[r], r < tokens ? kept : s.in[r - tokens], s.width);
    if (r + tokens >= s.count) copy_lanes(kept, s.in[r], s.width);
  }
}

INLINE void decay_span(span s, int shift) {
  const ints almost_half = splat((1u << (shift - 1)) - 1);
  const uint8_t *before = s.memory;
  for (size_t r = 0; r < s.count; r++) {
    const uint8_t *from = s.in[r];
    uint8_t *to = s.out[r];
    EACH_VECTOR(s.width, {
      ints old = load(before, c, n), gap = load(from, c, n) - old;
      store(to, c, n, old + ((gap + almost_half + (gap >> shift & 1)) >> shift));
    });
    before = to;
  }
  copy_lanes(s.memory, before, s.width);
}

/* Between turns of a loop, gcc keeps a vector that is wider than a register in memory. */
typedef double half_doubles __attribute__((vector_size(4 * LANES)));
typedef union {
  doubles all;
  half_doubles halves[2];
} split_doubles;

/* The memory is the mean and a remainder: the sum so far is mean * position + remainder. Each
 * token's mean is found from the one before the span, so that none waits for another's division.
 * A product with a reciprocal can miss a tie by a hair. Adding `snap` rounds it to a grid that is
 * far coarser than that hair, yet finer than any other quotient's distance from a tie. */
INLINE void prefix_mean_lanes(span s, const double *reciprocals, size_t c, size_t n) {
  const uint32_t count = s.position + (uint32_t)s.count;
  const double snap = (double)((int64_t)3 << (50 - bit_length(count)));
  uint8_t *remainders = s.memory + 4 * s.width;
  const ints base = load(s.memory, c, n);
  /* Adding 1.5 * 2^52 rounds to an integer, and leaves it in the low bits of the double. */
  const doubles lift = CONVERT(base, doubles) + (0x1.8p52 - snap);
  ints mean = base;
  words wrapped = (words)load(remainders, c, n);
  split_doubles excess = {CONVERT((ints)wrapped, doubles)};
  half_doubles first = excess.halves[0], second = excess.halves[1];
  for (size_t r = 0; r < s.count; r++) {
    ints gap = load(s.in[r], c, n) - base;
    excess.all = CONVERT(gap, doubles), wrapped += (words)gap;
    excess.halves[0] = first += excess.halves[0], excess.halves[1] = second += excess.halves[1];
    mean = (ints)CONVERT((long_words)(excess.all * reciprocals[r] + snap + lift), words);
    store(s.out[r], c, n, mean);
  }
  store(s.memory, c, n, mean);
  store(remainders, c, n, (ints)(wrapped - (words)(mean - base) * count));
}

INLINE void prefix_mean_span(span s) {
  double reciprocals[TILE_ROWS];
  for (size_t r = 0; r < s.count; r++) reciprocals[r] = 1.0 / (int32_t)(s.position + r + 1);
  EACH_VECTOR(s.width, prefix_mean_lanes(s, reciprocals, c, n););
}

KERNEL void remember(tile *t, const operation *op) {
  for (size_t first = 0, end; first < t->count; first = end) {
    for (end = first + 1; end < t->count && t->state[end] == t->state[first];) end++;
    const span s = {rows_of(t, op) + first,
                    rows_of(t, op->arguments[0]) + first,
                    t->state[first] + op->state_at,
                    end - first,
                    op->width,
                    t->position[first]};
    if (op->code == OP_LAG)
      lag_span(s, (uint32_t)op->parameters[0]);
    else if (op->code == OP_DECAY)
      decay_span(s, op->parameters[0]);
    else
      prefix_mean_span(s);
  }
}
