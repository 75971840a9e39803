/* How quantised activations and weights are held for a projection. */
#ifndef HDCC_WEIGHTS_H
#define HDCC_WEIGHTS_H

#include "../engine/tile.h"

enum { LIMBS = 3, LIMB_BITS = 5, MAX_GAIN = 15, MUTED = 255 /* in place of a gain */ };

typedef struct {
  int32_t bits;
} project_parameters;

typedef struct {
  int32_t half_bits;
} project_trellis_parameters;

/* A trellis code: see docs/spec/models.md. In a group of channels each of the four strands takes
 * TRELLIS_STEPS steps, and so a whole number of bytes. */
enum { LEAST_HALF_BITS = 4, MOST_HALF_BITS = 12, TRELLIS_TERMS = 4, TRELLIS_ENTRIES = 16 };
enum { TRELLIS_STEPS = 16, TRELLIS_GROUP = 4 * TRELLIS_STEPS };

/* The loader adds a row to the levels: for each branch, the sum of its entries in the first two. */
enum { OWN_LEVELS = TRELLIS_TERMS, LEVEL_ROWS };

static inline int branch_bits(int half_bits) { return half_bits > 8 ? (half_bits + 1) / 2 : 4; }

/* The bytes of a row's four strands. */
static inline size_t strands_size(const operation *op) {
  return (size_t)(op->weights.depth / TRELLIS_STEPS) * (size_t)op->weights.half_bits;
}

/* This comes before each token's elements in a quantised activation. An escaped token has 16-bit
 * elements; where the others are bytes, its own are split into LIMBS rows of bytes, highest
 * first. */
typedef struct {
  _Alignas(ALIGNMENT) uint32_t step; /* float32 bits of what one unit of an element stands for */
  bool escaped;
} activation_header;

static inline int exponent_of(const activation_header *header) {
  return (int)(header->step >> 23) - 127;
}

static inline int64_t activation_limit(const operation *op) {
  return op->activation.bits == 8 && !op->activation.escapes ? INT8_MAX : INT16_MAX;
}

static inline bool takes_7_bit_dot(const hdcc_program *program, const operation *activation) {
  return program->kernels->has_7_bit_dot && activation->activation.weight_bits <= 7;
}

/* Only valid while loading, since it reads the file. */
static inline int row_exponent(const operation *op, size_t row) {
  return (int8_t)op->blob[op->width + row];
}

/* Weights are packed in panels of panel_width outputs, then of halves of that, down to `lanes`.
 * A panel holds, each as a 32-bit lane an output: the starting sums, the scales, then the weights.
 *
 * As bytes, 32 channels would be 8 such lines. Weights of b < 8 bits take b lines instead: the 8
 * that would share a byte's place are laid end to end down the lines, lowest bits first. With 3
 * bits, the first line has two of them and 2 bits of the third. For a kernel set with the 7-bit
 * product, each has 2^(b-1) added. A trellis code's strands run down the lines in the same way. */
static inline size_t bytes_per_output(const operation *op) {
  const size_t depth = op->weights.depth;
  if (op->weights.held == HELD_TRELLIS) return 8 + strands_size(op);
  if (op->weights.held == HELD_SUB_BYTE) return 8 + depth / 8 * (size_t)op->weights.bits;
  return 8 + (op->weights.held == HELD_NIBBLES  ? depth / 2
              : op->weights.held == HELD_HALVES ? depth * 2
                                                : depth);
}

#pragma GCC visibility push(hidden)
const char *hdcc_pack_weights(const hdcc_program *program, operation *op, int16_t *scratch);
/* Writes a row's weights, times its multiplier and exponent, as float32: they are exact. */
void hdcc_read_weights(const hdcc_program *program, const operation *op, uint32_t row, uint8_t *to);
#pragma GCC visibility pop

#endif
