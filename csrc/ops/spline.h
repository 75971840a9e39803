/* spline: any smooth function of a value, from a stored curve for each side of zero. */
typedef struct {
  int32_t shift;
} spline_parameters;

#ifdef RULES
static const char *spline_type(operation *op) {
  return all_q64(op) ? channel_by_channel(op, HELD_Q64) : NOT_Q64;
}

/* No piece passes the sum of its terms' magnitudes. */
static range spline_range(operation *op) {
  int64_t size = 0;
  for (size_t piece = 0; piece < 2 * CURVE_PIECES; piece++) {
    const uint8_t *terms = op->blob + piece / CURVE_PIECES * CURVE_SIZE + piece % CURVE_PIECES * 4;
    int64_t total = 0;
    for (size_t at = 0; at < CURVE_SIZE; at += CURVE_ROW)
      total = widened(total + magnitude((int32_t)read_u32(terms + at)));
    size = larger(size, total);
  }
  return either_sign(size);
}

static uint64_t spline_blob_size(const operation *op) { return (void)op, 2 * CURVE_SIZE; }

static size_t spline_packed_size(const hdcc_program *program, const operation *op) {
  return (void)program, (size_t)spline_blob_size(op);
}

static const char *spline_pack(const hdcc_program *program, operation *op, int16_t *scratch) {
  (void)program, (void)scratch;
  pack_curve(op->data, op->blob);
  return pack_curve(op->data + CURVE_SIZE, op->blob + CURVE_SIZE), NULL;
}

DESCRIBE(spline, ARGUMENTS(1, 1), .needs_model = true, .parameters = {{"shift", 20, 30}},
         .blob_size = spline_blob_size, .packed_size = spline_packed_size, .pack = spline_pack,
         .overwrites = 1);

#else
KERNEL void run_spline(tile *t, const operation *op) {
  const floats to_pieces = power_of_two(-GIVEN(spline, op).shift);
  const ints last = splat(power_bits(4) - 1); /* the float32 just below CURVE_PIECES */
  const uint8_t *below = op->data, *above = below + CURVE_SIZE;
  for (size_t r = 0; r < t->count; r++) {
    uint8_t *to = rows_of(t, op)[r];
    const uint8_t *from = rows_of(t, op->arguments[0])[r];
    EACH_VECTOR(op->width, {
      const floats a = (floats)load(from, c, n);
      const floats place = (floats)smaller_ints(unsigned_bits(a * to_pieces), last);
      const ints piece = CONVERT(place, ints);
      const floats along = place - CONVERT(piece, floats);
      const ints sides[2] = {(ints)curve_at(below, piece, along),
                             (ints)curve_at(above, piece, along)};
      store(to, c, n, choose(a < 0.0f, sides[0], sides[1]));
    });
  }
}
#endif
