/* Makes a decoded program ready to run: packs its tables, and proves that no value can overflow. */
#include "../ops/ranges.h"
#include "load.h"

static size_t packed_size(const hdcc_program *program, const operation *op) {
  const rules *of = hdcc_rules(op->code);
  return of->packed_size ? of->packed_size(program, op) : 0;
}

static size_t scratch_size(const hdcc_program *program) {
  return round_up(program->widest, 128) * sizeof(int16_t);
}

size_t hdcc_prepared_size(const hdcc_program *program) {
  arena measured = {NULL, ALIGNMENT};
  take(&measured, scratch_size(program));
  for (uint32_t i = 0; i < program->info.operations; i++)
    take(&measured, packed_size(program, &program->operations[i]));
  return (size_t)measured.used;
}

static hdcc_status prove(operation *op, hdcc_detail *detail) {
  range found = hdcc_rules(op->code)->range(op);
  if (op->held == HELD_Q64) found = (range){trimmed(found.below), trimmed(found.above)};
  op->low = -found.below;
  op->high = found.above;
  int bits = op->held == HELD_Q32 ? Q32_BITS : Q64_BITS;
  if (peak(op) > (int64_t)1 << bits)
    return hdcc_refuse(detail, HDCC_MAY_OVERFLOW, "operation %u could pass 2^%d", op->index, bits);
  return HDCC_OK;
}

hdcc_status hdcc_prepare(hdcc_program *program, void *memory, hdcc_detail *detail) {
  arena from = {aligned(memory), 0};
  int16_t *scratch = take(&from, scratch_size(program));
  program->operations[0].high = (int64_t)1 << program->info.input_bits;
  hdcc_status status = HDCC_OK;
  for (uint32_t i = 0; !status && i < program->info.operations; i++) {
    operation *op = &program->operations[i];
    const rules *of = hdcc_rules(op->code);
    op->data = take(&from, packed_size(program, op));
    const char *fault = of->pack ? of->pack(program, op, scratch) : NULL;
    status = fault ? malformed_operation(op, fault, detail) : prove(op, detail);
  }
  return status;
}
