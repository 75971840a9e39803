/* What comes before running one of a model's stages on a lane. */
#ifndef HDCC_STAGES_H
#define HDCC_STAGES_H

#include "../ops/weights.h"
#include "model.h"

static inline void enter_stage(lane *l, const stage *s, size_t rows) {
  tile *t = &l->t;
  t->program = s->program;
  /* The weights have pushed the operations out of the CPU's caches, so fetch them all at once. */
  for (size_t at = 0; at < s->program->info.operations * sizeof(operation); at += ALIGNMENT)
    __builtin_prefetch((const char *)s->program->operations + at);
  hdcc_place_rows(t, l->buffer, rows);
  t->page_at = s->page_at;
  t->fused = is_projection(last_operation(s->program));
}

static inline void embed(const hdcc_model *model, uint32_t token, uint8_t *row) {
  const stage *table = model->tables;
  while (table + 1 < model->tables_end && table[1].first_token <= token) table++;
  hdcc_read_weights(table->program, last_operation(table->program), token - table->first_token,
                    row);
}

/* Inside a model, an input past the stage's limit is clamped to it, and is not an error. */
static inline void admit_held(tile *t) {
  if (hdcc_admit_tile(t) == t->count) return;
  const uint32_t limit = input_limit(t->program);
  for (uint32_t r = 0; r < t->count; r++)
    for (size_t c = 0; c < t->program->info.width; c++) {
      uint8_t *at = (uint8_t *)(uintptr_t)t->input[r] + 4 * c;
      if ((read_u32(at) & INT32_MAX) > limit) write_u32(at, (read_u32(at) & 1u << 31) | limit);
    }
  hdcc_admit_tile(t);
}

#endif
