/* bind: the product of two values. */
#ifdef RULES
static const char *bind_type(operation *op) { return channel_by_channel(op, HELD_Q64); }

static range bind_range(operation *op) {
  return either_sign(widened(product(peak(op->arguments[0]), peak(op->arguments[1]), -24)));
}

DESCRIBE(bind, ARGUMENTS(2, 2), .overwrites = 3, .applies_clip = true, .by_rows = true);

#else
KERNEL void run_bind(tile *t, const operation *op) {
  MAP(finished(round_even(A_Q64 * B_Q64 * power_of_two(-24)) + 0.0f, bounds));
}
#endif
