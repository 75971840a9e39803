/* x86-64 with AVX2 and FMA. */
#include "engine.h"
#ifdef __x86_64__

#define KERNEL_SET hdcc_avx2
#define KERNEL_NAME "avx2"
#define TARGET __attribute__((target("avx2,fma")))
#define BLOCK_ROWS 4
#define BLOCK_VECTORS 2
#define OPERAND_OFFSET 0
#include "avx2.h"

INLINE ints dot_halves(ints sums, ints operand, ints weights) {
  sums += (ints)_mm256_madd_epi16((__m256i)operand, (__m256i)weights);
  __asm__("" : "+x"(sums)); /* or the compiler reorders the sums, and runs out of registers */
  return sums;
}

/* vpmaddubsw saturates at 16 bits. With the weight's sign moved to the operand, a pair of
 * products is at most 2 * 128 * 127, which fits. */
INLINE ints dot_bytes(ints sums, ints operand, ints weights) {
  __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)weights),
                                       _mm256_sign_epi8((__m256i)operand, (__m256i)weights));
  return dot_halves(sums, (ints)pairs, splat(0x00010001));
}

#include "kernels.h"
#endif
