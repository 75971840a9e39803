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

#ifndef HAS_7_BIT_DOT
#define HAS_7_BIT_DOT 0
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

#ifndef HAS_NEAREST
/* The same, as an integer, which must fit. */
INLINE ints nearest_ints(floats v) { return CONVERT(round_even(v), ints); }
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

#ifndef HAS_PICK
/* For each lane, the word of a table of 16 that the low four bits of its index name. */
INLINE ints pick(const uint8_t *table, ints index) {
  ints picked = {0};
  UNROLLED(i, LANES) picked[i] = (int32_t)read_u32(table + 4 * (index[i] & 15));
  return picked;
}
#endif

#ifndef HAS_LOOK_UP
#define HAS_LOOK_UP 0
/* Each byte of `indices` is below 16, and names a byte of the table, which has its 16 repeated
 * across the vector. This one is too slow to use: such a set decodes a trellis code as it loads. */
INLINE ints look_up(ints table, ints indices) {
  uint8_t *const each = (uint8_t *)&indices;
  for (size_t i = 0; i < sizeof indices; i++) each[i] = ((const uint8_t *)&table)[each[i]];
  return indices;
}
#endif

#ifndef HAS_SHIFTED_DOWN
/* `v` is below 2^31, and `by` is any number that is not negative. */
INLINE words shifted_down(words v, ints by) { return v >> (words)smaller_ints(by, splat(31)); }
#endif

#ifndef HAS_LOW_HALVES
INLINE void store_low_halves(uint8_t *to, ints v) {
  halves low = CONVERT(v, halves);
  memcpy(to, &low, sizeof low);
}
#endif

#ifndef HAS_WIDENED_BYTES
/* Two signed bytes for each lane, as its two halves. */
INLINE ints widened_bytes(const uint8_t *from) {
  typedef int8_t byte_pairs __attribute__((vector_size(2 * LANES)));
  typedef int16_t half_pairs __attribute__((vector_size(4 * LANES)));
  byte_pairs given;
  memcpy(&given, from, sizeof given);
  return (ints)CONVERT(given, half_pairs);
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
