/* narrow: centre and gain each channel, find the token's exponent, round to 8 or 16 bits. */

/* Writes the centred row to `centred`, in whole groups of four vectors, and returns the float32
 * bits of its peak. For the input, `raw_peak` gets those of the row as it came. */
INLINE uint32_t centre_row(uint8_t *centred, const uint8_t *row, const uint8_t *channels,
                           size_t width, holding held, floats to_q24, uint32_t *raw_peak) {
  ints peak = {0}, raw = {0};
  EACH_VECTOR(width, {
    ints given = in_register(load(row, c, n)), channel = in_register(load(channels, c, LANES));
    if (held == HELD_RAW) /* a CPU's own prefetching stops at the end of each page */
      __builtin_prefetch((const void *)((uintptr_t)row + 4 * c + 4096), 0, 2);
    floats v = held == HELD_Q32 ? CONVERT(given, floats) : (floats)given;
    if (held == HELD_RAW) raw = larger_ints(raw, unsigned_bits(v)), v = round_even(v * to_q24);
    v = exact_product_plus(v, (floats)((words)channel << 23), (floats)(channel & ~0x1ff));
    peak = larger_magnitude(peak, v);
    store(centred, c, LANES, (ints)v);
  });
  for (size_t c = round_up(width, LANES); c % (4 * LANES); c += LANES)
    store(centred, c, LANES, splat(0));
  if (held == HELD_RAW) *raw_peak = largest_lane(raw);
  return largest_lane(peak);
}

/* The least exponent, from 0, at which the peak rounds to less than 2^(bits - 1). */
static inline int token_exponent(uint32_t peak, int bits) {
  int exponent = (int)((peak + (1u << (24 - bits))) >> 23) - 127 - (bits - 2);
  return exponent > 0 ? exponent : 0;
}

/* Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits of the float32. */
INLINE ints low_bits(const uint8_t *centred, size_t c, floats factor, float offset) {
  return (ints)exact_product_plus((floats)load(centred, c, LANES), factor,
                                  power_of_two(23) * 1.5f + offset);
}

INLINE void write_operand(uint8_t *row, const uint8_t *centred, uint32_t peak,
                          const operation *op) {
  const size_t width = op->width;
  int exponent = token_exponent(peak, op->parameters[0]);
  bool escaped = op->parameters[2] >= 0 && exponent > op->parameters[2];
  if (escaped) exponent = token_exponent(peak, 16);
  *(operand_header *)row = (operand_header){exponent, escaped};
  uint8_t *to = row + sizeof(operand_header);
  const floats factor = power_of_two(-exponent);

  if (op->held == HELD_HALVES) {
    for (size_t c = 0, depth = op->depth; c < depth; c += LANES) {
      halves low = CONVERT(low_bits(centred, c, factor, 0), halves);
      memcpy(to + 2 * c, &low, sizeof low);
    }
  } else if (!escaped) {
    for (size_t c = 0; c < width; c += 4 * LANES) {
      ints four[4];
      UNROLLED(i, 4) four[i] = low_bits(centred, c + (size_t)i * LANES, factor, OPERAND_OFFSET);
      store_low_bytes(to + c, four);
    }
  } else {
    for (int limb = 0; limb < LIMBS; limb++, to += round_up(width, ALIGNMENT))
      for (size_t c = 0; c < width; c += 4 * LANES) {
        ints four[4];
        UNROLLED(i, 4) {
          ints part =
              low_bits(centred, c + (size_t)i * LANES, factor, 0) >> LIMB_BITS * (LIMBS - 1 - limb);
          four[i] = (limb ? part & ((1 << LIMB_BITS) - 1) : part) + OPERAND_OFFSET;
        }
        store_low_bytes(to + c, four);
      }
  }
}

/* Short rows go in groups, so that finding one's exponent overlaps with centring the next. */
INLINE void narrow_rows(tile *t, const operation *op, holding held) {
  uint8_t **out = rows_of(t, op), **in = rows_of(t, op->arguments[0]), *spare = t->spare;
  const uint8_t *channels = op->data;
  const floats to_q24 = to_q24_factor(t);
  const size_t width = op->width, size = 4 * round_up(width, ALIGNMENT), count = t->count;
  const uint32_t limit = input_limit(t->program);
  for (size_t first = 0, rows; first < count; first += rows) {
    uint32_t peaks[TILE_ROWS], *raw_peaks = t->peak + first;
    for (rows = 0; first + rows < count && (!rows || (rows + 1) * size <= GROUP_SIZE); rows++)
      peaks[rows] = centre_row(spare + rows * size, in[first + rows], channels, width, held, to_q24,
                               raw_peaks + rows);
    for (size_t r = 0; r < rows; r++) {
      if (held == HELD_RAW && raw_peaks[r] > limit) return;
      write_operand(out[first + r], spare + r * size, peaks[r], op);
    }
  }
}

KERNEL void narrow(tile *t, const operation *op) {
  switch (op->arguments[0]->held) {
    case HELD_RAW: narrow_rows(t, op, HELD_RAW); break;
    case HELD_Q32: narrow_rows(t, op, HELD_Q32); break;
    default: narrow_rows(t, op, HELD_Q64);
  }
}
