/* For kernels that move or combine channels within a token. */

INLINE void copy_row(uint8_t *to, holding wanted, const uint8_t *from, const operation *source,
                     floats to_q24) {
  size_t width = source->width;
  holding held = source->held;
  if (held == wanted)
    copy_lanes(to, from, width);
  else
    EACH_VECTOR(width, store(to, c, n, (ints)load_q64(from, c, n, held, to_q24)););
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
