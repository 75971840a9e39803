/* Reads the operation table, and checks every count, type, width, parameter and size in it. */
#include "program.h"

typedef struct {
  int32_t least, most;
} span;

static const struct {
  const char *name;
  span arguments;
  span parameters[4];
} RULES[OPCODES] = {
    [OP_INPUT] = {"input", {0, 0}, {{0, 0}}},
    [OP_CONSTANT] = {"constant", {0, 0}, {{0, 30}}},
    [OP_GATHER] = {"gather", {1, 1}, {{0, 0}}},
    [OP_CONCATENATE] = {"concatenate", {1, MAX_ARGUMENTS}, {{0, 0}}},
    [OP_ADD] = {"add", {2, 2}, {{0, 0}}},
    [OP_CLIP] = {"clip", {1, 1}, {{0, Q32_BITS}}},
    [OP_RELU] = {"relu", {1, 1}, {{0, 0}}},
    [OP_BIND] = {"bind", {2, 2}, {{0, 0}}},
    [OP_LAG] = {"lag", {1, 1}, {{1, 1024}}},
    [OP_PREFIX_MEAN] = {"prefix_mean", {1, 1}, {{0, 0}}},
    [OP_DECAY] = {"decay", {1, 1}, {{1, 24}}},
    [OP_NORMALISE] = {"normalise", {2, 2}, {{0, 0}}},
    [OP_FIRST] = {"first", {1, 2}, {{0, 0}}},
    [OP_NARROW] = {"narrow", {1, 1}, {{8, 16}, {0, 45}, {-1, 62}}},
    [OP_PROJECT] = {"project", {2, 2}, {{2, 16}}},
};

static bool within(span s, int64_t n) { return s.least <= n && n <= s.most; }

static bool all_zero(const uint8_t *bytes, size_t size) {
  while (size && !bytes[size - 1]) size--;
  return !size;
}

static const char *read_fields(hdcc_program *program, operation *op, const uint8_t *record) {
  if (!all_zero(record + 2, 2)) return "its spare bytes are not zero";
  if ((op->code == OP_INPUT) != (op->index == 0)) return "the input comes first, and once";
  op->count = record[1];
  if (!within(RULES[op->code].arguments, op->count)) return "wrong number of arguments";
  for (int i = 0; i < 4; i++) {
    op->parameters[i] = (int32_t)read_u32(record + 8 + 4 * i);
    if (!within(RULES[op->code].parameters[i], op->parameters[i]))
      return "a parameter is out of range";
  }
  if (is_operand(op) && op->parameters[0] != 8 &&
      (op->parameters[0] != 16 || op->parameters[2] >= 0))
    return "an operand has 8 or 16 bits, and only one of 8 can escape";
  for (uint32_t i = 0; i < MAX_ARGUMENTS; i++) {
    uint32_t index = read_u16(record + 24 + 2 * i);
    if (i < op->count ? index >= op->index : index != 0)
      return "an argument is not an earlier value";
    if (i < op->count) op->arguments[i] = &program->operations[index];
  }
  return NULL;
}

static const char *check_types(operation *op) {
  bool all_q32 = true, same_width = true;
  uint32_t total_width = 0;
  for (uint32_t i = 0; i < op->count; i++) {
    const operation *argument = op->arguments[i];
    if (is_operand(argument) != (op->code == OP_PROJECT && i == 0))
      return "an operand is the first argument of a projection, and nothing else";
    all_q32 &= argument->held == HELD_Q32;
    same_width &= argument->width == op->width;
    total_width += argument->width;
  }
  op->held = all_q32 ? HELD_Q32 : HELD_Q64;
  switch (op->code) {
    case OP_INPUT: op->held = HELD_RAW; break;
    case OP_CONSTANT:
    case OP_BIND: op->held = HELD_Q64; break;
    case OP_CLIP: op->held = HELD_Q32; break;
    case OP_NARROW: op->held = op->parameters[0] == 8 ? HELD_BYTES : HELD_HALVES; break;
    case OP_GATHER: same_width = true; break;
    case OP_CONCATENATE: same_width = total_width == op->width; break;
    case OP_LAG:
    case OP_PREFIX_MEAN:
    case OP_DECAY:
      if (!all_q32) return "its argument must be q32";
      break;
    case OP_NORMALISE:
      op->held = HELD_Q64;
      same_width = op->arguments[0]->width == op->width;
      break;
    case OP_PROJECT:
      if (op->arguments[1]->held != HELD_Q64) return "its addend must be q64, and not the input";
      same_width = op->arguments[1]->width == op->width;
      break;
    default: break;
  }
  return same_width ? NULL : "its width does not follow from its arguments";
}

