/* One step of a model's draft mesh: the entry on two tokens, and then the mesh, at position 0. */
#include "../platform/float_environment.h"
#include "stages.h"

static void run_stateless(lane *l, const stage *s, uint32_t rows, const hdcc_threads *threads) {
  l->t.count = rows;
  memset(l->t.position, 0, rows * sizeof *l->t.position);
  enter_stage(l, s, rows);
  admit_held(&l->t);
  hdcc_finish_tile(&l->t, 0, threads);
}

hdcc_status hdcc_draft_step(hdcc_model_workspace *workspace, const float *hidden, uint32_t previous,
                            uint32_t token, float *next_hidden, float *logits) {
  if (!workspace || !workspace->model->draft.program || !hidden || !next_hidden || !logits)
    return HDCC_BAD_ARGUMENT;
  const hdcc_model *model = workspace->model;
  if (previous >= model->info.vocabulary || token >= model->info.vocabulary) return HDCC_BAD_TOKEN;
  const size_t size = 4 * (size_t)model->info.width;
  lane *l = workspace->lanes[0];
  uint8_t *input = workspace->draft_rows, *output = input + round_up(3 * size, ALIGNMENT);
  float_environment callers;
  take_float_environment(&callers);

  for (uint32_t r = 0; r < 2; r++) {
    embed(model, r ? token : previous, l->residuals[r]);
    l->t.input[r] = l->t.output[r] = l->residuals[r];
  }
  run_stateless(l, model->entry, 2, &workspace->threads);
  memcpy(input, hidden, size);
  for (uint32_t r = 0; r < 2; r++) memcpy(input + (r + 1) * size, l->residuals[r], size);
  l->t.input[0] = input, l->t.output[0] = output;
  run_stateless(l, &model->draft, 1, &workspace->threads);

  set_float_environment(&callers);
  memcpy(next_hidden, output, size);
  memcpy(logits, output + size, 4 * ((size_t)model->info.draft_count + 1));
  return HDCC_OK;
}
