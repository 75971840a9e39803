/* hadamard: gain and centre each channel, then apply a Hadamard rotation to each block of channels.
 * That spreads the outliers, so that one quantisation step serves a whole token. */
typedef struct {
  int32_t levels, gain_shift, centre_shift, bits;
} hadamard_parameters;

enum { LEAST_LEVELS = 6, LEAST_BLOCK = 1 << LEAST_LEVELS };

#ifdef RULES
static const char *hadamard_type(operation *op) {
  op->held = HELD_Q64;
  size_t block = (size_t)1 << GIVEN(hadamard, op).levels;
  return op->width == round_up(op->arguments[0]->width, block) ? NULL : WRONG_WIDTH;
}

static range hadamard_range(operation *op) {
  return either_sign(product(1, 1, GIVEN(hadamard, op).bits + GIVEN(hadamard, op).levels));
}

static uint64_t hadamard_blob_size(const operation *op) {
  return 8 * (uint64_t)op->arguments[0]->width;
}

static size_t hadamard_packed_size(const hdcc_program *program, const operation *op) {
  return 2 * word_a_channel(program, op);
}

/* The gains, then the centres, as float32. Both are zero past the argument's width. */
static const char *hadamard_pack(const hdcc_program *program, operation *op, int16_t *scratch) {
  (void)program, (void)scratch;
  const size_t width = op->arguments[0]->width;
  for (size_t c = 0; c < width; c++) {
    int32_t gain = (int32_t)read_u32(op->blob + 4 * c);
    int32_t centre = (int32_t)read_u32(op->blob + 4 * (width + c));
    write_u32(op->data + 4 * c, float_bits(gain, -GIVEN(hadamard, op).gain_shift));
    write_u32(op->data + 4 * (op->width + c), float_bits(centre, GIVEN(hadamard, op).centre_shift));
  }
  return NULL;
}

DESCRIBE(hadamard, ARGUMENTS(1, 1), .needs_model = true,
         .parameters = {{"levels", LEAST_LEVELS, 12},
                        {"gain_shift", 0, 60},
                        {"centre_shift", 0, 30},
                        {"bits", 0, 55}},
         .blob_size = hadamard_blob_size, .packed_size = hadamard_packed_size,
         .pack = hadamard_pack, .overwrites = 1, .by_rows = true);

#else
/* The levels that pair lanes of one vector: of two lanes, the lower gets their sum. */
INLINE floats mix_lanes(floats v) {
#define MIX(apart) \
  v = exact_product_plus(v, CONVERT(((lane_numbers() & apart) != 0) | 1, floats), SWAPPED(v, apart))
  MIX(1), MIX(2);
#if LANES > 4
  MIX(4);
#endif
#if LANES > 8
  MIX(8);
#endif
#undef MIX
  return v;
}

/* The levels that pair 2^levels whole vectors. */
INLINE void mix_vectors(floats *v, int levels) {
  UNROLLED(level, levels)
    UNROLLED(i, 1 << levels)
      if (!(i >> level & 1)) {
        const floats a = v[i], b = v[i + (1 << level)];
        v[i] = a + b, v[i + (1 << level)] = a - b;
      }
}

/* One or two later levels, in one pass over a row. */
INLINE void mix_across(uint8_t *row, size_t width, size_t apart, int levels) {
  for (size_t start = 0; start < width; start += apart << levels)
    for (size_t c = start; c < start + apart; c += LANES) {
      floats v[4];
      UNROLLED(i, 1 << levels) v[i] = (floats)load(row, c + (size_t)i * apart, LANES);
      mix_vectors(v, levels);
      UNROLLED(i, 1 << levels) store(row, c + (size_t)i * apart, LANES, (ints)v[i]);
    }
}

/* The first levels, for LEAST_BLOCK channels from `start`. Those past `given` are padding. */
INLINE void hadamard_block(uint8_t *to, const uint8_t *from, const operation *op, size_t start,
                           size_t given, holding held, floats to_q24, floats most) {
  enum { VECTORS = LEAST_BLOCK / LANES };
  const uint8_t *gains = op->data, *centres = gains + 4 * (size_t)op->width;
  floats v[VECTORS];
  UNROLLED(i, VECTORS) {
    const size_t c = start + (size_t)i * LANES, left = given - smaller(given, (size_t)i * LANES);
    floats x = left ? load_q64(from, c, smaller(left, LANES), held, to_q24) : (floats){0};
    x = round_even(x * (floats)load(gains, c, LANES)) - (floats)load(centres, c, LANES);
    v[i] = mix_lanes(clamp(x, -most, most));
  }
  mix_vectors(v, LEAST_LEVELS - __builtin_ctz(LANES));
  UNROLLED(i, VECTORS) store(to, start + (size_t)i * LANES, LANES, (ints)v[i]);
}

KERNEL void run_hadamard(tile *t, const operation *op) {
  const size_t width = op->width, given = op->arguments[0]->width;
  const size_t mixed = (size_t)1 << GIVEN(hadamard, op).levels;
  const holding held = op->arguments[0]->held;
  const floats to_q24 = to_q24_factor(t), most = power_of_two(GIVEN(hadamard, op).bits);
  for (size_t r = 0; r < t->count; r++) {
    uint8_t *to = rows_of(t, op)[r];
    const uint8_t *from = rows_of(t, op->arguments[0])[r];
    size_t start = 0;
    for (; held == HELD_Q64 && start + LEAST_BLOCK <= given; start += LEAST_BLOCK)
      hadamard_block(to, from, op, start, LEAST_BLOCK, HELD_Q64, to_q24, most);
    for (; start < width; start += LEAST_BLOCK)
      hadamard_block(to, from, op, start, given - smaller(given, start), held, to_q24, most);
    size_t apart = LEAST_BLOCK;
    for (; 4 * apart <= mixed; apart *= 4) mix_across(to, width, apart, 2);
    if (apart < mixed) mix_across(to, width, apart, 1);
  }
}
#endif
