/* position: the row of a stored table that the token's position names. */
typedef struct {
  int32_t rows, shift;
} position_parameters;

#ifdef RULES
static const char *position_type(operation *op) { return channel_by_channel(op, HELD_Q64); }

static range position_range(operation *op) {
  return either_sign((int64_t)1 << (15 + GIVEN(position, op).shift));
}

static uint64_t position_blob_size(const operation *op) {
  return 2 * (uint64_t)op->width * (uint32_t)GIVEN(position, op).rows;
}

/* The size leaves room to read a whole vector at the end of the last row. */
static size_t position_packed_size(const hdcc_program *program, const operation *op) {
  return (void)program, (size_t)position_blob_size(op) + ALIGNMENT;
}

static const char *position_pack(const hdcc_program *program, operation *op, int16_t *scratch) {
  (void)scratch;
  memcpy(op->data, op->blob, (size_t)position_blob_size(op));
  return (uint32_t)GIVEN(position, op).rows < program->context
             ? "it has fewer rows than the model has positions"
             : NULL;
}

DESCRIBE(position, ARGUMENTS(0, 0), .needs_model = true,
         .parameters = {{"rows", 1, MAX_CONTEXT}, {"shift", 0, 30}},
         .blob_size = position_blob_size, .packed_size = position_packed_size,
         .pack = position_pack);

#else
KERNEL void run_position(tile *t, const operation *op) {
  const floats unit = power_of_two(GIVEN(position, op).shift - 16);
  for (size_t r = 0; r < t->count; r++) {
    const uint8_t *row = op->data + 2 * (size_t)op->width * t->position[r];
    EACH_VECTOR(op->width, {
      halves stored;
      memcpy(&stored, row + 2 * c, sizeof stored);
      floats v = CONVERT((ints)(CONVERT(stored, words) << 16), floats) * unit;
      store(rows_of(t, op)[r], c, n, (ints)v);
    });
  }
}
#endif
