/* Decides how a checked program runs: how values are held, and what needs no copy. */
#include "engine.h"

static bool is_slice(const operation *gather) {
  for (size_t c = 1; c < gather->width; c++)
    if (read_u16(gather->blob + 2 * c) != read_u16(gather->blob) + c) return false;
  return true;
}

static bool held_like_arguments(const operation *op) {
  for (uint32_t i = 0; i < op->count; i++)
    if (op->arguments[i]->held != op->held) return false;
  return true;
}

static size_t row_size(const operation *op) {
  if (!is_operand(op)) return (size_t)op->width * 4;
  size_t elements = round_up(op->width, ALIGNMENT);
  if (op->held == HELD_HALVES) return sizeof(operand_header) + elements * 2;
  return sizeof(operand_header) + elements * (op->parameters[2] < 0 ? 1 : LIMBS);
}

static void house_parts(const operation *joined) {
  for (size_t i = 0, at = 0; i < joined->count; at += 4 * joined->arguments[i++]->width) {
    operation *part = joined->arguments[i];
    if (part->borrows || part->home || part->held != joined->held) continue;
    part->home = joined;
    part->home_at = at;
    part->stride = 0;
  }
}

void hdcc_plan(hdcc_program *program) {
  operation *begin = program->operations, *end = begin + program->info.operations;
  for (operation *op = begin; op < end; op++)
    if (op->code == OP_PROJECT && op->parameters[0] > 8) op->arguments[0]->held = HELD_HALVES;

  for (operation *op = begin; op < end; op++) {
    if (op->width > program->widest) program->widest = op->width;
    if (op->state_at) {
      if (!program->first_stateful) program->first_stateful = op->index;
      program->last_stateful = op->index;
    }
    op->borrows = op->code == OP_INPUT || op->code == OP_CONSTANT ||
                  (held_like_arguments(op) &&
                   (op->code == OP_FIRST || (op->code == OP_GATHER && is_slice(op))));
    /* An odd number of cache lines keeps a tile's rows out of each other's sets. */
    op->stride = op->borrows ? 0 : round_up(row_size(op), ALIGNMENT) | ALIGNMENT;

    if (op->code == OP_CONCATENATE) {
      house_parts(op);
    } else if (is_operand(op)) {
      op->depth = (uint32_t)round_up(op->width, 8);
      if (op->arguments[0] == begin && !program->screen) program->screen = op->index;
    } else if (op->code == OP_PROJECT) {
      op->depth = op->arguments[0]->depth;
      op->weights = op->arguments[0]->held;
      if (op->weights == HELD_BYTES && op->parameters[0] <= 4) op->weights = HELD_NIBBLES;
      op->run = MAX_WIDTH;
    }
  }
}
