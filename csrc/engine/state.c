/* A sequence's state: starting it, saving it, and checking one that comes back from storage. */
#include "../ops/rules.h"

enum { POSITION_AT = offsetof(state_header, position) };

void hdcc_state_init(const hdcc_program *program, void *state) {
  memset(state, 0, program->info.state_size);
  memcpy(state, &program->fresh, sizeof program->fresh);
}

uint32_t hdcc_state_position(const void *state) {
  return read_u32((const uint8_t *)state + POSITION_AT);
}

void hdcc_state_move(void *state, size_t tokens) {
  write_u32((uint8_t *)state + POSITION_AT, hdcc_state_position(state) + (uint32_t)tokens);
}

bool hdcc_state_belongs(const hdcc_program *program, const void *state) {
  return !memcmp(state, &program->fresh, POSITION_AT) && hdcc_state_position(state) <= MAX_POSITION;
}

void hdcc_state_save(const hdcc_program *program, const void *state, void *saved) {
  memmove(saved, state, program->info.state_size);
  hdcc_sha256(saved, program->info.state_size, (uint8_t *)saved + program->info.state_size);
}

hdcc_status hdcc_state_restore(const hdcc_program *program, const void *saved, size_t size,
                               void *state) {
  if (!program || !saved || !state) return HDCC_BAD_ARGUMENT;
  if (size != program->info.saved_state_size) return HDCC_BAD_STATE;
  const uint8_t *bytes = saved;
  if (!hdcc_is_sealed(bytes, size)) return HDCC_DAMAGED;
  if (!hdcc_state_belongs(program, saved)) return HDCC_BAD_STATE;
  for (uint32_t i = 0; i < program->info.operations; i++) {
    const operation *op = &program->operations[i];
    if (op->state_at &&
        !hdcc_rules(op->code)->state_is_sound(op, bytes + op->state_at, hdcc_state_position(saved)))
      return HDCC_BAD_STATE;
  }
  memmove(state, saved, program->info.state_size);
  return HDCC_OK;
}
