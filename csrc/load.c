/* From bytes to a program: the envelope, the memory, and the order of the loader's stages. */
#ifndef _DEFAULT_SOURCE
#define _DEFAULT_SOURCE /* madvise */
#endif
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "engine.h"

static const uint8_t MAGIC[8] = {0x89, 'H', 'D', 'C', 'C', '\r', '\n', 0x1a};
static const uint8_t STATE_MAGIC[4] = {'H', 'D', 'S', FORMAT_VERSION};
static const hdcc_options DEFAULTS = {0};

/* One token reads every weight once. In small pages it misses each one's translation, and weights
 * that would just fit the L2 cache collide in it, by the luck of where the pages lie. */
static void *allocate(const hdcc_options *options, size_t size) {
  if (options->allocate) return options->allocate(options->context, size);
#ifdef MADV_HUGEPAGE
  const size_t page = 2 << 20, whole = round_up(size, page);
  if (size >= page / 4) {
    void *memory = aligned_alloc(page, whole);
    if (memory) madvise(memory, whole, MADV_HUGEPAGE);
    return memory;
  }
#endif
  return malloc(size);
}

static void release(const hdcc_options *options, void *memory) {
  if (!options->allocate)
    free(memory);
  else if (options->release && memory)
    options->release(options->context, memory);
}

/* Needs the first HEADER_SIZE bytes of a file of `size`, or all of a shorter one. */
static hdcc_status check_envelope(const uint8_t *file, uint64_t size, hdcc_detail *detail) {
  if (size < sizeof MAGIC || memcmp(file, MAGIC, sizeof MAGIC))
    return hdcc_refuse(detail, HDCC_NOT_AN_ARTIFACT, "%s",
                       size >= 2 && !memcmp(file, "PK", 2)
                           ? "it looks like an .npz: compile it first"
                           : "it does not begin like one");
  if (size < HEADER_SIZE + DIGEST_SIZE)
    return hdcc_refuse(detail, HDCC_DAMAGED, "cut short at %u bytes", (unsigned)size);
  if (read_u32(file + 8) != FORMAT_VERSION)
    return hdcc_refuse(detail, HDCC_UNKNOWN_VERSION, "%u, and this library reads %d",
                       (unsigned)read_u32(file + 8), FORMAT_VERSION);
  if (size > MAX_FILE_SIZE)
    return hdcc_refuse(detail, HDCC_OVER_LIMIT, "a file may have %d bytes", MAX_FILE_SIZE);
  if (read_u32(file + 12) != size)
    return hdcc_refuse(detail, HDCC_DAMAGED, "%u bytes, where the header says %u", (unsigned)size,
                       (unsigned)read_u32(file + 12));
  return HDCC_OK;
}

static hdcc_status read_header(hdcc_program *program, const uint8_t *file, size_t size,
                               hdcc_detail *detail) {
  hdcc_info *info = &program->info;
  info->exponent = (int32_t)read_u32(file + 20);
  info->input_bits = read_u32(file + 24);
  info->first_block = (int32_t)read_u32(file + 28);
  info->last_block = (int32_t)read_u32(file + 32);
  uint32_t name_size = read_u32(file + 36), record_size = read_u32(file + 40);

  if (magnitude(info->exponent) > MAX_EXPONENT || info->input_bits < 24 ||
      info->input_bits > MAX_INPUT_BITS)
    return hdcc_refuse(detail, HDCC_MALFORMED, "the scale or the input range");
  if ((info->first_block != -1 || info->last_block != -1) &&
      (info->first_block < 0 || info->last_block < info->first_block))
    return hdcc_refuse(detail, HDCC_MALFORMED, "the blocks");
  for (size_t i = 44; i < HEADER_SIZE; i++)
    if (file[i])
      return hdcc_refuse(detail, HDCC_MALFORMED, "the header's spare bytes are not zero");
  if (name_size > MAX_MODEL_NAME || record_size > MAX_RECORD_SIZE)
    return hdcc_refuse(detail, HDCC_OVER_LIMIT, "a model name may have %d bytes, and a record %d",
                       MAX_MODEL_NAME, MAX_RECORD_SIZE);

  size_t at = HEADER_SIZE + (size_t)info->operations * OPERATION_SIZE;
  if (at + name_size + record_size + DIGEST_SIZE > size)
    return hdcc_refuse(detail, HDCC_MALFORMED, "the header describes more than the file holds");
  if (memchr(file + at, 0, name_size))
    return hdcc_refuse(detail, HDCC_MALFORMED, "the model name holds a zero byte");
  memcpy(program->model, file + at, name_size);
  at += name_size;

  size_t end = size - DIGEST_SIZE - record_size;
  hdcc_status status = hdcc_decode(program, file, &at, end, detail);
  if (!status && at != end)
    return hdcc_refuse(detail, HDCC_MALFORMED, "there are bytes between the blobs and the record");
  return status;
}

