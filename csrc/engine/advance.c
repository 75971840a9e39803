/* Takes a call's tokens through a model. They are laid end to end, and cut into tiles.
 *
 * With few tokens, one tile runs at a time and the threads share each operation, so that the
 * weights are fetched once. With many, each thread takes whole tiles through every stage, and its
 * values never leave its own cache. A tile then waits only where a stage has a state, until the
 * tile before it has left that state: the threads follow one another down the model. */
#include "../platform/float_environment.h"
#include "stages.h"
#include "tree.h"

/* From this many tokens for each thread on, each thread takes whole tiles. An expert has only a
 * few of a tile's tokens, so there the threads wait for memory until their tiles are nearly full.
 */
enum { WORTH_OWN_TILES = 12, WORTH_OWN_TILES_WITH_EXPERTS = 64 };

static hdcc_status check_feed(const hdcc_model *model, const hdcc_feed *feed) {
  hdcc_stream *stream = feed->stream;
  if (!stream || stream->claimed || (feed->count && !feed->tokens) || feed->wanted > feed->count ||
      (feed->wanted && !feed->logits))
    return HDCC_BAD_ARGUMENT;
  if (stream->model != model) return HDCC_BAD_STATE;
  stream->claimed = true;
  if (feed->count > model->info.context - stream->position) return HDCC_CONTEXT_FULL;
  for (size_t i = 0; i < feed->count; i++)
    if (feed->tokens[i] >= model->info.vocabulary) return HDCC_BAD_TOKEN;
  return HDCC_OK;
}

/* If one stream cannot grow, the others give back the pages that they had gained. */
static hdcc_status reserve_pages(hdcc_feed *feeds, size_t count) {
  for (hdcc_feed *feed = feeds; feed < feeds + count; feed++) {
    if (hdcc_stream_reserve(feed->stream, feed->stream->position + feed->count)) continue;
    for (hdcc_feed *grown = feeds; grown <= feed; grown++) hdcc_stream_trim(grown->stream);
    return feed->status = HDCC_NO_MEMORY;
  }
  return HDCC_OK;
}

/* Rebuilds a mesh's memory, by running its operation over the inputs that the pages have kept. */
static void replay(tile *t, const operation *op, const hdcc_stream *stream, uint8_t *state) {
  uint8_t **inputs = rows_of(t, op->arguments[0]), *usual[TILE_ROWS];
  memcpy(usual, inputs, sizeof usual);
  memset(state + op->state_at, 0, state_size_of(op));
  for (uint32_t first = 0; first < stream->settled; first += t->count) {
    t->count = (uint32_t)smaller(TILE_ROWS, stream->settled - first);
    for (uint32_t r = 0; r < t->count; r++) {
      t->state[r] = state;
      t->position[r] = first + r;
      t->pages[r] = stream->pages[LASTING];
      inputs[r] = input_in_history(t, op, r);
    }
    t->program->kernels->run[op->code](t, op);
  }
  memcpy(inputs, usual, sizeof usual);
}

static void refresh_memories(lane *l, hdcc_stream *stream) {
  const hdcc_model *model = stream->model;
  float_environment callers;
  take_float_environment(&callers);
  for (const stage *s = model->entry; s < model->heads; s++) {
    enter_stage(l, s, TILE_ROWS);
    for (const operation *op = s->program->operations; op <= last_operation(s->program); op++)
      if (op->state_at && !carried_size(op)) replay(&l->t, op, stream, stream->state + s->state_at);
  }
  set_float_environment(&callers);
  stream->stale = false;
}

typedef struct {
  hdcc_model_workspace *workspace;
  const hdcc_feed *feeds;
  const token_tree *const *trees; /* one for each feed, or NULL */
  size_t total, rows;
  const hdcc_threads *sharing; /* the threads, if they share each operation */
  _Alignas(2 * ALIGNMENT) atomic_size_t next;
} model_call;

/* A place in a call's tokens, which only moves forward. */
typedef struct {
  const hdcc_feed *feed;
  size_t start; /* of that feed, among all the tokens */
} cursor;

static void run_model_tile(const model_call *call, lane *l, cursor *at, size_t first) {
  const hdcc_model *model = call->workspace->model;
  const uint32_t count = (uint32_t)smaller(call->rows, call->total - first);
  tile *t = &l->t;
  const hdcc_stream *streams[TILE_ROWS];
  uint8_t *logits[TILE_ROWS];
  float *hidden[TILE_ROWS];
  bool any_wanted = false;
  for (uint32_t r = 0; r < count; r++) {
    while (first + r >= at->start + at->feed->count) at->start += at->feed++->count;
    const hdcc_feed *feed = at->feed;
    const size_t index = first + r - at->start, unwanted = feed->count - feed->wanted;
    t->input[r] = t->output[r] = l->residuals[r];
    const size_t depth = call->trees ? call->trees[feed - call->feeds]->depths[index] : index;
    t->position[r] = feed->stream->settled + (uint32_t)depth;
    streams[r] = feed->stream;
    logits[r] = index < unwanted
                    ? NULL
                    : (uint8_t *)(feed->logits + (index - unwanted) * model->info.vocabulary);
    hidden[r] =
        logits[r] && feed->hidden ? feed->hidden + (index - unwanted) * model->info.width : NULL;
    any_wanted |= index >= unwanted;
    uint8_t *token = token_of(feed->stream, t->position[r]);
    if (feed->tokens) write_u32(token, feed->tokens[index]);
    embed(model, read_u32(token), l->residuals[r]);
  }

  t->count = count;
  for (const stage *s = model->entry; s < model->heads; s++) {
    enter_stage(l, s, count);
    for (uint32_t r = 0; r < count; r++)
      t->state[r] = streams[r]->state + s->state_at, t->pages[r] = streams[r]->pages[s->page_kind];
    admit_held(t);
    if (call->trees)
      hdcc_run_over_trees(t, model, s, call->trees, call->sharing);
    else if (call->sharing)
      hdcc_run_operations(t, 0, s->program->last_stateful + 1, call->sharing);
    else
      hdcc_run_in_turn(t, &call->workspace->turns[s - model->stages].rows, first, NULL);
    /* If no logits are wanted, nothing reads the last block's result. */
    if (any_wanted || s + 1 < model->heads)
      hdcc_finish_tile(t, s->program->last_stateful + 1, call->sharing);
  }

  t->count = 0;
  for (uint32_t r = 0; r < count; r++) {
    if (!logits[r]) continue;
    if (hidden[r]) memcpy(hidden[r], l->residuals[r], 4 * (size_t)model->info.width);
    t->input[t->count] = t->input[r];
    t->position[t->count] = t->position[r];
    logits[t->count++] = logits[r];
  }
  for (const stage *s = model->heads; t->count && s < model->end; s++) {
    enter_stage(l, s, t->count);
    for (uint32_t r = 0; r < t->count; r++) t->output[r] = logits[r] + 4 * (size_t)s->first_token;
    admit_held(t);
    hdcc_finish_tile(t, 0, call->sharing);
  }
}

