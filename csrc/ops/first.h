/* first: one value for the first token of a sequence, and another for the rest. */
#ifdef RULES
static const char *first_type(operation *op) { return channel_by_channel(op, common_type(op)); }
static range first_range(operation *op) { return of_arguments(op); }

DESCRIBE(first, ARGUMENTS(1, 2), .borrows = held_like_arguments);

#else
KERNEL void run_first(tile *t, const operation *op) {
  uint8_t **out = rows_of(t, op);
  for (uint32_t r = 0; r < t->count; r++) {
    const operation *chosen = op->arguments[t->position[r] == 0];
    uint8_t *from = chosen ? rows_of(t, chosen)[r] : t->zeros;
    if (op->borrows)
      out[r] = from;
    else
      copy_row(out[r], op->held, from, chosen ? chosen : op, to_q24_factor(t));
  }
}
#endif
