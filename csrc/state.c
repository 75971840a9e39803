/* A sequence's state: starting it, saving it, and checking one that comes back from storage. */
#include "engine.h"

void hdcc_state_init(const hdcc_program *program, void *state) {
  memset(state, 0, program->info.state_size);
  memcpy(state, program->fresh_header, STATE_HEADER_SIZE);
}

uint32_t hdcc_state_position(const void *state) {
  return read_u32((const uint8_t *)state + STATE_POSITION_AT);
}

bool hdcc_state_belongs(const hdcc_program *program, const void *state) {
  return !memcmp(state, program->fresh_header, STATE_POSITION_AT) &&
         hdcc_state_position(state) <= MAX_POSITION;
}

void hdcc_state_save(const hdcc_program *program, const void *state, void *saved) {
  memmove(saved, state, program->info.state_size);
  hdcc_sha256(saved, program->info.state_size, (uint8_t *)saved + program->info.state_size);
}

/* Whether the memory keeps every later result inside the operation's proven interval. */
static bool memory_in_range(const operation *op, const uint8_t *memory, int64_t position) {
  size_t words = (size_t)op->width * (op->code == OP_LAG ? (size_t)op->parameters[0] : 1);
  for (size_t i = 0; i < words; i++) {
    int64_t value = (int32_t)read_u32(memory + 4 * i);
    bool written = (int64_t)(i / op->width) < position;
    if (value < op->low || value > op->high || (value && !written)) return false;
    if (op->code != OP_PREFIX_MEAN) continue;
    int64_t remainder = (int32_t)read_u32(memory + 4 * (words + i));
    if (2 * magnitude(remainder) > position || (value == op->high && remainder > 0) ||
        (value == op->low && remainder < 0))
      return false;
  }
  return true;
}

hdcc_status hdcc_state_restore(const hdcc_program *program, const void *saved, size_t size,
                               void *state) {
  if (!program || !saved || !state) return HDCC_BAD_ARGUMENT;
  if (size != program->info.saved_state_size) return HDCC_BAD_STATE;
  const uint8_t *bytes = saved;
  uint8_t digest[DIGEST_SIZE];
  hdcc_sha256(bytes, program->info.state_size, digest);
  if (memcmp(digest, bytes + program->info.state_size, DIGEST_SIZE)) return HDCC_DAMAGED;
  if (!hdcc_state_belongs(program, saved)) return HDCC_BAD_STATE;
  for (uint32_t i = 0; i < program->info.operations; i++) {
    const operation *op = &program->operations[i];
    if (op->state_at && !memory_in_range(op, bytes + op->state_at, hdcc_state_position(saved)))
      return HDCC_BAD_STATE;
  }
  memmove(state, saved, program->info.state_size);
  return HDCC_OK;
}
