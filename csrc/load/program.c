/* From bytes to a program: the envelope, the header, and the order of the loader's steps. */
#include "load.h"

/* Checks the kind and the size of a file. `file` need hold no more than the header. */
static hdcc_status check_envelope(const uint8_t *file, uint64_t size, hdcc_detail *detail) {
  hdcc_status status = hdcc_check_start(file, size, PROGRAM_VERSION, detail);
  if (status) return status;
  program_header header;
  memcpy(&header, file, sizeof header);
  if (size > MAX_FILE_SIZE)
    return hdcc_refuse(detail, HDCC_OVER_LIMIT, "a file may have %d bytes", MAX_FILE_SIZE);
  if (header.size != size)
    return hdcc_refuse(detail, HDCC_DAMAGED, "%u bytes, where the header says %u", (unsigned)size,
                       (unsigned)header.size);
  return HDCC_OK;
}

static hdcc_status check_header(const program_header *header, hdcc_detail *detail) {
  if (header->operations < 2 || header->operations > MAX_OPERATIONS)
    return hdcc_refuse(detail, HDCC_OVER_LIMIT, "a program has 2 to %d operations", MAX_OPERATIONS);
  if (magnitude(header->exponent) > MAX_EXPONENT)
    return hdcc_refuse(detail, HDCC_MALFORMED, "the scale's exponent is %d, and not -%d to %d",
                       (int)header->exponent, MAX_EXPONENT, MAX_EXPONENT);
  if (header->input_bits < 24 || header->input_bits > MAX_INPUT_BITS)
    return hdcc_refuse(detail, HDCC_MALFORMED, "the input has %u bits, and not 24 to %d",
                       (unsigned)header->input_bits, MAX_INPUT_BITS);
  if ((header->first_block != -1 || header->last_block != -1) &&
      (header->first_block < 0 || header->last_block < header->first_block))
    return hdcc_refuse(detail, HDCC_MALFORMED,
                       "it replaces blocks %d to %d, which must count from 0 and be in order",
                       (int)header->first_block, (int)header->last_block);
  if (!all_zero(header->spare, sizeof header->spare))
    return hdcc_refuse(detail, HDCC_MALFORMED, "the header's spare bytes are not zero");
  if (header->name_size > MAX_MODEL_NAME || header->record_size > MAX_RECORD_SIZE)
    return hdcc_refuse(detail, HDCC_OVER_LIMIT, "a model name may have %d bytes, and a record %d",
                       MAX_MODEL_NAME, MAX_RECORD_SIZE);
  return HDCC_OK;
}

static hdcc_status read_body(hdcc_program *program, const program_header *header,
                             const uint8_t *file, hdcc_detail *detail) {
  size_t at = sizeof *header + header->operations * sizeof(stored_operation);
  if (at + header->name_size + header->record_size + DIGEST_SIZE > header->size)
    return hdcc_refuse(detail, HDCC_MALFORMED, "the header describes more than the file holds");
  if (memchr(file + at, 0, header->name_size))
    return hdcc_refuse(detail, HDCC_MALFORMED, "the model name holds a zero byte");
  memcpy(program->model, file + at, header->name_size);
  at += header->name_size;

  size_t end = header->size - DIGEST_SIZE - header->record_size;
  hdcc_status status = hdcc_decode(program, file, &at, end, detail);
  if (!status && at != end)
    return hdcc_refuse(detail, HDCC_MALFORMED, "there are bytes between the blobs and the record");
  return status;
}

static void *take_shared(shared_memory *from, size_t size) {
  size_t used = from->used;
  while (size <= from->size - used)
    if (atomic_compare_exchange_weak(&from->used, &used, used + size)) return from->base + used;
  return NULL;
}

static hdcc_status allocate_and_prepare(hdcc_program *program, shared_memory *shared,
                                        hdcc_detail *detail) {
  const size_t size = hdcc_prepared_size(program);
  void *memory = shared ? take_shared(shared, size) : NULL;
  if (!memory) memory = program->memory = hdcc_allocate_large(&program->options, size);
  if (!memory) return hdcc_refuse(detail, HDCC_NO_MEMORY, "%zu bytes for weights", size);
  return hdcc_prepare(program, memset(memory, 0, size), detail);
}

