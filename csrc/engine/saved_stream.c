/* Saves a model's stream as bytes, and restores one from bytes that may be anything. */
#include "model.h"

static uint64_t saved_size(const hdcc_model *model, uint32_t tokens) {
  const size_t carried = model->carried_size;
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
  if (stream->model->carried_size) write_u32(at, stream->settled), at += 4;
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
  hdcc_status status = hdcc_stream_create(model, &stream);
  if (status) return status;
  if (!hdcc_stream_reserve(stream, header.position))
    return hdcc_stream_free(stream), HDCC_NO_MEMORY;
  stream->position = stream->settled = header.position;
  uint8_t *at = (uint8_t *)(uintptr_t)saved + sizeof header; /* only ever read */
  bool sound = true;
  for (size_t i = 0; i < header.position; i++, at += 4)
    sound &= read_u32(memcpy(token_of(stream, i), at, 4)) < model->info.vocabulary;
  if (model->carried_size) stream->settled = read_u32(at), at += 4;
  sound &= stream->settled <= stream->position;
  stream->stale = true;
  if (!sound || !move_histories(stream, at, true)) return hdcc_stream_free(stream), HDCC_BAD_STATE;
  *restored = stream;
  return HDCC_OK;
}
