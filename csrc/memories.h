/* The operations that carry state from token to token. Each advances one row of a tile. */

INLINE void lag_row(uint8_t *to, const uint8_t *from, uint8_t *memory, size_t width,
                    uint32_t tokens, uint32_t position) {
  uint8_t *slot = memory + 4 * width * (position % tokens);
  EACH_VECTOR(width, {
    store(to, c, n, load(slot, c, n));
    store(slot, c, n, load(from, c, n));
  });
}

INLINE void decay_row(uint8_t *to, const uint8_t *from, uint8_t *memory, size_t width, int shift) {
  const ints almost_half = splat((1u << (shift - 1)) - 1);
  EACH_VECTOR(width, {
    ints old = load(memory, c, n), gap = load(from, c, n) - old;
    ints next = old + ((gap + almost_half + (gap >> shift & 1)) >> shift);
    store(memory, c, n, next);
    store(to, c, n, next);
  });
}

/* The memory is the mean and a remainder: the sum so far is mean * position + remainder.
 * Doubles find the nearest quotient except at an exact tie, which the remainder then settles. */
INLINE void prefix_mean_row(uint8_t *to, const uint8_t *from, uint8_t *memory, size_t width,
                            uint32_t position) {
  const double reciprocal = 1.0 / (int32_t)(position + 1), lift = 0x1.8p52;
  const ints count = splat(position + 1);
  uint8_t *remainders = memory + 4 * width;
  EACH_VECTOR(width, {
    ints mean = load(memory, c, n), excess = load(from, c, n) - mean + load(remainders, c, n);
    ints step = CONVERT(CONVERT(excess, doubles) * reciprocal + lift - lift, ints);
    ints remainder = (ints)((words)excess - (words)step * (words)count), sign = remainder >> 31 | 1;
    mean += step;
    ints odd_tie = (larger_ints(remainder, -remainder) * 2 == count) & -(mean & 1);
    mean += odd_tie & sign;
    store(remainders, c, n, choose(odd_tie, -remainder, remainder));
    store(memory, c, n, mean);
    store(to, c, n, mean);
  });
}

KERNEL void remember(tile *t, const operation *op) {
  uint8_t **out = rows_of(t, op), **in = rows_of(t, op->arguments[0]);
  const size_t width = op->width, at = op->state_at;
  const opcode code = op->code;
  const int32_t parameter = op->parameters[0];
  for (uint32_t r = 0, count = t->count; r < count; r++) {
    uint8_t *memory = t->state[r] + at;
    if (code == OP_LAG)
      lag_row(out[r], in[r], memory, width, (uint32_t)parameter, t->position[r]);
    else if (code == OP_DECAY)
      decay_row(out[r], in[r], memory, width, parameter);
    else
      prefix_mean_row(out[r], in[r], memory, width, t->position[r]);
  }
}
