/* activate: a value times a gate that a stored curve takes from it, as in SiLU and GELU; and times
 * a second value, if there is one. The curve is the gate of the negative side. */
typedef struct {
  int32_t shift;
} activate_parameters;

#ifdef RULES
static const char *activate_type(operation *op) {
  return all_q64(op) ? channel_by_channel(op, HELD_Q64) : NOT_Q64;
}

static range activate_range(operation *op) {
  int64_t size = peak(op->arguments[0]);
  if (op->count > 1) size = widened(product(size, peak(op->arguments[1]), -24));
  return either_sign(size < SATURATION ? size : SATURATION);
}

static uint64_t activate_blob_size(const operation *op) { return (void)op, CURVE_SIZE; }

static size_t activate_packed_size(const hdcc_program *program, const operation *op) {
  return (void)program, (size_t)activate_blob_size(op);
}

static const char *activate_pack(const hdcc_program *program, operation *op, int16_t *scratch) {
  (void)program, (void)scratch;
  return pack_curve(op->data, op->blob), NULL;
}

DESCRIBE(activate, ARGUMENTS(1, 2), .needs_model = true, .parameters = {{"shift", 20, 30}},
         .blob_size = activate_blob_size, .packed_size = activate_packed_size,
         .pack = activate_pack, .overwrites = 3, .by_rows = true);

#else
KERNEL void run_activate(tile *t, const operation *op) {
  const floats to_pieces = power_of_two(-GIVEN(activate, op).shift), one = power_of_two(24);
  const floats most = power_of_two(SATURATION_BITS);
  const ints last = splat(power_bits(4) - 1); /* the float32 just below CURVE_PIECES */
  const uint8_t *curve = op->data;
  const size_t width = op->width;
  const bool gated = op->count > 1;
  for (size_t r = 0; r < t->count; r++) {
    uint8_t *to = rows_of(t, op)[r];
    const uint8_t *as = rows_of(t, op->arguments[0])[r];
    const uint8_t *bs = rows_of(t, op->arguments[op->count - 1])[r];
    EACH_VECTOR(width, {
      const floats a = (floats)load(as, c, n);
      const floats place = (floats)smaller_ints(unsigned_bits(a * to_pieces), last);
      const ints piece = CONVERT(place, ints);
      floats gate = clamp(curve_at(curve, piece, place - CONVERT(piece, floats)), (floats){0}, one);
      gate = (floats)choose((ints)a >> 31, (ints)gate, (ints)(one - gate));
      floats v = round_even(a * power_of_two(-24) * gate);
      if (gated) v = round_even(v * ((floats)load(bs, c, n) * power_of_two(-24)));
      store(to, c, n, (ints)clamp(v, -most, most));
    });
  }
}
#endif
