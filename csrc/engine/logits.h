/* The weights of sampling. A double holds each gap exactly, and its product with the rate too,
 * unless the weight is zero. */
KERNEL uint64_t weigh_logits(uint32_t *weights, const float *logits, size_t count, int64_t top,
                             uint64_t rate) {
  const floats most = power_of_two(LOGIT_BITS), unit = power_of_two(24);
  const floats highest = (floats)splat(float_bits(top, 0));
  const uint64_t weightless = (UINT64_C(29) << (HALVING_BITS + 20)) / rate + 1;
  const ints farthest =
      splat(weightless >> (GAP_BITS - 8) ? 1 << (GAP_BITS - 8) : (uint32_t)weightless);
  uint64_t total = 0;
  for (size_t first = 0; first < count; first += 8 * LANES) { /* so many weights fit in a lane */
    words sums = {0};
    EACH_VECTOR(smaller(8 * LANES, count - first), {
      const floats given = (floats)load((const uint8_t *)logits, first + c, n);
      floats z = clamp((floats)choose(given == given, (ints)given, (ints)-most), -most, most);
      z = (floats)choose(lane_numbers() < (int32_t)n, (ints)(z * unit), (ints)highest);
      const ints beyond = highest - z > power_of_two(GAP_BITS);
      z = (floats)choose(beyond, (ints)highest, (ints)z);
      ints gap = CONVERT((CONVERT(highest, doubles) - CONVERT(z, doubles)) * 0x1p-8, ints);
      gap = choose(beyond, farthest, smaller_ints(gap, farthest));
      const ints distance = CONVERT(CONVERT(gap, doubles) * ((double)rate * 0x1p-20), ints);
      const words weight = shifted_down(power_at(distance) << 4, distance >> HALVING_BITS);
      store((uint8_t *)weights, first + c, n, (ints)weight);
      sums += weight & (words)(lane_numbers() < (int32_t)n);
    });
    total += sum_of_lanes(sums);
  }
  return total;
}
