/* The products of `project_trellis`. A lane's four bytes are the four strands of its row, so a
 * vector of weights is three or four byte shuffles and their sum. A few tokens share each block of
 * weights while it is in registers. More share a chunk that is decoded just once. */

/* A block is 8 steps of so many vectors. */
enum { TOGETHER = BLOCK_VECTORS / 2, FEW_TRELLIS_ROWS = HAS_7_BIT_DOT ? 4 : 12 };

_Static_assert((int)PANEL_WIDTH <= MOST_PANEL_WIDTH, "the loader has room for a panel's sums");

#ifdef HAS_WIDE_LOOK_UP
enum { LOOK_UPS = 2 };
#else
enum { LOOK_UPS = 1 };
#endif

typedef uint8_t wrapping_bytes __attribute__((vector_size(4 * LANES)));

/* What a vector's strands carry forward: their last line, and what their weights so far add to the
 * next two. At the start of a row the branches before it count as zero. */
typedef struct {
  ints line, to_next, to_one_after;
} strands;

typedef struct {
  const uint8_t *levels;
  int half_bits;
  bool wide; /* the CPU has `wide_look_up` */
  strands vectors[BLOCK_VECTORS];
} trellis_reader;

INLINE ints plus_bytes(ints a, ints b) { return (ints)((wrapping_bytes)a + (wrapping_bytes)b); }

INLINE void load_levels(ints levels[LEVEL_ROWS], const uint8_t *from) {
  UNROLLED(row, LEVEL_ROWS) levels[row] = load(from + row * ALIGNMENT, 0, LANES);
}

INLINE void start_reading(trellis_reader *reader, const operation *op) {
  ints levels[LEVEL_ROWS];
  load_levels(levels, reader->levels = op->weights.levels);
  reader->half_bits = op->weights.half_bits;
#ifdef HAS_WIDE_LOOK_UP
  reader->wide = HAS_WIDE_LOOK_UP;
#endif
  const ints zero = splat(0), last = look_up(levels[3], zero);
  UNROLLED(v, BLOCK_VECTORS)
    reader->vectors[v] = (strands){zero, plus_bytes(look_up(levels[2], zero), last), last};
}

/* `count` bits of each strand, from bit `at` of a group, which may begin in the line before.
 * They are the low bits of its byte, and the others are anything. */
INLINE ints strand_bits(const strands *s, const uint8_t *lines, size_t step, int at, int count) {
  const uint32_t ones = 0x01010101;
  const int line = (at + 8) / 8 - 1, shift = (at + 8) % 8;
  words found = (words)(line < 0 ? s->line : load(lines + (size_t)line * step, 0, LANES)) >> shift;
  if (shift + count > 8) {
    const words rest = (words)load(lines + (size_t)(line + 1) * step, 0, LANES) << (8 - shift);
    found = (words)choose(splat(ones * (0xffu >> shift)), (ints)found, (ints)rest);
  }
  return (ints)found;
}

INLINE ints entries(ints table, ints indices, bool wide) {
#ifdef HAS_WIDE_LOOK_UP
  if (wide) return wide_look_up(table, indices);
#endif
  return (void)wide, look_up(table, indices & 0x0f0f0f0f);
}

/* The weights of channels 4k to 4k + 3 of a group, whose `lines` are `step` bytes apart. */
INLINE ints trellis_weights(strands *s, const ints levels[LEVEL_ROWS], const uint8_t *lines,
                            size_t step, int half_bits, bool wide, int k) {
  const int size = branch_bits(half_bits);
  const ints branch = strand_bits(s, lines, step, (k + 1) * half_bits / 2 - size, size);
  ints own = entries(levels[wide || size == 4 ? OWN_LEVELS : 1], branch, wide);
  if (!wide && size > 4)
    own = plus_bytes(own, entries(levels[0], (ints)((words)branch >> (size - 4)), false));
  const ints weights = plus_bytes(own, s->to_next);
  s->to_next = plus_bytes(entries(levels[2], branch, wide), s->to_one_after);
  s->to_one_after = entries(levels[3], branch, wide);
  if (k == TRELLIS_STEPS - 1 && half_bits != 2 * size)
    s->line = load(lines + (size_t)(half_bits - 1) * step, 0, LANES);
  return weights;
}

INLINE void decode_lines(trellis_reader *reader, uint8_t *to, const uint8_t *lines, size_t across,
                         size_t depth, int half_bits, bool wide) {
  const size_t step = 4 * across;
  ints levels[LEVEL_ROWS];
  load_levels(levels, reader->levels);
  for (size_t c = 0; c < depth; c += TRELLIS_GROUP, lines += (size_t)half_bits * step)
    for (size_t v = 0; v < across / LANES; v++) {
      strands own = reader->vectors[v];
      const uint8_t *from = lines + v * VECTOR_SIZE;
      uint8_t *out = to + c * across + v * VECTOR_SIZE;
      UNROLLED(k, TRELLIS_STEPS) {
        const ints four = trellis_weights(&own, levels, from, step, half_bits, wide, k);
        store(out + (size_t)k * step, 0, LANES, four);
      }
      reader->vectors[v] = own;
    }
}

