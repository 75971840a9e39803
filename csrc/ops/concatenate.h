/* concatenate: values side by side. */
#ifdef RULES
static const char *concatenate_type(operation *op) {
  uint32_t total = 0;
  for (uint32_t i = 0; i < op->count; i++) total += op->arguments[i]->width;
  op->held = common_type(op);
  return total == op->width ? NULL : WRONG_WIDTH;
}

static range concatenate_range(operation *op) { return of_arguments(op); }

/* Whether a part is a piece of one matrix: a projection that nothing else reads, and whose addend
 * is a constant or a choice of two. */
static bool is_piece(const operation *part, const operation *whole) {
  if (!is_projection(part) || part->home != whole || part->readers != 1) return false;
  const operation *addend = part->arguments[1];
  if (addend->code != OP_FIRST) return addend->code == OP_CONSTANT;
  return addend->borrows && addend->arguments[0]->code == OP_CONSTANT &&
         addend->arguments[addend->count - 1]->code == OP_CONSTANT;
}

/* Makes the last piece run them all, and keeps their quantised activation alive until then. */
static void join_pieces(operation *op) {
  for (uint32_t i = 1; i < op->count; i++) {
    operation *before = op->arguments[i - 1], *own = op->arguments[i];
    if (!is_piece(before, op) || !is_piece(own, op) || before->index > own->index ||
        before->arguments[0] != own->arguments[0])
      continue;
    own->weights.first_piece = before->weights.first_piece ? before->weights.first_piece : before;
    before->weights.next_piece = own;
    before->absorbed = true;
  }
}

/* Parts are written straight into their places, so that there is nothing left to copy. */
static void concatenate_plan(hdcc_program *program, operation *op) {
  for (size_t i = 0, at = 0; i < op->count; at += 4 * op->arguments[i++]->width)
    if (op->arguments[i]->held == op->held) hdcc_place_in(op->arguments[i], op, at);
  if (program->role) join_pieces(op);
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
