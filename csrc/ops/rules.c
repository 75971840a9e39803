/* The table of descriptions, and the pieces that several of them are made of. */
#include "rules.h"

#include "ranges.h"

static const char WRONG_WIDTH[] = "its width does not follow from its arguments";
static const char NOT_Q64[] = "its arguments must be q64, and not the input";

static bool all_q64(const operation *op) {
  for (uint32_t i = 0; i < op->count; i++)
    if (op->arguments[i]->held != HELD_Q64) return false;
  return true;
}

/* Checks that the first `count` arguments are as wide as the result. */
static const char *as_wide_as(const operation *op, uint32_t count) {
  for (uint32_t i = 0; i < count; i++)
    if (op->arguments[i]->width != op->width) return WRONG_WIDTH;
  return NULL;
}

/* q32 if every argument is, and otherwise q64. */
static holding common_type(const operation *op) {
  for (uint32_t i = 0; i < op->count; i++)
    if (op->arguments[i]->held != HELD_Q32) return HELD_Q64;
  return HELD_Q32;
}

/* The type rule of an operation that maps each channel to itself. */
static const char *channel_by_channel(operation *op, holding result) {
  op->held = result;
  return as_wide_as(op, op->count);
}

static bool held_like_arguments(const operation *op) {
  for (uint32_t i = 0; i < op->count; i++)
    if (op->arguments[i]->held != op->held) return false;
  return true;
}

/* The packed size of a table with a 32-bit word for each channel. */
static size_t word_a_channel(const hdcc_program *program, const operation *op) {
  (void)program;
  return (size_t)op->width * 4;
}

#define RULES
#include "families/carried.h"
#include "families/curves.h"
#include "families/softmax.h"
#include "families/memories.h"
#include "families/activations.h"
#define WITH_OPERATIONS
#include "table.h"
#undef WITH_OPERATIONS
#undef RULES

const rules *hdcc_rules(opcode code) {
#define RULES_OF(NAME, name) &name##_rules,
  static const rules *const TABLE[OPCODES] = {EACH_OPERATION(RULES_OF)};
  return TABLE[code];
}
