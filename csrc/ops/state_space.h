/* state_space: Mamba-2's state. It is the memory of `delta_rule`, but a token's value is added to
 * what its key holds, and keys and queries count at their own lengths. */
#ifdef RULES
static const char *state_space_type(operation *op) { return delta_rule_type(op); }

static range state_space_range(operation *op) { return (void)op, either_sign(SATURATION); }

DESCRIBE(state_space, BINDING_MEMORY);

#else
KERNEL void run_state_space(tile *t, const operation *op) { run_delta_rule(t, op); }
#endif
