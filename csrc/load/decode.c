/* Reads the operation table, and holds every count, type, width, parameter and size in it to the
 * operation's description. */
#include "load.h"

static const char *read_arguments(hdcc_program *program, operation *op,
                                  const stored_operation *stored) {
  const rules *of = hdcc_rules(op->code);
  if (!all_zero(stored->spare, sizeof stored->spare)) return "its spare bytes are not zero";
  if ((op->code == OP_INPUT) != (op->index == 0)) return "the input comes first, and once";
  if (of->needs_model && !program->role) return "it may only be in a stage of a whole model";
  if (of->needs_block && program->role != ROLE_BLOCK) return "it may only be in a block";
  op->count = stored->count;
  if (op->count < of->least_arguments || op->count > of->most_arguments)
    return "it has the wrong number of arguments";
  for (uint32_t i = 0; i < MAX_ARGUMENTS; i++) {
    uint32_t index = stored->arguments[i];
    if (i < op->count ? index >= op->index : index != 0)
      return "an argument is not an earlier value";
    if (i >= op->count) continue;
    op->arguments[i] = &program->operations[index];
    if (is_activation(op->arguments[i]) != (of->takes_activation && i == 0))
      return "a quantised activation is only ever the first argument of a projection";
  }
  return NULL;
}

static hdcc_status read_parameters(operation *op, const stored_operation *stored,
                                   hdcc_detail *detail) {
  const rules *of = hdcc_rules(op->code);
  for (int i = 0; i < MAX_PARAMETERS; i++) {
    const int32_t given = op->parameters[i] = stored->parameters[i];
    if (given >= of->parameters[i].least && given <= of->parameters[i].most) continue;
    if (!of->parameters[i].name)
      return malformed_operation(op, "an unused parameter is not zero", detail);
    return hdcc_refuse(detail, HDCC_MALFORMED, "operation %u (%s): `%s` is %d, and not %d to %d",
                       op->index, of->name, of->parameters[i].name, (int)given,
                       (int)of->parameters[i].least, (int)of->parameters[i].most);
  }
  return HDCC_OK;
}

static const char *read_blob(operation *op, const uint8_t *file, size_t *at, size_t end) {
  const rules *of = hdcc_rules(op->code);
  if (!of->blob_size) return NULL;
  size_t start = round_up(*at, ALIGNMENT);
  if (start + of->blob_size(op) > end) return "its blob runs past the end";
  if (!all_zero(file + *at, start - *at)) return "the gap before its blob is not zero";
  op->blob = file + start;
  *at = start + (size_t)of->blob_size(op);
  return of->check_blob ? of->check_blob(op) : NULL;
}

hdcc_status hdcc_decode(hdcc_program *program, const uint8_t *file, size_t *at, size_t end,
                        hdcc_detail *detail) {
  size_t channels = 0, state_size = sizeof(state_header);
  for (uint32_t i = 0; i < program->info.operations; i++) {
    stored_operation stored;
    memcpy(&stored, file + sizeof(program_header) + i * sizeof stored, sizeof stored);
    if (stored.code >= OPCODES)
      return hdcc_refuse(detail, HDCC_MALFORMED, "operation %u: unknown code %d", i, stored.code);
    if (stored.width < 1 || stored.width > MAX_WIDTH)
      return hdcc_refuse(detail, HDCC_OVER_LIMIT, "operation %u: a width is 1 to %d", i, MAX_WIDTH);
    operation *op = &program->operations[i];
    *op = (operation){.code = (opcode)stored.code, .index = i, .width = stored.width};
    const rules *of = hdcc_rules(op->code);

    hdcc_status status = read_parameters(op, &stored, detail);
    if (status) return status;
    const char *fault = read_arguments(program, op, &stored);
    if (!fault) fault = of->type(op);
    if (!fault) fault = read_blob(op, file, at, end);
    if (fault) return malformed_operation(op, fault, detail);

    if (of->state_rows) {
      /* A mesh's own state is a stored record, with no gaps. */
      op->state_at = program->role ? round_up(state_size, ALIGNMENT) : state_size;
      state_size = op->state_at + (size_t)of->state_rows(op) * op->width * 4;
    }
    if (of->history && program->role) {
      op->page_at = program->page_size;
      program->page_size += round_up(of->history->page_size(op), ALIGNMENT);
      program->saved_token_size += of->history->saved_size(op);
    }
    program->weight_count += (uint64_t)round_up(op->width, 16) * op->weights.depth;
    channels += op->width;
    if (channels > MAX_CHANNELS || state_size > MAX_STATE_SIZE ||
        program->weight_count > MAX_WEIGHTS || program->page_size > MAX_FILE_SIZE)
      return hdcc_refuse(detail, HDCC_OVER_LIMIT,
                         "a program may have %d channels in all, %d weights and %d bytes of state",
                         MAX_CHANNELS, MAX_WEIGHTS, MAX_STATE_SIZE);
  }

  const operation *update = last_operation(program);
  program->info.width = program->operations[0].width;
  program->info.state_size = state_size;
  program->info.saved_state_size = state_size + DIGEST_SIZE;
  if (is_activation(update) || (adds_to_input(program) && update->width != program->info.width))
    return hdcc_refuse(detail, HDCC_MALFORMED,
                       "the last value is not an update of the input's width");
  return HDCC_OK;
}
