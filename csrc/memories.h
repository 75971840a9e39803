/* The operations that carry state from token to token. Each advances a span: rows of a tile that
 * are one sequence's. */

typedef struct {
  uint8_t *const *out, *const *in;
  uint8_t *memory;
  size_t count, width;
  uint32_t position;
} span;

INLINE void lag_span(span s, uint32_t tokens) {
  for (size_t r = 0, slot = s.position % tokens; r < s.count; r++) {
    uint8_t *kept = s.memory + 4 * s.width * slot, *to = s.out[r];
    const uint8_t *from = s.in[r];
    EACH_VECTOR(s.width, {
      store(to, c, n, load(kept, c, n));
      store(kept, c, n, load(from, c, n));
    });
    slot = slot + 1 == tokens ? 0 : slot + 1;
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
  EACH_VECTOR(s.width, store(s.memory, c, n, load(before, c, n)););
}

/* The memory is the mean and a remainder: the sum so far is mean * position + remainder. Each
 * token's mean is found from the one before the span, so that none waits for another's division.
 * Doubles give the nearest quotient except at an exact tie, which the remainder then settles. */
INLINE void prefix_mean_lanes(span s, const double *reciprocals, size_t c, size_t n) {
  const double lift = 0x1.8p52;
  uint8_t *remainders = s.memory + 4 * s.width;
  const ints base = load(s.memory, c, n);
  ints mean = base, remainder = load(remainders, c, n), count = splat(s.position);
  words wrapped = (words)remainder;
  doubles excess = CONVERT(remainder, doubles);
  for (size_t r = 0; r < s.count; r++) {
    ints gap = load(s.in[r], c, n) - base;
    excess += CONVERT(gap, doubles), wrapped += (words)gap, count += 1;
    ints step = CONVERT(excess * reciprocals[r] + lift - lift, ints);
    remainder = (ints)(wrapped - (words)step * (words)count);
    mean = base + step;
    ints odd_tie = (larger_ints(remainder, -remainder) * 2 == count) & -(mean & 1);
    mean += odd_tie & (remainder >> 31 | 1);
    remainder = choose(odd_tie, -remainder, remainder);
    store(s.out[r], c, n, mean);
  }
  store(s.memory, c, n, mean);
  store(remainders, c, n, remainder);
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
