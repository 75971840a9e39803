/* quantise: a quantised activation of 8 or 16 bits, at a step that the token's own peak decides. */
typedef struct {
  int32_t bits, escape;
} quantise_parameters;

#ifdef RULES
static const char *quantise_type(operation *op) {
  if (!all_q64(op)) return NOT_Q64;
  return activation_type(op, GIVEN(quantise, op).bits, GIVEN(quantise, op).escape >= 0);
}

static range quantise_range(operation *op) {
  op->activation.reach = peak(op->arguments[0]);
  return either_sign(activation_limit(op));
}

DESCRIBE(quantise, ARGUMENTS(1, 1), .needs_model = true,
         .parameters = {{"bits", 8, 16}, {"escape", -1, 62}}, .plan = activation_plan,
         .by_rows = true);

#else
/* Float32 bits of the least integer of at most 8 significant bits that is at least peak / limit. */
static inline uint32_t step_for(uint32_t peak, int64_t limit) {
  const int64_t least = larger((nearest_integer(peak, 0) + limit - 1) / limit, 1);
  const int excess = (int)larger(bit_length((uint64_t)least) - 8, 0);
  return float_bits(((least - 1) >> excess) + 1, excess);
}

INLINE void quantise_elements(uint8_t *to, const uint8_t *from, size_t width, uint32_t step,
                              element_format as, uint32_t offset) {
  const floats reciprocal = power_of_two(0) / (floats)splat(step);
  const floats lift = lift_for(as, offset);
  EACH_VECTOR(width, {
    ints lifted = (ints)(round_even((floats)load(from, c, n) * reciprocal) + lift);
    store_elements(to, c, width, lifted, as, offset);
  });
}

INLINE void quantise_row(uint8_t *row, const uint8_t *from, size_t width, element_format as,
                         uint32_t offset) {
  const uint32_t step = ((activation_header *)row)->step;
  quantise_elements(row + sizeof(activation_header), from, width, step, as, offset);
}

KERNEL void run_quantise(tile *t, const operation *op) {
  const int escape = GIVEN(quantise, op).escape;
  const size_t width = op->width;
  uint8_t **out = rows_of(t, op), **in = rows_of(t, op->arguments[0]);
  for (size_t r = 0; r < t->count; r++) {
    const uint32_t peak = peak_of(in[r], width, HELD_Q64, (floats){0});
    activation_header *header = (activation_header *)out[r];
    header->escaped = escape >= 0 && (!t->position[r] || length_of(peak) > escape);
    header->step = header->escaped || op->activation.bits == 16 ? step_for(peak, INT16_MAX)
                                                                : step_for(peak, INT8_MAX);
  }
  for (size_t r = 0; r < t->count; r++) {
    if (op->held == HELD_HALVES)
      quantise_row(out[r], in[r], width, AS_HALVES, 0);
    else if (((const activation_header *)out[r])->escaped)
      quantise_row(out[r], in[r], width, AS_LIMBS, op->activation.offset);
    else
      quantise_row(out[r], in[r], width, AS_BYTES, op->activation.offset);
  }
}
#endif
