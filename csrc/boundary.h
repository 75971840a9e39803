/* The caller's rows, in and out: float32, bfloat16, float16 and Q24. */

INLINE floats load_half(const uint8_t *row, size_t c, size_t lanes, hdcc_format format) {
  halves packed = {0};
  memcpy(&packed, row + 2 * c, 2 * lanes);
  words bits = CONVERT(packed, words);
  if (format == HDCC_BFLOAT16) return (floats)(bits << 16);
  ints size = (ints)(bits & 0x7fff);
  ints normal = (size << 13) + (ints)power_of_two(-15);
  ints subnormal = (ints)(CONVERT(size, floats) * power_of_two(-24));
  ints finite = choose(size < 0x400, subnormal, normal);
  return (floats)(choose(size >= 0x7c00, splat(0x7f800000), finite) |
                  (ints)((bits & 0x8000) << 16));
}

/* Rounds a finite float32 to nearest, ties to even. Past float16's range it is infinite. */
INLINE void store_half(uint8_t *row, size_t c, size_t lanes, hdcc_format format, floats v) {
  ints size = unsigned_bits(v), rounded;
  if (format == HDCC_BFLOAT16) {
    rounded = (size + 0x7fff + (size >> 16 & 1)) >> 16;
  } else {
    ints normal = (size - (ints)power_of_two(-15) + 0xfff + (size >> 13 & 1)) >> 13;
    ints subnormal = (ints)((floats)size + 0.5f) - (ints)power_of_two(-1);
    rounded =
        smaller_ints(choose(size < (ints)power_of_two(-14), subnormal, normal), splat(0x7c00));
  }
  halves packed = CONVERT(rounded | ((ints)v >> 16 & 0x8000), halves);
  memcpy(row + 2 * c, &packed, 2 * lanes);
}

/* A Q24 input at this program's scale. One that is too large becomes 2^62. */
static inline int64_t read_q24(const uint8_t *row, size_t c, int shift, uint32_t input_bits) {
  const int64_t huge = (int64_t)1 << Q64_BITS;
  int64_t n;
  memcpy(&n, row + 8 * c, sizeof n);
  if (n < -huge || n > huge) return huge;
  if (shift < 0) n = shift < -Q64_BITS ? 0 : rounding_shift(n, -shift);
  if (shift <= 0 || !n) return magnitude(n) > (int64_t)1 << input_bits ? huge : n;
  if (shift > (int)input_bits || magnitude(n) > (int64_t)1 << ((int)input_bits - shift))
    return huge;
  return n * ((int64_t)1 << shift);
}

KERNEL void stage(const tile *t, uint8_t *to, const uint8_t *from) {
  const size_t width = t->program->info.width;
  const hdcc_format format = t->formats.input;
  if (format != HDCC_Q24) {
    EACH_VECTOR(width, store(to, c, n, (ints)load_half(from, c, n, format)););
    return;
  }
  const int shift = t->formats.input_shift;
  const uint32_t input_bits = t->program->info.input_bits;
  const float from_q24 = from_q24_factor(t)[0];
  for (size_t c = 0; c < width; c++) {
    float x = (float)read_q24(from, c, shift, input_bits) * from_q24;
    memcpy(to + 4 * c, &x, sizeof x);
  }
}

KERNEL void admit(tile *t) {
  const hdcc_program *program = t->program;
  uint8_t **rows = rows_of(t, program->operations);
  for (uint32_t r = 0; r < t->count; r++) {
    if (t->formats.input == HDCC_FLOAT32) {
      rows[r] = (uint8_t *)(uintptr_t)t->input[r]; /* only ever read */
    } else {
      rows[r] = t->staged + r * round_up((size_t)program->info.width * 4, ALIGNMENT);
      stage(t, rows[r], t->input[r]);
    }
    if (!program->screen) t->peak[r] = peak_of(rows[r], program->info.width, HELD_Q64, (floats){0});
  }
  if (program->screen) narrow(t, &program->operations[program->screen]);
}

/* With Q24 at either end, the output is the exact sum of the input and the update. */
INLINE void emit_sum(const tile *t, uint32_t r, size_t c, size_t lanes, int64_t sums[LANES]) {
  const operation *update = last_operation(t->program);
  const floats to_q24 = to_q24_factor(t);
  ints change = load(rows_of(t, update)[r], c, lanes);
  floats input = load_q64(rows_of(t, t->program->operations)[r], c, lanes, HELD_RAW, to_q24);
  for (size_t i = 0; i < lanes; i++) {
    sums[i] = update->held == HELD_Q32 ? change[i] : (int64_t)((floats)change)[i];
    sums[i] += t->formats.input == HDCC_Q24 ? read_q24(t->input[r], c + i, t->formats.input_shift,
                                                       t->program->info.input_bits)
                                            : (int64_t)input[i];
  }
}

INLINE void emit_vector(const tile *t, uint32_t r, size_t c, size_t lanes) {
  const operation *update = last_operation(t->program);
  floats y = {0};
  if (t->formats.input == HDCC_Q24 || t->formats.output == HDCC_Q24) {
    int64_t sums[LANES];
    emit_sum(t, r, c, lanes, sums);
    if (t->formats.output == HDCC_Q24) {
      memcpy(t->output[r] + 8 * c, sums, 8 * lanes);
      return;
    }
    for (size_t i = 0; i < lanes; i++) y[i] = (float)sums[i];
    y *= from_q24_factor(t);
  } else {
    y = exact_product_plus(load_q64(rows_of(t, update)[r], c, lanes, update->held, y),
                           from_q24_factor(t),
                           (floats)load(rows_of(t, t->program->operations)[r], c, lanes));
  }
  if (t->formats.output == HDCC_FLOAT32)
    store(t->output[r], c, lanes, (ints)y);
  else
    store_half(t->output[r], c, lanes, t->formats.output, y);
}

KERNEL void emit(const tile *t) {
  const size_t width = t->program->info.width;
  for (uint32_t r = 0; r < t->count; r++) EACH_VECTOR(width, emit_vector(t, r, c, n););
}