hdcc_status hdcc_load_program(const uint8_t *file, size_t size, const hdcc_options *options,
                              const placement *place, hdcc_program **loaded, hdcc_detail *detail) {
  hdcc_status status = check_envelope(file, size, detail);
  if (status) return status;
  if (!hdcc_is_sealed(file, size))
    return hdcc_refuse(detail, HDCC_DAMAGED, "the SHA-256 does not match");
  const uint8_t *digest = file + size - DIGEST_SIZE;
  program_header header;
  memcpy(&header, file, sizeof header);
  if ((status = check_header(&header, detail))) return status;

  const size_t program_size = program_size_of(header.operations);
  hdcc_program *program = hdcc_allocate(options, program_size);
  if (!program) return hdcc_refuse(detail, HDCC_NO_MEMORY, "%zu bytes", program_size);
  memset(program, 0, program_size);
  program->options = *options;
  program->kernels = place->kernels;
  program->role = place->role;
  program->context = place->context;
  program->fresh = fresh_header(PROGRAM_VERSION, digest);
  program->info = (hdcc_info){.exponent = header.exponent,
                              .input_bits = header.input_bits,
                              .first_block = header.first_block,
                              .last_block = header.last_block,
                              .operations = header.operations,
                              .model = program->model,
                              .isa = place->kernels->name};
  memcpy(program->info.digest, digest, DIGEST_SIZE);

  status = read_body(program, &header, file, detail);
  if (!status) {
    hdcc_plan(program);
    status = allocate_and_prepare(program, place->weights, detail);
  }
  if (status)
    hdcc_free(program);
  else
    *loaded = program;
  return status;
}

hdcc_status hdcc_load(const void *bytes, size_t size, const hdcc_options *options,
                      hdcc_program **loaded, hdcc_detail *detail) {
  if (loaded) *loaded = NULL;
  if (!loaded || (!bytes && size)) return hdcc_refuse(detail, HDCC_BAD_ARGUMENT, "a null pointer");
  placement place = {.role = ROLE_ALONE};
  hdcc_status status = hdcc_choose_kernels(&options, &place.kernels, detail);
  return status ? status : hdcc_load_program(bytes, size, options, &place, loaded, detail);
}

hdcc_status hdcc_load_file(const char *path, const hdcc_options *options, hdcc_program **program,
                           hdcc_detail *detail) {
  static const hdcc_options DEFAULTS = {0};
  if (program) *program = NULL;
  if (!path || !program) return hdcc_refuse(detail, HDCC_BAD_ARGUMENT, "a null pointer");
  if (!options) options = &DEFAULTS;
  uint64_t size;
  hdcc_status status = hdcc_file_size(path, &size, detail);
  if (status) return status;
  uint8_t header[sizeof(program_header)] = {0};
  if (!hdcc_read_file(path, 0, size < sizeof header ? (size_t)size : sizeof header, header))
    return hdcc_unread(header, detail);
  if ((status = check_envelope(header, size, detail))) return status;

  uint8_t *bytes = hdcc_allocate(options, (size_t)size);
  status = bytes && hdcc_read_file(path, 0, (size_t)size, bytes)
               ? hdcc_load(bytes, (size_t)size, options, program, detail)
               : hdcc_unread(bytes, detail);
  hdcc_release(options, bytes);
  return status;
}

void hdcc_free(hdcc_program *program) {
  if (!program) return;
  hdcc_options options = program->options;
  hdcc_release(&options, program->memory);
  hdcc_release(&options, program);
}

const hdcc_info *hdcc_describe(const hdcc_program *program) { return &program->info; }

hdcc_status hdcc_describe_value(const hdcc_program *program, uint32_t index, hdcc_value *value) {
  if (!program || !value || index >= program->info.operations) return HDCC_BAD_ARGUMENT;
  const operation *op = &program->operations[index];
  uint32_t bits = is_activation(op) ? op->activation.bits : op->held == HELD_Q32 ? 32 : 64;
  *value = (hdcc_value){op->width, bits, op->low, op->high, op->accumulator};
  return HDCC_OK;
}
