/* x86-64 with AVX-512 VNNI. */
#include "engine/tile.h"
#ifdef __x86_64__
#if !defined(__clang__) && !defined(__OPTIMIZE__)
/* Unoptimised, gcc 12 crashes on converting 16 lanes to double, and its own macros warn. */
#pragma GCC optimize("Og")
#pragma GCC diagnostic ignored "-Wsign-conversion"
#endif
#include <immintrin.h>

#define KERNEL_SET hdcc_avx512_vnni
#define KERNEL_NAME "avx512-vnni"
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")))
#define VECTOR_REGISTER "+v"
#define LANES 16
#define BLOCK_ROWS 6
#define BLOCK_VECTORS 4
#define ACTIVATION_OFFSET 128
#include "isa/vector.h"

/* Assembly, because around the intrinsics gcc copies each sum between registers. */
INLINE ints dot_bytes(ints sums, ints activation, ints weights) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(activation), "v"(weights));
  return sums;
}

INLINE ints dot_halves(ints sums, ints activation, ints weights) {
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(activation), "v"(weights));
  return sums;
}

#define HAS_MIN_MAX
INLINE ints larger_ints(ints a, ints b) { return (ints)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE ints smaller_ints(ints a, ints b) { return (ints)_mm512_min_epi32((__m512i)a, (__m512i)b); }

#define HAS_CLAMP
INLINE floats clamp(floats v, floats low, floats high) {
  return _mm512_min_ps(_mm512_max_ps(v, low), high);
}

#define HAS_LARGER_MAGNITUDE
INLINE ints larger_magnitude(ints peak, floats v) {
  return (ints)_mm512_maskz_range_ps(0xffff, (floats)peak, v, 11);
}

#define HAS_ROUND
INLINE floats round_even(floats v) {
  return _mm512_maskz_roundscale_ps(0xffff, v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

#define HAS_NEAREST
INLINE ints nearest_ints(floats v) { return (ints)_mm512_cvtps_epi32(v); }

#define HAS_FUSED
INLINE floats exact_product_plus(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }

#define HAS_LARGEST_LANE
INLINE uint32_t largest_lane(ints v) { return (uint32_t)_mm512_reduce_max_epi32((__m512i)v); }

#define HAS_SUM_OF_LANES
INLINE uint64_t sum_of_lanes(words v) {
  return (uint64_t)_mm512_reduce_add_epi64(((__m512i)v & UINT32_MAX) +
                                           _mm512_srli_epi64((__m512i)v, 32));
}

#define HAS_LOOK_UP 1
INLINE ints look_up(ints table, ints indices) {
  return (ints)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

/* By the low six bits of each byte, in a table of 64. It is assembly, since it needs VBMI. */
#define HAS_WIDE_LOOK_UP (hdcc_cpu_features() & CPU_AVX512_VBMI)
INLINE ints wide_look_up(ints table, ints indices) {
  ints found;
  __asm__("vpermb %2, %1, %0" : "=v"(found) : "v"(indices), "v"(table));
  return found;
}

#define HAS_PICK
INLINE ints pick(const uint8_t *table, ints index) {
  return (ints)_mm512_permutexvar_epi32((__m512i)index, _mm512_loadu_si512(table));
}

#define HAS_SHIFTED_DOWN
INLINE words shifted_down(words v, ints by) {
  return (words)_mm512_srlv_epi32((__m512i)v, (__m512i)by);
}

#define HAS_LOW_HALVES
INLINE void store_low_halves(uint8_t *to, ints v) {
  _mm256_storeu_si256((__m256i *)to, _mm512_cvtepi32_epi16((__m512i)v));
}

#define HAS_WIDENED_BYTES
INLINE ints widened_bytes(const uint8_t *from) {
  return (ints)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)from));
}

#define HAS_PARTIAL
INLINE ints load_partial(const uint8_t *from, size_t lanes) {
  return (ints)_mm512_maskz_loadu_epi32((__mmask16)((1u << lanes) - 1), from);
}
INLINE void store_partial(uint8_t *to, ints v, size_t lanes) {
  _mm512_mask_storeu_epi32(to, (__mmask16)((1u << lanes) - 1), (__m512i)v);
}

#define HAS_LOW_BYTES
INLINE void store_low_bytes(uint8_t *to, ints v) {
  _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8((__m512i)v));
}

#include "isa/kernels.h"
#endif
