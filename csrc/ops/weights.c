/* Repacks a projection's bit-planes into the panels that the kernels read, and on the way bounds
 * its sums from the actual weights. A model's load is mostly this. */
#include "weights.h"

#include "ranges.h"

typedef int8_t sixteen_bytes __attribute__((vector_size(16)));
typedef uint64_t two_words __attribute__((vector_size(16)));
typedef int8_t eight_bytes __attribute__((vector_size(8)));
typedef int16_t eight_halves __attribute__((vector_size(16)));

/* Interleaves bytes `at` to `at + 7` of two vectors. */
#define BY_TURNS(at)                                                                       \
  at, at + 16, at + 1, at + 17, at + 2, at + 18, at + 3, at + 19, at + 4, at + 20, at + 5, \
      at + 21, at + 6, at + 22, at + 7, at + 23
#ifdef __clang__
#define ZIP(a, b, at) __builtin_shufflevector(a, b, BY_TURNS(at))
#else
#define ZIP(a, b, at) __builtin_shuffle(a, b, (sixteen_bytes){BY_TURNS(at)})
#endif
#define EACH(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)

/* In each word, bit j of byte i becomes bit i of byte j. */
static inline void transpose_bits(sixteen_bytes *words) {
  two_words n = (two_words)*words;
  two_words swap = (n ^ n >> 7) & 0x00aa00aa00aa00aa;
  n ^= swap ^ swap << 7;
  swap = (n ^ n >> 14) & 0x0000cccc0000cccc;
  n ^= swap ^ swap << 14;
  swap = (n ^ n >> 28) & 0x00000000f0f0f0f0;
  *words = (sixteen_bytes)(n ^ swap ^ swap << 28);
}

/* Unpacks one byte of each of 128 weights, from 16 bytes of each of 8 planes. */
static inline void unpack_bytes(sixteen_bytes v[8], const uint8_t *const planes[8], size_t at) {
  EACH(p, 8) memcpy(&v[p], planes[p] + at, sizeof *v);
  EACH(round, 3) {
    sixteen_bytes before[8];
    EACH(p, 8) before[p] = v[p];
    EACH(p, 4)
    v[2 * p] = ZIP(before[p], before[p + 4], 0), v[2 * p + 1] = ZIP(before[p], before[p + 4], 8);
  }
  EACH(p, 8) transpose_bits(&v[p]);
}

/* It reads up to 15 bytes past a plane, which the file's hash leaves room for. */
static void unpack_row(const operation *op, uint32_t row, int16_t *weights) {
  const size_t bits = (size_t)op->weights.bits, plane_size = op->weights.depth / 8;
  const uint8_t *planes[16]; /* repeating the top plane extends the sign */
  for (size_t p = 0; p < 16; p++)
    planes[p] = op->blob + 2 * op->width + (row * bits + smaller(p, bits - 1)) * plane_size;
  for (size_t at = 0; at < plane_size; at += 16) {
    sixteen_bytes low[8], high[8];
    unpack_bytes(low, planes, at);
    if (bits > 8)
      unpack_bytes(high, planes + 8, at);
    else
      EACH(p, 8) high[p] = (sixteen_bytes)(low[p] < 0);
    EACH(p, 8) {
      const sixteen_bytes halves[2] = {ZIP(low[p], high[p], 0), ZIP(low[p], high[p], 8)};
      memcpy(weights + 8 * at + 16 * p, halves, sizeof halves);
    }
  }
}

/* Where a row of a trellis code has got to in one of its strands. */
typedef struct {
  const uint8_t *bytes;
  size_t at; /* of the next byte */
  uint32_t bits, branch;
  int count; /* of `bits` that have been read and not yet taken */
  uint8_t to_next, to_one_after;
} strand;

static strand strand_at(const operation *op, const uint8_t *first) {
  const uint8_t *levels = op->weights.levels, last = levels[3 * ALIGNMENT];
  return (strand){first, .to_next = (uint8_t)(levels[2 * ALIGNMENT] + last), .to_one_after = last};
}

