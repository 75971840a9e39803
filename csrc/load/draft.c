/* A model's draft, which follows its last stage: a short list of tokens, and one more program. */
#include "../engine/model.h"
#include "load.h"

static hdcc_status check_draft(const hdcc_model *model, const uint8_t *bytes, size_t size,
                               draft_header *header, hdcc_detail *detail) {
  if (size < sizeof *header + DIGEST_SIZE || !hdcc_is_sealed(bytes, size))
    return hdcc_refuse(detail, HDCC_DAMAGED, "the SHA-256 does not match");
  memcpy(header, bytes, sizeof *header);
  if (memcmp(header->owner, model->info.digest, DIGEST_SIZE))
    return hdcc_refuse(detail, HDCC_MALFORMED, "it belongs to another model");
  if (!all_zero(header->spare, sizeof header->spare))
    return hdcc_refuse(detail, HDCC_MALFORMED, "the header's spare bytes are not zero");
  if (!header->count ||
      sizeof *header + 4 * (uint64_t)header->count + header->program_size + DIGEST_SIZE != size)
    return hdcc_refuse(detail, HDCC_MALFORMED, "it needs tokens and a program, which fill it");
  return HDCC_OK;
}

static hdcc_status read_short_list(hdcc_model *model, const uint8_t *stored, uint32_t count,
                                   hdcc_detail *detail) {
  uint32_t *tokens = hdcc_allocate(&model->options, 4 * (size_t)count);
  if (!tokens) return hdcc_refuse(detail, HDCC_NO_MEMORY, "no room for the short list");
  model->info.draft_tokens = memcpy(tokens, stored, 4 * (size_t)count);
  model->info.draft_count = count;
  for (uint32_t i = 0; i < count; i++)
    if (tokens[i] >= model->info.vocabulary || (i && tokens[i] <= tokens[i - 1]))
      return hdcc_refuse(detail, HDCC_MALFORMED, "its tokens must rise, and be in the vocabulary");
  return HDCC_OK;
}

static const char *join_draft(const hdcc_model *model) {
  const hdcc_program *program = model->draft.program;
  if (program->info.width != 3 * model->info.width ||
      last_operation(program)->width != model->info.width + model->info.draft_count + 1)
    return "it must take three states, and give one, a logit for each token, and one more";
  if (program->first_stateful || model->entry->program->first_stateful)
    return "neither it nor the model's entry may have a state";
  return NULL;
}

hdcc_status hdcc_load_draft(hdcc_model *model, const uint8_t *bytes, size_t size,
                            hdcc_detail *detail) {
  draft_header header = {0};
  hdcc_status status = check_draft(model, bytes, size, &header, detail);
  if (!status) status = read_short_list(model, bytes + sizeof header, header.count, detail);
  if (status) return status;
  const placement place = {model->entry->program->kernels, ROLE_HEAD, model->info.context, NULL};
  status = hdcc_load_program(bytes + sizeof header + 4 * (size_t)header.count, header.program_size,
                             &model->options, &place, &model->draft.program, detail);
  if (status) return status;
  model->info.draft_size = size;
  memcpy(model->info.draft_digest, bytes + size - DIGEST_SIZE, DIGEST_SIZE);
  const char *fault = join_draft(model);
  return fault ? hdcc_refuse(detail, HDCC_MALFORMED, "%s", fault) : HDCC_OK;
}
