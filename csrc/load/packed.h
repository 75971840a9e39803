/* Writing and reading a model's packed weights: see packed.c. */
#ifndef HDCC_PACKED_H
#define HDCC_PACKED_H

#include "../engine/model.h"

typedef struct {
  size_t at, program_size, tables_size;
  uint64_t checksum;
} packed_stage;

typedef struct {
  hdcc_writer *write;
  void *context;
  packed_stage *entries; /* one for each stage */
  atomic_size_t size;    /* that the stages have taken so far */
} packer;

typedef struct {
  const uint8_t *bytes;
  size_t size;
} packed_weights;

#pragma GCC visibility push(hidden)
/* The program has memory of its own. Threads may pack different stages at once. */
hdcc_status hdcc_pack_stage(packer *to, uint32_t index, const hdcc_program *program,
                            hdcc_detail *detail);
hdcc_status hdcc_finish_packing(const packer *to, const hdcc_model *model, hdcc_detail *detail);

/* Checks that they were packed for this model, which must come before any stage is loaded. */
hdcc_status hdcc_check_packed(const packed_weights *from, const hdcc_model *model,
                              hdcc_detail *detail);
hdcc_status hdcc_load_packed_stage(const packed_weights *from, hdcc_model *model, uint32_t index,
                                   const kernel_set *kernels, hdcc_detail *detail);
#pragma GCC visibility pop

#endif
