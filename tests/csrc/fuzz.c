/* A libFuzzer target. It repairs each input into a file with a correct hash, loads it with every
 * kernel set, and runs it. Beyond what the sanitizers see, it aborts if two kernel sets differ, a
 * value leaves its proven interval, or an artifact refuses its own saved stream.
 * With $HDCC_FUZZ_KEEP set to a folder, accepted files go there, for the literal engine. */
#include "fuzz_models.h"

/* A state with a correct hash, whose words lie at and around the edges of what may be restored. */
static void forge(const hdcc_program *program, uint8_t *saved, uint64_t seed) {
  hdcc_state_init(program, saved);
  int64_t position = draw(&seed, 1024, MAX_POSITION - 2 * TOKENS);
  write_u32(saved + offsetof(state_header, position), (uint32_t)position);
  for (const operation *op = program->operations;
       op < program->operations + program->info.operations; op++) {
    size_t words = op->width * (size_t)(op->code == OP_LAG ? op->parameters[0] : 1);
    for (size_t i = 0; op->state_at && i < words; i++) {
      int64_t value = draw(&seed, op->low, op->high);
      write_u32(saved + op->state_at + 4 * i, (uint32_t)value);
      if (op->code == OP_PREFIX_MEAN)
        write_u32(saved + op->state_at + 4 * (words + i),
                  (uint32_t)draw(&seed, value > op->low ? -position / 2 : 0,
                                 value < op->high ? position / 2 : 0));
    }
  }
  if (next(&seed) % 2) saved[next(&seed) % program->info.state_size] ^= 1 << next(&seed) % 8;
  hdcc_state_save(program, saved, saved);
}

static void tap(const hdcc_program *program, hdcc_workspace *workspace, void *state,
                const int64_t *input, uint8_t *digest) {
  const operation *ops = program->operations;
  int64_t *values[MAX_OPERATIONS];
  for (size_t i = 0; i < program->info.operations; i++)
    values[i] = malloc(TOKENS * (ops[i].width + is_activation(&ops[i])) * sizeof(int64_t));
  hdcc_status status = hdcc_tap(workspace, state, input, TOKENS, values);
  REQUIRE(!status || status == HDCC_TOO_LONG);
  for (size_t i = 0; i < program->info.operations; i++) {
    size_t row = ops[i].width + is_activation(&ops[i]);
    for (size_t t = 0; !status && t < TOKENS; t++)
      for (const int64_t *v = values[i] + t * row; v < values[i] + t * row + ops[i].width; v++)
        REQUIRE(ops[i].low <= *v && *v <= ops[i].high);
    if (!status) absorb(digest, values[i], TOKENS * row * sizeof(int64_t));
    free(values[i]);
  }
}

/* Runs the program on inputs drawn from its hash, and sums up every result in `digest`. */
static void exercise(const hdcc_program *program, uint8_t *digest) {
  static const size_t SIZES[] = {4, 2, 2, 8};
  const hdcc_info *info = &program->info;
  uint64_t seed = read_u32(info->digest);
  size_t size = hdcc_workspace_size(program, NULL), entries = TOKENS * (size_t)info->width;
  void *memory = malloc(size), *state = malloc(info->state_size);
  uint8_t *saved = malloc(info->saved_state_size);
  hdcc_workspace *workspace;
  REQUIRE(!hdcc_workspace_init(program, NULL, memory, size, &workspace));
  hdcc_state_init(program, state);
  forge(program, saved, next(&seed));
  if (next(&seed) % 2) hdcc_state_restore(program, saved, info->saved_state_size, state);

  int64_t *input = malloc(entries * sizeof *input), limit = 0;
  for (size_t i = 0; i < entries; i++) {
    if (i % info->width == 0) limit = (int64_t)1 << draw(&seed, 0, info->input_bits);
    input[i] = draw(&seed, -limit, limit);
  }
  tap(program, workspace, state, input, digest);

  hdcc_formats formats = {next(&seed) % 4, next(&seed) % 4, 0};
  if (formats.input == HDCC_Q24)
    formats.input_shift = (int32_t)draw(&seed, -130, 130) / (1 << next(&seed) % 9);
  size_t in = SIZES[formats.input], out = SIZES[formats.output];
  uint8_t *rows = malloc(entries * in), *results = malloc(entries * out);
  for (size_t i = 0; i < entries; i++) {
    uint64_t word =
        formats.input == HDCC_Q24 ? (uint64_t)input[i] : float_bits(input[i], info->exponent - 24);
    if (next(&seed) % (8 * entries) == 0) word = next(&seed);
    word >>= formats.input == HDCC_BFLOAT16 || formats.input == HDCC_FLOAT16 ? 16 : 0;
    memcpy(rows + i * in, &word, in);
  }
  hdcc_sequence s = {state, TOKENS, rows, .output = results};
  if (!hdcc_run(workspace, &formats, &s, 1)) absorb(digest, results, entries * out);
  absorb(digest, &s.status, sizeof s.status);

  hdcc_state_save(program, state, saved);
  REQUIRE(!hdcc_state_restore(program, saved, info->saved_state_size, state));
  absorb(digest, saved, info->saved_state_size);
  free(memory), free(state), free(saved), free(input), free(rows), free(results);
}

static bool small(const hdcc_program *program) {
  size_t channels = program->info.state_size / 64;
  for (size_t i = 0; i < program->info.operations; i++) channels += program->operations[i].width;
  return channels <= MOST_CHANNELS;
}

/* Seals `body`, and returns whether the loader accepts it. */
static bool attempt(const uint8_t *body, size_t size) {
  uint8_t *file = memcpy(malloc(size + DIGEST_SIZE), body, size), first[DIGEST_SIZE];
  seal(file, size);
  unsigned set = 0;
  for (hdcc_options options = {0}; (options.isa = hdcc_isa(set)); set++) {
    hdcc_program *program;
    hdcc_detail detail;
    if (hdcc_load(file, size + DIGEST_SIZE, &options, &program, &detail)) {
      REQUIRE(!set && !program);
      break;
    }
    uint8_t digest[DIGEST_SIZE] = {0};
    if (small(program)) exercise(program, digest);
    if (!set) memcpy(first, digest, DIGEST_SIZE), keep(file, size + DIGEST_SIZE, file + size);
    REQUIRE(!memcmp(first, digest, DIGEST_SIZE));
    hdcc_free(program);
  }
  free(file);
  return set;
}

size_t LLVMFuzzerCustomMutator(uint8_t *file, size_t size, size_t most, unsigned seed) {
  return (is_model(file, size) ? mutate_model : mutate_program)(file, size, most, seed);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  static uint8_t file[ROOM];
  hdcc_program *program;
  if (!hdcc_load(data, size, NULL, &program, NULL)) hdcc_free(program);
  if (size < HEADER_SIZE + DIGEST_SIZE || size > ROOM) return 0;
  if (is_model(data, size)) return test_model(data, size), 0;
  size -= DIGEST_SIZE;
  if (attempt(data, size)) return 0;
  if ((size = mend(file, data, size))) attempt(file, size);
  return 0;
}
