/* From a file to a model: its front, which is all that comes before the stages, and then each stage
 * as a program, on any number of threads. Each thread has one stage of the file in memory at a
 * time. */
#include <stdio.h>

#include "../engine/model.h"
#include "load.h"
#include "packed.h"

/* A model's file: bytes in memory, or else a path. */
typedef struct {
  const uint8_t *bytes;
  const char *path;
  uint64_t size;
} source;

/* Returns `size` bytes from `at`, or NULL. A path's are read into `buffer`. */
static const uint8_t *read_part(const source *from, uint64_t at, size_t size, uint8_t *buffer) {
  if (!from->path) return from->bytes + at;
  return buffer && hdcc_read_file(from->path, at, size, buffer) ? buffer : NULL;
}

static bool has_draft_at(const source *from, uint64_t at) {
  uint8_t buffer[sizeof DRAFT_MAGIC - 1];
  if (at > from->size || from->size - at < sizeof buffer) return false;
  const uint8_t *magic = read_part(from, at, sizeof buffer, buffer);
  return magic && !memcmp(magic, DRAFT_MAGIC, sizeof buffer);
}

static hdcc_status check_model_header(const model_header *header, const source *from,
                                      hdcc_detail *detail) {
  const uint64_t size = from->size;
  if (header->size != size && !has_draft_at(from, header->size))
    return hdcc_refuse(detail, HDCC_DAMAGED, "%llu bytes, where the header says %llu",
                       (unsigned long long)size, (unsigned long long)header->size);
  if (header->stages < 2 || header->stages > MAX_STAGES + MAX_EXPERTS || header->context < 1 ||
      header->context > MAX_CONTEXT || header->vocabulary > MAX_VOCABULARY)
    return hdcc_refuse(detail, HDCC_OVER_LIMIT,
                       "a model has 2 to %d stages, 1 to %d positions and at most %d tokens",
                       MAX_STAGES + MAX_EXPERTS, MAX_CONTEXT, MAX_VOCABULARY);
  if (header->record_size > MAX_RECORD_SIZE || header->tokenizer_size > MAX_TOKENIZER_SIZE)
    return hdcc_refuse(detail, HDCC_OVER_LIMIT, "a record may have %d bytes, and a tokenizer %d",
                       MAX_RECORD_SIZE, MAX_TOKENIZER_SIZE);
  if (header->stops > MAX_STOPS || header->token_bytes_size > MAX_TOKENIZER_SIZE)
    return hdcc_refuse(detail, HDCC_OVER_LIMIT, "a model may have %d stops, and %d bytes of tokens",
                       MAX_STOPS, MAX_TOKENIZER_SIZE);
  if (!all_zero(header->spare, sizeof header->spare))
    return hdcc_refuse(detail, HDCC_MALFORMED, "the header's spare bytes are not zero");
  return HDCC_OK;
}

typedef struct {
  source from;
  const packed_weights *packed; /* NULL, or what stands for the file's stages */
  packer *packer;               /* NULL, or what takes the stages in place of the model */
  const uint8_t *front;
  size_t front_size, largest;
  hdcc_model *model;
  const kernel_set *kernels;
  shared_memory weights;
  atomic_uint next, failed;
  hdcc_status status; /* written, with `detail`, by the task that sets `failed` */
  hdcc_detail *detail;
} loading;

static stored_stage stage_entry(const loading *job, uint32_t index) {
  stored_stage entry;
  memcpy(&entry, job->front + sizeof(model_header) + index * sizeof entry, sizeof entry);
  return entry;
}