/* The weight of channel `c`, which is the strand's next. Its bytes are `step` apart. */
static inline int8_t next_weight(const operation *op, strand *s, size_t c, size_t step) {
  const int size = branch_bits(op->weights.half_bits);
  const int own = (op->weights.half_bits + (int)(c / 4 % 2)) / 2;
  if (s->count < own)
    s->bits |= (uint32_t)s->bytes[s->at] << s->count, s->count += 8, s->at += step;
  s->branch = (s->branch | s->bits << size) >> own & ((1u << size) - 1);
  s->bits >>= own, s->count -= own;
  const uint8_t *entry = op->weights.levels + s->branch;
  const int weight = entry[OWN_LEVELS * ALIGNMENT] + s->to_next;
  s->to_next = (uint8_t)(entry[2 * ALIGNMENT] + s->to_one_after);
  s->to_one_after = entry[3 * ALIGNMENT];
  return (int8_t)weight;
}

static const uint8_t *stored_strands(const operation *op, size_t row) {
  return op->blob + 2 * op->width + TRELLIS_TERMS * TRELLIS_ENTRIES + row * strands_size(op);
}

static void decode_row(const operation *op, uint32_t row, int16_t *weights) {
  for (size_t first = 0; first < 4; first++) {
    strand s = strand_at(op, stored_strands(op, row) + first);
    for (size_t c = first; c < op->weights.depth; c += 4) weights[c] = next_weight(op, &s, c, 4);
  }
}

static void pack_levels(const hdcc_program *program, operation *op) {
  const uint8_t *stored = op->blob + 2 * op->width;
  uint8_t *levels = op->data + round_up(op->width, program->kernels->lanes) * bytes_per_output(op);
  for (size_t i = 0; i < TRELLIS_TERMS * ALIGNMENT; i++)
    levels[i] = stored[i / ALIGNMENT * TRELLIS_ENTRIES + i % TRELLIS_ENTRIES];
  for (int i = 0, fine = branch_bits(op->weights.half_bits) - 4; i < ALIGNMENT; i++)
    levels[OWN_LEVELS * ALIGNMENT + i] = (uint8_t)(levels[i >> fine] + levels[ALIGNMENT + i]);
  op->weights.levels = levels;
}

/* `count` is a multiple of 8. */
static row_sums sums_of(const int16_t *weights, size_t count) {
  row_sums sums = {0, 0};
  for (size_t c = 0; c < count / 8 * 8; c++) {
    const int32_t weight = weights[c];
    sums.total += (uint32_t)weight;
    sums.magnitudes += (uint32_t)(weight < 0 ? -weight : weight);
  }
  return sums;
}

/* A 16-bit activation times weights whose magnitudes sum to at most 2^16 fits in 32 bits. */
static bool runs_fit(const int16_t *weights, uint32_t depth, uint32_t run) {
  for (uint32_t start = 0; start < depth; start += run) {
    int64_t total = 0;
    for (size_t c = start, stop = smaller(start + run, depth); c < stop; c++)
      total += magnitude(weights[c]);
    if (total > 1 << 16) return false;
  }
  return true;
}

/* A row's word in the first line of its panel; `*step` becomes the bytes from line to line. */
static uint8_t *lane_of(const kernel_set *kernels, const operation *op, uint32_t row,
                        size_t *step) {
  size_t across = kernels->panel_width, padded = round_up(op->width, kernels->lanes);
  while (row >= padded - padded % across) across /= 2;
  *step = 4 * across;
  return op->data + (row - row % across) * bytes_per_output(op) + 4 * (row % across);
}

static inline uint64_t low_bytes(const int16_t *eight) {
  eight_halves values;
  memcpy(&values, eight, sizeof values);
  return (uint64_t)__builtin_convertvector(values, eight_bytes);
}

/* Most kernels read a weight that is held in under 8 bits as the top of a byte, which shifts it up
 * by so many bits. */
