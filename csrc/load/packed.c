/* Packed weights: each stage of a model as it lies in memory once it is loaded, so that a later
 * load can use a mapped file in place of unpacking and proving it again.
 *
 * The stages come in any order, each as its program and then its tables. After them come an entry
 * for each stage, and last what they were packed for. */
#include "packed.h"

#include <stdio.h>

#include "load.h"

typedef struct {
  uint8_t digest[DIGEST_SIZE];
  uint32_t layout, features;
  char library[40];
} packed_for;

static packed_for identity_of(const hdcc_model *model) {
  packed_for identity = {.layout = sizeof(hdcc_program) << 16 | sizeof(operation),
                         .features = hdcc_cpu_features()};
  memcpy(identity.digest, model->info.digest, DIGEST_SIZE);
  snprintf(identity.library, sizeof identity.library, "%s %s", HDCC_VERSION, model->info.isa);
  return identity;
}

static inline uint64_t mix(uint64_t sum, uint64_t word) {
  sum += word * 0xd1342543de82ef95;
  return (sum << 27 | sum >> 37) * 0xaf251af3b0f025b5;
}

/* It finds damage at the speed of memory, which SHA-256 cannot. Each step can be undone, so a
 * change of any one word changes the result. `size` is a multiple of ALIGNMENT. */
static uint64_t checksum(uint64_t seed, const uint8_t *bytes, size_t size) {
  enum { WORDS = ALIGNMENT / 8, AHEAD = 2048 };
  uint64_t sums[WORDS] = {0};
  for (size_t at = 0; at < size; at += ALIGNMENT) {
    __builtin_prefetch((const void *)((uintptr_t)bytes + at + AHEAD));
#pragma GCC unroll 8
    for (size_t i = 0; i < WORDS; i++) {
      uint64_t word;
      memcpy(&word, bytes + at + 8 * i, sizeof word);
      sums[i] = mix(sums[i], word);
    }
  }
  for (size_t i = 0; i < WORDS; i++) seed = mix(seed, sums[i]);
  return mix(seed, size);
}

static uint64_t checksum_of(uint32_t index, const packed_stage *entry, const void *program,
                            const uint8_t *tables) {
  return checksum(checksum(index, program, entry->program_size), tables, entry->tables_size);
}

static hdcc_status write_at(const packer *to, size_t at, const void *bytes, size_t size,
                            hdcc_detail *detail) {
  if (!to->write(to->context, at, bytes, size)) return HDCC_OK;
  return hdcc_refuse(detail, HDCC_UNWRITABLE, "%zu bytes of packed weights", size);
}

hdcc_status hdcc_pack_stage(packer *to, uint32_t index, const hdcc_program *program,
                            hdcc_detail *detail) {
  packed_stage *entry = &to->entries[index];
  const uint8_t *tables = aligned(program->memory);
  entry->program_size = program_size_of(program->info.operations);
  entry->tables_size = hdcc_prepared_size(program) - ALIGNMENT;
  entry->at = atomic_fetch_add(&to->size, entry->program_size + entry->tables_size);
  entry->checksum = checksum_of(index, entry, program, tables);
  const hdcc_status status = write_at(to, entry->at, program, entry->program_size, detail);
  if (status) return status;
  return write_at(to, entry->at + entry->program_size, tables, entry->tables_size, detail);
}

hdcc_status hdcc_finish_packing(const packer *to, const hdcc_model *model, hdcc_detail *detail) {
  const packed_for identity = identity_of(model);
  const size_t at = to->size, size = model->info.stages * sizeof(packed_stage);
  const hdcc_status status = write_at(to, at, to->entries, size, detail);
  return status ? status : write_at(to, at + size, &identity, sizeof identity, detail);
}

static size_t end_size(const hdcc_model *model) {
  return model->info.stages * sizeof(packed_stage) + sizeof(packed_for);
}

hdcc_status hdcc_check_packed(const packed_weights *from, const hdcc_model *model,
                              hdcc_detail *detail) {
  const packed_for identity = identity_of(model);
  if (from->size >= end_size(model) &&
      !memcmp(from->bytes + from->size - sizeof identity, &identity, sizeof identity))
    return HDCC_OK;
  return hdcc_refuse(detail, HDCC_DAMAGED,
                     "the weights were packed for another model, library, CPU or kernel set");
}

static void *moved(const void *pointer, uintptr_t by) {
  return pointer ? (void *)((uintptr_t)pointer + by) : NULL;
}

/* Its pointers are still those of the process that packed it. */
static void relocate(hdcc_program *program, const uint8_t *tables) {
  const uintptr_t own = (uintptr_t)program->model - (uintptr_t)program->info.model;
  const uintptr_t to_tables = (uintptr_t)tables - round_up((uintptr_t)program->memory, ALIGNMENT);
  program->info.model = program->model;
  program->memory = NULL;
  for (operation *op = program->operations; op <= last_operation(program); op++) {
    for (size_t i = 0; i < MAX_ARGUMENTS; i++) op->arguments[i] = moved(op->arguments[i], own);
    op->home = moved(op->home, own);
    op->weights.first_piece = moved(op->weights.first_piece, own);
    op->weights.next_piece = moved(op->weights.next_piece, own);
    op->data = moved(op->data, to_tables);
    op->weights.levels = moved(op->weights.levels, to_tables);
  }
}

hdcc_status hdcc_load_packed_stage(const packed_weights *from, hdcc_model *model, uint32_t index,
                                   const kernel_set *kernels, hdcc_detail *detail) {
  const size_t end = from->size - end_size(model);
  packed_stage entry;
  memcpy(&entry, from->bytes + end + index * sizeof entry, sizeof entry);
  const bool placed = entry.at <= end && entry.program_size <= end - entry.at &&
                      entry.tables_size <= end - entry.at - entry.program_size &&
                      (entry.at | entry.program_size | entry.tables_size) % ALIGNMENT == 0;
  const uint8_t *stored = from->bytes + (placed ? entry.at : 0);
  if (!placed || entry.checksum != checksum_of(index, &entry, stored, stored + entry.program_size))
    return hdcc_refuse(detail, HDCC_DAMAGED, "the packed weights' checksum does not match");

  hdcc_program *program = hdcc_allocate(&model->options, entry.program_size);
  if (!program) return hdcc_refuse(detail, HDCC_NO_MEMORY, "%zu bytes", entry.program_size);
  model->stages[index].program = memcpy(program, stored, entry.program_size);
  program->options = model->options;
  program->kernels = kernels;
  program->info.isa = kernels->name;
  relocate(program, stored + entry.program_size);
  return HDCC_OK;
}
