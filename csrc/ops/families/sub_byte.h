/* The products of `project` for weights that are HELD_SUB_BYTE. One token, whose time goes on
 * fetching them, widens them in registers. More tokens share a panel that is widened to bytes once.
 */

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

INLINE void multiply_sub_byte(block sums, const projection *p, const uint8_t *panel, int bits) {
  enum { STEP = 4 * PANEL_WIDTH };
  const holding as = HAS_7_BIT_DOT ? HELD_7_BIT : HELD_BYTES;
  const uint8_t *activation = p->activation, *end = activation + p->depth,
                *lines = panel + 2 * STEP;
  const int fetches = (bits * STEP + ALIGNMENT - 1) / ALIGNMENT;
  UNROLLED(v, BLOCK_VECTORS)
    sums[0][v] = load(panel, (size_t)v * LANES, LANES), sums[1][v] = splat(0);
  for (; activation < end; activation += 32, lines += bits * STEP) {
    UNROLLED(k, 8) {
      UNROLLED(line, (fetches + 7) / 8)
        if (8 * line + k < fetches) fetch(lines, FETCH_AHEAD + (size_t)(8 * line + k) * ALIGNMENT);
      UNROLLED(v, BLOCK_VECTORS)
        sums[k % 2][v] = dot(sums[k % 2][v], activation + k / 2 * 8, k % 2,
                             sub_byte_weights(lines + v * VECTOR_SIZE, STEP, bits, k), as);
    }
  }
}

/* The tile's one token, across the whole panels of outputs `first` to `end - 1`. */
KERNEL void sweep_sub_byte(const projection *p, const operation *op, size_t first, size_t end) {
  for (; first < end; first += PANEL_WIDTH) {
    const uint8_t *panel = op->data + first * bytes_per_output(op);
    block sums = {{{0}}};
    trimmed_block trimmed;
    fetch_around(p, 0, panel, first);
    WITH_SUB_BYTE_BITS(GIVEN(project, op).bits, multiply_sub_byte(sums, p, panel, bits))
    UNROLLED(v, BLOCK_VECTORS) trimmed[0][v] = CONVERT(sums[0][v] + sums[1][v], floats);
    finish(trimmed, p, p->tokens, 1, BLOCK_VECTORS, panel + 4 * PANEL_WIDTH, first, LANES);
  }
}