/* Repacks each blob and proves each range, reading a projection's planes once for both. */
static hdcc_status prepare(hdcc_program *program, hdcc_detail *detail) {
  size_t row_size = round_up(program->widest, ALIGNMENT) * sizeof(int16_t), size = row_size;
  for (uint32_t i = 0; i < program->info.operations; i++)
    size += hdcc_packed_size(program, &program->operations[i]);
  program->memory = allocate(&program->options, size + ALIGNMENT);
  if (!program->memory) return hdcc_refuse(detail, HDCC_NO_MEMORY, "%zu bytes for weights", size);

  uint8_t *next = aligned(program->memory);
  int16_t *weights = (int16_t *)(void *)next;
  memset(next, 0, size);
  next += row_size;
  hdcc_status status = HDCC_OK;
  for (uint32_t i = 0; !status && i < program->info.operations; i++) {
    operation *op = &program->operations[i];
    op->data = next;
    next += hdcc_packed_size(program, op);
    for (uint32_t row = 0; !status && op->code == OP_PROJECT && row < op->width; row++) {
      hdcc_unpack_row(op, row, weights);
      status = hdcc_prove_row(op, row, weights, detail);
      if (!status) hdcc_pack_row(program, op, row, weights);
    }
    if (!status) status = hdcc_prove(program, op, detail);
    if (!status) hdcc_pack(op);
  }
  return status;
}

hdcc_status hdcc_load(const void *bytes, size_t size, const hdcc_options *options,
                      hdcc_program **loaded, hdcc_detail *detail) {
  if (loaded) *loaded = NULL;
  if (!loaded || (!bytes && size)) return hdcc_refuse(detail, HDCC_BAD_ARGUMENT, "a null pointer");
  if (!options) options = &DEFAULTS;
  const char *isa = options->isa ? options->isa : getenv("HDCC_ISA");
  const kernel_set *kernels = hdcc_find_kernels(isa);
  if (!kernels) return hdcc_refuse(detail, HDCC_UNKNOWN_ISA, "%.40s", isa);

  const uint8_t *file = bytes;
  hdcc_status status = check_envelope(file, size, detail);
  if (status) return status;
  uint8_t digest[DIGEST_SIZE];
  hdcc_sha256(file, size - DIGEST_SIZE, digest);
  if (memcmp(digest, file + size - DIGEST_SIZE, DIGEST_SIZE))
    return hdcc_refuse(detail, HDCC_DAMAGED, "the SHA-256 does not match");
  uint32_t count = read_u32(file + 16);
  if (count < 2 || count > MAX_OPERATIONS)
    return hdcc_refuse(detail, HDCC_OVER_LIMIT, "a program has 2 to %d operations", MAX_OPERATIONS);

  size_t program_size = sizeof(hdcc_program) + count * sizeof(operation);
  hdcc_program *program = allocate(options, program_size);
  if (!program) return hdcc_refuse(detail, HDCC_NO_MEMORY, "%zu bytes", program_size);
  memset(program, 0, program_size);
  program->options = *options;
  program->kernels = kernels;
  program->info.operations = count;
  program->info.model = program->model;
  program->info.isa = kernels->name;
  memcpy(program->info.digest, digest, DIGEST_SIZE);
  memcpy(program->fresh_header, STATE_MAGIC, sizeof STATE_MAGIC);
  memcpy(program->fresh_header + sizeof STATE_MAGIC, digest,
         STATE_POSITION_AT - sizeof STATE_MAGIC);

  status = read_header(program, file, size, detail);
  if (!status) {
    hdcc_plan(program);
    status = prepare(program, detail);
  }
  if (status)
    hdcc_free(program);
  else
    *loaded = program;
  return status;
}

static hdcc_status load_open_file(FILE *file, const hdcc_options *options, hdcc_program **program,
                                  hdcc_detail *detail) {
  uint8_t header[HEADER_SIZE] = {0};
  size_t begun = fread(header, 1, sizeof header, file);
  long size = ferror(file) || fseek(file, 0, SEEK_END) ? -1 : ftell(file);
  if (size < 0 || fseek(file, 0, SEEK_SET))
    return hdcc_refuse(detail, HDCC_UNREADABLE, "%s", strerror(errno));
  hdcc_status status = check_envelope(header, begun < sizeof header ? begun : (size_t)size, detail);
  if (status) return status;

  uint8_t *bytes = allocate(options, (size_t)size);
  if (!bytes) return hdcc_refuse(detail, HDCC_NO_MEMORY, "%ld bytes for the file", size);
  status = hdcc_load(bytes, fread(bytes, 1, (size_t)size, file), options, program, detail);
  release(options, bytes);
  return status;
}

hdcc_status hdcc_load_file(const char *path, const hdcc_options *options, hdcc_program **program,
                           hdcc_detail *detail) {
  if (program) *program = NULL;
  if (!path || !program) return hdcc_refuse(detail, HDCC_BAD_ARGUMENT, "a null pointer");
  FILE *file = fopen(path, "rb");
  if (!file) return hdcc_refuse(detail, HDCC_UNREADABLE, "%s", strerror(errno));
  hdcc_status status = load_open_file(file, options ? options : &DEFAULTS, program, detail);
  fclose(file);
  return status;
}

void hdcc_free(hdcc_program *program) {
  if (!program) return;
  hdcc_options options = program->options;
  release(&options, program->memory);
  release(&options, program);
}

const hdcc_info *hdcc_describe(const hdcc_program *program) { return &program->info; }

hdcc_status hdcc_describe_value(const hdcc_program *program, uint32_t index, hdcc_value *value) {
  if (!program || !value || index >= program->info.operations) return HDCC_BAD_ARGUMENT;
  const operation *op = &program->operations[index];
  uint32_t bits = is_operand(op) ? (uint32_t)op->parameters[0] : op->held == HELD_Q32 ? 32 : 64;
  *value = (hdcc_value){op->width, bits, op->low, op->high, op->accumulator};
  return HDCC_OK;
}
