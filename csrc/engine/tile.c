/* Takes one tile of tokens through a program. */
#include "tile.h"

#include "../ops/rules.h"
#include "../platform/float_environment.h"

void hdcc_fill_tile(tile *t, const hdcc_sequence *s, size_t first, size_t tokens) {
  uint32_t position = hdcc_state_position(s->state);
  for (size_t token = first; token < first + tokens; token++, t->count++) {
    t->input[t->count] = (const uint8_t *)s->input + token * s->input_stride;
    t->output[t->count] = (uint8_t *)s->output + token * s->output_stride;
    t->state[t->count] = s->state;
    t->position[t->count] = position + (uint32_t)token;
  }
}

uint32_t hdcc_admit_tile(tile *t) {
  t->program->kernels->admit(t);
  uint32_t row = 0, limit = input_limit(t->program);
  while (row < t->count && t->peak[row] <= limit) row++;
  return row;
}

typedef struct {
  const tile *t;
  const operation *op;
  kernel_part *part;
  unsigned parts;
} shared_operation;

static void run_part(void *argument, unsigned index) {
  const shared_operation *job = argument;
  float_environment callers;
  take_float_environment(&callers);
  job->part(job->t, job->op, index, job->parts);
  set_float_environment(&callers);
}

void hdcc_share(const tile *t, const operation *op, kernel_part *part, unsigned parts) {
  shared_operation job = {t, op, part, parts};
  t->threads->run(t->threads->context, run_part, &job, parts);
}

/* Channels in a tile's residual stream, from which the threads gain by splitting its rows. */
enum { WORTH_SPLITTING_ROWS = 1 << 14 };

/* Runs an operation on a share of the rows. Each operation gives a thread the same share, so that
 * the values stay in its cache. */
static void run_rows(const tile *t, const operation *op, unsigned part, unsigned parts) {
  const uint32_t first = t->count * part / parts;
  tile own; /* not zeroed: such an operation reads nothing else */
  own.program = t->program;
  own.tapped = t->tapped;
  own.count = t->count * (part + 1) / parts - first;
  own.rows = t->rows + first;
  memcpy(own.position, t->position + first, own.count * sizeof *own.position);
  t->program->kernels->run[op->code](&own, op);
}

void hdcc_run_operations(tile *t, uint32_t begin, uint32_t end, const hdcc_threads *threads) {
  const hdcc_program *program = t->program;
  t->threads = threads && threads->count > 1 ? threads : NULL;
  const bool splits_rows = t->threads && program->role && t->count > 1 &&
                           t->count * program->info.width >= WORTH_SPLITTING_ROWS;
  for (uint32_t i = begin; i < end; i++) {
    const operation *op = &program->operations[i];
    if (op->idle || (op->absorbed && !t->tapped)) continue;
    if (splits_rows && hdcc_rules(op->code)->by_rows && !op->borrows)
      hdcc_share(t, op, run_rows, (unsigned)smaller(t->count, threads->count));
    else
      program->kernels->run[op->code](t, op);
  }
}

void hdcc_finish_tile(tile *t, uint32_t begin, const hdcc_threads *threads) {
  hdcc_run_operations(t, begin, t->program->info.operations, threads);
  if (!t->fused) t->program->kernels->emit(t);
}

bool hdcc_run_in_turn(tile *t, atomic_size_t *turn, size_t first, const atomic_bool *failed) {
  const hdcc_program *program = t->program;
  if (program->first_stateful) {
    hdcc_run_operations(t, 0, program->first_stateful, NULL);
    for (unsigned spins = 0; *turn != first; hdcc_relax(&spins))
      if (failed && *failed) return false;
    hdcc_run_operations(t, program->first_stateful, program->last_stateful + 1, NULL);
    *turn = first + t->count;
  }
  return true;
}
