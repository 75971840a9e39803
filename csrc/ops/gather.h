/* gather: channels of a value, in any order. */
#ifdef RULES
static const char *gather_type(operation *op) { return op->held = common_type(op), NULL; }
static range gather_range(operation *op) { return of_arguments(op); }
static uint64_t gather_blob_size(const operation *op) { return 2 * (uint64_t)op->width; }
static uint32_t gather_index(const operation *op, size_t c) { return read_u16(op->blob + 2 * c); }

static const char *gather_check(const operation *op) {
  for (size_t c = 0; c < op->width; c++)
    if (gather_index(op, c) >= op->arguments[0]->width)
      return "an index is past the end of its argument";
  return NULL;
}

static const char *gather_pack(const hdcc_program *program, operation *op, int16_t *scratch) {
  (void)program, (void)scratch;
  for (size_t c = 0; c < op->width; c++) write_u32(op->data + 4 * c, gather_index(op, c));
  return NULL;
}

static bool gather_is_slice(const operation *op) {
  for (size_t c = 1; c < op->width; c++)
    if (gather_index(op, c) != gather_index(op, 0) + c) return false;
  return held_like_arguments(op);
}

DESCRIBE(gather, ARGUMENTS(1, 1), .blob_size = gather_blob_size, .check_blob = gather_check,
         .packed_size = word_a_channel, .pack = gather_pack, .borrows = gather_is_slice);

#else
KERNEL void run_gather(tile *t, const operation *op) {
  uint8_t **out = rows_of(t, op), **in = rows_of(t, op->arguments[0]);
  const uint8_t *indices = op->data;
  size_t width = op->width;
  for (uint32_t r = 0; r < t->count; r++) {
    if (op->borrows) {
      out[r] = in[r] + 4 * read_u32(indices);
      continue;
    }
    uint8_t *to = out[r];
    const uint8_t *from = in[r];
    for (size_t c = 0; c < width; c++) memcpy(to + 4 * c, from + 4 * read_u32(indices + 4 * c), 4);
  }
  for (uint32_t r = 0; op->arguments[0]->held == HELD_RAW && r < t->count; r++)
    EACH_VECTOR(width,
                store(out[r], c, n, (ints)load_q64(out[r], c, n, HELD_RAW, to_q24_factor(t))););
}
#endif
