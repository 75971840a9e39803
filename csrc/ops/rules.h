/* The description of an operation: all that the loader knows of it. */
#ifndef HDCC_RULES_H
#define HDCC_RULES_H

#include "../engine/tile.h"

#pragma GCC visibility push(hidden)

/* How far a value can lie below and above zero. */
typedef struct {
  int64_t below, above;
} range;

/* What an operation keeps of each token, in a KV cache's page and in a saved stream. If its state
 * is carried, that is nothing: the sizes are zero, and it has no `save` or `restore`. */
typedef struct {
  size_t (*page_size)(const operation *op);
  size_t (*saved_size)(const operation *op);
  void (*save)(const operation *op, const uint8_t *page, size_t slot, uint8_t *to);
  /* Returns whether the token lies in the ranges that the loader proved. */
  bool (*restore)(const operation *op, uint8_t *page, size_t slot, const uint8_t *from);
  /* NULL, or how many of the latest tokens it reads; 0 for all. */
  uint32_t (*window)(const operation *op);
} history_rules;

/* A function that returns text returns what is wrong, or NULL. */
typedef struct {
  const char *name;
  /* Sets how the result is held, and checks the arguments' types and widths. */
  const char *(*type)(operation *op);
  /* Bounds the result, from its arguments' bounds and its tables. */
  range (*range)(operation *op);

  uint32_t least_arguments, most_arguments;
  bool takes_activation; /* as its first argument */
  bool needs_model;      /* it may only be in a stage of a model */
  bool needs_block;      /* and only in one of its blocks */
  struct {
    const char *name;
    int32_t least, most;
  } parameters[MAX_PARAMETERS];

  /* If it has tables: their bytes in the file, their rules, and their layout for the kernel.
   * `pack` runs before `range`, and has room for 16 bits of each channel of any value, rounded
   * up to 128 of them. */
  uint64_t (*blob_size)(const operation *op);
  const char *(*check_blob)(const operation *op);
  size_t (*packed_size)(const hdcc_program *program, const operation *op);
  const char *(*pack)(const hdcc_program *program, operation *op, int16_t *scratch);

  /* If it has a state: its rows of 32-bit words, and whether a stored one is in the proven
   * range. */
  uint32_t (*state_rows)(const operation *op);
  bool (*state_is_sound)(const operation *op, const uint8_t *memory, int64_t position);
  const history_rules *history; /* if its result depends on earlier tokens at all */

  /* What the planner may do with it. These change only the speed. */
  bool (*borrows)(const operation *op); /* its rows can point into other values */
  uint8_t overwrites;                   /* a bit for each argument whose rows it may write into */
  bool applies_clip;                    /* its kernel honours `ceiling` and `rectifies` */
  bool by_rows;                         /* it reads only rows and positions, each on its own */
  void (*plan)(hdcc_program *program, operation *op);
} rules;

#define DESCRIBE(op, ...) \
  static const rules op##_rules = {.name = #op, .type = op##_type, .range = op##_range, __VA_ARGS__}
#define ARGUMENTS(least, most) .least_arguments = least, .most_arguments = most

const rules *hdcc_rules(opcode code);

static inline size_t state_size_of(const operation *op) {
  return 4 * (size_t)hdcc_rules(op->code)->state_rows(op) * op->width;
}

/* The bytes of its state that a model's stream cannot work out again from a history. */
static inline size_t carried_size(const operation *op) {
  const rules *of = hdcc_rules(op->code);
  return of->history && !of->history->save ? state_size_of(op) : 0;
}

/* The bytes that a tree's journal keeps of one token: for an argument, and for an operation. */
static inline size_t recorded_size(const operation *op) {
  return round_up(4 * (size_t)op->width, ALIGNMENT);
}

static inline size_t record_size_of(const operation *op) {
  size_t size = 0;
  for (uint32_t i = 0; hdcc_rules(op->code)->history && i < op->count; i++)
    size += recorded_size(op->arguments[i]);
  return size;
}

/* Makes `guest` write its rows into those of `home`, from byte `at` on, unless they have a
 * place. */
bool hdcc_place_in(operation *guest, operation *home, size_t at);

#pragma GCC visibility pop
#endif
