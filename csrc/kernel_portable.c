/* Any CPU: the compiler's generic vectors. 32-bit x86 needs SSE2, since x87 rounds differently. */
#define KERNEL_SET hdcc_portable
#define KERNEL_NAME "portable"
#if defined(__i386__) && defined(__clang__)
#define TARGET __attribute__((target("sse2")))
#elif defined(__i386__)
#pragma GCC target("sse2,fpmath=sse")
#define TARGET
#else
#define TARGET
#endif
#define LANES 4
#define BLOCK_ROWS 3
#define BLOCK_VECTORS 2
#define ACTIVATION_OFFSET 0
#include "isa/vector.h"

typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t wrapping_shorts __attribute__((vector_size(4 * LANES)));

INLINE shorts even_bytes(ints v) { return (shorts)((wrapping_shorts)v << 8) >> 8; }

#ifdef __x86_64__ /* SSE2 has no product of 32-bit lanes, so the generic code is long and slow */
#include <emmintrin.h>

#define VECTOR_REGISTER "+x"
INLINE ints dot_halves(ints sums, ints activation, ints weights) {
  return sums + (ints)_mm_madd_epi16((__m128i)activation, (__m128i)weights);
}

INLINE ints dot_bytes(ints sums, ints activation, ints weights) {
  sums = dot_halves(sums, (ints)even_bytes(activation), (ints)even_bytes(weights));
  return dot_halves(sums, (ints)((shorts)activation >> 8), (ints)((shorts)weights >> 8));
}

#else
INLINE ints even_halves(ints v) { return (ints)((words)v << 16) >> 16; }

/* Two products of an activation within 127 and a weight within 128 fit in 16 bits. */
INLINE ints dot_bytes(ints sums, ints activation, ints weights) {
  ints pairs = (ints)(even_bytes(activation) * even_bytes(weights) +
                      ((shorts)activation >> 8) * ((shorts)weights >> 8));
  return sums + even_halves(pairs) + (pairs >> 16);
}

INLINE ints dot_halves(ints sums, ints activation, ints weights) {
  return sums + even_halves(activation) * even_halves(weights) +
         (activation >> 16) * (weights >> 16);
}
#endif

#include "isa/kernels.h"