static int shift_of(const hdcc_program *program, const operation *op) {
  if (program->kernels->has_7_bit_dot) return 0;
  if (op->weights.held == HELD_SUB_BYTE) return 8 - op->weights.bits;
  return op->weights.held == HELD_NIBBLES ? 4 : 0;
}

/* What is added to a weight that is HELD_SUB_BYTE, modulo 2^bits. */
static uint32_t raise_of(const hdcc_program *program, const operation *op) {
  return program->kernels->has_7_bit_dot ? 1u << (op->weights.bits - 1) : 0;
}

/* Packs 32 weights into `bits` words: see HELD_SUB_BYTE. */
static void pack_sub_byte(uint8_t *out, size_t step, const int16_t *weights, size_t bits,
                          uint32_t raise) {
  const uint32_t ones = 0x01010101, field = ones * ((1u << bits) - 1);
  uint32_t lines[8] = {0};
  EACH(k, 8) {
    const size_t at = (size_t)k * bits, shift = at % 8;
    const uint32_t four = (uint32_t)(low_bytes(weights + k / 2 * 8) >> k % 2 * 32);
    const uint32_t raised = (four ^ ones * raise) & field, fits = ones * (0xffu >> shift);
    lines[at / 8] |= (raised & fits) << shift;
    lines[at / 8 + 1] |= (raised & ~fits) >> (8 - shift);
  }
  for (size_t line = 0; line < bits; line++) write_u32(out + line * step, lines[line]);
}

static void pack_row(const hdcc_program *program, operation *op, uint32_t row,
                     const int16_t *weights, uint32_t total) {
  const size_t depth = op->weights.depth, bits = (size_t)op->weights.bits;
  size_t step;
  uint8_t *lane = lane_of(program->kernels, op, row, &step), *out = lane + 2 * step;
  const int shift = shift_of(program, op);
  if (op->weights.held == HELD_HALVES) {
    for (size_t c = 0; c < depth; c += 2, out += step) memcpy(out, weights + c, 4);
    while (!runs_fit(weights, op->weights.depth, op->weights.run)) op->weights.run /= 2;
    total = 0;
  } else if (op->weights.held == HELD_TRELLIS) {
    /* `copy_strands` has done the rest. */
  } else if (op->weights.held == HELD_SUB_BYTE) {
    for (size_t c = 0; c < depth; c += 32, out += bits * step)
      pack_sub_byte(out, step, weights + c, bits, raise_of(program, op));
  } else if (op->weights.held == HELD_NIBBLES) {
    for (size_t c = 0; c < depth; c += 8, out += step) {
      const uint64_t nibbles = low_bytes(weights + c) & 0x0f0f0f0f0f0f0f0f;
      write_u32(out, (uint32_t)(nibbles | nibbles >> 28));
    }
  } else {
    for (size_t c = 0; c < depth; c += 8, out += 2 * step) {
      const uint64_t eight = low_bytes(weights + c);
      write_u32(out, (uint32_t)eight), write_u32(out + step, (uint32_t)(eight >> 32));
    }
  }
  write_u32(lane, -(total << shift) * op->arguments[0]->activation.offset);
  write_u32(lane + step, float_bits(op->blob[row], row_exponent(op, row) - shift));
}

static void bound_row(operation *op, uint32_t row, const int16_t *weights, int64_t magnitudes) {
  const operation *activation = op->arguments[0];
  const uint8_t *gains = activation->activation.gains;
  int64_t gained = gains ? 0 : magnitudes;
  for (uint32_t c = 0; gains && c < activation->width; c++)
    gained += gains[c] == MUTED ? 0 : magnitude(weights[c]) << gains[c];
  op->accumulator = larger(op->accumulator, magnitudes * activation_limit(activation));
  /* Rounding a channel to its token's step at most doubles it: hence the 1. */
  op->high = larger(op->high, product(gained * op->blob[row], activation->activation.reach,
                                      row_exponent(op, row) + 1));
}

