/* Repacks a projection's bit-planes into the panels that the kernels read, and on the way bounds
 * its sums from the actual weights. */
#include "weights.h"

#include "ranges.h"

/* Bit j of byte i becomes bit i of byte j. */
static uint64_t transpose_bits(uint64_t n) {
  uint64_t swap = (n ^ n >> 7) & 0x00aa00aa00aa00aa;
  n ^= swap ^ swap << 7;
  swap = (n ^ n >> 14) & 0x0000cccc0000cccc;
  n ^= swap ^ swap << 14;
  swap = (n ^ n >> 28) & 0x00000000f0f0f0f0;
  return n ^ swap ^ swap << 28;
}

typedef uint8_t eight_bytes __attribute__((vector_size(8)));
typedef int8_t eight_signed __attribute__((vector_size(8)));
typedef uint16_t eight_halves __attribute__((vector_size(16)));

static inline uint64_t eight_weights(const uint8_t *const planes[8], size_t at) {
  uint64_t stacked = 0;
#pragma GCC unroll 8
  for (int p = 0; p < 8; p++) stacked |= (uint64_t)planes[p][at] << 8 * p;
  return transpose_bits(stacked);
}

static void unpack_row(const operation *op, uint32_t row, int16_t *weights) {
  size_t bits = (size_t)GIVEN(project, op).bits, plane_size = op->weights.depth / 8;
  const uint8_t *planes[16]; /* repeating the top plane extends the sign */
  for (size_t p = 0; p < 16; p++)
    planes[p] = op->blob + 2 * op->width + (row * bits + smaller(p, bits - 1)) * plane_size;
  for (size_t at = 0; at < plane_size; at++) {
    uint64_t low = eight_weights(planes, at);
    eight_halves values = __builtin_convertvector((eight_signed)low, eight_halves);
    if (bits > 8)
      values = (values & 0xff) |
               __builtin_convertvector((eight_bytes)eight_weights(planes + 8, at), eight_halves)
                   << 8;
    memcpy(weights + 8 * at, &values, sizeof values);
  }
}

/* A 16-bit operand times weights whose magnitudes sum to at most 2^16 fits in 32 bits. */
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

static void pack_row(const hdcc_program *program, operation *op, uint32_t row,
                     const int16_t *weights) {
  const kernel_set *kernels = program->kernels;
  size_t step, depth = op->weights.depth;
  uint8_t *lane = lane_of(kernels, op, row, &step), *out = lane + 2 * step;
  int exponent = row_exponent(op, row);
  int32_t total = 0;

  if (op->weights.held == HELD_HALVES) {
    for (size_t c = 0; c < depth; c += 2, out += step) memcpy(out, weights + c, 4);
    while (!runs_fit(weights, op->weights.depth, op->weights.run)) op->weights.run /= 2;
  } else {
    bool nibbles = op->weights.held == HELD_NIBBLES;
    for (size_t c = 0; c < depth; c += 8, out += nibbles ? step : 2 * step) {
      eight_halves values;
      memcpy(&values, weights + c, sizeof values);
      uint64_t bytes = (uint64_t)__builtin_convertvector(values, eight_bytes);
      uint32_t low = (uint32_t)bytes, high = (uint32_t)(bytes >> 32);
      write_u32(out, nibbles ? (low & 0x0f0f0f0f) | (high & 0x0f0f0f0f) << 4 : low);
      if (!nibbles) write_u32(out + step, high);
      for (size_t i = 0; i < 8; i++) total += weights[c + i];
    }
    /* Most kernels read a nibble as the top of a byte, which is 16 times its value. */
    if (nibbles && !kernels->has_7_bit_dot) total *= 16, exponent -= 4;
  }
  write_u32(lane, (uint32_t)-total * op->arguments[0]->operand.offset);
  write_u32(lane + step, float_bits(op->blob[row], exponent));
}

static void bound_row(operation *op, uint32_t row, const int16_t *weights) {
  const operation *operand = op->arguments[0];
  const uint8_t *gains = operand->operand.gains;
  int64_t plain = 0, gained = 0;
  for (uint32_t c = 0; c < operand->width; c++) {
    int64_t size = magnitude(weights[c]);
    plain += size;
    gained += !gains ? size : gains[c] == MUTED ? 0 : size << gains[c];
  }
  op->accumulator = larger(op->accumulator, plain * operand_limit(operand));
  /* Rounding a channel to its token's step at most doubles it: hence the 1. */
  op->high = larger(
      op->high, product(gained * op->blob[row], operand->operand.reach, row_exponent(op, row) + 1));
}

const char *hdcc_pack_weights(const hdcc_program *program, operation *op, int16_t *weights) {
  for (uint32_t row = 0; row < op->width; row++) {
    unpack_row(op, row, weights);
    for (uint32_t c = op->arguments[0]->width; c < op->weights.depth; c++)
      if (weights[c]) return "padding bits are set";
    bound_row(op, row, weights);
    pack_row(program, op, row, weights);
  }
  return NULL;
}

void hdcc_read_weights(const hdcc_program *program, const operation *op, uint32_t row,
                       uint8_t *to) {
  size_t step;
  const uint8_t *lane = lane_of(program->kernels, op, row, &step), *lines = lane + 2 * step;
  const uint32_t scale = read_u32(lane + step); /* of 8 significant bits */
  const int32_t multiplier = scale ? (int32_t)(scale >> 16 & 0x7f) | 0x80 : 0;
  const bool as_top = op->weights.held == HELD_NIBBLES && !program->kernels->has_7_bit_dot;
  const int exponent = length_of(scale) - 8 + (as_top ? 4 : 0);
  for (size_t c = 0; c < op->arguments[0]->width; c++) {
    int32_t weight;
    if (op->weights.held == HELD_HALVES)
      weight = (int16_t)read_u16(lines + c / 2 * step + 2 * (c % 2));
    else if (op->weights.held == HELD_NIBBLES)
      weight = (int8_t)(lines[c / 8 * step + c % 4] << (c & 4 ? 0 : 4)) >> 4;
    else
      weight = (int8_t)lines[c / 4 * step + c % 4];
    write_u32(to + 4 * c, float_bits(weight * multiplier, exponent));
  }
}
