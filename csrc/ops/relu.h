/* relu: a value, or zero where it is negative. */
#ifdef RULES
static const char *relu_type(operation *op) { return channel_by_channel(op, common_type(op)); }
static range relu_range(operation *op) { return (range){0, op->arguments[0]->high}; }

/* If an earlier operation applies the clip before this relu, it applies the relu too. */
static void relu_plan(hdcc_program *program, operation *op) {
  (void)program;
  operation *source = op->arguments[0];
  op->absorbed =
      source->home == op && source->readers == 1 && source->code == OP_CLIP && source->absorbed;
  if (op->absorbed) source->arguments[0]->rectifies = true;
}

DESCRIBE(relu, ARGUMENTS(1, 1), .overwrites = 1, .plan = relu_plan);

#else
KERNEL void run_relu(tile *t, const operation *op) {
  if (op->held == HELD_Q32)
    MAP(larger_ints(A, splat(0)));
  else
    MAP(larger_ints((ints)A_Q64, splat(0)));
}
#endif
