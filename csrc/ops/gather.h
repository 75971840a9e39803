/* gather: channels of a value, in any order.
 *
 * Most gathers merge a few sorted runs, as when a matrix's rows were grouped by their bits. Any 16
 * channels of the result then come from a few spans of 16, each of which is one load and a shuffle.
 */
enum { SPAN = 16, MOST_SPANS = 7 };

typedef struct {
  uint16_t indices[SPAN];
  uint16_t spans[MOST_SPANS]; /* where each starts; those not needed start at 0 */
  uint16_t needed;            /* the most that any group of the gather needs, or 0 if too many */
} gather_group;

#ifdef RULES
static const char *gather_type(operation *op) { return op->held = common_type(op), NULL; }
static range gather_range(operation *op) { return of_arguments(op); }
static uint64_t gather_blob_size(const operation *op) { return 2 * (uint64_t)op->width; }
static uint32_t gather_index(const operation *op, size_t c) { return read_u16(op->blob + 2 * c); }

static const char *gather_check(const operation *op) {
  for (size_t c = 0; c < op->width; c++)
    if (gather_index(op, c) >= op->arguments[0]->width)
      return "an index is past the end of its argument";
  return NULL;
}

static size_t gather_packed_size(const hdcc_program *program, const operation *op) {
  return (void)program, round_up(op->width, SPAN) / SPAN * sizeof(gather_group);
}

/* Each span starts at the lowest index that none before it holds. Returns how many there are. */
static size_t find_spans(gather_group *group, size_t source_width) {
  for (size_t count = 0, covered = 0; count <= MOST_SPANS; count++) {
    size_t lowest = source_width;
    for (size_t i = 0; i < SPAN; i++)
      if (group->indices[i] >= covered) lowest = smaller(lowest, group->indices[i]);
    if (lowest == source_width) return count;
    if (count < MOST_SPANS) group->spans[count] = (uint16_t)smaller(lowest, source_width - SPAN);
    covered = lowest + SPAN;
  }
  return SIZE_MAX;
}

static const char *gather_pack(const hdcc_program *program, operation *op, int16_t *scratch) {
  (void)program, (void)scratch;
  gather_group *groups = (gather_group *)op->data;
  size_t needed = op->arguments[0]->width < SPAN ? SIZE_MAX : 0;
  for (size_t c = 0; c < op->width; c += SPAN) {
    gather_group *group = memset(&groups[c / SPAN], 0, sizeof *group);
    for (size_t i = 0; i < SPAN; i++)
      group->indices[i] = (uint16_t)gather_index(op, smaller(c + i, op->width - 1));
    const size_t own = needed <= MOST_SPANS ? find_spans(group, op->arguments[0]->width) : needed;
    if (own > needed) needed = own;
  }
  groups->needed = (uint16_t)(needed <= MOST_SPANS ? needed : 0);
  return NULL;
}

static bool gather_is_slice(const operation *op) {
  for (size_t c = 1; c < op->width; c++)
    if (gather_index(op, c) != gather_index(op, 0) + c) return false;
  return held_like_arguments(op);
}

DESCRIBE(gather, ARGUMENTS(1, 1), .blob_size = gather_blob_size, .check_blob = gather_check,
         .packed_size = gather_packed_size, .pack = gather_pack, .borrows = gather_is_slice,
         .by_rows = true);

#else
/* Rows share the work of finding each lane's place. */
INLINE void gather_spans(uint8_t *const *out, uint8_t *const *in, int rows,
                         const gather_group *groups, size_t width) {
  const size_t needed = groups->needed;
  uint8_t *to[BLOCK_ROWS], *from[BLOCK_ROWS];
  UNROLLED(r, rows) to[r] = out[r], from[r] = in[r];
  EACH_VECTOR(width, {
    const gather_group *group = groups + c / SPAN;
    halves stored;
    memcpy(&stored, group->indices + c % SPAN, sizeof stored);
    const ints indices = CONVERT(stored, ints);
    ints found[BLOCK_ROWS] = {0};
    for (size_t i = 0; i < needed; i++) {
      const size_t start = group->spans[i];
      const ints place = indices - (int32_t)start, inside = in_register((words)place < SPAN);
      UNROLLED(r, rows) found[r] |= pick(from[r] + 4 * start, place) & inside;
    }
    UNROLLED(r, rows) store(to[r], c, n, found[r]);
  });
}

KERNEL void run_gather(tile *t, const operation *op) {
  uint8_t **out = rows_of(t, op), **in = rows_of(t, op->arguments[0]);
  const gather_group *groups = (const gather_group *)op->data;
  const size_t width = op->width, count = t->count;
  size_t row = 0;
  for (; op->borrows && row < count; row++) out[row] = in[row] + 4 * groups->indices[0];
#ifdef HAS_PICK
  for (; groups->needed && row + BLOCK_ROWS <= count; row += BLOCK_ROWS)
    gather_spans(out + row, in + row, BLOCK_ROWS, groups, width);
  for (; groups->needed && row < count; row++) gather_spans(out + row, in + row, 1, groups, width);
#endif
  for (; row < count; row++) {
    uint8_t *to = out[row];
    const uint8_t *from = in[row];
    for (size_t c = 0; c < width; c++)
      memcpy(to + 4 * c, from + 4 * groups[c / SPAN].indices[c % SPAN], 4);
  }
  for (uint32_t r = 0; op->arguments[0]->held == HELD_RAW && r < t->count; r++)
    EACH_VECTOR(width,
                store(out[r], c, n, (ints)load_q64(out[r], c, n, HELD_RAW, to_q24_factor(t))););
}
#endif
