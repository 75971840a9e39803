/* narrow: centre and gain each channel, find the token's exponent, round to 8 or 16 bits. */

/* The least exponent, from 0, at which the peak rounds to less than 2^(bits - 1). */
static inline int token_exponent(uint32_t peak, int bits) {
  int exponent = (int)((peak + (1u << (24 - bits))) >> 23) - 127 - (bits - 2);
  return exponent > 0 ? exponent : 0;
}

typedef enum { AS_BYTES, AS_HALVES, AS_LIMBS } spelling;

/* `lifted` has each element in its low bits. */
INLINE void store_elements(uint8_t *to, size_t c, size_t width, ints lifted, spelling as,
                           uint32_t offset) {
  if (as == AS_BYTES) {
    store_low_bytes(to + c, lifted);
  } else if (as == AS_HALVES) {
    halves low = CONVERT(lifted, halves);
    memcpy(to + 2 * c, &low, sizeof low);
  } else {
    UNROLLED(limb, LIMBS) {
      ints part = lifted >> LIMB_BITS * (LIMBS - 1 - limb) & (limb ? (1 << LIMB_BITS) - 1 : 255);
      store_low_bytes(to + (size_t)limb * round_up(width, ALIGNMENT) + c, part + splat(offset));
    }
  }
}

/* Tokens that share a pass over the channels. They are also so many streams from memory. */
enum { NARROW_ROWS = BLOCK_ROWS < 4 ? 1 : 4 };

/* Writes the elements of `rows` tokens at `exponent`, and the float32 bits of their centred peaks.
 * For the input, `raw_peaks` gets those of the rows as they came. */
INLINE void round_rows(const tile *t, const operation *op, size_t row, int rows, holding held,
                       spelling as, int exponent, uint32_t *peaks, uint32_t *raw_peaks) {
  const uint8_t *channels = op->data, *from[NARROW_ROWS];
  uint8_t *to[NARROW_ROWS];
  const size_t width = op->width;
  const uint32_t offset = op->offset;
  /* Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits of the float32. */
  const floats lift = power_of_two(23) * 1.5f + (float)(as == AS_BYTES ? offset : 0);
  const floats factor = power_of_two(-exponent), to_q24 = to_q24_factor(t);
  ints peak[NARROW_ROWS], raw[NARROW_ROWS];
  UNROLLED(r, rows) {
    from[r] = rows_of(t, op->arguments[0])[row + (size_t)r];
    to[r] = rows_of(t, op)[row + (size_t)r] + sizeof(operand_header);
    peak[r] = raw[r] = splat(0);
  }
  EACH_VECTOR(width, {
    const ints channel = in_register(load(channels, c, LANES));
    const floats gain = (floats)((words)channel << 23), less_centre = (floats)(channel & ~0x1ff);
    UNROLLED(r, rows) {
      ints given = in_register(load(from[r], c, n));
      floats v = held == HELD_Q32 ? CONVERT(given, floats) : (floats)given;
      if (held == HELD_RAW) {
        raw[r] = larger_ints(raw[r], unsigned_bits(v));
        v = round_even(v * to_q24);
      }
      v = exact_product_plus(v, gain, less_centre);
      peak[r] = larger_magnitude(peak[r], v);
      store_elements(to[r], c, width, (ints)exact_product_plus(v, factor, lift), as, offset);
    }
  });
  UNROLLED(r, rows) {
    if (peaks) peaks[r] = largest_lane(peak[r]);
    if (held == HELD_RAW && raw_peaks) raw_peaks[r] = largest_lane(raw[r]);
  }
}

/* Escapes are rare, so one copy serves every type. */
KERNEL void round_escaped(const tile *t, const operation *op, size_t row, int exponent) {
  const holding held = op->arguments[0]->held;
  if (op->held == HELD_HALVES)
    round_rows(t, op, row, 1, held, AS_HALVES, exponent, NULL, NULL);
  else
    round_rows(t, op, row, 1, held, AS_LIMBS, exponent, NULL, NULL);
}

/* Most tokens have the same exponent. So one pass rounds at a guess while it finds the peaks, and
 * only the rows that prove it wrong take a second. */
INLINE void narrow_rows(tile *t, const operation *op, holding held, spelling as) {
  const int bits = op->parameters[0], escape = op->parameters[2];
  int guess = t->guesses[op->index];
  for (size_t first = 0, rows, count = t->count; first < count; first += rows) {
    uint32_t peaks[NARROW_ROWS];
    rows = count - first < NARROW_ROWS ? 1 : NARROW_ROWS;
    if (rows == 1)
      round_rows(t, op, first, 1, held, as, guess, peaks, t->peak + first);
    else
      round_rows(t, op, first, NARROW_ROWS, held, as, guess, peaks, t->peak + first);
    size_t missed[NARROW_ROWS], misses = 0;
    int exponent = guess;
    for (size_t r = first; r < first + rows; r++) {
      if (held == HELD_RAW && t->peak[r] > input_limit(t->program)) return;
      operand_header *header = (operand_header *)rows_of(t, op)[r];
      int own = token_exponent(peaks[r - first], bits);
      header->escaped = escape >= 0 && own > escape;
      if (header->escaped) {
        round_escaped(t, op, r, header->exponent = token_exponent(peaks[r - first], 16));
        continue;
      }
      header->exponent = own;
      missed[misses] = r; /* with no branch, which would be a coin's toss */
      misses += own != guess;
    }
    for (size_t i = 0; i < misses; i++) {
      exponent = ((const operand_header *)rows_of(t, op)[missed[i]])->exponent;
      round_rows(t, op, missed[i], 1, held, as, exponent, NULL, NULL);
    }
    if (2 * misses > rows) guess = exponent;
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
