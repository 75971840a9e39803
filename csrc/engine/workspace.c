/* Lays out a workspace, with one tile for each thread, in the caller's memory. */
#include "tile.h"

static tile *lay_out_tile(const hdcc_program *program, arena *from) {
  size_t count = TILE_ROWS;
  tile *t = take(from, sizeof *t);
  uint8_t **rows = take(from, program->info.operations * count * sizeof *rows);
  size_t widest = round_up(program->widest, ALIGNMENT) * 4;
  uint8_t *staged = take(from, count * round_up((size_t)program->info.width * 4, ALIGNMENT));
  uint8_t *zeros = take(from, widest);
  if (t) memset(zeros, 0, widest);
  if (t) *t = (tile){.program = program, .rows = rows, .zeros = zeros, .staged = staged};
  for (size_t i = program->info.operations; i--;) { /* a home comes after what lives in it */
    const operation *op = &program->operations[i];
    uint8_t *buffer = take(from, count * op->stride);
    for (size_t r = 0; t && r < count; r++)
      rows[i * count + r] = op->home                  ? rows_of(t, op->home)[r] + op->home_at
                            : op->code == OP_CONSTANT ? op->data
                                                      : buffer + r * op->stride;
  }
  return t;
}

static hdcc_workspace *lay_out(const hdcc_program *program, hdcc_threads threads, arena *from) {
  hdcc_workspace *workspace = take(from, sizeof *workspace + threads.count * sizeof(tile *));
  uint8_t *spare_state = take(from, program->info.state_size);
  if (workspace) *workspace = (hdcc_workspace){program, threads, spare_state};
  for (unsigned i = 0; i < threads.count; i++) {
    tile *t = lay_out_tile(program, from);
    if (workspace) workspace->tiles[i] = t;
  }
  return workspace;
}

static const hdcc_threads ALONE = {1, NULL, NULL};

size_t hdcc_workspace_size(const hdcc_program *program, const hdcc_threads *threads) {
  if (!threads) threads = &ALONE;
  if (!program || threads->count < 1 || threads->count > MAX_THREADS) return 0;
  arena measured = {NULL, ALIGNMENT};
  lay_out(program, *threads, &measured);
  return (size_t)measured.used == measured.used ? (size_t)measured.used : 0;
}

hdcc_status hdcc_workspace_init(const hdcc_program *program, const hdcc_threads *threads,
                                void *memory, size_t size, hdcc_workspace **workspace) {
  if (!threads) threads = &ALONE;
  size_t needed = hdcc_workspace_size(program, threads);
  if (!needed || !workspace || (threads->count > 1 && !threads->run)) return HDCC_BAD_ARGUMENT;
  if (!memory || size < needed) return HDCC_NO_MEMORY;
  arena given = {aligned(memory), 0};
  *workspace = lay_out(program, *threads, &given);
  return HDCC_OK;
}
