/* normalise: one value over the root mean square of another. */
enum { NORMALISED_BITS = 40 };

#ifdef RULES
static const char *normalise_type(operation *op) { return op->held = HELD_Q64, as_wide_as(op, 1); }

static range normalise_range(operation *op) {
  return (void)op, either_sign((int64_t)1 << NORMALISED_BITS);
}

DESCRIBE(normalise, ARGUMENTS(2, 2), .overwrites = 1, .applies_clip = true);

#else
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
    exponents[r] = rms_exponent(peak, 0);
  }
  for (size_t r = 0; r < count; r++)
    squares[r] = sum_of_squares(rows[r], width, held, to_q24, exponents[r]);
  for (size_t r = 0; r < count; r++)
    factors[r] =
        squares[r] ? rms_factor(rms_root(squares[r], width, 0, exponents[r]), exponents[r]) : 0;
}

KERNEL void run_normalise(tile *t, const operation *op) {
  const operation *reference = op->arguments[1];
  const floats most = power_of_two(NORMALISED_BITS);
  uint32_t factors[TILE_ROWS];
  if (reference->held == HELD_RAW)
    reciprocal_rms(t, reference, HELD_RAW, factors);
  else
    reciprocal_rms(t, reference, reference->held == HELD_Q32 ? HELD_Q32 : HELD_Q64, factors);
  MAP(finished(clamp(round_even(A_Q64 * (floats)splat(factors[r])), -most, most) + 0.0f, bounds));
}
#endif
