/* The products of `project` for weights that are HELD_SUB_BYTE. A few tokens, whose time goes on
 * fetching the weights, widen them in registers. More share a panel that is widened just once. */

/* Up to GROUP_ROWS tokens share the widening in registers; a set with the 7-bit product gains
 * more from its short runs. With wide vectors, even four groups are faster than a panel. */
enum {
  GROUP_ROWS = BLOCK_ROWS < 4 ? 1
  : HAS_7_BIT_DOT             ? 2
                              : 4,
  FEW_ROWS = LANES > 8 ? 4 * GROUP_ROWS : GROUP_ROWS
};

typedef int8_t byte_lanes __attribute__((vector_size(4 * LANES)));

/* The weights of channels 4k to 4k + 3 of a group, as bytes. `lines` are `step` bytes apart. */
INLINE ints sub_byte_weights(const uint8_t *lines, size_t step, int bits, int k) {
  const uint32_t ones = 0x01010101, field = ones * ((1u << bits) - 1);
  const int line = k * bits / 8, shift = k * bits % 8;
  words raised = (words)load(lines + (size_t)line * step, 0, LANES) >> shift;
  if (shift + bits > 8) {
    const words rest = (words)load(lines + (size_t)(line + 1) * step, 0, LANES) << (8 - shift);
    raised = (words)choose(splat(ones * (0xffu >> shift)), (ints)raised, (ints)rest);
  }
  return (ints)((byte_lanes)(raised & field) - (int8_t)(1 << (bits - 1)));
}

/* Runs the statement with `bits` a constant. */
#define WITH_SUB_BYTE_BITS(given, statement)    \
  UNROLLED(choice, 5) {                         \
    const int bits = choice + 2 + (choice > 1); \
    if ((given) == bits) statement;             \
  }

INLINE void widen_lines(uint8_t *to, const uint8_t *from, size_t step, size_t depth, int bits) {
  for (size_t c = 0; c < depth; c += 32, from += (size_t)bits * step, to += 8 * step)
    for (size_t at = 0; at < step; at += VECTOR_SIZE) {
      ints widened[8];
      UNROLLED(k, 8) widened[k] = sub_byte_weights(from + at, step, bits, k);
      UNROLLED(k, 8) store(to + (size_t)k * step + at, 0, LANES, widened[k]);
    }
}

/* Copies the panels of `outputs` outputs, which are one whole panel or the narrow ones at the end.
 */
KERNEL void widen_panels(uint8_t *to, const uint8_t *from, const operation *op, size_t outputs) {
  const size_t depth = op->weights.depth;
  for (size_t across = PANEL_WIDTH; across >= LANES; across /= 2) {
    if (!(outputs & across)) continue;
    memcpy(to, from, 8 * across);
    WITH_SUB_BYTE_BITS(GIVEN(project, op).bits,
                       widen_lines(to + 8 * across, from + 8 * across, 4 * across, depth, bits))
    to += across * (8 + depth), from += across * bytes_per_output(op);
  }
}

/* Sums one whole panel for `rows` tokens, of which there are `count`: the last one is repeated. */
INLINE void multiply_sub_byte(block out, const projection *p, size_t row, size_t count,
                              const uint8_t *panel, int rows, int bits) {
  enum { STEP = 4 * PANEL_WIDTH };
  const holding as = HAS_7_BIT_DOT ? HELD_7_BIT : HELD_BYTES;
  const int vectors = BLOCK_VECTORS, fetches = (bits * STEP + ALIGNMENT - 1) / ALIGNMENT;
  const uint8_t *lines = panel + 2 * STEP, *tokens[BLOCK_ROWS];
  block sums;
  UNROLLED(r, rows) tokens[r] = p->activation + (row + smaller((size_t)r, count - 1)) * p->stride;
  EACH_SUM(r, v) sums[r][v] = load(opaque(panel), (size_t)v * LANES, LANES);
  EACH_SUM(r, v)
    if (rows == 1) sums[1][v] = splat(0);
  for (size_t c = 0, depth = p->depth; c < depth; c += 32, lines += bits * STEP) {
    UNROLLED(k, 8) {
      UNROLLED(line, (fetches + 7) / 8)
        if (8 * line + k < fetches) fetch(lines, FETCH_AHEAD + (size_t)(8 * line + k) * ALIGNMENT);
      ints weights[BLOCK_VECTORS];
      UNROLLED(v, vectors) weights[v] = sub_byte_weights(lines + v * VECTOR_SIZE, STEP, bits, k);
      /* A lone token has two rows of sums, which hides the instruction's latency. */
      ints(*to)[BLOCK_VECTORS] = rows == 1 ? sums + k % 2 : sums;
      EACH_SUM(r, v) to[r][v] = dot(to[r][v], tokens[r] + c + k / 2 * 8, k % 2, weights[v], as);
    }
  }
  EACH_SUM(r, v) out[r][v] = rows == 1 ? sums[0][v] + sums[1][v] : sums[r][v];
}

/* Each size of group is a copy of the loop for each number of bits, so there are few sizes. */
KERNEL void multiply_group(block sums, const projection *p, size_t row, size_t count,
                           const uint8_t *panel, int given_bits){
    WITH_SUB_BYTE_BITS(given_bits,
                       {
                         if (GROUP_ROWS == 1 || count == 1)
                           multiply_sub_byte(sums, p, row, 1, panel, 1, bits);
                         else if (GROUP_ROWS > 2 && LANES <= 8 && count == 2)
                           multiply_sub_byte(sums, p, row, 2, panel, 2, bits);
                         else
                           multiply_sub_byte(sums, p, row, count, panel, GROUP_ROWS, bits);
                       })}

/* Takes the tile's few tokens across the whole panels of outputs `first` to `end - 1`. */
KERNEL void sweep_sub_byte(const projection *p, const operation *op, size_t count, size_t first,
                           size_t end) {
  for (; first < end; first += PANEL_WIDTH)
    for (size_t row = 0; row < count; row += GROUP_ROWS) {
      const uint8_t *panel = op->data + first * bytes_per_output(op);
      const size_t rows = smaller(GROUP_ROWS, count - row);
      block sums;
      for (size_t r = 0; r < rows; r++) fetch_around(p, row + r, panel, first);
      multiply_group(sums, p, row, rows, panel, GIVEN(project, op).bits);
      for (size_t r = 0; r < rows; r++) {
        trimmed_block trimmed;
        UNROLLED(v, BLOCK_VECTORS) trimmed[0][v] = CONVERT(sums[r][v], floats);
        finish(trimmed, p, p->tokens + row + r, 1, BLOCK_VECTORS, panel + 4 * PANEL_WIDTH, first,
               LANES);
      }
    }
}
