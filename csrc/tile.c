/* Takes one tile of tokens through the program. */
#include "engine.h"
#include "float_environment.h"

/* Multiply-adds below which waking a thread costs more than it saves. */
enum { WORTH_SPLITTING = 1 << 23, SHARES_PER_THREAD = 4 };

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
  uint32_t share;
} split_projection;

static void project_share(void *argument, unsigned index) {
  const split_projection *job = argument;
  uint32_t begin = index * job->share;
  float_environment callers;
  take_float_environment(&callers);
  job->t->program->kernels->project(job->t, job->op, begin,
                                    (uint32_t)smaller(begin + job->share, job->op->width));
  set_float_environment(&callers);
}

static void project(const tile *t, const operation *op, const hdcc_threads *threads) {
  const kernel_set *kernels = t->program->kernels;
  /* Below four tokens, the time goes on fetching weights. */
  uint64_t work = (uint64_t)op->width * op->depth * (t->count < 4 ? 4 : t->count);
  if (!threads || threads->count < 2 || work < WORTH_SPLITTING ||
      op->width <= kernels->panel_width) {
    kernels->project(t, op, 0, op->width);
    return;
  }
  uint32_t shares = threads->count * SHARES_PER_THREAD;
  split_projection job = {
      t, op, (uint32_t)round_up((op->width + shares - 1) / shares, kernels->panel_width)};
  threads->run(threads->context, project_share, &job, (op->width + job.share - 1) / job.share);
}

void hdcc_run_operations(tile *t, uint32_t begin, uint32_t end, const hdcc_threads *threads) {
  const hdcc_program *program = t->program;
  for (uint32_t i = begin; i < end; i++) {
    const operation *op = &program->operations[i];
    if (op->absorbed && !t->tapped) continue;
    if (op->code == OP_PROJECT)
      project(t, op, threads);
    else if (op->code != OP_INPUT && op->code != OP_CONSTANT && i != program->screen)
      program->kernels->operate(t, op);
  }
}
