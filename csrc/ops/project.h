/* project: an operand times a matrix of weights, plus an addend. */
#ifdef RULES
static const char *project_type(operation *op) {
  operation *operand = op->arguments[0], *addend = op->arguments[1];
  if (addend->held != HELD_Q64) return "its addend must be q64, and not the input";
  op->held = HELD_Q64;
  op->weights.depth = (uint32_t)round_up(operand->width, 8);
  operand->operand.weight_bits =
      (uint32_t)larger(operand->operand.weight_bits, GIVEN(project, op).bits);
  return addend->width == op->width ? NULL : WRONG_WIDTH;
}

static uint64_t project_blob_size(const operation *op) {
  return (uint64_t)op->width * (2 + (uint32_t)GIVEN(project, op).bits * op->weights.depth / 8);
}

static const char *project_check(const operation *op) {
  for (size_t row = 0; row < op->width; row++)
    if (row_exponent(op, row) < -100 || row_exponent(op, row) > 24)
      return "a row exponent is out of range";
  return NULL;
}

static void project_plan(hdcc_program *program, operation *op) {
  const operation *operand = op->arguments[0];
  const bool nibbles = GIVEN(project, op).bits <= 4;
  op->weights.run = MAX_WIDTH;
  if (operand->held == HELD_HALVES)
    op->weights.held = HELD_HALVES;
  else if (takes_7_bit_dot(program, operand))
    op->weights.held = nibbles ? HELD_NIBBLES : HELD_7_BIT;
  else
    op->weights.held = nibbles && !program->kernels->has_7_bit_dot ? HELD_NIBBLES : HELD_BYTES;
}

static size_t project_packed_size(const hdcc_program *program, const operation *op) {
  return round_up(op->width, program->kernels->lanes) * bytes_per_output(op);
}

/* Packing has read every weight, and left the largest product in `high`. */
static range project_range(operation *op) {
  const operation *addend = op->arguments[1];
  return (range){sum(widened(op->high), -addend->low), sum(widened(op->high), addend->high)};
}

DESCRIBE(project, ARGUMENTS(2, 2), .takes_operand = true, .parameters = {{"bits", 2, 16}},
         .blob_size = project_blob_size, .check_blob = project_check,
         .packed_size = project_packed_size, .pack = hdcc_pack_weights, .overwrites = 2,
         .applies_clip = true, .plan = project_plan);

#else
#include "families/sweeps.h"

/* Multiply-adds below which waking a thread costs more than it saves. */
enum { WORTH_SPLITTING = 1 << 23, PARTS_PER_THREAD = 4 };
/* In a model, the threads are awake already, and the weights come from memory. */
enum { WORTH_SPLITTING_IN_A_MODEL = 1 << 18 };

/* Outputs `begin` to `end - 1`; `begin` is a multiple of PANEL_WIDTH. */
KERNEL void project_outputs(const tile *t, const operation *op, uint32_t begin, uint32_t end) {
  const operation *operand = op->arguments[0];
  bool fused = t->fused && op == last_operation(t->program);
  projection p; /* not zeroed: most of it is unused in a short call */
  p.operand = rows_of(t, operand)[0] + sizeof(operand_header);
  p.stride = operand->stride;
  p.depth = op->weights.depth;
  p.run = op->weights.run;
  p.output_size = bytes_per_output(op);
  p.width = op->width;
  p.weights = op->weights.held;
  p.bounds = limits_of(t, op);
  p.unit = power_bits(fused ? t->program->info.exponent - 24 : 0);
  uint64_t escaped = (uint64_t)1 << t->count; /* the top bit ends the last run of plain tokens */
  for (size_t r = 0; r < t->count; r++) {
    const operand_header *header = (const operand_header *)rows_of(t, operand)[r];
    p.tokens[r] = (token_rows){
        .addend = rows_of(t, op->arguments[1])[r],
        .input =
            fused && adds_to_input(t->program) ? rows_of(t, t->program->operations)[r] : t->zeros,
        .output = fused ? t->output[r] : rows_of(t, op)[r],
        .step = header->step,
    };
    escaped |= (uint64_t)(header->escaped && op->weights.held != HELD_HALVES) << r;
  }

  end = (uint32_t)round_up(end, LANES);
  sweep *const *sweeps = SWEEPS_FOR[op->weights.held];
  size_t stretch = round_up(STRETCH / p.output_size + 1, PANEL_WIDTH);
  for (size_t first = begin; first < end; first += stretch) {
    const size_t stop = smaller(first + stretch, end), rest = stop - (stop - first) % PANEL_WIDTH;
    for (size_t row = 0; row < t->count;) {
      size_t plain = (size_t)__builtin_ctzll(escaped >> row), size = 0;
      while (SWEEP_ROWS[size] > plain) size++;
      sweeps[size](&p, row, op->data, first, stop);
      if (rest < stop && !takes_narrow_panels(SWEEP_ROWS[size]))
        for (size_t r = row; r < row + SWEEP_ROWS[size]; r++)
          sweeps[ONE_TOKEN](&p, r, op->data, rest, stop);
      row += plain ? SWEEP_ROWS[size] : 1;
    }
  }
}

KERNEL void project_part(const tile *t, const operation *op, unsigned part, unsigned parts) {
  const size_t panels = (op->width + PANEL_WIDTH - 1) / PANEL_WIDTH;
  project_outputs(t, op, (uint32_t)(panels * part / parts * PANEL_WIDTH),
                  (uint32_t)smaller(panels * (part + 1) / parts * PANEL_WIDTH, op->width));
}

KERNEL void run_project(tile *t, const operation *op) {
  /* Below four tokens, the time goes on fetching weights. */
  const uint64_t work = (uint64_t)op->width * op->weights.depth * (t->count < 4 ? 4 : t->count);
  const size_t panels = (op->width + PANEL_WIDTH - 1) / PANEL_WIDTH;
  const uint64_t worth = t->program->role ? WORTH_SPLITTING_IN_A_MODEL : WORTH_SPLITTING;
  if (t->threads && work >= worth && panels > 1)
    hdcc_share(t, op, project_part,
               (unsigned)smaller(panels, t->threads->count * PARTS_PER_THREAD));
  else
    project_outputs(t, op, 0, op->width);
}
#endif