/* The stages fill the file, and come in the order of their roles, with one entry and some head. */
static hdcc_status check_directory(loading *job, const model_header *header, hdcc_detail *detail) {
  uint64_t size = job->front_size;
  uint32_t before = ROLE_TABLE, counts[ROLE_EXPERT + 1] = {0};
  for (uint32_t i = 0; i < header->stages; i++) {
    const stored_stage entry = stage_entry(job, i);
    if (entry.size > MAX_FILE_SIZE)
      return hdcc_refuse(detail, HDCC_OVER_LIMIT, "a stage may have %d bytes", MAX_FILE_SIZE);
    if (entry.role < before || entry.role > ROLE_EXPERT)
      return hdcc_refuse(detail, HDCC_MALFORMED, "stage %u has an unknown role, or is out of order",
                         i);
    before = entry.role, counts[entry.role]++, size += entry.size;
    if (entry.size > job->largest) job->largest = entry.size;
  }
  if (counts[ROLE_EXPERT] > MAX_EXPERTS || header->stages - counts[ROLE_EXPERT] > MAX_STAGES)
    return hdcc_refuse(detail, HDCC_OVER_LIMIT, "a model may have %d experts, and %d other stages",
                       MAX_EXPERTS, MAX_STAGES);
  if (counts[ROLE_ENTRY] != 1 || !counts[ROLE_HEAD])
    return hdcc_refuse(detail, HDCC_MALFORMED, "a model needs one entry, and a head");
  if (size != header->size)
    return hdcc_refuse(detail, HDCC_MALFORMED, "the stages do not fill the file");
  return HDCC_OK;
}

static hdcc_status load_stage(loading *job, uint32_t index, uint8_t *buffer, hdcc_detail *detail) {
  if (job->packed)
    return hdcc_load_packed_stage(job->packed, job->model, index, job->kernels, detail);
  const stored_stage entry = stage_entry(job, index);
  const uint8_t *file =
      read_part(&job->from, job->model->stages[index].file_at, entry.size, buffer);
  if (!file) return hdcc_unread(buffer, detail);
  if (entry.size < DIGEST_SIZE ||
      memcmp(file + entry.size - DIGEST_SIZE, entry.digest, DIGEST_SIZE))
    return hdcc_refuse(detail, HDCC_DAMAGED, "the SHA-256 is not the one that the model lists");
  const placement place = {job->kernels, (role)entry.role, job->model->info.context, &job->weights};
  hdcc_program **program = &job->model->stages[index].program;
  hdcc_status status =
      hdcc_load_program(file, entry.size, &job->model->options, &place, program, detail);
  if (status || !job->packer) return status;
  status = hdcc_pack_stage(job->packer, index, *program, detail);
  hdcc_free(*program), *program = NULL;
  return status;
}

static void load_stages(void *argument, unsigned task) {
  (void)task;
  loading *job = argument;
  const hdcc_options *options = &job->model->options;
  const bool reads = job->from.path && !job->packed;
  uint8_t *buffer = reads ? hdcc_allocate(options, job->largest + 1) : NULL;
  for (uint32_t i; !job->failed && (i = job->next++) < job->model->info.stages;) {
    hdcc_detail detail;
    hdcc_status status = load_stage(job, i, buffer, &detail);
    if (!status || atomic_exchange(&job->failed, true)) continue;
    job->status = status;
    if (job->detail)
      snprintf(job->detail->text, sizeof detail.text, "%.170s, in stage %u", detail.text, i);
  }
  hdcc_release(options, buffer);
}

static hdcc_status load_all_stages(loading *job, const hdcc_threads *threads) {
  if (threads && threads->count > 1)
    threads->run(threads->context, load_stages, job, threads->count);
  else
    load_stages(job, 0);
  return job->status;
}

static hdcc_status pack_all_stages(loading *job, const hdcc_threads *threads) {
  const hdcc_model *model = job->model;
  const size_t size = model->info.stages * sizeof(packed_stage);
  if (!(job->packer->entries = hdcc_allocate(&model->options, size)))
    return hdcc_refuse(job->detail, HDCC_NO_MEMORY, "%zu bytes", size);
  memset(job->packer->entries, 0, size);
  hdcc_status status = load_all_stages(job, threads);
  if (!status) status = hdcc_finish_packing(job->packer, model, job->detail);
  hdcc_release(&model->options, job->packer->entries);
  return status;
}

static hdcc_status allocate_weights(loading *job, uint64_t file_size) {
  hdcc_model *model = job->model;
  const uint64_t room = file_size + file_size / 16;
  if (room < SIZE_MAX / 2) model->weights = hdcc_allocate_large(&model->options, (size_t)room);
  if (!model->weights)
    return hdcc_refuse(job->detail, HDCC_NO_MEMORY, "%llu bytes for weights",
                       (unsigned long long)room);
  job->weights.base = model->weights, job->weights.size = (size_t)room;
  return HDCC_OK;
}

