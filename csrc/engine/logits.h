/* The kernels of sampling, which pass over a whole row of logits. */

/* What turns a logit into its distance: docs/spec/sampling.md's d. */
typedef struct {
  floats highest; /* the top logit, in Q24 */
  ints farthest;  /* a gap, in units of 2^-16, from which every weight is zero */
  double rate;
} softmax_scale;

INLINE softmax_scale scale_for(int64_t top, uint64_t rate, uint64_t weight_bits) {
  const uint64_t weightless = ((weight_bits + 1) << (HALVING_BITS + 20)) / rate + 1;
  return (softmax_scale){
      (floats)splat(float_bits(top, 0)),
      splat(weightless >> (GAP_BITS - 8) ? 1 << (GAP_BITS - 8) : (uint32_t)weightless),
      (double)rate * 0x1p-20};
}

/* A double holds each gap exactly, and its product with the rate too, unless the weight is zero.
 * Lanes past the first `lanes` count as the top logit. */
INLINE ints distances_of(floats given, size_t lanes, const softmax_scale *s) {
  const floats most = power_of_two(LOGIT_BITS);
  floats z = clamp((floats)choose(given == given, (ints)given, (ints)-most), -most, most);
  z = (floats)choose(lane_numbers() < (int32_t)lanes, (ints)(z * power_of_two(24)),
                     (ints)s->highest);
  const ints beyond = s->highest - z > power_of_two(GAP_BITS);
  z = (floats)choose(beyond, (ints)s->highest, (ints)z);
  ints gap = CONVERT((CONVERT(s->highest, doubles) - CONVERT(z, doubles)) * 0x1p-8, ints);
  gap = choose(beyond, s->farthest, smaller_ints(gap, s->farthest));
  return CONVERT(CONVERT(gap, doubles) * s->rate, ints);
}

KERNEL uint64_t weigh_logits(uint32_t *weights, const float *logits, size_t count, int64_t top,
                             uint64_t rate) {
  const softmax_scale scale = scale_for(top, rate, 28);
  uint64_t total = 0;
  for (size_t first = 0; first < count; first += 8 * LANES) { /* so many weights fit in a lane */
    words sums = {0};
    EACH_VECTOR(smaller(8 * LANES, count - first), {
      const floats given = (floats)load((const uint8_t *)logits, first + c, n);
      const ints distance = distances_of(given, n, &scale);
      const words allowed = (words)(given > (floats)splat(MASKED_BITS));
      const words weight =
          shifted_down(power_at(distance) << 4, distance >> HALVING_BITS) & allowed;
      store((uint8_t *)weights, first + c, n, (ints)weight);
      sums += weight & (words)(lane_numbers() < (int32_t)n);
    });
    total += sum_of_lanes(sums);
  }
  return total;
}

/* The terms have 40 bits, so the large ones are summed apart, without their 12 low zeros. */
KERNEL uint64_t softmax_total(const float *logits, size_t count, int64_t top) {
  const softmax_scale scale = scale_for(top, LOG2_E >> 16, 40);
  uint64_t total = 0;
  for (size_t first = 0; first < count; first += 16 * LANES) { /* so many terms fit in a lane */
    words large_sums = {0}, small_sums = {0};
    EACH_VECTOR(smaller(16 * LANES, count - first), {
      const ints distance =
          distances_of((floats)load((const uint8_t *)logits, first + c, n), n, &scale);
      const ints halvings = distance >> HALVING_BITS, small = halvings >= 12;
      const words term = shifted_down(power_at(distance) << 4, halvings - (small & 12)) &
                         (words)(lane_numbers() < (int32_t)n);
      large_sums += term & ~(words)small, small_sums += term & (words)small;
    });
    total += (sum_of_lanes(large_sums) << 12) + sum_of_lanes(small_sums);
  }
  return total;
}

KERNEL void mask_logits(float *to, const float *logits, const uint32_t *mask, size_t count) {
  const words lane_bits = (words)splat(1) << (words)lane_numbers();
  EACH_VECTOR(count, {
    const ints allowed = ((words)splat(mask[c / 32] >> c % 32) & lane_bits) != 0;
    const ints given = load((const uint8_t *)logits, c, n);
    store((uint8_t *)to, c, n, choose(allowed, given, splat(MASKED_BITS)));
  });
}
