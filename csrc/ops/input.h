/* input: the rows that the program is given. */
#ifdef RULES
static const char *input_type(operation *op) { return channel_by_channel(op, HELD_RAW); }

/* The loader has put the header's limit here. */
static range input_range(operation *op) { return either_sign(op->high); }

static bool input_borrows(const operation *op) { return (void)op, true; }

DESCRIBE(input, ARGUMENTS(0, 0), .borrows = input_borrows);

#else
KERNEL void run_input(tile *t, const operation *op) { (void)t, (void)op; } /* admitted already */
#endif
