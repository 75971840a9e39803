/* The primitives that the two 256-bit x86 kernel sets share. */
#include <immintrin.h>

#define VECTOR_REGISTER "+x"
#define LANES 8
#include "vector.h"

#define HAS_MIN_MAX
INLINE ints larger_ints(ints a, ints b) { return (ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE ints smaller_ints(ints a, ints b) { return (ints)_mm256_min_epi32((__m256i)a, (__m256i)b); }

#define HAS_CLAMP
INLINE floats clamp(floats v, floats low, floats high) {
  return _mm256_min_ps(_mm256_max_ps(v, low), high);
}

#define HAS_ROUND
INLINE floats round_even(floats v) {
  return _mm256_round_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

#define HAS_NEAREST
INLINE ints nearest_ints(floats v) { return (ints)_mm256_cvtps_epi32(v); }

#define HAS_FUSED
INLINE floats exact_product_plus(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }

#define HAS_LARGEST_LANE
INLINE uint32_t largest_lane(ints v) {
  __m128i half =
      _mm_max_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
  half = _mm_max_epi32(half, _mm_shuffle_epi32(half, 0x4e));
  return (uint32_t)_mm_cvtsi128_si32(_mm_max_epi32(half, _mm_shuffle_epi32(half, 0xb1)));
}

#define HAS_LOOK_UP 1
INLINE ints look_up(ints table, ints indices) {
  return (ints)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

#define HAS_PICK
INLINE ints pick(const uint8_t *table, ints index) {
  const __m256 low = _mm256_permutevar8x32_ps(_mm256_loadu_ps((const void *)table), (__m256i)index);
  const __m256 high =
      _mm256_permutevar8x32_ps(_mm256_loadu_ps((const void *)(table + 32)), (__m256i)index);
  return (ints)_mm256_blendv_ps(low, high, (__m256)((words)index << 28));
}

#define HAS_SHIFTED_DOWN
INLINE words shifted_down(words v, ints by) {
  return (words)_mm256_srlv_epi32((__m256i)v, (__m256i)by);
}

#define HAS_LOW_HALVES
INLINE void store_low_halves(uint8_t *to, ints v) {
  const __m256i fours = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi64x(0x0d0c090805040100));
  _mm_storeu_si128((__m128i *)to, _mm256_castsi256_si128(_mm256_permute4x64_epi64(fours, 8)));
}

#define HAS_WIDENED_BYTES
INLINE ints widened_bytes(const uint8_t *from) {
  return (ints)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
}

#define HAS_PARTIAL
INLINE __m256i first_lanes(size_t lanes) {
  return (__m256i)(lane_numbers() < splat((uint32_t)lanes));
}
INLINE ints load_partial(const uint8_t *from, size_t lanes) {
  return (ints)_mm256_maskload_epi32((const void *)from, first_lanes(lanes));
}
INLINE void store_partial(uint8_t *to, ints v, size_t lanes) {
  _mm256_maskstore_epi32((void *)to, first_lanes(lanes), (__m256i)v);
}

#define HAS_LOW_BYTES
INLINE void store_low_bytes(uint8_t *to, ints v) {
  __m256i fours = _mm256_shuffle_epi8((__m256i)v, (__m256i)splat(0x0c080400));
  _mm_storel_epi64((__m128i *)to, _mm_unpacklo_epi32(_mm256_castsi256_si128(fours),
                                                     _mm256_extracti128_si256(fours, 1)));
}
