/* Turns a call's sequences into tiles. Short sequences share a tile, and so each pass over the
 * weights; a long one is cut into tiles that threads take in turn. */
#include "../platform/float_environment.h"
#include "tile.h"

/* Multiply-adds in a long sequence below which waking a thread costs more than it saves. */
enum { WORTH_SHARING = 1 << 23 };

static const uint8_t ELEMENT_SIZE[] = {
    [HDCC_FLOAT32] = 4, [HDCC_BFLOAT16] = 2, [HDCC_FLOAT16] = 2, [HDCC_Q24] = 8};

static bool overlaps(const hdcc_sequence *s, size_t input_row, size_t output_row) {
  uintptr_t in = (uintptr_t)s->input, out = (uintptr_t)s->output;
  if (in >= out + (s->tokens - 1) * s->output_stride + output_row ||
      out >= in + (s->tokens - 1) * s->input_stride + input_row)
    return false;
  if (s->input_stride != s->output_stride) return true;
  size_t stride = s->input_stride;
  size_t ahead = out >= in ? (out - in) % stride : stride - (in - out) % stride;
  return ahead < input_row || ahead + output_row > stride; /* else they are columns of one table */
}

/* `s` is the caller's sequence; `ready` becomes a copy with its strides filled in. */
static hdcc_status check_sequence(const tile *t, const hdcc_sequence *s, hdcc_sequence *ready) {
  const hdcc_program *program = t->program;
  size_t input_row = (size_t)program->info.width * ELEMENT_SIZE[t->formats.input];
  size_t output_row = (size_t)program->info.width * ELEMENT_SIZE[t->formats.output];
  *ready = *s;
  if (!s->input_stride) ready->input_stride = input_row;
  if (!s->output_stride) ready->output_stride = output_row;
  if (s->state && !hdcc_state_belongs(program, s->state)) return HDCC_BAD_STATE;
  if (!s->tokens) return HDCC_OK;
  if (!s->input || !s->output || ready->input_stride < input_row ||
      ready->output_stride < output_row)
    return HDCC_BAD_ARGUMENT;
  if (s->tokens > MAX_POSITION - (s->state ? hdcc_state_position(s->state) : 0))
    return HDCC_TOO_LONG;
  bool in_place = s->input == s->output && ready->input_stride == ready->output_stride &&
                  t->formats.input == t->formats.output;
  return !in_place && overlaps(ready, input_row, output_row) ? HDCC_OVERLAP : HDCC_OK;
}

/* Returns whether every value is good; if not, puts the place of the first bad one in `report`. */
static bool check_values(tile *t, const hdcc_sequence *s, hdcc_sequence *report) {
  for (size_t first = 0; first < s->tokens; first += t->count) {
    t->count = 0;
    hdcc_fill_tile(t, s, first, smaller(MESH_TILE_ROWS, s->tokens - first));
    uint32_t row = hdcc_admit_tile(t), channel = 0;
    if (row == t->count) continue;
    const uint8_t *values = rows_of(t, t->program->operations)[row];
    while (channel + 1 < t->program->info.width &&
           (read_u32(values + 4 * channel) & INT32_MAX) <= input_limit(t->program))
      channel++;
    report->status = HDCC_BAD_INPUT;
    report->bad_token = first + row;
    report->bad_channel = channel;
    return false;
  }
  return true;
}

static void move_on(const hdcc_sequence *s) { hdcc_state_move(s->state, s->tokens); }

typedef struct {
  uint32_t count;
  hdcc_sequence ready[MESH_TILE_ROWS];
  hdcc_sequence *reports[MESH_TILE_ROWS];
} short_sequences;

static bool admit_short(tile *t, const short_sequences *group) {
  t->count = 0;
  for (uint32_t i = 0; i < group->count; i++)
    if (!group->reports[i]->status) hdcc_fill_tile(t, &group->ready[i], 0, group->ready[i].tokens);
  return hdcc_admit_tile(t) == t->count;
}

static void run_short(hdcc_workspace *workspace, short_sequences *group) {
  tile *t = workspace->tiles[0];
  while (!admit_short(t, group))
    for (uint32_t i = 0; i < group->count; i++)
      check_values(t, &group->ready[i], group->reports[i]);
  hdcc_finish_tile(t, 0, &workspace->threads);
  for (uint32_t i = 0; i < group->count; i++)
    if (!group->reports[i]->status) move_on(&group->ready[i]);
  group->count = 0;
}

typedef struct {
  hdcc_workspace *workspace;
  const hdcc_sequence *s;
  size_t rows;
  atomic_bool failed;
  _Alignas(2 * ALIGNMENT) atomic_size_t next; /* tokens handed out */
  _Alignas(2 * ALIGNMENT) atomic_size_t turn; /* tokens that have left the state */
} long_sequence;

