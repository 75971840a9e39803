/* Reads every value out of the fast engine, so that a mismatch can be traced to one operation. */
#include "../ops/weights.h"
#include "../platform/float_environment.h"

static int64_t activation_element(const operation *op, const uint8_t *row, size_t c) {
  const uint8_t *elements = row + sizeof(activation_header);
  if (op->held == HELD_HALVES) return (int16_t)read_u16(elements + 2 * c);
  int64_t value = 0;
  for (size_t limb = 0; limb < (((const activation_header *)row)->escaped ? LIMBS : 1); limb++) {
    uint8_t byte = elements[limb * round_up(op->width, ALIGNMENT) + c];
    value = value * (1 << LIMB_BITS) + (int8_t)(byte - op->activation.offset);
  }
  return value;
}

static void read_out(const tile *t, const operation *op, int64_t *out) {
  int exponent = op->held == HELD_RAW ? 24 - t->program->info.exponent : 0;
  for (uint32_t r = 0; r < t->count; r++) {
    const uint8_t *row = rows_of(t, op)[r];
    for (size_t c = 0; c < op->width; c++)
      *out++ = is_activation(op)      ? activation_element(op, row, c)
               : op->held == HELD_Q32 ? (int32_t)read_u32(row + 4 * c)
                                      : nearest_integer(read_u32(row + 4 * c), exponent);
    if (is_activation(op)) *out++ = exponent_of((const activation_header *)row);
  }
}

hdcc_status hdcc_tap(hdcc_workspace *workspace, void *state, const int64_t *input, size_t tokens,
                     int64_t *const *values) {
  if (!workspace || !state || !input || !values) return HDCC_BAD_ARGUMENT;
  const hdcc_program *program = workspace->program;
  if (!hdcc_state_belongs(program, state)) return HDCC_BAD_STATE;
  uint32_t position = hdcc_state_position(state);
  if (tokens > MAX_POSITION - position) return HDCC_TOO_LONG;
  int64_t limit = (int64_t)1 << program->info.input_bits;
  for (size_t i = 0; i < tokens * program->info.width; i++)
    if (input[i] < -limit || input[i] > limit) return HDCC_BAD_INPUT;

  tile *t = workspace->tiles[0];
  t->formats = (hdcc_formats){HDCC_Q24, HDCC_Q24, 0};
  t->fused = false;
  t->tapped = true;
  hdcc_sequence s = {
      .state = state, .input = input, .input_stride = program->info.width * sizeof *input};
  s.output = state; /* never written: nothing is emitted */
  float_environment callers;
  take_float_environment(&callers);
  for (size_t first = 0; first < tokens; first += t->count) {
    t->count = 0;
    hdcc_fill_tile(t, &s, first, smaller(MESH_TILE_ROWS, tokens - first));
    hdcc_admit_tile(t);
    for (uint32_t i = 0; i < program->info.operations; i++) {
      const operation *op = &program->operations[i];
      hdcc_run_operations(t, i, i + 1, NULL); /* a later one may overwrite it */
      if (values[i]) read_out(t, op, values[i] + first * (op->width + is_activation(op)));
    }
  }
  set_float_environment(&callers);
  t->tapped = false;
  hdcc_state_move(state, tokens);
  return HDCC_OK;
}
