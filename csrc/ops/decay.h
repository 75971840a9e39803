/* decay: a moving average that forgets at a fixed rate. */
typedef struct {
  int32_t shift;
} decay_parameters;

#ifdef RULES
static const char *decay_type(operation *op) { return memory_type(op); }
static range decay_range(operation *op) { return of_arguments(op); }
static uint32_t decay_rows(const operation *op) { return (void)op, 1; }

static bool decay_is_sound(const operation *op, const uint8_t *memory, int64_t position) {
  return rows_are_sound(op, memory, 1, position);
}

DESCRIBE(decay, ARGUMENTS(1, 1), .parameters = {{"shift", 1, 24}}, .state_rows = decay_rows,
         .state_is_sound = decay_is_sound, .history = &MEMORY_HISTORY);

#else
INLINE void decay_span(span s, int shift) {
  const ints almost_half = splat((1u << (shift - 1)) - 1);
  const uint8_t *before = s.memory;
  for (size_t r = 0; r < s.count; r++) {
    const uint8_t *from = s.in[r];
    uint8_t *to = s.out[r];
    EACH_VECTOR(s.width, {
      ints old = load(before, c, n), gap = load(from, c, n) - old;
      store(to, c, n, old + ((gap + almost_half + (gap >> shift & 1)) >> shift));
    });
    before = to;
  }
  copy_lanes(s.memory, before, s.width);
}

KERNEL void run_decay(tile *t, const operation *op) {
  EACH_SPAN(decay_span(s, GIVEN(decay, op).shift));
}
#endif
