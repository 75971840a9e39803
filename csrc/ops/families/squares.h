/* For kernels that take a root mean square. */

/* For n from 1 to 2^47. Halving a double's bits gives its root within 7%, and each Newton step
 * squares that error. */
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

/* The exponent at which a row's peak, given as float32 bits, and epsilon's root fit in 12 bits. */
static inline int rms_exponent(uint32_t peak, int64_t epsilon_root) {
  return (int)larger(length_of(peak), bit_length((uint64_t)epsilon_root)) - 12;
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

/* sqrt(mean square + epsilon), in units of 2^(exponent - 11). */
INLINE int64_t rms_root(uint64_t squares, size_t width, int64_t epsilon_root, int exponent) {
  const int64_t added =
      exponent > 11 ? rounding_shift(epsilon_root, exponent - 11) : epsilon_root << (11 - exponent);
  return floor_square_root((int64_t)((squares << 22) / width) + added * added);
}

/* Float32 bits of 2^24 over that root, which is RMSNorm's factor. */
INLINE uint32_t rms_factor(int64_t root, int exponent) {
  return float_bits((((int64_t)1 << 46) + root / 2) / root, -11 - exponent);
}
