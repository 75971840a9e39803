/* add: the sum of two values. */
#ifdef RULES
static const char *add_type(operation *op) { return channel_by_channel(op, common_type(op)); }

static range add_range(operation *op) {
  const operation *a = op->arguments[0], *b = op->arguments[1];
  return (range){sum(-a->low, -b->low), sum(a->high, b->high)};
}

DESCRIBE(add, ARGUMENTS(2, 2), .overwrites = 3, .applies_clip = true, .by_rows = true);

#else
KERNEL void run_add(tile *t, const operation *op) {
  if (op->held == HELD_Q32)
    MAP(A + B);
  else
    MAP(finished(A_Q64 + B_Q64, bounds));
}
#endif
