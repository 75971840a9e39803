/* Repacks the stored blobs into the layouts that the kernels read. */
#include "engine.h"

size_t hdcc_packed_size(const hdcc_program *program, const operation *op) {
  size_t row = round_up((size_t)op->width * 4, ALIGNMENT);
  switch (op->code) {
    case OP_CONSTANT:
    case OP_GATHER:
    case OP_NARROW: return row;
    case OP_PROJECT:
      return round_up(round_up(op->width, program->kernels->lanes) * bytes_per_output(op),
                      ALIGNMENT);
    default: return 0;
  }
}

/* A narrow's channel is one word: the float32 of minus its centre, whose low 9 bits are always
 * clear, and in those bits the sign and exponent fields of the float32 of 2^gain. */
static uint32_t narrow_channel(const operation *op, size_t c) {
  int gain = op->blob[2 * op->width + c];
  if (gain == MUTED) return 0;
  return float_bits(-(int16_t)read_u16(op->blob + 2 * c), op->parameters[1]) |
         power_bits(gain) >> 23;
}

void hdcc_pack(operation *op) {
  for (size_t c = 0; op->blob && c < op->width; c++) {
    if (op->code == OP_CONSTANT)
      write_u32(op->data + 4 * c,
                float_bits((int32_t)read_u32(op->blob + 4 * c), op->parameters[0]));
    if (op->code == OP_GATHER) write_u32(op->data + 4 * c, read_u16(op->blob + 2 * c));
    if (op->code == OP_NARROW) write_u32(op->data + 4 * c, narrow_channel(op, c));
  }
}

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

void hdcc_unpack_row(const operation *op, uint32_t row, int16_t *weights) {
  size_t bits = (size_t)op->parameters[0], plane_size = op->depth / 8;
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

void hdcc_pack_row(const hdcc_program *program, operation *op, uint32_t row,
                   const int16_t *weights) {
  const kernel_set *kernels = program->kernels;
  size_t across = kernels->panel_width, padded = round_up(op->width, kernels->lanes);
  while (row >= padded - padded % across) across /= 2;
  size_t step = 4 * across, depth = op->depth;
  uint8_t *lane = op->data + (row - row % across) * bytes_per_output(op) + 4 * (row % across);
  uint8_t *out = lane + 2 * step;
  int exponent = (int8_t)op->blob[op->width + row];
  int32_t total = 0;

  if (op->weights == HELD_HALVES) {
    for (size_t c = 0; c < depth; c += 2, out += step) memcpy(out, weights + c, 4);
    while (!runs_fit(weights, op->depth, op->run)) op->run /= 2;
  } else {
    bool nibbles = op->weights == HELD_NIBBLES;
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
    if (nibbles && !kernels->has_sevens) total *= 16, exponent -= 4;
  }
  write_u32(lane, (uint32_t)-total * op->arguments[0]->offset);
  write_u32(lane + step, float_bits(op->blob[row], exponent));
}
