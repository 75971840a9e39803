/* experts: the sum of some experts' results, each times its weight.
 *
 * An expert is a stage of its own. It takes those of a tile's tokens that give it any weight, so a
 * lone token reads only its own experts. Each token's sum is in the experts' order, whichever other
 * tokens are beside it. */
typedef struct {
  int32_t first;
} experts_parameters;

#ifdef RULES
static const char *experts_type(operation *op) {
  op->held = HELD_Q64;
  return all_q64(op) ? as_wide_as(op, 1) : NOT_Q64;
}

static range experts_range(operation *op) {
  const bool fits =
      peak(op->arguments[0]) <= (int64_t)1 << MAX_INPUT_BITS && peak(op->arguments[1]) <= 1 << 24;
  return either_sign(fits ? SATURATION : TOO_LARGE);
}

DESCRIBE(experts, ARGUMENTS(2, 2), .needs_model = true, .needs_block = true,
         .parameters = {{"first", 0, MAX_EXPERTS - 1}});

#else
KERNEL void run_experts(tile *t, const operation *op) {
  uint8_t **sums = rows_of(t, op), **weights = rows_of(t, op->arguments[1]);
  const size_t width = op->width;
  const floats most = power_of_two(SATURATION_BITS);
  for (size_t r = 0; r < t->count; r++) memset(sums[r], 0, 4 * width);
  for (size_t e = 0; e < op->arguments[1]->width; e++) {
    uint8_t rows[TILE_ROWS];
    uint32_t count = 0;
    for (size_t r = 0; r < t->count; r++)
      if (read_u32(weights[r] + 4 * e) & INT32_MAX) rows[count++] = (uint8_t)r;
    if (!count) continue;
    uint8_t *const *results =
        hdcc_run_expert(t, (size_t)GIVEN(experts, op).first + e, op->arguments[0], rows, count);
    for (size_t i = 0; i < count; i++) {
      const floats weight = (floats)splat(read_u32(weights[rows[i]] + 4 * e)) * power_of_two(-24);
      uint8_t *sum = sums[rows[i]];
      const uint8_t *result = results[i];
      EACH_VECTOR(width, {
        const floats more = round_even((floats)load(result, c, n) * weight);
        store(sum, c, n, (ints)clamp((floats)load(sum, c, n) + more, -most, most));
      });
    }
  }
}
#endif
