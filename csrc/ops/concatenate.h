/* concatenate: values side by side. */
#ifdef RULES
static const char *concatenate_type(operation *op) {
  uint32_t total = 0;
  for (uint32_t i = 0; i < op->count; i++) total += op->arguments[i]->width;
  op->held = common_type(op);
  return total == op->width ? NULL : WRONG_WIDTH;
}

static range concatenate_range(operation *op) { return of_arguments(op); }

/* Parts are written straight into their places, so that there is nothing left to copy. */
static void concatenate_plan(hdcc_program *program, operation *op) {
  (void)program;
  for (size_t i = 0, at = 0; i < op->count; at += 4 * op->arguments[i++]->width)
    if (op->arguments[i]->held == op->held) hdcc_place_in(op->arguments[i], op, at);
}

DESCRIBE(concatenate, ARGUMENTS(1, MAX_ARGUMENTS), .plan = concatenate_plan);

#else
KERNEL void run_concatenate(tile *t, const operation *op) {
  uint8_t **out = rows_of(t, op);
  floats to_q24 = to_q24_factor(t);
  for (size_t i = 0, at = 0; i < op->count; at += 4 * op->arguments[i++]->width) {
    const operation *part = op->arguments[i];
    if (part->home == op && part->home_at == at) continue;
    uint8_t **in = rows_of(t, part);
    for (uint32_t r = 0; r < t->count; r++) copy_row(out[r] + at, op->held, in[r], part, to_q24);
  }
}
#endif
