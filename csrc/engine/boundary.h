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

/* Takes Q24 input to this program's scale. */
typedef struct {
  int down, up;
  uint64_t almost_half, odd, most;
} rescaling;

static inline rescaling rescaling_of(const tile *t) {
  const int shift = t->formats.input_shift,
            size = shift < -63 || shift > 63 ? 63 : (int)magnitude(shift);
  const int down = shift < 0 ? size : 0, up = shift < 0 ? 0 : size;
  return (rescaling){down, up, down ? ((uint64_t)1 << (down - 1)) - 1 : 0, down > 0,
                     (uint64_t)1 << t->program->info.input_bits >> up};
}

/* Rescales Q24 inputs; one that is too large becomes 2^62. The loop has no branch, so that
 * compilers vectorise it. */
INLINE void load_q24(int64_t u[LANES], const uint8_t *row, size_t c, size_t lanes, rescaling by) {
  const uint64_t huge = (uint64_t)1 << Q64_BITS;
  uint64_t given[LANES] = {0};
  memcpy(given, row + 8 * c, 8 * lanes);
  for (int i = 0; i < LANES; i++) {
    uint64_t n = given[i];
    uint64_t rounded =
        (uint64_t)((int64_t)(n + by.almost_half + (n >> by.down & by.odd)) >> by.down);
    bool fits = (n + huge <= 2 * huge) & (rounded + by.most <= 2 * by.most);
    u[i] = (int64_t)(fits ? rounded << by.up : huge);
  }
}

INLINE floats trimmed_lanes(const int64_t n[LANES]) {
  float each[LANES];
  for (int i = 0; i < LANES; i++) each[i] = (float)n[i];
  return (floats)load((const uint8_t *)each, 0, LANES);
}

KERNEL void stage(const tile *t, uint8_t *to, const uint8_t *from) {
  const size_t width = t->program->info.width;
  const hdcc_format format = t->formats.input;
  if (format != HDCC_Q24) {
    EACH_VECTOR(width, store(to, c, n, (ints)load_half(from, c, n, format)););
    return;
  }
  const rescaling by = rescaling_of(t);
  const floats from_q24 = from_q24_factor(t);
  EACH_VECTOR(width, {
    int64_t u[LANES];
    load_q24(u, from, c, n, by);
    store(to, c, n, (ints)(trimmed_lanes(u) * from_q24));
  });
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
    if (!program->input_narrow)
      t->peak[r] = peak_of(rows[r], program->info.width, HELD_Q64, (floats){0});
  }
  if (program->input_narrow) run_narrow(t, &program->operations[program->input_narrow]);
}

INLINE void add_lanes(int64_t sums[LANES], ints v, holding held) {
  int32_t whole[LANES];
  float trimmed[LANES];
  memcpy(whole, &v, sizeof v), memcpy(trimmed, &v, sizeof v);
  if (held == HELD_Q32)
    for (int i = 0; i < LANES; i++) sums[i] += whole[i];
  else
    for (int i = 0; i < LANES; i++) sums[i] += (int64_t)trimmed[i];
}

/* With Q24 at either end, the output is the exact sum of the input and the update. */
KERNEL void emit(const tile *t) {
  const operation *update = last_operation(t->program);
  const hdcc_formats formats = t->formats;
  const holding held = update->held;
  const rescaling by = rescaling_of(t);
  const floats to_q24 = to_q24_factor(t), from_q24 = from_q24_factor(t);
  for (uint32_t r = 0; r < t->count; r++) {
    const uint8_t *change = rows_of(t, update)[r], *u = t->input[r];
    const uint8_t *x = adds_to_input(t->program) ? rows_of(t, t->program->operations)[r] : t->zeros;
    uint8_t *to = t->output[r];
    EACH_VECTOR(update->width, {
      floats y;
      int64_t sums[LANES];
      if (formats.input != HDCC_Q24 && formats.output != HDCC_Q24) {
        y = exact_product_plus(load_q64(change, c, n, held, to_q24), from_q24,
                               (floats)load(x, c, n));
      } else {
        if (formats.input == HDCC_Q24) {
          load_q24(sums, u, c, n, by);
        } else {
          memset(sums, 0, sizeof sums);
          add_lanes(sums, (ints)load_q64(x, c, n, HELD_RAW, to_q24), HELD_Q64);
        }
        add_lanes(sums, load(change, c, n), held);
        y = formats.output == HDCC_Q24 ? (floats){0} : trimmed_lanes(sums) * from_q24;
      }
      if (formats.output == HDCC_Q24)
        memcpy(to + 8 * c, sums, 8 * n);
      else if (formats.output == HDCC_FLOAT32)
        store(to, c, n, (ints)y);
      else
        store_half(to, c, n, formats.output, y);
    });
  }
}
