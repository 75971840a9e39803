/* The loader's steps, in order. Valid programs cannot fail, so the kernels check nothing. */
#ifndef HDCC_LOAD_H
#define HDCC_LOAD_H

#include "../ops/rules.h"

#pragma GCC visibility push(hidden)

/* Reads and checks the operations, moving `*at` from the first blob to the record at `end`. */
hdcc_status hdcc_decode(hdcc_program *program, const uint8_t *file, size_t *at, size_t end,
                        hdcc_detail *detail);
void hdcc_plan(hdcc_program *program);
/* The bytes of zeros that hdcc_prepare needs. */
size_t hdcc_prepared_size(const hdcc_program *program);
/* Repacks each blob into `memory`, and proves each range. */
hdcc_status hdcc_prepare(hdcc_program *program, void *memory, hdcc_detail *detail);

static inline hdcc_status malformed_operation(const operation *op, const char *fault,
                                              hdcc_detail *detail) {
  return hdcc_refuse(detail, HDCC_MALFORMED, "operation %u (%s): %s", op->index,
                     hdcc_rules(op->code)->name, fault);
}

#pragma GCC visibility pop
#endif
