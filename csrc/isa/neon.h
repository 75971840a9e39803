/* The primitives that the two Arm kernel sets share. The dot products are assembly, because
 * older compilers declare their intrinsics only under a command-line flag. */
#include <arm_neon.h>

#define LANES 4
#define VECTOR_REGISTER "+w"
#define BLOCK_ROWS 4
#define BLOCK_VECTORS 4
#define ACTIVATION_OFFSET 0
#include "vector.h"

#define HAS_HALF_STEP
INLINE ints dot_half_step(ints sums, const uint8_t *eight, int half, ints weights) {
  uint8x8_t activation = vld1_u8(eight);
  if (half)
    __asm__("sdot %0.4s, %1.16b, %2.4b[1]" : "+w"(sums) : "w"(weights), "w"(activation));
  else
    __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(weights), "w"(activation));
  return sums;
}

INLINE ints dot_halves(ints sums, ints activation, ints weights) {
  int16x4_t pair = vget_low_s16((int16x8_t)activation);
  int32x4_t evens = vmlal_lane_s16((int32x4_t)sums, vmovn_s32((int32x4_t)weights), pair, 0);
  return (ints)vmlal_lane_s16(evens, vshrn_n_s32((int32x4_t)weights, 16), pair, 1);
}

#define HAS_MIN_MAX
INLINE ints larger_ints(ints a, ints b) { return (ints)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }
INLINE ints smaller_ints(ints a, ints b) { return (ints)vminq_s32((int32x4_t)a, (int32x4_t)b); }

#define HAS_CLAMP
INLINE floats clamp(floats v, floats low, floats high) {
  return (floats)vminq_f32(vmaxq_f32((float32x4_t)v, (float32x4_t)low), (float32x4_t)high);
}

#define HAS_ROUND
INLINE floats round_even(floats v) { return (floats)vrndnq_f32((float32x4_t)v); }

#define HAS_NEAREST
INLINE ints nearest_ints(floats v) { return (ints)vcvtnq_s32_f32((float32x4_t)v); }

#define HAS_FUSED
INLINE floats exact_product_plus(floats a, floats b, floats c) {
  return (floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

#define HAS_LARGEST_LANE
INLINE uint32_t largest_lane(ints v) { return (uint32_t)vmaxvq_s32((int32x4_t)v); }

#define HAS_LOOK_UP 1
INLINE ints look_up(ints table, ints indices) {
  return (ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

#define HAS_PICK
INLINE ints pick(const uint8_t *table, ints index) {
  const uint8x16x4_t all = {
      {vld1q_u8(table), vld1q_u8(table + 16), vld1q_u8(table + 32), vld1q_u8(table + 48)}};
  return (ints)vqtbl4q_u8(all, (uint8x16_t)((index & 15) * 0x04040404 + 0x03020100));
}

#define HAS_WIDENED_BYTES
INLINE ints widened_bytes(const uint8_t *from) {
  return (ints)vmovl_s8(vld1_s8((const int8_t *)from));
}

#define HAS_LOW_BYTES
INLINE void store_low_bytes(uint8_t *to, ints v) {
  write_u32(to, vget_lane_u32((uint32x2_t)vqtbl1_u8((uint8x16_t)v, vcreate_u8(0x0c080400)), 0));
}
