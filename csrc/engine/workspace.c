/* Lays out a workspace in the caller's memory: a tile for each thread, with its rows. */
#include "model.h"

void hdcc_place_rows(tile *t, uint8_t *buffer, size_t count) {
  const hdcc_program *program = t->program;
  /* Backwards, since a value's home is a later value, whose rows must be placed first. */
  for (size_t i = program->info.operations; i--;) {
    const operation *op = &program->operations[i];
    uint8_t **rows = rows_of(t, op);
    if (op->home) {
      uint8_t *const *outer = rows_of(t, op->home);
      for (size_t r = 0, at = op->home_at; r < count; r++) rows[r] = outer[r] + at;
    } else {
      uint8_t *first = op->borrows ? op->data : buffer + tile_rows(program) * op->rows_at;
      for (size_t r = 0, stride = op->stride; r < count; r++) rows[r] = first + r * stride;
    }
  }
}

static uint8_t *take_zeros(arena *from, size_t width) {
  uint8_t *zeros = take(from, 4 * round_up(width, ALIGNMENT));
  return zeros ? memset(zeros, 0, 4 * round_up(width, ALIGNMENT)) : NULL;
}

static void *lay_out_for_program(const void *owner, hdcc_threads threads, arena *from) {
  const hdcc_program *program = owner;
  const size_t count = MESH_TILE_ROWS;
  hdcc_workspace *workspace = take(from, sizeof *workspace + threads.count * sizeof(tile *));
  uint8_t *spare_state = take(from, program->info.state_size);
  if (workspace) *workspace = (hdcc_workspace){program, threads, spare_state};
  for (unsigned i = 0; i < threads.count; i++) {
    tile *t = take(from, sizeof *t);
    uint8_t *staged = take(from, count * round_up((size_t)program->info.width * 4, ALIGNMENT));
    uint8_t *zeros = take_zeros(from, program->widest);
    uint8_t *buffer = take(from, count * program->row_size);
    uint8_t **rows = take(from, program->info.operations * count * sizeof *rows);
    if (!workspace) continue;
    *t = (tile){.program = program, .rows = rows, .zeros = zeros, .staged = staged};
    hdcc_place_rows(t, buffer, count);
    workspace->tiles[i] = t;
  }
  return workspace;
}

/* A lane for the experts, or else for every other stage. */
static lane *lay_out_lane(const hdcc_model *model, bool of_experts, uint8_t **scratch,
                          arena *from) {
  size_t widest = 0, row_size = 0, operations = 0;
  for (const stage *s = model->entry; s; s = next_to_run(model, s)) {
    if ((s->program->role == ROLE_EXPERT) != of_experts) continue;
    if (s->program->widest > widest) widest = s->program->widest;
    if (s->program->row_size > row_size) row_size = s->program->row_size;
    if (s->program->info.operations > operations) operations = s->program->info.operations;
  }
  const size_t width = of_experts
                           ? model->end->program->info.width
                           : (size_t)larger(model->info.width, model->entry->program->info.width);
  const size_t stride = round_up(4 * width, ALIGNMENT) | ALIGNMENT;
  lane *l = take(from, sizeof *l);
  uint8_t **rows = take(from, operations * TILE_ROWS * sizeof *rows);
  uint8_t *zeros = take_zeros(from, widest), *residuals = take(from, TILE_ROWS * stride);
  uint8_t *buffer = take(from, TILE_ROWS * row_size);
  if (l) *l = (lane){.t = {.zeros = zeros, .rows = rows, .scratch = scratch}, .buffer = buffer};
  for (size_t r = 0; l && r < TILE_ROWS; r++) l->residuals[r] = residuals + r * stride;
  return l;
}

static void *lay_out_for_model(const void *owner, hdcc_threads threads, arena *from) {
  const hdcc_model *model = owner;
  hdcc_model_workspace *workspace = take(from, sizeof *workspace + threads.count * sizeof(lane *));
  uint8_t *turns = take(from, (model->info.stages + 1) * sizeof(stage_turn));
  uint8_t **scratch = take(from, threads.count * sizeof *scratch);
  const size_t vocabulary = model->info.vocabulary;
  candidate *candidates = take(from, vocabulary * sizeof *candidates);
  float *adjusted = take(from, vocabulary * sizeof *adjusted);
  uint32_t *counts = take(from, vocabulary * sizeof *counts);
  float *peaks = take(from, (vocabulary / LOGITS_IN_A_RUN + 1) * sizeof *peaks);
  if (workspace)
    *workspace = (hdcc_model_workspace){
        model,   threads,       (void *)(turns + (uintptr_t)turns % sizeof(stage_turn)),
        scratch, candidates,    adjusted,
        counts,  .peaks = peaks};
  const size_t draft_channels = 4 * (size_t)model->info.width + model->info.draft_count + 1;
  uint8_t *draft_rows = take(from, model->draft.program ? 4 * draft_channels + 2 * ALIGNMENT : 0);
  if (workspace) workspace->draft_rows = draft_rows;
  size_t scratch_size = 0;
  for (const stage *s = model->entry; s; s = next_to_run(model, s))
    if (s->program->scratch_size > scratch_size) scratch_size = s->program->scratch_size;
  for (unsigned i = 0; i < threads.count; i++) {
    uint8_t **own = scratch ? scratch + i : NULL;
    lane *l = lay_out_lane(model, false, own, from);
    lane *inner = has_experts(model) ? lay_out_lane(model, true, own, from) : NULL;
    uint8_t *room = take(from, scratch_size);
    if (!workspace) continue;
    workspace->lanes[i] = l, *own = room;
    l->t.experts = model->end, l->t.expert_lane = inner;
  }
  return workspace;
}

typedef void *layout(const void *owner, hdcc_threads threads, arena *from);
static const hdcc_threads ALONE = {1, NULL, NULL};

static size_t measure(layout *lay_out, const void *owner, const hdcc_threads *threads) {
  if (!threads) threads = &ALONE;
  if (!owner || threads->count < 1 || threads->count > MAX_THREADS) return 0;
  arena measured = {NULL, ALIGNMENT};
  lay_out(owner, *threads, &measured);
  return (size_t)measured.used == measured.used ? (size_t)measured.used : 0;
}

/* `made` is the address of the caller's pointer to the workspace. */
static hdcc_status make(layout *lay_out, const void *owner, const hdcc_threads *threads,
                        void *memory, size_t size, void *made) {
  if (!threads) threads = &ALONE;
  size_t needed = measure(lay_out, owner, threads);
  if (!needed || !made || (threads->count > 1 && !threads->run)) return HDCC_BAD_ARGUMENT;
  if (!memory || size < needed) return HDCC_NO_MEMORY;
  void *workspace = lay_out(owner, *threads, &(arena){aligned(memory), 0});
  memcpy(made, &workspace, sizeof workspace);
  return HDCC_OK;
}

size_t hdcc_workspace_size(const hdcc_program *program, const hdcc_threads *threads) {
  return measure(lay_out_for_program, program, threads);
}

hdcc_status hdcc_workspace_init(const hdcc_program *program, const hdcc_threads *threads,
                                void *memory, size_t size, hdcc_workspace **workspace) {
  return make(lay_out_for_program, program, threads, memory, size, workspace);
}

size_t hdcc_model_workspace_size(const hdcc_model *model, const hdcc_threads *threads) {
  return measure(lay_out_for_model, model, threads);
}

hdcc_status hdcc_model_workspace_init(const hdcc_model *model, const hdcc_threads *threads,
                                      void *memory, size_t size, hdcc_model_workspace **workspace) {
  return make(lay_out_for_model, model, threads, memory, size, workspace);
}
