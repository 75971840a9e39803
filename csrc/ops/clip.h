/* clip: a value held to a power of two, as q32. */
typedef struct {
  int32_t bits;
} clip_parameters;

#ifdef RULES
static const char *clip_type(operation *op) { return channel_by_channel(op, HELD_Q32); }

static range clip_range(operation *op) {
  const range given = of_arguments(op);
  const int64_t bound = (int64_t)1 << GIVEN(clip, op).bits;
  return (range){given.below < bound ? given.below : bound,
                 given.above < bound ? given.above : bound};
}

/* If it can, the operation before applies the clip, while the value is still in registers. */
static void clip_plan(hdcc_program *program, operation *op) {
  (void)program;
  operation *source = op->arguments[0];
  op->absorbed = source->home == op && source->readers == 1 && source->held == HELD_Q64 &&
                 hdcc_rules(source->code)->applies_clip;
  if (op->absorbed) source->ceiling = power_bits(GIVEN(clip, op).bits);
}

DESCRIBE(clip, ARGUMENTS(1, 1), .parameters = {{"bits", 0, Q32_BITS}}, .overwrites = 1,
         .plan = clip_plan);

#else
KERNEL void run_clip(tile *t, const operation *op) {
  const int bits = GIVEN(clip, op).bits;
  const ints bound = splat(1u << bits);
  const limits own = {power_bits(bits) | 1u << 31, power_bits(bits)};
  if (op->arguments[0]->held == HELD_Q32)
    MAP(larger_ints(smaller_ints(A, bound), -bound));
  else
    MAP(clipped(A_Q64, own));
}
#endif
