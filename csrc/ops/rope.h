/* rope: RoPE. In each head, channels i and i + pairs are rotated by the token's position times
 * frequency i. An angle of 2^32 is a full circle, and a stored curve is the sine. */
typedef struct {
  int32_t group, pairs;
} rope_parameters;

enum { SINE_BITS = 26 };

#ifdef RULES
static const char *rope_type(operation *op) {
  const rope_parameters given = GIVEN(rope, op);
  if (op->width % (uint32_t)given.group || 2 * given.pairs > given.group)
    return "its groups do not fill its width, or its pairs do not fit a group";
  return all_q64(op) ? channel_by_channel(op, HELD_Q64) : NOT_Q64;
}

static range rope_range(operation *op) {
  return either_sign(widened(product(peak(op->arguments[0]), 2, SINE_BITS - 24)));
}

static uint64_t rope_blob_size(const operation *op) {
  return CURVE_SIZE + 4 * (uint64_t)GIVEN(rope, op).pairs;
}

static size_t rope_packed_size(const hdcc_program *program, const operation *op) {
  return (void)program, (size_t)rope_blob_size(op);
}

static const char *rope_pack(const hdcc_program *program, operation *op, int16_t *scratch) {
  (void)program, (void)scratch;
  memcpy(op->data, op->blob, (size_t)rope_blob_size(op));
  return pack_curve(op->data, op->blob), NULL;
}

DESCRIBE(rope, ARGUMENTS(1, 1), .needs_model = true,
         .parameters = {{"group", 2, MAX_HEAD_WIDTH}, {"pairs", 1, MAX_HEAD_WIDTH / 2}},
         .blob_size = rope_blob_size, .packed_size = rope_packed_size, .pack = rope_pack,
         .overwrites = 1, .by_rows = true);

#else
/* The sine as a real number, not as Q24. */
INLINE floats sine_of(const uint8_t *curve, words angle) {
  const floats along = CONVERT((ints)(angle >> 4 & 0xffffff), floats) * power_of_two(-24);
  const floats most = power_of_two(SINE_BITS);
  return clamp(curve_at(curve, (ints)(angle >> 28), along), -most, most) * power_of_two(-24);
}

KERNEL void run_rope(tile *t, const operation *op) {
  const size_t width = op->width, group = (size_t)GIVEN(rope, op).group;
  const size_t pairs = (size_t)GIVEN(rope, op).pairs;
  const uint8_t *curve = op->data, *frequencies = curve + CURVE_SIZE;
  for (size_t r = 0; r < t->count; r++) {
    uint8_t *to = rows_of(t, op)[r];
    const uint8_t *from = rows_of(t, op->arguments[0])[r];
    if (to != from && 2 * pairs < group) copy_lanes(to, from, width);
    EACH_VECTOR(pairs, {
      const words angle = (words)load(frequencies, c, n) * t->position[r];
      const floats sine = sine_of(curve, angle), cosine = sine_of(curve, angle + (1u << 30));
      for (size_t at = c; at < width; at += group) {
        const floats x = (floats)load(from, at, n), y = (floats)load(from, at + pairs, n);
        store(to, at, n, (ints)(round_even(x * cosine) - round_even(y * sine)));
        store(to, at + pairs, n, (ints)(round_even(y * cosine) + round_even(x * sine)));
      }
    });
  }
}
#endif
