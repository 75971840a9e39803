/* route: each token's weights for its best-scored experts, by a softmax, and zeros for the rest. */
typedef struct {
  int32_t chosen, among_all;
} route_parameters;

enum { MOST_ROUTES = 1024, MOST_CHOSEN = 64 };

#ifdef RULES
static const char *route_type(operation *op) {
  if (op->width > MOST_ROUTES || op->width < (uint32_t)GIVEN(route, op).chosen)
    return "it needs a score for each expert that it chooses, and takes at most 1024";
  return all_q64(op) ? channel_by_channel(op, HELD_Q64) : NOT_Q64;
}

static range route_range(operation *op) {
  return (range){0, peak(op->arguments[0]) > Q64_LIMIT / 4 ? TOO_LARGE : 1 << 24};
}

DESCRIBE(route, ARGUMENTS(1, 1), .needs_model = true,
         .parameters = {{"chosen", 1, MOST_CHOSEN}, {"among_all", 0, 1}}, .by_rows = true);

#else
/* Lists the best scores' places, best first. Of equal scores, the earlier place wins. */
static inline void find_best(uint16_t *best, size_t chosen, const float *scores, size_t width) {
  for (size_t e = 0; e < width; e++) {
    size_t at = smaller(e, chosen);
    for (; at && scores[e] > scores[best[at - 1]]; at--) best[at] = best[at - 1];
    best[at] = (uint16_t)e;
  }
}

KERNEL void run_route(tile *t, const operation *op) {
  const size_t width = op->width, chosen = (size_t)GIVEN(route, op).chosen;
  const floats to_distance = (floats)splat(float_bits((int64_t)LOG2_E, HALVING_BITS - 24 - 32));
  const floats farthest = power_of_two(HALVING_BITS + 5);
  for (size_t r = 0; r < t->count; r++) {
    float scores[MOST_ROUTES];
    uint32_t shares[MOST_ROUTES];
    uint16_t best[MOST_CHOSEN + 1] = {0};
    memcpy(scores, rows_of(t, op->arguments[0])[r], 4 * width);
    find_best(best, chosen, scores, width);
    const floats top = (floats){0} + scores[best[0]];
    EACH_VECTOR(width, {
      const floats gap = top - (floats)load((const uint8_t *)scores, c, n);
      const ints distance = nearest_ints(clamp(gap * to_distance, (floats){0}, farthest));
      store((uint8_t *)shares, c, n,
            (ints)shifted_down(power_at(distance), distance >> HALVING_BITS));
    });
    int64_t total = 0;
    for (size_t i = 0; i < (GIVEN(route, op).among_all ? width : chosen); i++)
      total += shares[GIVEN(route, op).among_all ? i : best[i]];
    uint8_t *weights = memset(rows_of(t, op)[r], 0, 4 * width);
    for (size_t i = 0; i < chosen; i++)
      write_u32(weights + 4 * best[i],
                float_bits(rounding_divide((int64_t)shares[best[i]] << 24, total), 0));
  }
}
#endif
