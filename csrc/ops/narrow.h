/* narrow: centre and gain each channel, find the token's exponent, round to 8 or 16 bits. */
typedef struct {
  int32_t bits, centre_shift, escape;
} narrow_parameters;

#ifdef RULES
static const char *narrow_type(operation *op) {
  return activation_type(op, GIVEN(narrow, op).bits, GIVEN(narrow, op).escape >= 0);
}

static uint64_t narrow_blob_size(const operation *op) { return 3 * (uint64_t)op->width; }
static const uint8_t *narrow_gains(const operation *op) { return op->blob + 2 * op->width; }

static int64_t narrow_centre(const operation *op, size_t c) {
  return (int16_t)read_u16(op->blob + 2 * c);
}

static const char *narrow_check(const operation *op) {
  for (size_t c = 0; c < op->width; c++)
    if (narrow_gains(op)[c] == MUTED ? narrow_centre(op, c) != 0 : narrow_gains(op)[c] > MAX_GAIN)
      return "a gain is out of range, or a muted channel has a centre";
  return NULL;
}

/* Packs each channel into one word. It is the float32 of minus the centre, whose low 9 bits are
 * always clear, and so can hold the sign and exponent fields of the float32 of 2^gain. */
static const char *narrow_pack(const hdcc_program *program, operation *op, int16_t *scratch) {
  (void)program, (void)scratch;
  const uint8_t *gains = op->activation.gains = narrow_gains(op);
  for (size_t c = 0; c < op->width; c++)
    if (gains[c] != MUTED)
      write_u32(op->data + 4 * c,
                float_bits(-narrow_centre(op, c), GIVEN(narrow, op).centre_shift) |
                    power_bits(gains[c]) >> 23);
  return NULL;
}

static range narrow_range(operation *op) {
  int64_t source = trimmed(peak(op->arguments[0]));
  for (size_t c = 0; c < op->width; c++) {
    int gain = narrow_gains(op)[c], shift = GIVEN(narrow, op).centre_shift - gain;
    if (gain == MUTED) continue;
    int64_t reach = trimmed(sum(source, product(magnitude(narrow_centre(op, c)), 1, shift)));
    if (product(reach, 1, gain) > Q64_LIMIT) return either_sign(TOO_LARGE);
    op->activation.reach = larger(op->activation.reach, reach);
  }
  return either_sign(activation_limit(op));
}

static void narrow_plan(hdcc_program *program, operation *op) {
  activation_plan(program, op);
  if (!op->arguments[0]->index && !program->input_narrow)
    program->input_narrow = op->index, op->idle = true;
}

DESCRIBE(narrow, ARGUMENTS(1, 1),
         .parameters = {{"bits", 8, 16}, {"centre_shift", 0, 45}, {"escape", -1, 62}},
         .blob_size = narrow_blob_size, .check_blob = narrow_check, .packed_size = word_a_channel,
         .pack = narrow_pack, .plan = narrow_plan);

#else
/* So many tokens share a pass over the channels, and so many rows stream from memory at once. */
enum { NARROW_ROWS = BLOCK_ROWS < 4 ? 1 : 4 };

/* Writes the elements of `rows` tokens at `exponent`, and the float32 bits of their centred peaks.
 * For the input, `raw_peaks` gets those of the rows as they came. */
INLINE void round_rows(const tile *t, const operation *op, size_t row, int rows, holding held,
                       element_format as, int exponent, uint32_t *peaks, uint32_t *raw_peaks) {
  const uint8_t *channels = op->data, *from[NARROW_ROWS];
  uint8_t *to[NARROW_ROWS];
  const size_t width = op->width;
  const uint32_t offset = op->activation.offset;
  const floats lift = lift_for(as, offset);
  const floats factor = power_of_two(-exponent), to_q24 = to_q24_factor(t);
  ints peak[NARROW_ROWS], raw[NARROW_ROWS];
  UNROLLED(r, rows) {
    from[r] = rows_of(t, op->arguments[0])[row + (size_t)r];
    to[r] = rows_of(t, op)[row + (size_t)r] + sizeof(activation_header);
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
INLINE void narrow_rows(tile *t, const operation *op, holding held, element_format as) {
  const int bits = GIVEN(narrow, op).bits, escape = GIVEN(narrow, op).escape;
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
      activation_header *header = (activation_header *)rows_of(t, op)[r];
      int own = token_exponent(peaks[r - first], bits);
      header->escaped = escape >= 0 && own > escape;
      if (header->escaped) {
        own = token_exponent(peaks[r - first], 16);
        header->step = power_bits(own);
        round_escaped(t, op, r, own);
        continue;
      }
      header->step = power_bits(own);
      missed[misses] = r; /* with no branch, since one would be unpredictable */
      misses += own != guess;
    }
    for (size_t i = 0; i < misses; i++) {
      exponent = exponent_of((const activation_header *)rows_of(t, op)[missed[i]]);
      round_rows(t, op, missed[i], 1, held, as, exponent, NULL, NULL);
    }
    if (2 * misses > rows) guess = exponent;
  }
  t->guesses[op->index] = (uint8_t)guess;
}

INLINE void narrow_as(tile *t, const operation *op, element_format as) {
  switch (op->arguments[0]->held) {
    case HELD_RAW: narrow_rows(t, op, HELD_RAW, as); break;
    case HELD_Q32: narrow_rows(t, op, HELD_Q32, as); break;
    default: narrow_rows(t, op, HELD_Q64, as);
  }
}

KERNEL void run_narrow(tile *t, const operation *op) {
  if (op->held == HELD_HALVES)
    narrow_as(t, op, AS_HALVES);
  else
    narrow_as(t, op, AS_BYTES);
}
#endif
