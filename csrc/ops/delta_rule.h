/* delta_rule: the gated delta rule, as in Gated DeltaNet. The state decays, corrects what it holds
 * under the token's key towards the token's value, and then answers the query.
 *
 * Each channel of the result has a column of cells, one for each channel of a key, and a size that
 * scales its cells. Decay changes only the size, so it rounds no cell. In the state, a head's
 * columns lie in runs of RUN_COLUMNS: a row of sizes, then the rows of cells. A run thus stays in
 * the L1 cache while a token reads it and writes it. */
typedef struct {
  int32_t heads, key_heads, key_width, epsilon_root;
} delta_rule_parameters;

enum {
  MAX_KEY_WIDTH = 256,
  RUN_COLUMNS = 64,
  UNIT_BITS = 13, /* a key or a query has the length 2^13, so its elements sum to about 2^17 */
  CELL_BITS = 29, /* a cell's top half, times those, sums to well under 2^31 */
  MOST_CELL = (1 << CELL_BITS) + (1 << 14),
  STEP_BITS = 40, /* a cell's unit, as Q24, is its column's size over 2^40 */
  LEAST_SIZE_BITS = 24,
  MOST_SIZE_BITS = 52,
  READ_SHIFT = STEP_BITS + UNIT_BITS - 16
};
enum { QUERIES, KEYS, VALUES, FORGETS, WRITES };

#ifdef RULES
static const char *delta_rule_type(operation *op) {
  const uint32_t heads = (uint32_t)GIVEN(delta_rule, op).heads;
  const uint32_t key_heads = (uint32_t)GIVEN(delta_rule, op).key_heads;
  const uint32_t keys = key_heads * (uint32_t)GIVEN(delta_rule, op).key_width;
  const uint32_t widths[] = {keys, keys, op->width, heads, heads};
  op->held = HELD_Q64;
  if (op->width % heads || heads % key_heads)
    return "its heads do not divide its values, or do not share the key heads evenly";
  for (uint32_t i = 0; i < op->count; i++)
    if (op->arguments[i]->width != widths[i]) return WRONG_WIDTH;
  return NULL;
}

static range delta_rule_range(operation *op) {
  return (void)op, either_sign((int64_t)1 << (31 + MOST_SIZE_BITS - READ_SHIFT));
}

static uint32_t delta_rule_rows(const operation *op) {
  return 1 + (uint32_t)GIVEN(delta_rule, op).key_width;
}

static bool delta_rule_is_sound(const operation *op, const uint8_t *memory, int64_t position) {
  const size_t width = op->width / (size_t)GIVEN(delta_rule, op).heads, rows = delta_rule_rows(op);
  if (!position) return all_zero(memory, 4 * rows * op->width);
  for (size_t first = 0, columns; first < op->width; first += columns) {
    columns = smaller(RUN_COLUMNS, width - first % width);
    for (size_t i = 0; i < rows * columns; i++, memory += 4) {
      const int32_t word = (int32_t)read_u32(memory);
      if (i < columns ? word < 0 || !holds_q64(memory, (int64_t)1 << MOST_SIZE_BITS)
                      : magnitude(word) > MOST_CELL)
        return false;
    }
  }
  return true;
}

#define BINDING_MEMORY                                \
  ARGUMENTS(5, 5),                                    \
      .parameters = {{"heads", 1, MAX_WIDTH},         \
                     {"key_heads", 1, MAX_WIDTH},     \
                     {"key_width", 1, MAX_KEY_WIDTH}, \
                     {"epsilon_root", 1, 1 << 24}},   \
      .state_rows = delta_rule_rows, .state_is_sound = delta_rule_is_sound, .history = &CARRIED

DESCRIBE(delta_rule, BINDING_MEMORY);

#else
#include "families/delta_memory.h"

/* Cells for all of a tile's tokens, below which waking a thread costs more than it saves. */
enum { WORTH_HEADS_APART = 1 << 16 };

/* Each part takes a stretch of the heads, and a few tokens of one sequence at a time. */
KERNEL void delta_rule_part(const tile *t, const operation *op, unsigned part, unsigned parts) {
  const size_t heads = (size_t)GIVEN(delta_rule, op).heads, end = heads * (part + 1) / parts;
  const size_t shared = heads / (size_t)GIVEN(delta_rule, op).key_heads;
  unit_pair units[TOKENS_AT_ONCE];
  for (size_t head = heads * part / parts, next; head < end; head = next) {
    next = smaller(end, round_up(head + 1, shared));
    for (size_t first = 0, count; first < t->count; first += count) {
      count = smaller(TOKENS_AT_ONCE, end_of_sequence(t, first) - first);
      for (size_t i = 0; i < count; i++) {
        make_unit(&units[i].key, t, op, op->arguments[KEYS], first + i, head / shared);
        make_unit(&units[i].query, t, op, op->arguments[QUERIES], first + i, head / shared);
      }
      for (size_t own = head; own < next; own++) delta_rule_head(t, op, own, units, first, count);
    }
  }
}

KERNEL void run_delta_rule(tile *t, const operation *op) {
  const uint64_t cells = (uint64_t)op->width * (uint64_t)GIVEN(delta_rule, op).key_width;
  if (t->threads && cells * t->count >= WORTH_HEADS_APART)
    hdcc_share(t, op, delta_rule_part, t->threads->count);
  else
    delta_rule_part(t, op, 0, 1);
}
#endif
