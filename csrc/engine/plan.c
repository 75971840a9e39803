/* Decides where each value's rows lie in a tile, so that little is copied and a tile stays in
 * cache.
 *
 * A value either borrows its rows, as a slice does from its argument; or lives in a later value's,
 * its home; or has its own. In `c = add(a, b)`, if nothing reads `a` afterwards, `a` gets `c` as
 * its home: it is written into the rows of `c`, and the sum then overwrites it. Values with rows of
 * their own share one buffer, where two may overlap if they are never needed at the same time. */
#include "../load/load.h"

static void keep_until(operation *op, uint32_t index) {
  if (index > op->needed_until) op->needed_until = index;
}

/* Backwards, since a value that borrows rows keeps them in use for as long as it is read. */
static void find_readers(operation *begin, operation *end) {
  for (size_t index = (size_t)(end - begin); index--;) {
    operation *op = begin + index;
    const rules *of = hdcc_rules(op->code);
    op->borrows = of->borrows && of->borrows(op);
    op->needed_from = op->index;
    keep_until(op, op == end - 1 ? MAX_OPERATIONS : op->index);
    for (uint32_t i = 0; i < op->count; i++) {
      op->arguments[i]->readers++;
      keep_until(op->arguments[i], op->borrows ? op->needed_until : op->index);
    }
  }
}

bool hdcc_place_in(operation *guest, operation *home, size_t at) {
  if (guest->borrows || guest->home) return false;
  guest->home = home;
  guest->home_at = at;
  guest->stride = 0;
  keep_until(home, guest->needed_until);
  if (guest->needed_from < home->needed_from) home->needed_from = guest->needed_from;
  return true;
}

static void work_in_place(operation *op) {
  for (uint32_t i = 0; i < op->count; i++)
    if (hdcc_rules(op->code)->overwrites >> i & 1 && op->arguments[i]->needed_until == op->index &&
        hdcc_place_in(op->arguments[i], op, 0))
      return;
}

/* Gives `op` the lowest free place. `lowest` begins a list of those placed so far, in order. */
static void place_in_buffer(operation *op, operation **lowest) {
  for (const operation *other = *lowest; other; other = other->above) {
    if (other->needed_until < op->needed_from) continue;
    if (op->rows_at + op->stride <= other->rows_at) break;
    if (other->rows_at + other->stride > op->rows_at) op->rows_at = other->rows_at + other->stride;
  }
  while (*lowest && (*lowest)->rows_at < op->rows_at) lowest = &(*lowest)->above;
  op->above = *lowest;
  *lowest = op;
}

void hdcc_plan(hdcc_program *program) {
  operation *begin = program->operations, *end = begin + program->info.operations;
  find_readers(begin, end);
  for (operation *op = begin; op < end; op++) {
    if (op->width > program->widest) program->widest = op->width;
    if (hdcc_rules(op->code)->history) {
      if (!program->first_stateful) program->first_stateful = op->index;
      program->last_stateful = op->index;
    }
    op->stride = (size_t)op->width * 4;
    op->table_at = op->index * (uint32_t)tile_rows(program);
    op->idle = op->borrows && !op->count;
    work_in_place(op);
    if (hdcc_rules(op->code)->plan) hdcc_rules(op->code)->plan(program, op);
    /* An odd number of cache lines keeps a tile's rows out of each other's sets. */
    op->stride = op->borrows ? 0 : round_up(op->stride, ALIGNMENT) | ALIGNMENT;
  }
  begin[program->input_narrow].needed_from = 0;
  operation *lowest = NULL;
  for (operation *op = begin; op < end; op++) {
    if (op->stride) place_in_buffer(op, &lowest);
    if (op->rows_at + op->stride > program->row_size) program->row_size = op->rows_at + op->stride;
  }
}
