/* The products of `project` for weights that are HELD_SUB_BYTE. A few tokens widen them in
 * registers, a group of tokens after another. More share a chunk that is widened just once. */

/* A group has GROUP_ROWS tokens. With wide vectors it may have BLOCK_ROWS, and even three groups
 * are faster than storing a chunk. A set with the 7-bit product gains more from its short runs. */
enum {
  GROUP_ROWS = BLOCK_ROWS < 4 ? 1 : HAS_7_BIT_DOT ? 2 : 4,
  FEW_ROWS = LANES > 8 ? 3 * BLOCK_ROWS : GROUP_ROWS
};

typedef int8_t byte_lanes __attribute__((vector_size(4 * LANES)));

/* The weights of channels 4k to 4k + 3 of a group, as bytes. `lines` are `step` bytes apart. As
 * with nibbles, a set without the 7-bit product takes each as the top of its byte. */
INLINE ints sub_byte_weights(const uint8_t *lines, size_t step, int bits, int k) {
  const uint32_t ones = 0x01010101;
  const int line = k * bits / 8, from = k * bits % 8, to = HAS_7_BIT_DOT ? 0 : 8 - bits;
  words moved = (words)load(lines + (size_t)line * step, 0, LANES);
  moved = from > to ? moved >> (from - to) : moved << (to - from);
  if (from + bits > 8) {
    const int taken = to + 8 - from;
    const words rest = (words)load(lines + (size_t)(line + 1) * step, 0, LANES) << taken;
    moved = (words)choose(splat(ones * ((1u << taken) - 1)), (ints)moved, (ints)rest);
  }
  moved &= ones * (((1u << bits) - 1) << to);
  return HAS_7_BIT_DOT ? (ints)((byte_lanes)moved - (int8_t)(1 << (bits - 1))) : (ints)moved;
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

/* Widens `depth` channels of a panel of `across` outputs. */
KERNEL void widen_chunk(uint8_t *to, const uint8_t *lines, size_t across, size_t depth, int given) {
  WITH_SUB_BYTE_BITS(given, widen_lines(to, lines, 4 * across, depth, bits))
}

/* Copies the panels of `outputs` outputs, which are those at the end of a matrix. */
KERNEL void widen_panels(uint8_t *to, const uint8_t *from, const operation *op, size_t outputs) {
  const size_t depth = op->weights.depth;
  for (size_t across = PANEL_WIDTH; across >= LANES; across /= 2) {
    if (!(outputs & across)) continue;
    memcpy(to, from, 8 * across);
    widen_chunk(to + 8 * across, from + 8 * across, across, depth, op->weights.bits);
    to += across * (8 + depth), from += across * bytes_per_output(op);
  }
}

/* Multiplies `rows` tokens, of which there are `count`: the last one is repeated. */
INLINE void multiply_sub_byte(const chunk_product *job, size_t count, int rows, int bits) {
  enum { STEP = 4 * PANEL_WIDTH };
  const holding as = HAS_7_BIT_DOT ? HELD_7_BIT : HELD_BYTES;
  const int vectors = BLOCK_VECTORS;
  const uint8_t *lines = job->weights, *tokens[BLOCK_ROWS];
  prefetcher next = prefetcher_for(job, (bits * PANEL_WIDTH + ALIGNMENT - 1) / ALIGNMENT);
  block sums;
  UNROLLED(r, rows) tokens[r] = job->activation + smaller((size_t)r, count - 1) * job->stride;
  resume_sums(sums, job, rows, vectors);
  for (size_t c = 0, depth = job->depth; c < depth; c += 32, lines += bits * STEP) {
    UNROLLED(k, 8) {
      if (k % 2) prefetch_step(&next);
      const uint8_t *own = rows > 4 ? opaque(lines) : lines; /* or gcc spills them */
      ints weights[BLOCK_VECTORS];
      UNROLLED(v, vectors) weights[v] = sub_byte_weights(own + v * VECTOR_SIZE, STEP, bits, k);
      /* A lone token has two rows of sums, which hides the instruction's latency. */
      ints(*to)[BLOCK_VECTORS] = rows == 1 ? sums + k % 2 : sums;
      EACH_SUM(r, v) to[r][v] = dot(to[r][v], tokens[r] + c + k / 2 * 8, k % 2, weights[v], as);
    }
  }
  EACH_SUM(r, v)
    if (rows == 1) sums[0][v] += sums[1][v];
  keep_sums(sums, job->sums, rows, vectors);
}

/* Each size of group is a copy of the loop for each number of bits, so there are few sizes. It may
 * write the sums of more than `count` rows. */
KERNEL void multiply_group(const chunk_product *job, size_t count, int given) {
  WITH_SUB_BYTE_BITS(given, {
    if (GROUP_ROWS == 1 || count == 1)
      multiply_sub_byte(job, 1, 1, bits);
    else if (GROUP_ROWS > 2 && LANES <= 8 && count == 2)
      multiply_sub_byte(job, 2, 2, bits);
    else if (LANES > 8 && count > GROUP_ROWS)
      multiply_sub_byte(job, count, BLOCK_ROWS, bits);
    else
      multiply_sub_byte(job, count, GROUP_ROWS, bits);
  })
}
