/* Reading and writing the rows of a tile, a vector at a time. */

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
  for (; width >= 4 * LANES; width -= 4 * LANES, row += 16 * LANES) { /* to wait less on `peak` */
    ints four[4];
    UNROLLED(i, 4) four[i] = unsigned_bits(load_q64(row, (size_t)i * LANES, LANES, held, to_q24));
    peak = larger_ints(peak,
                       larger_ints(larger_ints(four[0], four[1]), larger_ints(four[2], four[3])));
  }
  EACH_VECTOR(width, peak = larger_ints(peak, unsigned_bits(load_q64(row, c, n, held, to_q24))););
  return largest_lane(peak);
}
