/* A model's stream: its pages and snapshots, and copying and truncating it. */
#include "model.h"

static size_t pages_for(size_t tokens) { return (tokens + PAGE_TOKENS - 1) / PAGE_TOKENS; }

/* With an allocator that takes nothing back, a stream keeps its blocks for its next tokens. */
static bool can_release(const hdcc_stream *stream) {
  return !stream->options.allocate || stream->options.release;
}

static size_t kinds_of(const hdcc_model *model) { return model->info.window ? PAGE_KINDS : 1; }

static void release_last_page(hdcc_stream *stream) {
  stream->page_count--;
  for (int kind = 0; kind < PAGE_KINDS && stream->pages[kind]; kind++)
    hdcc_block_release(&stream->options, stream->pages[kind][stream->page_count]);
}

hdcc_status hdcc_stream_create(const hdcc_model *model, hdcc_stream **created) {
  if (!model || !created) return HDCC_BAD_ARGUMENT;
  const size_t count = pages_for(model->info.context), table = count * sizeof(uint8_t *);
  const size_t state_at = round_up(sizeof(hdcc_stream) + kinds_of(model) * table, ALIGNMENT);
  hdcc_stream *stream = *created = hdcc_block_create(&model->options, state_at + model->state_size);
  if (!stream) return HDCC_NO_MEMORY;
  uint8_t **pages = (uint8_t **)(stream + 1);
  *stream = (hdcc_stream){.model = model,
                          .options = model->options,
                          .pages = {pages, model->info.window ? pages + count : NULL}};
  stream->state = memset((uint8_t *)stream + state_at, 0, model->state_size);
  return HDCC_OK;
}

void hdcc_stream_free(hdcc_stream *stream) {
  if (!stream) return;
  const hdcc_options options = stream->options;
  while (stream->page_count) release_last_page(stream);
  for (int i = 0; i < SNAPSHOTS; i++) hdcc_block_release(&options, stream->snapshots[i].state);
  hdcc_block_release(&options, stream);
}

/* Kernels read whole vectors, past a page's last token, and give what they find there no weight.
 * That holds for zeros and for the tokens of any earlier text, but not for arbitrary bytes. */
static bool make_own(hdcc_stream *stream, page_kind kind, size_t index) {
  uint8_t **page = &stream->pages[kind][index], *before = *page;
  if (before && !hdcc_block_is_shared(before)) return true;
  const size_t size = stream->model->page_size[kind];
  uint8_t *own = hdcc_block_create(&stream->options, size);
  if (!own) return false;
  *page = before ? memcpy(own, before, size) : memset(own, 0, size);
  hdcc_block_release(&stream->options, before);
  return true;
}

bool hdcc_stream_make_room(hdcc_stream *stream, size_t end, size_t sliding_first,
                           size_t sliding_end) {
  const size_t first = stream->settled / PAGE_TOKENS;
  /* From the last page back, so that after a failure the shared pages are still the first ones. */
  for (size_t i = stream->page_count; i-- > first;)
    if (!make_own(stream, LASTING, i)) return false;
  for (; stream->page_count < pages_for(end); stream->page_count++) {
    for (size_t kind = 0; kind < kinds_of(stream->model); kind++)
      stream->pages[kind][stream->page_count] = NULL;
    if (!make_own(stream, LASTING, stream->page_count)) return false;
  }
  for (size_t i = sliding_first / PAGE_TOKENS; stream->pages[SLIDING] && i < pages_for(sliding_end);
       i++)
    if (!make_own(stream, SLIDING, i)) return false;
  return true;
}

bool hdcc_stream_reserve(hdcc_stream *stream, size_t end) {
  return end == stream->settled || hdcc_stream_make_room(stream, end, stream->settled, end);
}

void hdcc_stream_trim(hdcc_stream *stream) {
  while (can_release(stream) && stream->page_count > pages_for(stream->position))
    release_last_page(stream);
}

void hdcc_stream_slide(hdcc_stream *stream) {
  if (!stream->pages[SLIDING] || !can_release(stream)) return;
  const size_t back = stream->settled - smaller(stream->settled, HDCC_WAY_BACK);
  for (size_t i = 0; i < first_in_window(stream->model, back); i++) {
    bool needed = false;
    for (const snapshot *own = stream->snapshots; own < stream->snapshots + SNAPSHOTS; own++)
      needed |= i >= first_in_window(stream->model, own->position) && i < pages_for(own->position);
    if (needed) continue;
    hdcc_block_release(&stream->options, stream->pages[SLIDING][i]);
    stream->pages[SLIDING][i] = NULL;
  }
}

static bool holds_window_at(const hdcc_stream *stream, size_t tokens) {
  for (size_t i = first_in_window(stream->model, tokens);
       stream->pages[SLIDING] && i < pages_for(tokens); i++)
    if (!stream->pages[SLIDING][i]) return false;
  return true;
}

static void drop_snapshot(const hdcc_stream *stream, snapshot *dropped) {
  dropped->position = 0;
  if (!can_release(stream)) return;
  hdcc_block_release(&stream->options, dropped->state);
  dropped->state = NULL;
}

