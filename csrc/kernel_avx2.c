/* x86-64 with AVX2 and FMA. */
#include "engine/tile.h"
#ifdef __x86_64__

#define KERNEL_SET hdcc_avx2
#define KERNEL_NAME "avx2"
#define TARGET __attribute__((target("avx2,fma")))
#define BLOCK_ROWS 4
#define BLOCK_VECTORS 2
#define ACTIVATION_OFFSET 0
#include "isa/avx2.h"

/* Assembly, or the compiler reorders the sums, copies them, and runs out of registers. */
INLINE ints dot_halves(ints sums, ints activation, ints weights) {
  __asm__("vpaddd %1, %0, %0"
          : "+x"(sums)
          : "x"(_mm256_madd_epi16((__m256i)activation, (__m256i)weights)));
  return sums;
}

/* vpmaddubsw saturates at 16 bits, which two products of 255 and -64 just fit. */
#define HAS_7_BIT_DOT 1
INLINE ints dot_7_bit(ints sums, ints activation, ints weights) {
  return dot_halves(sums, (ints)_mm256_maddubs_epi16((__m256i)activation, (__m256i)weights),
                    splat(0x00010001));
}

/* The same products, summed in pairs into the 16-bit halves of `sums`. */
INLINE ints dot_to_halves(ints sums, ints activation, ints weights) {
  __asm__("vpaddw %1, %0, %0"
          : "+x"(sums)
          : "x"(_mm256_maddubs_epi16((__m256i)activation, (__m256i)weights)));
  return sums;
}

/* Weights of 8 bits take an instruction more: with their sign moved to the activation, two products
 * are at most 2 * 128 * 127. */
INLINE ints dot_bytes(ints sums, ints activation, ints weights) {
  return dot_7_bit(sums, (ints)_mm256_abs_epi8((__m256i)weights),
                   (ints)_mm256_sign_epi8((__m256i)activation, (__m256i)weights));
}

/* The low or the high nibble of each byte, with its sign extended. */
INLINE ints from_nibbles(ints both, int high) {
  const __m128i values = _mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1);
  return (ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(values),
                                   (__m256i)((high ? both >> 4 : both) & 0x0f0f0f0f));
}

#include "isa/kernels.h"
#endif
