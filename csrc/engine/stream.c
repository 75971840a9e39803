/* A model's stream: its pages, and copying, truncating, saving and restoring it. */
#include "model.h"

static size_t pages_for(size_t tokens) { return (tokens + PAGE_TOKENS - 1) / PAGE_TOKENS; }

static size_t carried_by(const hdcc_model *model) {
  size_t size = 0;
  for (const stage *s = model->entry; s < model->heads; s++)
    for (const operation *op = s->program->operations; op <= last_operation(s->program); op++)
      size += carried_size(op);
  return size;
}

hdcc_status hdcc_stream_create(const hdcc_model *model, hdcc_stream **created) {
  if (!model || !created) return HDCC_BAD_ARGUMENT;
  const size_t table = pages_for(model->info.context) * sizeof(uint8_t *);
  hdcc_stream *stream = *created =
      hdcc_allocate_large(&model->options, sizeof *stream + table + model->state_size + ALIGNMENT);
  if (!stream) return HDCC_NO_MEMORY;
  *stream =
      (hdcc_stream){.model = model, .options = model->options, .pages = (uint8_t **)(stream + 1)};
  stream->state = memset(aligned((uint8_t *)stream->pages + table), 0, model->state_size);
  return HDCC_OK;
}

void hdcc_stream_free(hdcc_stream *stream) {
  if (!stream) return;
  const hdcc_options options = stream->options;
  for (void *slab = stream->slabs, *before; slab; slab = before) {
    memcpy(&before, slab, sizeof before);
    hdcc_release(&options, slab);
  }
  for (int i = 0; i < MARKS; i++) hdcc_release(&options, stream->marks[i].state);
  hdcc_release(&options, stream);
}

/* It grows by at least a quarter, so that a long sequence has few slabs, and large ones. */
bool hdcc_stream_reserve(hdcc_stream *stream, size_t tokens) {
  const hdcc_model *model = stream->model;
  const size_t have = stream->page_count, needed = pages_for(tokens);
  if (needed <= have) return true;
  const size_t roomy = smaller(have + have / 4, pages_for(model->info.context));
  const size_t count = (needed > roomy ? needed : roomy) - have;
  const uint64_t size = (uint64_t)count * model->page_size + 2 * ALIGNMENT;
  uint8_t *slab = size < SIZE_MAX / 2 ? hdcc_allocate_large(&model->options, (size_t)size) : NULL;
  if (!slab) return false;
  memset(slab, 0, (size_t)size); /* kernels read whole vectors, past the last token */
  memcpy(slab, &stream->slabs, sizeof stream->slabs);
  stream->slabs = slab;
  for (size_t i = 0; i < count; i++)
    stream->pages[stream->page_count++] = aligned(slab + sizeof(void *)) + i * model->page_size;
  return true;
}

bool hdcc_set_mark(const hdcc_stream *stream, stream_mark *mark, uint32_t position,
                   const uint8_t *state) {
  if (position && !mark->state)
    mark->state = hdcc_allocate(&stream->options, stream->model->state_size);
  if (position && !mark->state) return false;
  if (position) memcpy(mark->state, state, stream->model->state_size);
  mark->position = position;
  return true;
}

hdcc_status hdcc_stream_mark(hdcc_stream *stream) {
  if (!stream) return HDCC_BAD_ARGUMENT;
  if (!carried_by(stream->model)) return HDCC_OK;
  stream_mark *mark = &stream->marks[MARK_ASKED_FOR];
  return hdcc_set_mark(stream, mark, stream->settled, stream->state) ? HDCC_OK : HDCC_NO_MEMORY;
}

/* A new stream with room for so many tokens, which it is said to hold. */
static hdcc_status stream_of_length(const hdcc_model *model, uint32_t tokens, hdcc_stream **made) {
  hdcc_status status = hdcc_stream_create(model, made);
  if (status) return status;
  (*made)->position = (*made)->settled = tokens;
  if (hdcc_stream_reserve(*made, tokens)) return HDCC_OK;
  hdcc_stream_free(*made);
  *made = NULL;
  return HDCC_NO_MEMORY;
}

hdcc_status hdcc_stream_copy(const hdcc_stream *stream, hdcc_stream **copy) {
  if (!stream) return HDCC_BAD_ARGUMENT;
  hdcc_status status = stream_of_length(stream->model, stream->position, copy);
  if (status) return status;
  for (size_t i = 0; i < pages_for(stream->position); i++)
    memcpy((*copy)->pages[i], stream->pages[i], stream->model->page_size);
  memcpy((*copy)->state, stream->state, stream->model->state_size);
  (*copy)->stale = stream->stale, (*copy)->settled = stream->settled;
  for (int i = 0; i < MARKS; i++)
    if (!hdcc_set_mark(*copy, &(*copy)->marks[i], stream->marks[i].position,
                       stream->marks[i].state))
      return hdcc_stream_free(*copy), *copy = NULL, HDCC_NO_MEMORY;
  return HDCC_OK;
}

