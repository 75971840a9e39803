/* For quantised activations: values rounded to 8 or 16 bits, for a projection to read. */
#include "../weights.h"

#ifdef RULES
static const char *activation_type(operation *op, int32_t bits, bool escapes) {
  if (bits != 8 && (bits != 16 || escapes))
    return "a quantised activation has 8 or 16 bits, and only one of 8 can escape";
  op->activation.bits = (uint32_t)bits;
  op->activation.escapes = escapes;
  return channel_by_channel(op, bits == 8 ? HELD_BYTES : HELD_HALVES);
}

static void activation_plan(hdcc_program *program, operation *op) {
  if (op->activation.weight_bits > 8) op->held = HELD_HALVES;
  op->activation.offset = takes_7_bit_dot(program, op) ? 128 : program->kernels->activation_offset;
  size_t planes = op->held == HELD_HALVES ? 2 : op->activation.escapes ? LIMBS : 1;
  op->stride = sizeof(activation_header) + planes * round_up(op->width, ALIGNMENT);
}

#else
/* The least exponent, from 0, at which the peak rounds to less than 2^(bits - 1). */
static inline int token_exponent(uint32_t peak, int bits) {
  int exponent = (int)((peak + (1u << (24 - bits))) >> 23) - 127 - (bits - 2);
  return exponent > 0 ? exponent : 0;
}

typedef enum { AS_BYTES, AS_HALVES, AS_LIMBS } element_format;

/* Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits of the float32. */
INLINE floats lift_for(element_format as, uint32_t offset) {
  return power_of_two(23) * 1.5f + (float)(as == AS_BYTES ? offset : 0);
}

/* `lifted` has each element in its low bits. */
INLINE void store_elements(uint8_t *to, size_t c, size_t width, ints lifted, element_format as,
                           uint32_t offset) {
  if (as == AS_BYTES) {
    store_low_bytes(to + c, lifted);
  } else if (as == AS_HALVES) {
    store_low_halves(to + 2 * c, lifted);
  } else {
    UNROLLED(limb, LIMBS) {
      ints part = lifted >> LIMB_BITS * (LIMBS - 1 - limb) & (limb ? (1 << LIMB_BITS) - 1 : 255);
      store_low_bytes(to + (size_t)limb * round_up(width, ALIGNMENT) + c, part + splat(offset));
    }
  }
}
#endif
