/* For memories: operations that carry a state of q32 rows from token to token. */
#ifdef RULES
static const char *memory_type(operation *op) {
  return common_type(op) == HELD_Q32 ? channel_by_channel(op, HELD_Q32)
                                     : "its argument must be q32";
}

/* Whether `rows` rows lie in the proven range, and are zero where no token has reached them. */
static bool rows_are_sound(const operation *op, const uint8_t *memory, size_t rows,
                           int64_t position) {
  for (size_t i = 0; i < rows * op->width; i++) {
    int64_t value = (int32_t)read_u32(memory + 4 * i);
    bool written = (int64_t)(i / op->width) < position;
    if (value < op->low || value > op->high || (value && !written)) return false;
  }
  return true;
}

static size_t memory_saved_size(const operation *op) { return 4 * (size_t)op->width; }
static size_t memory_page_size(const operation *op) { return PAGE_TOKENS * memory_saved_size(op); }

static void memory_save(const operation *op, const uint8_t *page, size_t slot, uint8_t *to) {
  memcpy(to, page + slot * memory_saved_size(op), memory_saved_size(op));
}

/* A memory's range is its argument's. */
static bool memory_restore(const operation *op, uint8_t *page, size_t slot, const uint8_t *from) {
  memcpy(page + slot * memory_saved_size(op), from, memory_saved_size(op));
  return rows_are_sound(op, from, 1, 1);
}

static const history_rules MEMORY_HISTORY = {memory_page_size, memory_saved_size, memory_save,
                                             memory_restore, NULL};

#else
/* Rows of a tile that are one sequence's. */
typedef struct {
  uint8_t *const *out, *const *in;
  uint8_t *memory;
  size_t count, width;
  uint32_t position;
} span;

/* The span from row `first` on. Past the tile's last row, its count is zero. */
INLINE span span_from(const tile *t, const operation *op, size_t first) {
  if (first == t->count) return (span){0};
  const size_t end = end_of_sequence(t, first);
  for (size_t r = first; t->program->role && r < end; r++) {
    uint8_t *kept = input_in_history(t, op, r), *given = rows_of(t, op->arguments[0])[r];
    /* A replay reads from the history, and must not write there: other streams may share it. */
    if (kept != given) copy_lanes(kept, given, op->width);
  }
  return (span){rows_of(t, op) + first,
                rows_of(t, op->arguments[0]) + first,
                t->state[first] + op->state_at,
                end - first,
                op->width,
                t->position[first]};
}

/* Runs the statement for each span `s` of the tile. */
#define EACH_SPAN(statement)                                                           \
  do {                                                                                 \
    span s;                                                                            \
    for (size_t at_ = 0; (s = span_from(t, op, at_)).count; at_ += s.count) statement; \
  } while (0)
#endif
