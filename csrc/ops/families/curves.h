/* For curves: functions stored as 16 cubic pieces, as four rows of coefficients, the constant
 * terms first. */
enum { CURVE_PIECES = 16, CURVE_ROW = 4 * CURVE_PIECES, CURVE_SIZE = 4 * CURVE_ROW };

#ifdef RULES
static void pack_curve(uint8_t *to, const uint8_t *stored) {
  for (size_t at = 0; at < CURVE_SIZE; at += 4)
    write_u32(to + at, float_bits((int32_t)read_u32(stored + at), 0));
}

#else
/* `along` is how far into its piece each lane is, from 0 to 1. */
INLINE floats curve_at(const uint8_t *curve, ints piece, floats along) {
  floats total = (floats)pick(curve + 3 * CURVE_ROW, piece);
  UNROLLED(term, 3)
    total = round_even(total * along) + (floats)pick(curve + (2 - term) * CURVE_ROW, piece);
  return total;
}
#endif