static uint64_t blob_size(const operation *op) {
  uint64_t width = op->width;
  switch (op->code) {
    case OP_CONSTANT: return 4 * width;
    case OP_GATHER: return 2 * width;
    case OP_NARROW: return 3 * width;
    case OP_PROJECT:
      return width * (2 + (uint32_t)op->parameters[0] * ((op->arguments[0]->width + 7) / 8));
    default: return 0;
  }
}

static const char *check_blob(const operation *op) {
  for (size_t c = 0; c < op->width; c++) {
    if (op->code == OP_GATHER && read_u16(op->blob + 2 * c) >= op->arguments[0]->width)
      return "an index is past the end of its argument";
    if (op->code == OP_NARROW) {
      uint8_t gain = op->blob[2 * op->width + c];
      if (gain == MUTED ? read_u16(op->blob + 2 * c) != 0 : gain > MAX_GAIN)
        return "a gain is out of range, or a muted channel has a centre";
    }
    if (op->code == OP_PROJECT && !within((span){-100, 24}, (int8_t)op->blob[op->width + c]))
      return "a row exponent is out of range";
  }
  return NULL;
}

static uint32_t state_rows(const operation *op) {
  if (op->code == OP_LAG) return (uint32_t)op->parameters[0];
  return op->code == OP_PREFIX_MEAN ? 2 : op->code == OP_DECAY;
}

hdcc_status hdcc_decode(hdcc_program *program, const uint8_t *file, size_t *at, size_t end,
                        hdcc_detail *detail) {
  size_t channels = 0, state_size = STATE_HEADER_SIZE;
  for (uint32_t i = 0; i < program->info.operations; i++) {
    const uint8_t *record = file + HEADER_SIZE + (size_t)i * OPERATION_SIZE;
    if (record[0] >= OPCODES)
      return hdcc_refuse(detail, HDCC_MALFORMED, "operation %u: unknown opcode %d", i, record[0]);
    operation *op = &program->operations[i];
    op->index = i;
    op->code = (opcode)record[0];
    op->width = read_u32(record + 4);
    if (op->width < 1 || op->width > MAX_WIDTH)
      return hdcc_refuse(detail, HDCC_OVER_LIMIT, "operation %u: a width is 1 to %d", i, MAX_WIDTH);

    const char *fault = read_fields(program, op, record);
    if (!fault) fault = check_types(op);
    if (!fault && blob_size(op)) {
      size_t start = round_up(*at, ALIGNMENT);
      if (start + blob_size(op) > end) {
        fault = "its blob runs past the end";
      } else if (!all_zero(file + *at, start - *at)) {
        fault = "the gap before its blob is not zero";
      } else {
        op->blob = file + start;
        *at = start + (size_t)blob_size(op);
        fault = check_blob(op);
      }
    }
    if (fault)
      return hdcc_refuse(detail, HDCC_MALFORMED, "operation %u (%s): %s", i, RULES[op->code].name,
                         fault);

    if (state_rows(op)) {
      op->state_at = state_size;
      state_size += (size_t)state_rows(op) * op->width * 4;
    }
    if (op->code == OP_PROJECT)
      program->weight_count +=
          (uint64_t)round_up(op->width, 16) * round_up(op->arguments[0]->width, 8);
    channels += op->width;
    if (channels > MAX_CHANNELS || state_size > MAX_STATE_SIZE ||
        program->weight_count > MAX_WEIGHTS)
      return hdcc_refuse(detail, HDCC_OVER_LIMIT,
                         "a program may have %d channels in all, %d weights and %d bytes of state",
                         MAX_CHANNELS, MAX_WEIGHTS, MAX_STATE_SIZE);
  }

  const operation *update = &program->operations[program->info.operations - 1];
  program->info.width = program->operations[0].width;
  program->info.state_size = state_size;
  program->info.saved_state_size = state_size + DIGEST_SIZE;
  if (is_operand(update) || update->width != program->info.width)
    return hdcc_refuse(detail, HDCC_MALFORMED,
                       "the last value is not an update of the input's width");
  return HDCC_OK;
}