/* Tiles are claimed in order, so whichever one a thread waits for is already running. */
static void run_model_tiles(void *argument, unsigned index) {
  model_call *call = argument;
  float_environment callers;
  take_float_environment(&callers);
  cursor at = {call->feeds, 0};
  for (size_t first; (first = atomic_fetch_add(&call->next, call->rows)) < call->total;)
    run_model_tile(call, call->workspace->lanes[index], &at, first);
  set_float_environment(&callers);
}

static void run_feeds(hdcc_model_workspace *workspace, const hdcc_feed *feeds,
                      const token_tree *const *trees, size_t total) {
  const hdcc_threads *threads = &workspace->threads;
  const size_t worth =
      has_experts(workspace->model) ? WORTH_OWN_TILES_WITH_EXPERTS : WORTH_OWN_TILES;
  const bool own_tiles = !trees && threads->count > 1 && total >= worth * threads->count;
  model_call call = {workspace, feeds, trees, total, .sharing = own_tiles ? NULL : threads};
  const size_t tiles =
      round_up((total + TILE_ROWS - 1) / TILE_ROWS, own_tiles ? threads->count : 1);
  call.rows = round_up((total + tiles - 1) / tiles, 2);
  if (round_up(call.rows, 6) * (tiles - 1) < total) call.rows = round_up(call.rows, 6);
  if (!own_tiles) {
    run_model_tiles(&call, 0);
    return;
  }
  for (uint32_t i = 0; i < workspace->model->info.stages; i++) workspace->turns[i].rows = 0;
  threads->run(threads->context, run_model_tiles, &call, threads->count);
}

/* Takes up to `most` of the tokens that a stream holds, and that its carried states lack, through
 * the model again. Whoever went back to a place is likely to do so again, so that place gets a
 * snapshot, if there is memory. */
static void settle(hdcc_model_workspace *workspace, hdcc_stream *stream, size_t most) {
  if (stream->stale) refresh_memories(workspace->lanes[0], stream);
  const hdcc_feed again = {stream, .count = smaller(stream->position - stream->settled, most)};
  if (!again.count) return;
  run_feeds(workspace, &again, NULL, again.count);
  stream->settled += (uint32_t)again.count;
  if (stream->settled == stream->position) hdcc_take_snapshot(stream, SNAPSHOT_GONE_BACK_TO);
}

hdcc_status hdcc_settle(hdcc_model_workspace *workspace, hdcc_stream *stream, size_t most) {
  if (!workspace || !stream) return HDCC_BAD_ARGUMENT;
  if (stream->model != workspace->model) return HDCC_BAD_STATE;
  most = smaller(stream->position - stream->settled, most);
  if (!hdcc_stream_reserve(stream, stream->settled + most)) return HDCC_NO_MEMORY;
  settle(workspace, stream, most);
  hdcc_stream_slide(stream);
  return HDCC_OK;
}

hdcc_status hdcc_advance_trees(hdcc_model_workspace *workspace, hdcc_feed *feeds,
                               const token_tree *const *trees, size_t count) {
  if (!workspace || (count && !feeds)) return HDCC_BAD_ARGUMENT;
  if (!count) return HDCC_OK; /* `feeds` may then be NULL */
  hdcc_status status = HDCC_OK;
  size_t total = 0;
  for (hdcc_feed *feed = feeds; feed < feeds + count; total += feed++->count) {
    feed->status = check_feed(workspace->model, feed);
    if (!status) status = feed->status;
  }
  for (size_t i = 0; i < count; i++)
    if (feeds[i].stream) feeds[i].stream->claimed = false;
  if (status || (status = reserve_pages(feeds, count))) return status;

  for (size_t i = 0; i < count; i++) settle(workspace, feeds[i].stream, SIZE_MAX);
  if (total) run_feeds(workspace, feeds, trees, total);
  for (size_t i = 0; i < count; i++) {
    hdcc_stream *stream = feeds[i].stream;
    stream->settled = stream->position += trees ? 1 : (uint32_t)feeds[i].count;
    stream->guesser = NULL;
    hdcc_stream_slide(stream);
  }
  return HDCC_OK;
}

hdcc_status hdcc_advance(hdcc_model_workspace *workspace, hdcc_feed *feeds, size_t count) {
  return hdcc_advance_trees(workspace, feeds, NULL, count);
}