/* Gives each table or slice of the head its first token. Returns whether they hold them all. */
static bool number_tokens(stage *begin, const stage *end, uint32_t vocabulary) {
  uint32_t tokens = 0;
  for (stage *s = begin; s < end; s++) {
    s->first_token = tokens;
    tokens += last_operation(s->program)->width;
  }
  return tokens == vocabulary;
}

static const char *join_stages(hdcc_model *model) {
  stage *entry = model->stages, *end = entry + model->info.stages;
  model->experts_end = end;
  while (entry->program->role == ROLE_TABLE) entry++;
  while (end[-1].program->role == ROLE_EXPERT) end--;
  stage *heads = end;
  while (heads[-1].program->role == ROLE_HEAD) heads--;
  const bool tied = entry == model->stages;
  model->entry = entry, model->heads = heads, model->end = end;
  model->tables = tied ? heads : model->stages, model->tables_end = tied ? end : entry;
  model->info.width = last_operation(entry->program)->width;
  if (!number_tokens(heads, end, model->info.vocabulary) ||
      (!tied && !number_tokens(model->stages, entry, model->info.vocabulary)))
    return "the head and the embedding must each have a row for every token";
  for (const stage *s = model->tables; s < model->tables_end; s++) {
    const operation *last = last_operation(s->program);
    if (!is_projection(last) || last->arguments[0]->width != entry->program->info.width)
      return "the embedding must end in a projection whose rows are as wide as the entry's input";
  }
  for (const stage *s = entry + 1; s < end; s++) {
    if (s->program->info.width != model->info.width) return "the stages differ in width";
    if (s >= heads && (s->program->first_stateful || s->program->info.exponent))
      return "the head must have no state, and a scale of 1";
  }
  return hdcc_check_experts(model);
}

/* The window of a stage whose only history has one, and one shorter than the context; or 0. */
static uint32_t sliding_window(const hdcc_program *program) {
  for (const operation *op = program->operations; op <= last_operation(program); op++) {
    const history_rules *history = hdcc_rules(op->code)->history;
    if (history && history->window && history->page_size(op) == program->page_size)
      return history->window(op) < program->context ? history->window(op) : 0;
  }
  return 0;
}

/* Places each stage in a stream's state and pages. Neither may be much larger than the file, so
 * that a small file cannot ask for a great deal of memory. */
static hdcc_status lay_out_streams(hdcc_model *model, uint64_t file_size, hdcc_detail *detail) {
  uint64_t state = 0, pages[PAGE_KINDS] = {4 * PAGE_TOKENS, 0}, saved[PAGE_KINDS] = {4, 0};
  for (stage *s = model->stages + (model->entry - model->stages); s < model->heads; s++) {
    const uint32_t window = sliding_window(s->program);
    if (window > model->info.window) model->info.window = window;
    s->page_kind = window ? SLIDING : LASTING;
    s->state_at = (size_t)state, s->page_at = (size_t)pages[s->page_kind];
    state += round_up(s->program->info.state_size, ALIGNMENT);
    pages[s->page_kind] += s->program->page_size;
    saved[s->page_kind] += s->program->saved_token_size;
    s->record_at = (size_t)model->record_size;
    for (const operation *op = s->program->operations; op <= last_operation(s->program); op++) {
      model->carried_size += carried_size(op), model->record_size += record_size_of(op);
      if (op->state_at && s->program->info.state_size > model->largest_state)
        model->largest_state = round_up(s->program->info.state_size, ALIGNMENT);
    }
  }
  const uint64_t page = pages[LASTING] + pages[SLIDING];
  if (page > file_size + (1 << 22) || state + page > file_size + MAX_STATE_SIZE ||
      state + page > smaller(SIZE_MAX / 4, UINT32_MAX))
    return hdcc_refuse(detail, HDCC_OVER_LIMIT,
                       "%d tokens may take 4 MiB more than the file, or with the state 16 MiB; "
                       "these take %llu bytes, and the state %llu",
                       PAGE_TOKENS, (unsigned long long)page, (unsigned long long)state);
  model->state_size = (size_t)state;
  for (int kind = 0; kind < PAGE_KINDS; kind++)
    model->page_size[kind] = (size_t)pages[kind],
    model->saved_token_size[kind] = (size_t)saved[kind];
  model->info.bytes_per_token = (size_t)page / PAGE_TOKENS;
  model->info.sliding_bytes_per_token = (size_t)pages[SLIDING] / PAGE_TOKENS;
  model->info.snapshot_size = model->carried_size || model->info.window ? model->state_size : 0;
  return HDCC_OK;
}

