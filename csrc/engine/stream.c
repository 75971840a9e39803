/* A model's stream: its pages and snapshots, and copying and truncating it. */
#include "model.h"

static size_t pages_for(size_t tokens) { return (tokens + PAGE_TOKENS - 1) / PAGE_TOKENS; }

/* With an allocator that takes nothing back, a stream keeps its blocks for its next tokens. */
static bool can_release(const hdcc_stream *stream) {
  return !stream->options.allocate || stream->options.release;
}

hdcc_status hdcc_stream_create(const hdcc_model *model, hdcc_stream **created) {
  if (!model || !created) return HDCC_BAD_ARGUMENT;
  const size_t table = pages_for(model->info.context) * sizeof(uint8_t *);
  const size_t state_at = round_up(sizeof(hdcc_stream) + table, ALIGNMENT);
  hdcc_stream *stream = *created = hdcc_block_create(&model->options, state_at + model->state_size);
  if (!stream) return HDCC_NO_MEMORY;
  *stream =
      (hdcc_stream){.model = model, .options = model->options, .pages = (uint8_t **)(stream + 1)};
  stream->state = memset((uint8_t *)stream + state_at, 0, model->state_size);
  return HDCC_OK;
}

void hdcc_stream_free(hdcc_stream *stream) {
  if (!stream) return;
  const hdcc_options options = stream->options;
  for (size_t i = 0; i < stream->page_count; i++) hdcc_block_release(&options, stream->pages[i]);
  for (int i = 0; i < SNAPSHOTS; i++) hdcc_block_release(&options, stream->snapshots[i].state);
  hdcc_block_release(&options, stream);
}

/* Kernels read whole vectors, past a page's last token, and give what they find there no weight.
 * That holds for zeros and for the tokens of any earlier text, but not for arbitrary bytes. */
bool hdcc_stream_reserve(hdcc_stream *stream, size_t end) {
  if (end == stream->settled) return true;
  const size_t size = stream->model->page_size;
  /* From the last page back, so that after a failure the shared pages are still the first ones. */
  for (size_t i = stream->page_count; i-- > stream->settled / PAGE_TOKENS;) {
    uint8_t *shared = stream->pages[i];
    if (!hdcc_block_is_shared(shared)) continue;
    uint8_t *own = hdcc_block_create(&stream->options, size);
    if (!own) return false;
    stream->pages[i] = memcpy(own, shared, size);
    hdcc_block_release(&stream->options, shared);
  }
  while (stream->page_count < pages_for(end)) {
    uint8_t *page = hdcc_block_create(&stream->options, size);
    if (!page) return false;
    stream->pages[stream->page_count++] = memset(page, 0, size);
  }
  return true;
}

void hdcc_stream_trim(hdcc_stream *stream) {
  while (can_release(stream) && stream->page_count > pages_for(stream->position))
    hdcc_block_release(&stream->options, stream->pages[--stream->page_count]);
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
  if (!stream->model->carried_size) return HDCC_OK;
  return hdcc_take_snapshot(stream, SNAPSHOT_ASKED_FOR) ? HDCC_OK : HDCC_NO_MEMORY;
}

hdcc_status hdcc_stream_copy(const hdcc_stream *stream, hdcc_stream **made) {
  if (!stream) return HDCC_BAD_ARGUMENT;
  const hdcc_status status = hdcc_stream_create(stream->model, made);
  if (status) return status;
  hdcc_stream *copy = *made;
  copy->position = stream->position, copy->settled = stream->settled, copy->stale = stream->stale;
  copy->page_count = pages_for(stream->position);
  for (size_t i = 0; i < copy->page_count; i++) copy->pages[i] = hdcc_block_share(stream->pages[i]);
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
  for (snapshot *own = stream->snapshots; own < stream->snapshots + SNAPSHOTS; own++) {
    if (own->position > stream->position) drop_snapshot(stream, own);
    if (own->position > last.position) last = *own;
  }
  if ((stream->settled = last.position))
    memcpy(stream->state, last.state, stream->model->state_size);
  else
    memset(stream->state, 0, stream->model->state_size);
}

hdcc_status hdcc_stream_truncate(hdcc_stream *stream, uint32_t tokens) {
  if (!stream || tokens > stream->position) return HDCC_BAD_ARGUMENT;
  stream->position = tokens, stream->guesser = NULL;
  hdcc_stream_trim(stream);
  if (tokens >= stream->settled) return HDCC_OK;
  stream->stale = true;
  stream->settled = tokens;
  if (stream->model->carried_size) go_back_to_snapshot(stream);
  return HDCC_OK;
}

/* The bytes that `stream` holds and that none of the `others` does. */
static size_t size_beyond(const hdcc_stream *stream, hdcc_stream *const *others, size_t count) {
  size_t shared_pages = 0, size = hdcc_block_cost(stream);
  bool shared_snapshot[SNAPSHOTS] = {false};
  for (size_t i = 0; i < count; i++) {
    const hdcc_stream *other = others[i];
    if (other == stream) return 0;
    while (shared_pages < smaller(stream->page_count, other->page_count) &&
           stream->pages[shared_pages] == other->pages[shared_pages])
      shared_pages++;
    for (int k = 0; k < SNAPSHOTS; k++)
      shared_snapshot[k] |= stream->snapshots[k].state == other->snapshots[k].state;
  }
  for (size_t i = shared_pages; i < stream->page_count; i++)
    size += hdcc_block_cost(stream->pages[i]);
  for (int k = 0; k < SNAPSHOTS; k++)
    if (!shared_snapshot[k]) size += hdcc_block_cost(stream->snapshots[k].state);
  return size;
}

size_t hdcc_streams_size(hdcc_stream *const *streams, size_t count) {
  size_t size = 0;
  for (size_t i = 0; i < count; i++) size += size_beyond(streams[i], streams, i);
  return size;
}
