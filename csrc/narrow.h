/* narrow: centre and gain each channel, find the token's exponent, round to 8 or 16 bits. */

/* The least exponent, from 0, at which the peak rounds to less than 2^(bits - 1). */
static inline int token_exponent(uint32_t peak, int bits) {
  int exponent = (int)((peak + (1u << (24 - bits))) >> 23) - 127 - (bits - 2);
  return exponent > 0 ? exponent : 0;
}

typedef enum { AS_BYTES, AS_HALVES, AS_LIMBS } spelling;

/* `lifted` has each element in its low bits. */
INLINE void store_elements(uint8_t *to, size_t c, size_t width, ints lifted, spelling as) {
  if (as == AS_BYTES) {
    store_low_bytes(to + c, lifted);
  } else if (as == AS_HALVES) {
    halves low = CONVERT(lifted, halves);
    memcpy(to + 2 * c, &low, sizeof low);
  } else {
    UNROLLED(limb, LIMBS) {
      ints part = lifted >> LIMB_BITS * (LIMBS - 1 - limb) & (limb ? (1 << LIMB_BITS) - 1 : 255);
      store_low_bytes(to + (size_t)limb * round_up(width, ALIGNMENT) + c, part + OPERAND_OFFSET);
    }
  }
}

/* Writes a row's elements at `exponent`, and returns the float32 bits of its centred peak.
 * For the input, `raw_peak` gets those of the row as it came. */
INLINE uint32_t round_row(uint8_t *to, const uint8_t *row, const operation *op, holding held,
                          floats to_q24, int exponent, spelling as, uint32_t *raw_peak) {
  const uint8_t *channels = op->data;
  const size_t width = op->width;
  /* Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits of the float32. */
  const floats lift = power_of_two(23) * 1.5f + (float)(as == AS_BYTES ? OPERAND_OFFSET : 0);
  const floats factor = power_of_two(-exponent);
  ints peak = {0}, raw = {0};
  EACH_VECTOR(width, {
    ints given = in_register(load(row, c, n)), channel = in_register(load(channels, c, LANES));
    floats v = held == HELD_Q32 ? CONVERT(given, floats) : (floats)given;
    if (held == HELD_RAW) {
      /* A CPU's own prefetching stops at the end of each page. */
      if (raw_peak) __builtin_prefetch((const void *)((uintptr_t)row + 4 * c + 4096), 0, 2);
      raw = larger_ints(raw, unsigned_bits(v));
      v = round_even(v * to_q24);
    }
    v = exact_product_plus(v, (floats)((words)channel << 23), (floats)(channel & ~0x1ff));
    peak = larger_magnitude(peak, v);
    store_elements(to, c, width, (ints)exact_product_plus(v, factor, lift), as);
  });
  if (held == HELD_RAW && raw_peak) *raw_peak = largest_lane(raw);
  return largest_lane(peak);
}

/* Escapes are rare, so one copy serves every type. */
KERNEL void round_escaped(uint8_t *to, const uint8_t *row, const operation *op, const tile *t,
                          int exponent) {
  const holding held = op->arguments[0]->held;
  if (op->held == HELD_HALVES)
    round_row(to, row, op, held, to_q24_factor(t), exponent, AS_HALVES, NULL);
  else
    round_row(to, row, op, held, to_q24_factor(t), exponent, AS_LIMBS, NULL);
}

/* A token's exponent is most often that of the one before. So one pass rounds at that exponent
 * while it finds the peak, and only a wrong guess takes a second. */
INLINE void narrow_rows(tile *t, const operation *op, holding held, spelling as) {
  uint8_t **out = rows_of(t, op), **in = rows_of(t, op->arguments[0]);
  const floats to_q24 = to_q24_factor(t);
  const int bits = op->parameters[0], escape = op->parameters[2];
  int guess = t->guesses[op->index];
  for (uint32_t r = 0, count = t->count, limit = input_limit(t->program); r < count; r++) {
    uint8_t *to = out[r] + sizeof(operand_header);
    uint32_t peak;
    int exponent = guess;
    bool escaped;
    do {
      peak = round_row(to, in[r], op, held, to_q24, guess = exponent, as, &t->peak[r]);
      if (held == HELD_RAW && t->peak[r] > limit) return;
      exponent = token_exponent(peak, bits);
      escaped = escape >= 0 && exponent > escape;
    } while (!escaped && exponent != guess);
    if (escaped) round_escaped(to, in[r], op, t, exponent = token_exponent(peak, 16));
    *(operand_header *)out[r] = (operand_header){exponent, escaped};
  }
  t->guesses[op->index] = (uint8_t)guess;
}

INLINE void narrow_as(tile *t, const operation *op, spelling as) {
  switch (op->arguments[0]->held) {
    case HELD_RAW: narrow_rows(t, op, HELD_RAW, as); break;
    case HELD_Q32: narrow_rows(t, op, HELD_Q32, as); break;
    default: narrow_rows(t, op, HELD_Q64, as);
  }
}

KERNEL void narrow(tile *t, const operation *op) {
  if (op->held == HELD_HALVES)
    narrow_as(t, op, AS_HALVES);
  else
    narrow_as(t, op, AS_BYTES);
}
