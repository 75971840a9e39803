/* rms_norm: RMSNorm of each group of channels, or LayerNorm if centred, with no gain or bias. */
typedef struct {
  int32_t group, centred, epsilon_root;
} rms_norm_parameters;

#ifdef RULES
static const char *rms_norm_type(operation *op) {
  if (op->width % (uint32_t)GIVEN(rms_norm, op).group) return "its groups do not fill its width";
  return channel_by_channel(op, HELD_Q64);
}

/* No channel passes the root of the group's size, but for roundings of less than one. */
static range rms_norm_range(operation *op) {
  int64_t root = 1;
  while (root * root < GIVEN(rms_norm, op).group) root++;
  return either_sign(peak(op->arguments[0]) > Q64_LIMIT / 4 ? TOO_LARGE : (root + 1) << 24);
}

DESCRIBE(rms_norm, ARGUMENTS(1, 1), .needs_model = true,
         .parameters = {{"group", 1, MAX_WIDTH}, {"centred", 0, 1}, {"epsilon_root", 1, 1 << 24}},
         .overwrites = 1, .by_rows = true);

#else
/* The mean of a row of q64, from its channels rounded to 16 bits. */
INLINE floats mean_of(const uint8_t *row, size_t width, uint32_t peak) {
  const int exponent = peak ? length_of(peak) - 16 : 0;
  ints sums = {0};
  EACH_VECTOR(width, sums += nearest_ints((floats)load(row, c, n) * power_of_two(-exponent)););
  int64_t total = 0;
  UNROLLED(i, LANES) total += sums[i];
  return round_even(
      (floats)splat(float_bits(rounding_divide(total * 256, (int64_t)width), exponent - 8)));
}

/* Writes a group as q64, less `mean`, and returns the float32 bits of its peak. */
INLINE uint32_t write_group(uint8_t *to, const uint8_t *from, size_t width, holding held,
                            floats to_q24, floats mean) {
  ints peak = {0};
  EACH_VECTOR(width, {
    floats v = load_q64(from, c, n, held, to_q24) - mean;
    if (n < LANES) v = (floats)((ints)v & (lane_numbers() < splat((uint32_t)n)));
    peak = larger_magnitude(peak, v);
    store(to, c, n, (ints)v);
  });
  return largest_lane(peak);
}

/* Each pass is a loop of its own, so that one row's chain of divisions overlaps the next row's. */
KERNEL void run_rms_norm(tile *t, const operation *op) {
  const size_t width = (size_t)GIVEN(rms_norm, op).group, count = t->count;
  const int64_t epsilon_root = GIVEN(rms_norm, op).epsilon_root;
  const holding held = op->arguments[0]->held;
  const floats to_q24 = to_q24_factor(t), zero = {0};
  uint8_t **out = rows_of(t, op), **in = rows_of(t, op->arguments[0]);
  for (size_t at = 0; at < 4 * (size_t)op->width; at += 4 * width) {
    int exponents[TILE_ROWS];
    uint64_t squares[TILE_ROWS];
    uint32_t factors[TILE_ROWS];
    for (size_t r = 0; r < count; r++) {
      uint8_t *row = out[r] + at;
      uint32_t peak = write_group(row, in[r] + at, width, held, to_q24, zero);
      if (GIVEN(rms_norm, op).centred)
        peak = write_group(row, row, width, HELD_Q64, zero, mean_of(row, width, peak));
      exponents[r] = rms_exponent(peak, epsilon_root);
    }
    for (size_t r = 0; r < count; r++)
      squares[r] = sum_of_squares(out[r] + at, width, HELD_Q64, zero, exponents[r]);
    for (size_t r = 0; r < count; r++)
      factors[r] =
          rms_factor(rms_root(squares[r], width, epsilon_root, exponents[r]), exponents[r]);
    for (size_t r = 0; r < count; r++) {
      uint8_t *row = out[r] + at;
      const floats factor = (floats)splat(factors[r]);
      EACH_VECTOR(width, store(row, c, n, (ints)round_even((floats)load(row, c, n) * factor)););
    }
  }
}
#endif
