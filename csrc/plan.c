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

static void keep_until(operation *op, uint32_t index) {
  if (index > op->needed_until) op->needed_until = index;
}

/* Backwards, since a value that borrows rows keeps them in use for as long as it is read. */
static void find_readers(operation *begin, operation *end) {
  for (size_t index = (size_t)(end - begin); index--;) {
    operation *op = begin + index;
    op->borrows = op->code == OP_INPUT || op->code == OP_CONSTANT ||
                  (held_like_arguments(op) &&
                   (op->code == OP_FIRST || (op->code == OP_GATHER && is_slice(op))));
    keep_until(op, op == end - 1 ? MAX_OPERATIONS : op->index);
    for (uint32_t i = 0; i < op->count; i++) {
      op->arguments[i]->readers++;
      keep_until(op->arguments[i], op->borrows ? op->needed_until : op->index);
    }
  }
}

static bool is_homeless(const operation *op) { return !op->borrows && !op->home; }

static void house(operation *guest, operation *home, size_t at) {
  guest->home = home;
  guest->home_at = at;
  guest->stride = 0;
  keep_until(home, guest->needed_until);
}

static void house_parts(operation *joined) {
  for (size_t i = 0, at = 0; i < joined->count; at += 4 * joined->arguments[i++]->width) {
    operation *part = joined->arguments[i];
    if (is_homeless(part) && part->held == joined->held) house(part, joined, at);
  }
}

static bool maps_channels(const operation *op) {
  return op->code == OP_ADD || op->code == OP_CLIP || op->code == OP_RELU || op->code == OP_BIND ||
         op->code == OP_NORMALISE || op->code == OP_PROJECT;
}

/* An operation overwrites an argument that nothing needs after it, which keeps a tile in cache. */
static void work_in_place(operation *op) {
  uint32_t end = op->code == OP_NORMALISE ? 1 : op->count;
  for (uint32_t i = op->code == OP_PROJECT; i < end; i++)
    if (is_homeless(op->arguments[i]) && op->arguments[i]->needed_until == op->index) {
      house(op->arguments[i], op, 0);
      return;
    }
}

/* A clip, and a relu after it, are applied to their argument while it is still in registers. */
static void absorb(operation *op) {
  operation *source = op->arguments[0];
  if (source->home != op || source->readers > 1) return;
  if (op->code == OP_CLIP && source->held == HELD_Q64 && maps_channels(source) &&
      source->code != OP_RELU) {
    source->ceiling = power_bits(op->parameters[0]);
    op->absorbed = true;
  } else if (op->code == OP_RELU && source->code == OP_CLIP && source->absorbed) {
    op->absorbed = source->arguments[0]->rectifies = true;
  }
}

static bool takes_sevens(const hdcc_program *program, const operation *operand) {
  return program->kernels->has_sevens && operand->weight_bits <= 7;
}

static holding holding_of_weights(const hdcc_program *program, const operation *op) {
  const operation *operand = op->arguments[0];
  if (operand->held == HELD_HALVES) return HELD_HALVES;
  if (takes_sevens(program, operand)) return op->parameters[0] <= 4 ? HELD_NIBBLES : HELD_SEVENS;
  return op->parameters[0] <= 4 && !program->kernels->has_sevens ? HELD_NIBBLES : HELD_BYTES;
}

void hdcc_plan(hdcc_program *program) {
  operation *begin = program->operations, *end = begin + program->info.operations;
  for (operation *op = begin; op < end; op++)
    if (op->code == OP_PROJECT && (uint32_t)op->parameters[0] > op->arguments[0]->weight_bits)
      op->arguments[0]->weight_bits = (uint32_t)op->parameters[0];
  find_readers(begin, end);

  for (operation *op = begin; op < end; op++) {
    if (op->weight_bits > 8) op->held = HELD_HALVES;
    if (op->width > program->widest) program->widest = op->width;
    if (op->state_at) {
      if (!program->first_stateful) program->first_stateful = op->index;
      program->last_stateful = op->index;
    }
    /* An odd number of cache lines keeps a tile's rows out of each other's sets. */
    op->stride = op->borrows ? 0 : round_up(row_size(op), ALIGNMENT) | ALIGNMENT;

    if (maps_channels(op)) {
      work_in_place(op);
      absorb(op);
    }
    if (op->code == OP_CONCATENATE) {
      house_parts(op);
    } else if (is_operand(op)) {
      op->depth = (uint32_t)round_up(op->width, 8);
      op->offset = takes_sevens(program, op) ? 128 : program->kernels->operand_offset;
      if (op->arguments[0] == begin && !program->screen) program->screen = op->index;
    } else if (op->code == OP_PROJECT) {
      op->depth = op->arguments[0]->depth;
      op->weights = holding_of_weights(program, op);
      op->run = MAX_WIDTH;
    }
  }
}
