/* The loader's steps, in order. Valid programs cannot fail, so the kernels check nothing. */
#ifndef HDCC_LOAD_H
#define HDCC_LOAD_H

#include "../ops/rules.h"

#pragma GCC visibility push(hidden)

/* Puts the defaults in place of no options, and finds the kernel set that they name. */
hdcc_status hdcc_choose_kernels(const hdcc_options **options, const kernel_set **kernels,
                                hdcc_detail *detail);
/* Checks the magic bytes and the version. `file` need hold no more than the header. */
hdcc_status hdcc_check_start(const uint8_t *file, uint64_t size, uint32_t version,
                             hdcc_detail *detail);
/* The error for a part of a file that was not read into `buffer`, which may be NULL. */
hdcc_status hdcc_unread(const uint8_t *buffer, hdcc_detail *detail);

/* One block that programs take their packed tables from, on any thread, while it lasts. */
typedef struct {
  uint8_t *base;
  size_t size;
  atomic_size_t used;
} shared_memory;

typedef struct {
  const kernel_set *kernels;
  role role;
  uint32_t context;
  shared_memory *weights; /* or NULL */
} placement;

/* All the steps below, for a mesh alone or for one stage of a model. */
hdcc_status hdcc_load_program(const uint8_t *file, size_t size, const hdcc_options *options,
                              const placement *place, hdcc_program **loaded, hdcc_detail *detail);

/* Reads and checks the operations, moving `*at` from the first blob to the record at `end`. */
hdcc_status hdcc_decode(hdcc_program *program, const uint8_t *file, size_t *at, size_t end,
                        hdcc_detail *detail);
void hdcc_plan(hdcc_program *program);
/* The size of the zeroed memory that hdcc_prepare needs. */
size_t hdcc_prepared_size(const hdcc_program *program);
/* Repacks each blob into `memory`, and proves each range. */
hdcc_status hdcc_prepare(hdcc_program *program, void *memory, hdcc_detail *detail);

/* Checks a model's stop tokens and its tokens' bytes, and gives the `size` of zeros that
 * hdcc_unpack_tokens needs after the model's last stage. */
hdcc_status hdcc_check_tokens(const uint8_t *stops, const model_header *header,
                              const hdcc_options *options, size_t *size, hdcc_detail *detail);
void hdcc_unpack_tokens(const uint8_t *stops, const model_header *header, hdcc_model *model);

/* Adds the draft in `bytes` to a loaded model, which is still to be freed after an error. */
hdcc_status hdcc_load_draft(hdcc_model *model, const uint8_t *bytes, size_t size,
                            hdcc_detail *detail);

static inline hdcc_status malformed_operation(const operation *op, const char *fault,
                                              hdcc_detail *detail) {
  return hdcc_refuse(detail, HDCC_MALFORMED, "operation %u (%s): %s", op->index,
                     hdcc_rules(op->code)->name, fault);
}

/* Returns what is wrong with a model's experts, or NULL. */
const char *hdcc_check_experts(const hdcc_model *model);

#pragma GCC visibility pop
#endif