uint32_t hdcc_stream_position(const hdcc_stream *stream) { return stream->position; }

void hdcc_stream_tokens(const hdcc_stream *stream, uint32_t *tokens) {
  for (size_t i = 0; i < stream->position; i++) tokens[i] = read_u32(token_of(stream, i));
}

hdcc_status hdcc_stream_truncate(hdcc_stream *stream, uint32_t tokens) {
  if (!stream || tokens > stream->position) return HDCC_BAD_ARGUMENT;
  stream->position = tokens;
  if (tokens >= stream->settled) return HDCC_OK;
  stream->stale = true;
  stream->settled = tokens;
  if (!carried_by(stream->model)) return HDCC_OK;
  stream_mark last = {0};
  for (stream_mark *mark = stream->marks; mark < stream->marks + MARKS; mark++) {
    if (mark->position > tokens) mark->position = 0;
    if (mark->position > last.position) last = *mark;
  }
  if ((stream->settled = last.position))
    memcpy(stream->state, last.state, stream->model->state_size);
  else
    memset(stream->state, 0, stream->model->state_size);
  return HDCC_OK;
}

static uint64_t saved_size(const hdcc_model *model, uint32_t tokens) {
  const size_t carried = carried_by(model);
  return sizeof(state_header) + (uint64_t)tokens * model->saved_token_size +
         (carried ? sizeof(uint32_t) + carried : 0) + DIGEST_SIZE;
}

size_t hdcc_stream_saved_size(const hdcc_stream *stream) {
  return (size_t)saved_size(stream->model, stream->position);
}

/* Moves every history and carried state between the stream and `saved`, which it reads or writes in
 * order. Returns whether all that it restored was in range. */
static bool move_histories(const hdcc_stream *stream, uint8_t *saved, bool restoring) {
  for (const stage *s = stream->model->entry; s < stream->model->heads; s++)
    for (const operation *op = s->program->operations; op <= last_operation(s->program); op++) {
      const history_rules *history = hdcc_rules(op->code)->history;
      const size_t size = history ? history->saved_size(op) : 0;
      for (size_t i = 0; size && i < stream->position; i++, saved += size) {
        uint8_t *page = stream->pages[i / PAGE_TOKENS] + s->page_at + op->page_at;
        if (!restoring)
          history->save(op, page, i % PAGE_TOKENS, saved);
        else if (!history->restore(op, page, i % PAGE_TOKENS, saved))
          return false;
      }
      if (!carried_size(op)) continue;
      uint8_t *memory = stream->state + s->state_at + op->state_at;
      if (restoring && !hdcc_rules(op->code)->state_is_sound(op, saved, stream->settled))
        return false;
      memcpy(restoring ? memory : saved, restoring ? saved : memory, carried_size(op));
      saved += carried_size(op);
    }
  return true;
}

void hdcc_stream_save(const hdcc_stream *stream, void *saved) {
  state_header header = stream->model->fresh;
  header.position = stream->position;
  uint8_t *at = (uint8_t *)memcpy(saved, &header, sizeof header) + sizeof header;
  for (size_t i = 0; i < stream->position; i++, at += 4) memcpy(at, token_of(stream, i), 4);
  if (carried_by(stream->model)) write_u32(at, stream->settled), at += 4;
  move_histories(stream, at, false);
  const size_t size = hdcc_stream_saved_size(stream) - DIGEST_SIZE;
  hdcc_sha256(saved, size, (uint8_t *)saved + size);
}

hdcc_status hdcc_stream_restore(const hdcc_model *model, const void *saved, size_t size,
                                hdcc_stream **restored) {
  if (!model || !saved || !restored) return HDCC_BAD_ARGUMENT;
  *restored = NULL;
  state_header header;
  if (size < sizeof header + DIGEST_SIZE) return HDCC_BAD_STATE;
  memcpy(&header, saved, sizeof header);
  if (memcmp(&header, &model->fresh, offsetof(state_header, position))) return HDCC_BAD_STATE;
  if (!hdcc_is_sealed(saved, size)) return HDCC_DAMAGED;
  if (header.position > model->info.context || size != saved_size(model, header.position))
    return HDCC_BAD_STATE;

  hdcc_stream *stream;
  hdcc_status status = stream_of_length(model, header.position, &stream);
  if (status) return status;
  uint8_t *at = (uint8_t *)(uintptr_t)saved + sizeof header; /* only ever read */
  bool sound = true;
  for (size_t i = 0; i < header.position; i++, at += 4)
    sound &= read_u32(memcpy(token_of(stream, i), at, 4)) < model->info.vocabulary;
  if (carried_by(model)) stream->settled = read_u32(at), at += 4;
  sound &= stream->settled <= stream->position;
  stream->stale = true;
  if (!sound || !move_histories(stream, at, true)) return hdcc_stream_free(stream), HDCC_BAD_STATE;
  *restored = stream;
  return HDCC_OK;
}