/* A tile's values are most of a workspace, so they too may not be much larger than the file. */
static hdcc_status check_tiles(const hdcc_model *model, uint64_t file_size, hdcc_detail *detail) {
  for (const stage *s = model->entry; s; s = next_to_run(model, s)) {
    const uint64_t size = (uint64_t)TILE_ROWS * s->program->row_size;
    if (size > file_size + (1 << 26))
      return hdcc_refuse(detail, HDCC_OVER_LIMIT,
                         "a stage's values may take 64 MiB more than the file, and these take "
                         "%llu bytes",
                         (unsigned long long)size);
  }
  return HDCC_OK;
}

static hdcc_status load_draft_at(const source *from, uint64_t at, hdcc_model *model,
                                 hdcc_detail *detail) {
  if (from->size - at > MAX_FILE_SIZE)
    return hdcc_refuse(detail, HDCC_OVER_LIMIT, "a draft may have %d bytes", MAX_FILE_SIZE);
  const size_t size = (size_t)(from->size - at);
  uint8_t *buffer = from->path ? hdcc_allocate(&model->options, size) : NULL;
  const uint8_t *bytes = read_part(from, at, size, buffer);
  hdcc_detail own;
  const hdcc_status status =
      bytes ? hdcc_load_draft(model, bytes, size, &own) : hdcc_unread(buffer, &own);
  hdcc_release(&model->options, buffer);
  if (status && detail) snprintf(detail->text, sizeof own.text, "%.170s, in the draft", own.text);
  return status;
}

static hdcc_status load_after_front(loading *job, const model_header *header,
                                    const hdcc_options *options, const hdcc_threads *threads) {
  hdcc_detail *detail = job->detail;
  if (!hdcc_is_sealed(job->front, job->front_size))
    return hdcc_refuse(detail, HDCC_DAMAGED, "the SHA-256 does not match");
  hdcc_status status = check_directory(job, header, detail);
  if (status) return status;
  const uint8_t *stops = job->front + stops_at(header);
  size_t size;
  if ((status = hdcc_check_tokens(stops, header, options, &size, detail))) return status;

  size += sizeof(hdcc_model) + header->stages * sizeof(stage);
  hdcc_model *model = job->model = hdcc_allocate(options, size);
  if (!model) return hdcc_refuse(detail, HDCC_NO_MEMORY, "%zu bytes", size);
  memset(model, 0, size);
  model->options = *options;
  model->info = (hdcc_model_info){.vocabulary = header->vocabulary,
                                  .context = header->context,
                                  .stages = header->stages,
                                  .isa = job->kernels->name};
  memcpy(model->info.digest, job->front + job->front_size - DIGEST_SIZE, DIGEST_SIZE);
  model->fresh = fresh_header(MODEL_VERSION, model->info.digest);
  hdcc_unpack_tokens(stops, header, model);
  uint64_t at = job->front_size;
  for (uint32_t i = 0; i < header->stages; at += stage_entry(job, i++).size)
    model->stages[i].file_at = at;

  if (job->packer) return pack_all_stages(job, threads);
  status = job->packed ? hdcc_check_packed(job->packed, model, detail)
                       : allocate_weights(job, header->size);
  if (status || (status = load_all_stages(job, threads))) return status;

  const char *fault = join_stages(model);
  if (fault) return hdcc_refuse(detail, HDCC_MALFORMED, "%s", fault);
  if (job->from.size > header->size)
    status = load_draft_at(&job->from, header->size, model, detail);
  if (!status) status = check_tiles(model, header->size, detail);
  return status ? status : lay_out_streams(model, header->size, detail);
}

