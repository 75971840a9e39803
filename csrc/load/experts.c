/* Checks that a model's experts suit the blocks that call on them. */
#include "../engine/model.h"
#include "load.h"

const char *hdcc_check_experts(const hdcc_model *model) {
  const stage *experts = model->end;
  for (const stage *s = experts; s < model->experts_end; s++) {
    const hdcc_info *info = &s->program->info;
    if (info->width != experts->program->info.width ||
        last_operation(s->program)->width != info->width)
      return "the experts must all take and give one width";
    if (s->program->first_stateful || info->exponent != 24 || info->input_bits != MAX_INPUT_BITS)
      return "an expert must have no state, a scale of 2^24, and an input of 46 bits";
  }
  /* No expert serves twice, so that a token's work is bounded by the file's size. */
  size_t used = 0;
  for (const stage *s = model->entry; s < model->heads; s++)
    for (const operation *op = s->program->operations; op <= last_operation(s->program); op++) {
      if (op->code != OP_EXPERTS) continue;
      if ((size_t)op->parameters[0] < used) return "the blocks must use the experts in order";
      used = (size_t)op->parameters[0] + op->arguments[1]->width;
      if (used > (size_t)(model->experts_end - experts) ||
          op->width != experts->program->info.width)
        return "a block calls on experts that are missing, or of another width";
    }
  return NULL;
}
