/* Arm64 with the 8-bit matrix multiply: Apple M2, Graviton 3 and later. */
#include "engine/tile.h"
#ifdef __aarch64__

#define KERNEL_SET hdcc_neon_i8mm
#define KERNEL_NAME "neon-i8mm"
#ifdef __clang__
#define TARGET __attribute__((target("dotprod,i8mm")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod+i8mm")))
#endif
#include "isa/neon.h"

/* smmla multiplies two tokens by two outputs, over 8 channels. Until they are separated,
 * `left` holds outputs 0 and 1 of both tokens, and `right` outputs 2 and 3. */
#define HAS_ROW_PAIRS
INLINE void dot_row_pair(ints *left, ints *right, const uint8_t *activation, size_t stride,
                         ints first_four, ints last_four) {
  uint8x16_t tokens = vcombine_u8(vld1_u8(activation), vld1_u8(activation + stride));
  int32x4_t low = vzip1q_s32((int32x4_t)first_four, (int32x4_t)last_four);
  int32x4_t high = vzip2q_s32((int32x4_t)first_four, (int32x4_t)last_four);
  __asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(*left) : "w"(tokens), "w"(low));
  __asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(*right) : "w"(tokens), "w"(high));
}

INLINE void separate_row_pair(ints *left, ints *right) {
  int64x2_t a = (int64x2_t)*left, b = (int64x2_t)*right;
  *left = (ints)vzip1q_s64(a, b);
  *right = (ints)vzip2q_s64(a, b);
}

#include "isa/kernels.h"
#endif
