/* Plain versions of the vector primitives. A kernel file with a better one defines HAS_<NAME>. */

/* `v`, of whose origin the compiler now knows nothing: it will not load it again, nor share its
 * register with an equal value. VECTOR_REGISTER is the assembly constraint. */
INLINE ints in_register(ints v) {
#ifdef VECTOR_REGISTER
  __asm__ volatile("" : VECTOR_REGISTER(v));
#endif
  return v;
}

/* The same for an address. Otherwise gcc keeps each offset from it in a register of its own. */
INLINE uint8_t *opaque(const uint8_t *address) {
  uintptr_t number = (uintptr_t)address;
  __asm__ volatile("" : "+r"(number));
  return (uint8_t *)number;
}

#ifndef HAS_HALF_STEP
/* dot_bytes, with the first or the second four of a token's eight bytes in every lane. */
INLINE ints dot_half_step(ints sums, const uint8_t *eight, int half, ints weights) {
  return dot_bytes(sums, splat(read_u32(eight + 4 * half)), weights);
}
#endif

#ifndef HAS_SEVENS
#define HAS_SEVENS 0
/* The low or the high nibble of each byte, as the top of a byte. */
INLINE ints from_nibbles(ints both, int high) {
  return (ints)((high ? (words)both : (words)both << 4) & 0xf0f0f0f0);
}
#endif

#ifndef HAS_MIN_MAX
INLINE ints larger_ints(ints a, ints b) { return choose(a > b, a, b); }
INLINE ints smaller_ints(ints a, ints b) { return choose(a < b, a, b); }
#endif

#ifndef HAS_CLAMP
INLINE floats clamp(floats v, floats low, floats high) {
  return (floats)choose(v < low, (ints)low, choose(v > high, (ints)high, (ints)v));
}
#endif

#ifndef HAS_LARGER_MAGNITUDE
/* `peak` is the bits of a float32 that is not negative. A NaN in `v` may be missed. */
INLINE ints larger_magnitude(ints peak, floats v) { return larger_ints(peak, unsigned_bits(v)); }
#endif

#ifndef HAS_ROUND
/* To the nearest integer, ties to even. From 2^23 on, a float32 is an integer already. */
INLINE floats round_even(floats v) {
  ints size = unsigned_bits(v);
  floats lift = (floats)((size < (ints)power_of_two(23)) & (ints)power_of_two(23));
  return (floats)((ints)(((floats)size + lift) - lift) | ((ints)v ^ size));
}
#endif

#ifndef HAS_FUSED
/* a * b + c, where the product is exact, so that fusing changes nothing. */
INLINE floats exact_product_plus(floats a, floats b, floats c) { return a * b + c; }
#endif

#ifndef HAS_LARGEST_LANE
INLINE uint32_t largest_lane(ints v) {
  int32_t largest = v[0];
  UNROLLED(i, LANES) largest = v[i] > largest ? v[i] : largest;
  return (uint32_t)largest;
}
#endif

#ifndef HAS_SUM_OF_LANES
INLINE uint64_t sum_of_lanes(words v) {
  uint64_t total = 0;
  UNROLLED(i, LANES) total += v[i];
  return total;
}
#endif

#ifndef HAS_PARTIAL
KERNEL ints load_partial(const uint8_t *from, size_t lanes) {
  ints v = {0};
  memcpy(&v, from, 4 * lanes);
  return v;
}
KERNEL void store_partial(uint8_t *to, ints v, size_t lanes) { memcpy(to, &v, 4 * lanes); }
#endif

#ifndef HAS_LOW_BYTES
INLINE void store_low_bytes(uint8_t *to, ints v) {
  bytes low = CONVERT(CONVERT(v, halves), bytes);
  memcpy(to, &low, LANES);
}
#endif

/* Lanes from channel `c` on. Those past the first `lanes` load as zero, and are not stored. */
INLINE ints load(const uint8_t *row, size_t c, size_t lanes) {
  if (!__builtin_constant_p(lanes) || lanes < LANES) return load_partial(row + 4 * c, lanes);
  ints v;
  memcpy(&v, row + 4 * c, sizeof v);
  return v;
}

INLINE void store(uint8_t *row, size_t c, size_t lanes, ints v) {
  if (!__builtin_constant_p(lanes) || lanes < LANES)
    store_partial(row + 4 * c, v, lanes);
  else
    memcpy(row + 4 * c, &v, sizeof v);
}

/* Runs the statements for each vector of a row, with `c` its first channel and `n` its lanes. */
#define EACH_VECTOR(width, ...)                                \
  do {                                                         \
    const size_t end_ = (width), whole_ = end_ - end_ % LANES; \
    for (size_t c = 0; c < whole_; c += LANES) {               \
      const size_t n = LANES;                                  \
      __VA_ARGS__                                              \
    }                                                          \
    if (whole_ < end_) {                                       \
      const size_t c = whole_, n = end_ - whole_;              \
      __VA_ARGS__                                              \
    }                                                          \
  } while (0)

INLINE void copy_lanes(uint8_t *to, const uint8_t *from, size_t width) {
  EACH_VECTOR(width, store(to, c, n, load(from, c, n)););
}

/* Reads any value as q64. Zero is never negative: its sign would show in the output. */
INLINE floats load_q64(const uint8_t *row, size_t c, size_t lanes, holding held, floats to_q24) {
  ints v = load(row, c, lanes);
  if (held == HELD_Q32) return CONVERT(v, floats);
  return held == HELD_RAW ? round_even((floats)v * to_q24) + 0.0f : (floats)v;
}

/* The clip that an operation applies to its q64 result, as float32 bits; zeros for none. */
typedef struct {
  uint32_t floor, ceiling;
} limits;

static inline limits limits_of(const tile *t, const operation *op) {
  if (t->tapped) return (limits){0, 0};
  return (limits){op->rectifies ? 0 : op->ceiling | 1u << 31, op->ceiling};
}

INLINE ints clipped(floats v, limits to) {
  return CONVERT(clamp(v, (floats)splat(to.floor), (floats)splat(to.ceiling)), ints);
}

INLINE floats to_q24_factor(const tile *t) { return power_of_two(24 - t->program->info.exponent); }
INLINE floats from_q24_factor(const tile *t) {
  return power_of_two(t->program->info.exponent - 24);
}

/* Float32 bits of the largest magnitude in a row. */
INLINE uint32_t peak_of(const uint8_t *row, size_t width, holding held, floats to_q24) {
  ints peak = {0};
  EACH_VECTOR(width, peak = larger_ints(peak, unsigned_bits(load_q64(row, c, n, held, to_q24))););
  return largest_lane(peak);
}