/* Tiles are claimed in order, so whichever one a thread waits for is already running. */
static void run_tiles(void *argument, unsigned index) {
  long_sequence *job = argument;
  tile *t = job->workspace->tiles[index];
  float_environment callers;
  take_float_environment(&callers);
  size_t first;
  while (!job->failed && (first = atomic_fetch_add(&job->next, job->rows)) < job->s->tokens) {
    t->count = 0;
    hdcc_fill_tile(t, job->s, first, smaller(job->rows, job->s->tokens - first));
    if (hdcc_admit_tile(t) < t->count) {
      job->failed = true;
      break;
    }
    if (!hdcc_run_in_turn(t, &job->turn, first, &job->failed)) break;
    hdcc_finish_tile(t, t->program->last_stateful + 1, NULL);
  }
  set_float_environment(&callers);
}

static void run_long(hdcc_workspace *workspace, const hdcc_sequence *s, hdcc_sequence *report) {
  const hdcc_program *program = workspace->program;
  const hdcc_threads *threads = &workspace->threads;
  tile *t = workspace->tiles[0];
  if (s->input == s->output && !check_values(t, s, report)) return;

  /* A bad value may turn up after earlier tiles have run, so they advance a copy of the state. */
  hdcc_sequence trial = *s;
  trial.state = workspace->spare_state;
  memmove(trial.state, s->state, program->info.state_size);
  long_sequence job = {.workspace = workspace, .s = &trial, .rows = MESH_TILE_ROWS};
  if (threads->count > 1 && program->weight_count * s->tokens >= WORTH_SHARING) {
    size_t tiles = round_up((s->tokens + job.rows - 1) / job.rows, threads->count);
    job.rows = round_up((s->tokens + tiles - 1) / tiles, 2);
    for (unsigned i = 1; i < threads->count; i++) {
      workspace->tiles[i]->formats = t->formats;
      workspace->tiles[i]->fused = t->fused;
    }
    threads->run(threads->context, run_tiles, &job, threads->count);
  } else {
    run_tiles(&job, 0);
  }
  if (job.failed) {
    report->status = HDCC_BAD_INPUT;
    check_values(t, s, report);
    return;
  }
  move_on(&trial);
  memmove(s->state, trial.state, program->info.state_size);
}

static void run_all(hdcc_workspace *workspace, hdcc_sequence *sequences, size_t count) {
  const hdcc_program *program = workspace->program;
  short_sequences group;
  size_t waiting = group.count = 0;
  for (hdcc_sequence *s = sequences; s < sequences + count; s++) {
    hdcc_sequence ready;
    s->status = check_sequence(workspace->tiles[0], s, &ready);
    if (s->status || !s->tokens) continue;
    if (!s->state) hdcc_state_init(program, ready.state = workspace->spare_state);
    if (s->tokens > MESH_TILE_ROWS) {
      run_long(workspace, &ready, s);
      continue;
    }
    if (waiting + s->tokens > MESH_TILE_ROWS) run_short(workspace, &group), waiting = 0;
    group.ready[group.count] = ready;
    group.reports[group.count++] = s;
    waiting += s->tokens;
    if (!s->state) run_short(workspace, &group), waiting = 0; /* there is one spare state */
  }
  if (waiting) run_short(workspace, &group);
}

hdcc_status hdcc_run(hdcc_workspace *workspace, const hdcc_formats *formats,
                     hdcc_sequence *sequences, size_t count) {
  static const hdcc_formats FLOATS = {HDCC_FLOAT32, HDCC_FLOAT32, 0};
  if (!count) return HDCC_OK;
  if (!sequences) return HDCC_BAD_ARGUMENT;
  if (!formats) formats = &FLOATS;
  if (!workspace || (unsigned)formats->input > HDCC_Q24 || (unsigned)formats->output > HDCC_Q24 ||
      magnitude(formats->input_shift) > (formats->input == HDCC_Q24 ? 2 * MAX_EXPONENT : 0)) {
    for (size_t i = 0; i < count; i++) sequences[i].status = HDCC_BAD_ARGUMENT;
    return HDCC_BAD_ARGUMENT;
  }
  tile *t = workspace->tiles[0];
  t->formats = *formats;
  t->fused = last_operation(workspace->program)->code == OP_PROJECT && formats->input != HDCC_Q24 &&
             formats->output == HDCC_FLOAT32;

  float_environment callers;
  take_float_environment(&callers);
  run_all(workspace, sequences, count);
  set_float_environment(&callers);
  for (size_t i = 0; i < count; i++)
    if (sequences[i].status) return sequences[i].status;
  return HDCC_OK;
}

hdcc_status hdcc_step(hdcc_workspace *workspace, void *state, const float *input, float *output,
                      size_t tokens) {
  hdcc_sequence s = {.state = state, .tokens = tokens, .input = input, .output = output};
  return hdcc_run(workspace, NULL, &s, 1);
}
