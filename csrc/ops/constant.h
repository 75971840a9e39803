/* constant: the same row for every token. */
typedef struct {
  int32_t shift;
} constant_parameters;

#ifdef RULES
static const char *constant_type(operation *op) { return channel_by_channel(op, HELD_Q64); }
static uint64_t constant_blob_size(const operation *op) { return 4 * (uint64_t)op->width; }

static int64_t constant_value(const operation *op, size_t c) {
  return (int32_t)read_u32(op->blob + 4 * c) * ((int64_t)1 << GIVEN(constant, op).shift);
}

static const char *constant_pack(const hdcc_program *program, operation *op, int16_t *scratch) {
  (void)program, (void)scratch;
  for (size_t c = 0; c < op->width; c++)
    write_u32(op->data + 4 * c, float_bits(constant_value(op, c), 0));
  return NULL;
}

static range constant_range(operation *op) {
  range all = {0, 0};
  for (size_t c = 0; c < op->width; c++) {
    all.below = larger(all.below, -constant_value(op, c));
    all.above = larger(all.above, constant_value(op, c));
  }
  return all;
}

static bool constant_borrows(const operation *op) { return (void)op, true; }

DESCRIBE(constant, ARGUMENTS(0, 0), .parameters = {{"shift", 0, 30}},
         .blob_size = constant_blob_size, .packed_size = word_a_channel, .pack = constant_pack,
         .borrows = constant_borrows);

#else
KERNEL void run_constant(tile *t, const operation *op) {
  (void)t, (void)op;
} /* its rows are its table */
#endif