static hdcc_status load_model(loading *job, const hdcc_options *options,
                              const hdcc_threads *threads, hdcc_model **loaded) {
  const source *from = &job->from;
  hdcc_detail *detail = job->detail;
  hdcc_status status = hdcc_choose_kernels(&options, &job->kernels, detail);
  if (status) return status;
  model_header header;
  uint8_t start[sizeof header];
  const uint8_t *begun =
      read_part(from, 0, from->size < sizeof start ? (size_t)from->size : sizeof start, start);
  if (!begun && from->size) return hdcc_unread(start, detail);
  if ((status = hdcc_check_start(begun, from->size, MODEL_VERSION, detail))) return status;
  memcpy(&header, begun, sizeof header);
  if ((status = check_model_header(&header, from, detail))) return status;

  job->front_size = (size_t)front_size_of(&header);
  if (job->front_size > header.size)
    return hdcc_refuse(detail, HDCC_MALFORMED, "the header describes more than the file holds");
  uint8_t *buffer = from->path ? hdcc_allocate(options, job->front_size) : NULL;
  job->front = read_part(from, 0, job->front_size, buffer);
  status =
      job->front ? load_after_front(job, &header, options, threads) : hdcc_unread(buffer, detail);
  hdcc_release(options, buffer);
  if (status || !loaded)
    hdcc_model_free(job->model);
  else
    *loaded = job->model;
  return status;
}

hdcc_status hdcc_model_load(const void *bytes, size_t size, const hdcc_options *options,
                            const hdcc_threads *threads, hdcc_model **model, hdcc_detail *detail) {
  if (model) *model = NULL;
  if (!model || !bytes) return hdcc_refuse(detail, HDCC_BAD_ARGUMENT, "a null pointer");
  loading job = {.from = {bytes, NULL, size}, .detail = detail};
  return load_model(&job, options, threads, model);
}

static hdcc_status load_path(loading *job, const char *path, const hdcc_options *options,
                             const hdcc_threads *threads, hdcc_model **loaded) {
  const hdcc_status status = hdcc_file_size(job->from.path = path, &job->from.size, job->detail);
  return status ? status : load_model(job, options, threads, loaded);
}

hdcc_status hdcc_model_load_file(const char *path, const hdcc_options *options,
                                 const hdcc_threads *threads, hdcc_model **model,
                                 hdcc_detail *detail) {
  if (model) *model = NULL;
  if (!model || !path) return hdcc_refuse(detail, HDCC_BAD_ARGUMENT, "a null pointer");
  return load_path(&(loading){.detail = detail}, path, options, threads, model);
}

hdcc_status hdcc_model_pack(const char *path, hdcc_writer *write, void *context,
                            const hdcc_options *options, const hdcc_threads *threads,
                            hdcc_detail *detail) {
  if (!path || !write) return hdcc_refuse(detail, HDCC_BAD_ARGUMENT, "a null pointer");
  loading job = {.packer = &(packer){.write = write, .context = context}, .detail = detail};
  return load_path(&job, path, options, threads, NULL);
}

hdcc_status hdcc_model_load_packed(const char *path, const void *packed, size_t size,
                                   const hdcc_options *options, const hdcc_threads *threads,
                                   hdcc_model **model, hdcc_detail *detail) {
  if (model) *model = NULL;
  if (!model || !path || !packed || (uintptr_t)packed % ALIGNMENT)
    return hdcc_refuse(detail, HDCC_BAD_ARGUMENT, "a null pointer, or one that is not aligned");
  loading job = {.packed = &(packed_weights){packed, size}, .detail = detail};
  return load_path(&job, path, options, threads, model);
}

void hdcc_model_free(hdcc_model *model) {
  if (!model) return;
  const hdcc_options options = model->options;
  for (uint32_t i = 0; i < model->info.stages; i++) hdcc_free(model->stages[i].program);
  hdcc_free(model->draft.program);
  hdcc_release(&options, (void *)(uintptr_t)model->info.draft_tokens);
  hdcc_release(&options, model->weights);
  hdcc_release(&options, model);
}

const hdcc_model_info *hdcc_model_describe(const hdcc_model *model) { return &model->info; }

hdcc_status hdcc_model_describe_value(const hdcc_model *model, uint32_t index, uint32_t operation_,
                                      hdcc_value *value) {
  if (!model || index > model->info.stages) return HDCC_BAD_ARGUMENT;
  const stage *s = index < model->info.stages ? &model->stages[index] : &model->draft;
  return hdcc_describe_value(s->program, operation_, value);
}