bool hdcc_take_snapshot(hdcc_stream *stream, int which) {
  snapshot *taken = &stream->snapshots[which];
  if (!stream->settled) return drop_snapshot(stream, taken), true;
  if (!taken->state || hdcc_block_is_shared(taken->state)) {
    uint8_t *own = hdcc_block_create(&stream->options, stream->model->state_size);
    if (!own) return false;
    hdcc_block_release(&stream->options, taken->state);
    taken->state = own;
  }
  memcpy(taken->state, stream->state, stream->model->state_size);
  taken->position = stream->settled;
  return true;
}

hdcc_status hdcc_stream_mark(hdcc_stream *stream) {
  if (!stream) return HDCC_BAD_ARGUMENT;
  if (!stream->model->info.snapshot_size) return HDCC_OK;
  return hdcc_take_snapshot(stream, SNAPSHOT_ASKED_FOR) ? HDCC_OK : HDCC_NO_MEMORY;
}

hdcc_status hdcc_stream_copy(const hdcc_stream *stream, hdcc_stream **made) {
  if (!stream) return HDCC_BAD_ARGUMENT;
  const hdcc_status status = hdcc_stream_create(stream->model, made);
  if (status) return status;
  hdcc_stream *copy = *made;
  copy->position = stream->position, copy->settled = stream->settled, copy->stale = stream->stale;
  copy->page_count = pages_for(stream->position);
  for (size_t kind = 0; kind < kinds_of(stream->model); kind++)
    for (size_t i = 0; i < copy->page_count; i++)
      copy->pages[kind][i] = hdcc_block_share(stream->pages[kind][i]);
  for (int i = 0; i < SNAPSHOTS; i++) {
    copy->snapshots[i] = stream->snapshots[i];
    hdcc_block_share(copy->snapshots[i].state);
  }
  memcpy(copy->state, stream->state, stream->model->state_size);
  return HDCC_OK;
}

uint32_t hdcc_stream_position(const hdcc_stream *stream) { return stream->position; }

uint32_t hdcc_stream_settled(const hdcc_stream *stream) { return stream->settled; }

void hdcc_stream_tokens(const hdcc_stream *stream, uint32_t *tokens) {
  for (size_t i = 0; i < stream->position; i++) tokens[i] = read_u32(token_of(stream, i));
}

/* Puts the carried states at the last snapshot within the stream's tokens, or else at the start. */
static void go_back_to_snapshot(hdcc_stream *stream) {
  snapshot last = {0};
  for (const snapshot *own = stream->snapshots; own < stream->snapshots + SNAPSHOTS; own++)
    if (own->position > last.position) last = *own;
  if ((stream->settled = last.position))
    memcpy(stream->state, last.state, stream->model->state_size);
  else
    memset(stream->state, 0, stream->model->state_size);
}

hdcc_status hdcc_stream_truncate(hdcc_stream *stream, uint32_t tokens) {
  if (!stream || tokens > stream->position) return HDCC_BAD_ARGUMENT;
  stream->position = tokens, stream->guesser = NULL;
  hdcc_stream_trim(stream);
  for (snapshot *own = stream->snapshots; own < stream->snapshots + SNAPSHOTS; own++)
    if (own->position > tokens) drop_snapshot(stream, own);
  if (tokens >= stream->settled) return HDCC_OK;
  stream->stale = true;
  stream->settled = tokens;
  if (stream->model->carried_size || !holds_window_at(stream, tokens)) go_back_to_snapshot(stream);
  return HDCC_OK;
}

static bool is_held_by(hdcc_stream *const *streams, size_t count, const uint8_t *sliding,
                       size_t index) {
  for (size_t i = 0; sliding && i < count; i++)
    if (streams[i]->pages[SLIDING] && index < streams[i]->page_count &&
        streams[i]->pages[SLIDING][index] == sliding)
      return true;
  return false;
}

/* The bytes that `stream` holds and that none of the `others` does. */
static size_t size_beyond(const hdcc_stream *stream, hdcc_stream *const *others, size_t count) {
  size_t shared_pages = 0, size = hdcc_block_cost(stream);
  bool shared_snapshot[SNAPSHOTS] = {false};
  for (size_t i = 0; i < count; i++) {
    const hdcc_stream *other = others[i];
    if (other == stream) return 0;
    while (shared_pages < smaller(stream->page_count, other->page_count) &&
           stream->pages[LASTING][shared_pages] == other->pages[LASTING][shared_pages])
      shared_pages++;
    for (int k = 0; k < SNAPSHOTS; k++)
      shared_snapshot[k] |= stream->snapshots[k].state == other->snapshots[k].state;
  }
  for (size_t i = shared_pages; i < stream->page_count; i++)
    size += hdcc_block_cost(stream->pages[LASTING][i]);
  for (size_t i = 0; stream->pages[SLIDING] && i < stream->page_count; i++)
    if (!is_held_by(others, count, stream->pages[SLIDING][i], i))
      size += hdcc_block_cost(stream->pages[SLIDING][i]);
  for (int k = 0; k < SNAPSHOTS; k++)
    if (!shared_snapshot[k]) size += hdcc_block_cost(stream->snapshots[k].state);
  return size;
}

size_t hdcc_streams_size(hdcc_stream *const *streams, size_t count) {
  size_t size = 0;
  for (size_t i = 0; i < count; i++) size += size_beyond(streams[i], streams, i);
  return size;
}