/* Fills the panel that begins at row `first`, and sums its rows. Returns how many it has. */
static uint32_t copy_strands(const kernel_set *kernels, operation *op, uint32_t first,
                             row_sums *sums) {
  size_t step;
  uint8_t *lines = lane_of(kernels, op, first, &step);
  lines += 2 * step;
  for (size_t row = 0, size = strands_size(op); row < step / 4 && first + row < op->width; row++) {
    const uint8_t *from = stored_strands(op, first + row);
    for (size_t at = 0; at < size; at += 4) memcpy(lines + at / 4 * step + 4 * row, from + at, 4);
  }
  kernels->sum_trellis(op, lines, step / 4, sums);
  return (uint32_t)step / 4;
}

static void pack_trellis(const hdcc_program *program, operation *op, int16_t *weights) {
  row_sums sums[MOST_PANEL_WIDTH];
  for (uint32_t row = 0, first = 0, end = 0; row < op->width; row++) {
    if (row == end) end += copy_strands(program->kernels, op, first = row, sums);
    if (op->arguments[0]->activation.gains) decode_row(op, row, weights);
    bound_row(op, row, weights, sums[row - first].magnitudes);
    pack_row(program, op, row, weights, sums[row - first].total);
  }
}

const char *hdcc_pack_weights(const hdcc_program *program, operation *op, int16_t *weights) {
  if (op->weights.half_bits) pack_levels(program, op);
  if (op->weights.held == HELD_TRELLIS) return pack_trellis(program, op, weights), NULL;
  for (uint32_t row = 0; row < op->width; row++) {
    (op->weights.half_bits ? decode_row : unpack_row)(op, row, weights);
    for (uint32_t c = op->arguments[0]->width; c < op->weights.depth; c++)
      if (weights[c]) return "padding bits are set";
    const row_sums sums = sums_of(weights, op->weights.depth);
    bound_row(op, row, weights, sums.magnitudes);
    pack_row(program, op, row, weights, sums.total);
  }
  return NULL;
}

static int32_t weight_at(const operation *op, const uint8_t *lines, size_t step, size_t c,
                         uint32_t raise) {
  const size_t bits = (size_t)op->weights.bits, at = c / 4 * bits;
  switch (op->weights.held) {
    case HELD_HALVES: return (int16_t)read_u16(lines + c / 2 * step + 2 * (c % 2));
    case HELD_NIBBLES: return (int8_t)(lines[c / 8 * step + c % 4] << (c & 4 ? 0 : 4)) >> 4;
    case HELD_SUB_BYTE: {
      const int32_t both = lines[at / 8 * step + c % 4] | lines[(at + bits - 1) / 8 * step + c % 4]
                                                              << 8;
      return (int8_t)(((uint32_t)both >> at % 8 ^ raise) << (8 - bits)) >> (8 - bits);
    }
    default: return (int8_t)lines[c / 4 * step + c % 4];
  }
}

void hdcc_read_weights(const hdcc_program *program, const operation *op, uint32_t row,
                       uint8_t *to) {
  size_t step;
  const uint8_t *lane = lane_of(program->kernels, op, row, &step);
  const int32_t factor = 1 << shift_of(program, op);
  const uint32_t raise = raise_of(program, op);
  float scale;
  memcpy(&scale, lane + step, sizeof scale);
  const bool coded = op->weights.held == HELD_TRELLIS;
  strand strands[4];
  for (size_t i = 0; coded && i < 4; i++) strands[i] = strand_at(op, lane + 2 * step + i);
  for (size_t c = 0; c < op->arguments[0]->width; c++) {
    const int32_t weight = coded ? next_weight(op, &strands[c % 4], c, step)
                                 : weight_at(op, lane + 2 * step, step, c, raise);
    const float exact = (float)(weight * factor) * scale;
    memcpy(to + 4 * c, &exact, sizeof exact);
  }
}
