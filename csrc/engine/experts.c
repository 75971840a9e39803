/* Takes some of a tile's tokens through one expert, on a lane of their own. */
#include "stages.h"

uint8_t *const *hdcc_run_expert(const tile *t, size_t expert, const operation *origin,
                                const uint8_t *rows, uint32_t count) {
  lane *l = t->expert_lane;
  enter_stage(l, &t->experts[expert], count);
  l->t.count = count;
  for (uint32_t i = 0; i < count; i++) {
    l->t.input[i] = rows_of(t, origin)[rows[i]];
    l->t.output[i] = l->residuals[i];
    l->t.position[i] = t->position[rows[i]];
  }
  hdcc_admit_tile(&l->t); /* The loader has proved that every row is within the limit. */
  hdcc_finish_tile(&l->t, 0, t->threads);
  return l->residuals;
}
