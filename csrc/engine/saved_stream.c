/* Saves a model's stream as bytes, and restores one from bytes that may be anything. */
#include "model.h"

/* Where the history of a stage with that kind of page begins and ends, in a saved stream. */
typedef struct {
  size_t first, end;
} token_span;

static token_span saved_span(const hdcc_stream *stream, page_kind kind, uint8_t version) {
  if (kind == LASTING || version != SLIDING_STREAM_VERSION)
    return (token_span){0, stream->position};
  return (token_span){first_in_window(stream->model, stream->settled) * PAGE_TOKENS,
                      stream->settled};
}

static bool saves_settled(const hdcc_model *model, uint8_t version) {
  return model->carried_size || version == SLIDING_STREAM_VERSION;
}

static uint8_t newest_version(const hdcc_model *model) {
  return model->info.window ? SLIDING_STREAM_VERSION : MODEL_VERSION;
}

static uint64_t saved_size(const hdcc_stream *stream, uint8_t version) {
  const hdcc_model *model = stream->model;
  uint64_t size = sizeof(state_header) + 4u * saves_settled(model, version) + model->carried_size;
  for (page_kind kind = LASTING; kind < PAGE_KINDS; kind++) {
    const token_span span = saved_span(stream, kind, version);
    size += (uint64_t)(span.end - span.first) * model->saved_token_size[kind];
  }
  return size + DIGEST_SIZE;
}

size_t hdcc_stream_saved_size(const hdcc_stream *stream) {
  return (size_t)saved_size(stream, newest_version(stream->model));
}

/* Moves every history and carried state between the stream and `saved`, which it reads or writes in
 * order. Returns whether all that it restored was in range. */
static bool move_histories(const hdcc_stream *stream, uint8_t *saved, uint8_t version,
                           bool restoring) {
  for (const stage *s = stream->model->entry; s < stream->model->heads; s++)
    for (const operation *op = s->program->operations; op <= last_operation(s->program); op++) {
      const history_rules *history = hdcc_rules(op->code)->history;
      const size_t size = history ? history->saved_size(op) : 0;
      const token_span span = saved_span(stream, s->page_kind, version);
      for (size_t i = span.first; size && i < span.end; i++, saved += size) {
        uint8_t *page = stream->pages[s->page_kind][i / PAGE_TOKENS] + s->page_at + op->page_at;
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
  header.position = stream->position, header.version = newest_version(stream->model);
  uint8_t *at = (uint8_t *)memcpy(saved, &header, sizeof header) + sizeof header;
  for (size_t i = 0; i < stream->position; i++, at += 4) memcpy(at, token_of(stream, i), 4);
  if (saves_settled(stream->model, header.version)) write_u32(at, stream->settled), at += 4;
  move_histories(stream, at, header.version, false);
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
  const uint8_t version = header.version;
  if (version == newest_version(model)) header.version = MODEL_VERSION;
  if (memcmp(&header, &model->fresh, offsetof(state_header, position))) return HDCC_BAD_STATE;
  if (!hdcc_is_sealed(saved, size)) return HDCC_DAMAGED;
  uint8_t *tokens = (uint8_t *)(uintptr_t)saved + sizeof header; /* only ever read */
  if (header.position > smaller(model->info.context, (size - sizeof header - DIGEST_SIZE) / 4))
    return HDCC_BAD_STATE;
  uint8_t *at = tokens + 4 * (size_t)header.position;
  hdcc_stream claimed = {model, .position = header.position, .settled = header.position};
  if (saves_settled(model, version)) claimed.settled = read_u32(at), at += 4;
  if (claimed.settled > claimed.position || size != saved_size(&claimed, version))
    return HDCC_BAD_STATE;

  hdcc_stream *stream;
  hdcc_status status = hdcc_stream_create(model, &stream);
  if (status) return status;
  const token_span sliding = saved_span(&claimed, SLIDING, version);
  if (!hdcc_stream_make_room(stream, claimed.position, sliding.first, sliding.end))
    return hdcc_stream_free(stream), HDCC_NO_MEMORY;
  stream->position = claimed.position, stream->settled = claimed.settled, stream->stale = true;
  bool sound = true;
  for (size_t i = 0; i < claimed.position; i++)
    sound &= read_u32(memcpy(token_of(stream, i), tokens + 4 * i, 4)) < model->info.vocabulary;
  if (!sound || !move_histories(stream, at, version, true))
    return hdcc_stream_free(stream), HDCC_BAD_STATE;
  hdcc_stream_slide(*restored = stream);
  return HDCC_OK;
}
