/* lag: the value that an earlier token had. */
typedef struct {
  int32_t tokens;
} lag_parameters;

#ifdef RULES
static const char *lag_type(operation *op) { return memory_type(op); }
static range lag_range(operation *op) { return of_arguments(op); }
static uint32_t lag_rows(const operation *op) { return (uint32_t)GIVEN(lag, op).tokens; }

static bool lag_is_sound(const operation *op, const uint8_t *memory, int64_t position) {
  return rows_are_sound(op, memory, lag_rows(op), position);
}

DESCRIBE(lag, ARGUMENTS(1, 1), .parameters = {{"tokens", 1, 1024}}, .state_rows = lag_rows,
         .state_is_sound = lag_is_sound, .history = &MEMORY_HISTORY);

#else
/* Only a span's first rows are read from the memory, and only its last rows are written there. */
INLINE void lag_span(span s, uint32_t tokens) {
  const size_t row_size = 4 * s.width, first = s.position % tokens;
  for (size_t r = 0, slot = first; r < s.count; r++, slot = slot + 1 == tokens ? 0 : slot + 1) {
    uint8_t *kept = s.memory + row_size * slot;
    copy_lanes(s.out[r], r < tokens ? kept : s.in[r - tokens], s.width);
    if (r + tokens >= s.count) copy_lanes(kept, s.in[r], s.width);
  }
}

KERNEL void run_lag(tile *t, const operation *op) {
  EACH_SPAN(lag_span(s, (uint32_t)GIVEN(lag, op).tokens));
}
#endif
