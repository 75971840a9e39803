/* prefix_mean: the mean of a value over the tokens so far. */
#ifdef RULES
static const char *prefix_mean_type(operation *op) { return memory_type(op); }
static range prefix_mean_range(operation *op) { return of_arguments(op); }
static uint32_t prefix_mean_rows(const operation *op) { return (void)op, 2; }

/* The exact mean, with its remainder, must lie in the range too. */
static bool prefix_mean_is_sound(const operation *op, const uint8_t *memory, int64_t position) {
  for (size_t c = 0; c < op->width; c++) {
    int64_t mean = (int32_t)read_u32(memory + 4 * c);
    int64_t remainder = (int32_t)read_u32(memory + 4 * (op->width + c));
    if (2 * magnitude(remainder) > position || (mean == op->high && remainder > 0) ||
        (mean == op->low && remainder < 0))
      return false;
  }
  return rows_are_sound(op, memory, 1, position);
}

DESCRIBE(prefix_mean, ARGUMENTS(1, 1), .state_rows = prefix_mean_rows,
         .state_is_sound = prefix_mean_is_sound, .history = &MEMORY_HISTORY);

#else
/* Half vectors, since across a loop gcc keeps one that is wider than a register in memory. */
typedef double half_doubles __attribute__((vector_size(4 * LANES)));
typedef union {
  doubles all;
  half_doubles halves[2];
} split_doubles;

/* The memory is the mean and a remainder: the sum so far is mean * position + remainder. Each
 * token's mean is found from the one before the span, so that none waits for another's division. A
 * product with a reciprocal can miss an exact tie by a rounding error. Adding `snap` rounds it to a
 * grid far coarser than that error, yet finer than any other quotient's distance from a tie. */
INLINE void prefix_mean_lanes(span s, const double *reciprocals, size_t c, size_t n) {
  const uint32_t count = s.position + (uint32_t)s.count;
  const double snap = (double)((int64_t)3 << (50 - bit_length(count)));
  uint8_t *remainders = s.memory + 4 * s.width;
  const ints base = load(s.memory, c, n);
  /* Adding 1.5 * 2^52 rounds to an integer, and leaves it in the low bits of the double. */
  const doubles lift = CONVERT(base, doubles) + (0x1.8p52 - snap);
  ints mean = base;
  words wrapped = (words)load(remainders, c, n);
  split_doubles excess = {CONVERT((ints)wrapped, doubles)};
  half_doubles first = excess.halves[0], second = excess.halves[1];
  for (size_t r = 0; r < s.count; r++) {
    ints gap = load(s.in[r], c, n) - base;
    excess.all = CONVERT(gap, doubles), wrapped += (words)gap;
    excess.halves[0] = first += excess.halves[0], excess.halves[1] = second += excess.halves[1];
    mean = (ints)CONVERT((long_words)(excess.all * reciprocals[r] + snap + lift), words);
    store(s.out[r], c, n, mean);
  }
  store(s.memory, c, n, mean);
  store(remainders, c, n, (ints)(wrapped - (words)(mean - base) * count));
}

INLINE void prefix_mean_span(span s) {
  double reciprocals[TILE_ROWS];
  for (size_t r = 0; r < s.count; r++) reciprocals[r] = 1.0 / (int32_t)(s.position + r + 1);
  EACH_VECTOR(s.width, prefix_mean_lanes(s, reciprocals, c, n););
}

KERNEL void run_prefix_mean(tile *t, const operation *op) { EACH_SPAN(prefix_mean_span(s)); }
#endif