/* Adds the products of the job's whole depth to its `count` rows of sums. */
INLINE void multiply_strands(trellis_reader *reader, const chunk_product *job, size_t count,
                           int half_bits, bool wide) {
  enum { STEP = 4 * PANEL_WIDTH };
  const int share = half_bits * STEP / 4, fetches = (share + ALIGNMENT - 1) / ALIGNMENT;
  const uint8_t *lines = job->weights, *activation = job->activation;
  const size_t stride = job->stride, depth = job->depth;
  uint8_t *const all_sums = job->sums, *const end = all_sums + count * SUMS_SIZE;
  size_t ahead = FETCH_AHEAD;
  ints levels[LEVEL_ROWS];
  load_levels(levels, reader->levels);
  for (size_t c = 0; c < depth; c += TRELLIS_GROUP, lines += half_bits * STEP, ahead = FETCH_AHEAD)
    _Pragma("GCC unroll 1") for (size_t first = 0; first < BLOCK_VECTORS; first += TOGETHER) {
      strands own[TOGETHER];
      UNROLLED(v, TOGETHER) own[v] = reader->vectors[first + (size_t)v];
      UNROLLED(half, 2) {
        ints weights[8][TOGETHER];
        UNROLLED(k, 8) {
          UNROLLED(line, 2)
            if (8 * line + k < fetches) fetch(lines, ahead + (size_t)(8 * line + k) * ALIGNMENT);
          UNROLLED(v, TOGETHER) {
            const uint8_t *from = lines + (first + (size_t)v) * VECTOR_SIZE;
            weights[k][v] = in_register(
                trellis_weights(&own[v], levels, from, STEP, half_bits, wide, 8 * half + k));
          }
        }
        ahead += (size_t)share;
        const uint8_t *token = activation + c + 32 * half;
        uint8_t *row = all_sums;
        do {
          ints sums[TOGETHER];
          UNROLLED(v, TOGETHER) sums[v] = load(row, (first + (size_t)v) * LANES, LANES);
          UNROLLED(k, 8)
            UNROLLED(v, TOGETHER)
              sums[v] = dot_half_step(sums[v], token + k / 2 * 8, k % 2, weights[k][v]);
          UNROLLED(v, TOGETHER) store(row, (first + (size_t)v) * LANES, LANES, sums[v]);
          token += stride;
        } while ((row += SUMS_SIZE) < end);
      }
      UNROLLED(v, TOGETHER) reader->vectors[first + (size_t)v] = own[v];
    }
}

/* Runs the statement with `half_bits` and `wide` constants. */
#define WITH_CODE(reader, statement)                                                     \
  UNROLLED(wide, LOOK_UPS)                                                               \
    UNROLLED(choice, MOST_HALF_BITS - LEAST_HALF_BITS + 1) {                             \
      const int half_bits = LEAST_HALF_BITS + choice;                                    \
      if ((reader)->half_bits == half_bits && (LOOK_UPS == 1 || (reader)->wide == wide)) \
        statement;                                                                       \
    }

/* Decodes the next `depth` channels of a panel of `across` outputs into bytes. */
KERNEL void decode_chunk(trellis_reader *reader, uint8_t *to, const uint8_t *lines, size_t across,
                         size_t depth) {
  WITH_CODE(reader, decode_lines(reader, to, lines, across, depth, half_bits, wide))
}

/* Copies the panels of `outputs` outputs, which are those at the end of a matrix. */
KERNEL void decode_panels(uint8_t *to, const uint8_t *from, const operation *op, size_t outputs) {
  for (size_t across = PANEL_WIDTH; across >= LANES; across /= 2) {
    if (!(outputs & across)) continue;
    trellis_reader reader;
    start_reading(&reader, op);
    memcpy(to, from, 8 * across);
    decode_chunk(&reader, to + 8 * across, from + 8 * across, across, op->weights.depth);
    to += across * (8 + op->weights.depth), from += across * bytes_per_output(op);
  }
}

/* Takes a few tokens, none of which has escaped, across the whole panel of output `first`. */
KERNEL void sweep_trellis(const projection *p, const operation *op, size_t count,
                          const uint8_t *panel, size_t first, uint8_t *sums) {
  const uint8_t *lines = panel + 2 * SUMS_SIZE;
  const chunk_product job = {p->activation, lines, p->stride, p->depth, .sums = sums};
  trellis_reader reader;
  start_reading(&reader, op);
  for (size_t r = 0; r < count; r++)
    memcpy(sums + r * SUMS_SIZE, panel, SUMS_SIZE), fetch_ends(p, r, first);
  WITH_CODE(&reader, multiply_strands(&reader, &job, count, half_bits, wide))
  finish_group(p, p->tokens, count, false, sums, panel, first);
}

/* For the loader: the sums of each row of a panel. */
KERNEL void sum_trellis(const operation *op, const uint8_t *lines, size_t across, row_sums *to) {
  const size_t vectors = across / LANES, group_size = (size_t)op->weights.half_bits * 4 * across;
  const ints ones = splat(0x01010101);
  ints decoded[TRELLIS_STEPS * BLOCK_VECTORS], totals[BLOCK_VECTORS], below[BLOCK_VECTORS];
  trellis_reader reader;
  start_reading(&reader, op);
  UNROLLED(v, BLOCK_VECTORS) totals[v] = below[v] = splat(0);
  for (size_t c = 0; c < op->weights.depth; c += TRELLIS_GROUP, lines += group_size) {
    decode_chunk(&reader, (uint8_t *)decoded, lines, across, TRELLIS_GROUP);
    for (size_t v = 0; v < vectors; v++)
      UNROLLED(k, TRELLIS_STEPS) {
        const ints four = decoded[(size_t)k * vectors + v];
        const uint8_t *const eight_ones = (const uint8_t *)&ones;
        totals[v] = dot_half_step(totals[v], eight_ones, 0, four);
        below[v] = dot_half_step(below[v], eight_ones, 0, four & (ints)((byte_lanes)four < 0));
      }
  }
  for (size_t row = 0; row < across; row++) {
    const int32_t total = totals[row / LANES][row % LANES];
    to[row] = (row_sums){(uint32_t)total, (uint32_t)(total - 2 * below[row / LANES][row % LANES])};
  }
}
