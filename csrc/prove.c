/* Proves an interval for every value and accumulator, from the actual weights.
 * All of it is integer, so every platform accepts the same files. Each interval holds zero. */
#include "program.h"

#define Q64_LIMIT ((int64_t)1 << Q64_BITS)
#define TOO_LARGE (Q64_LIMIT + 1)

static int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static int64_t peak(const operation *op) { return larger(-op->low, op->high); }

/* a + b for magnitudes; TOO_LARGE stands for anything past the limit. */
static int64_t sum(int64_t a, int64_t b) { return a > Q64_LIMIT - b ? TOO_LARGE : a + b; }

/* Room for three trims, each of which can add one part in 2^24, and a rounding. A product needs
 * it however small it is, since it is trimmed before it is shifted down. */
static int64_t widened(int64_t n) { return n ? sum(n, (n >> 22) + 1) : 0; }
static int64_t trimmed(int64_t n) { return n <= 1 << 24 ? n : widened(n); }

/* At least a * b * 2^shift, for magnitudes. */
static int64_t product(int64_t a, int64_t b, int shift) {
  if (!a || !b) return 0;
  if (a > Q64_LIMIT || b > Q64_LIMIT) return TOO_LARGE;
  for (; a > INT32_MAX; shift++) a = (a + 1) / 2;
  for (; b > INT32_MAX; shift++) b = (b + 1) / 2;
  if (shift <= 0) return shift < -62 ? 1 : ((a * b - 1) >> -shift) + 1;
  return bit_length((uint64_t)(a * b)) + shift > Q64_BITS ? TOO_LARGE : a * b << shift;
}

static int64_t operand_limit(const operation *narrow) {
  return narrow->parameters[0] == 8 && narrow->parameters[2] < 0 ? INT8_MAX : INT16_MAX;
}

hdcc_status hdcc_prove_row(operation *op, uint32_t row, const int16_t *weights,
                           hdcc_detail *detail) {
  const operation *narrow = op->arguments[0];
  const uint8_t *gains = narrow->blob + 2 * narrow->width;
  int64_t plain = 0, gained = 0;
  for (uint32_t c = 0; c < narrow->width; c++) {
    int64_t size = magnitude(weights[c]);
    plain += size;
    gained += gains[c] == MUTED ? 0 : size << gains[c];
  }
  for (uint32_t c = narrow->width; c < op->depth; c++)
    if (weights[c])
      return hdcc_refuse(detail, HDCC_MALFORMED, "operation %u (project): padding bits are set",
                         op->index);
  op->accumulator = larger(op->accumulator, plain * operand_limit(narrow));
  /* Rounding a channel to its token's exponent at most doubles it: hence the 1. */
  int exponent = (int8_t)op->blob[op->width + row];
  op->high = larger(op->high, product(gained * op->blob[row], narrow->reach, exponent + 1));
  return HDCC_OK;
}

static bool prove_narrow(operation *op) {
  int64_t source = trimmed(peak(op->arguments[0]));
  for (size_t c = 0; c < op->width; c++) {
    int gain = op->blob[2 * op->width + c];
    if (gain == MUTED) continue;
    int64_t centre = magnitude((int16_t)read_u16(op->blob + 2 * c));
    int64_t reach = trimmed(sum(source, product(centre, 1, op->parameters[1] - gain)));
    if (product(reach, 1, gain) > Q64_LIMIT) return false;
    op->reach = larger(op->reach, reach);
  }
  op->high = operand_limit(op);
  op->low = -op->high;
  return true;
}

hdcc_status hdcc_prove(const hdcc_program *program, operation *op, hdcc_detail *detail) {
  const operation *a = op->arguments[0], *b = op->arguments[1];
  int64_t below = 0, above = 0;
  for (uint32_t i = 0; i < op->count; i++) {
    below = larger(below, -op->arguments[i]->low);
    above = larger(above, op->arguments[i]->high);
  }
  switch (op->code) {
    case OP_INPUT: below = above = (int64_t)1 << program->info.input_bits; break;
    case OP_CONSTANT:
      for (size_t c = 0; c < op->width; c++) {
        int64_t n = (int32_t)read_u32(op->blob + 4 * c) * ((int64_t)1 << op->parameters[0]);
        below = larger(below, -n);
        above = larger(above, n);
      }
      break;
    case OP_ADD:
      below = sum(-a->low, -b->low);
      above = sum(a->high, b->high);
      break;
    case OP_CLIP: {
      int64_t bound = (int64_t)1 << op->parameters[0];
      below = below < bound ? below : bound;
      above = above < bound ? above : bound;
      break;
    }
    case OP_RELU: below = 0; break;
    case OP_BIND: below = above = widened(product(peak(a), peak(b), -24)); break;
    case OP_NORMALISE: below = above = (int64_t)1 << NORMALISED_BITS; break;
    case OP_PROJECT:
      below = sum(widened(op->high), -b->low);
      above = sum(widened(op->high), b->high);
      break;
    case OP_NARROW:
      if (prove_narrow(op)) return HDCC_OK;
      above = TOO_LARGE;
      break;
    default: break; /* the rest select or average their arguments */
  }
  if (op->held == HELD_Q64) below = trimmed(below), above = trimmed(above);
  op->low = -below;
  op->high = above;
  int bits = op->held == HELD_Q32 ? Q32_BITS : Q64_BITS;
  if (peak(op) > (int64_t)1 << bits)
    return hdcc_refuse(detail, HDCC_MAY_OVERFLOW, "operation %u could pass 2^%d", op->index, bits);
  return HDCC_OK;
}
