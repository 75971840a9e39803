/* A libFuzzer target. It repairs each input into a file with a correct hash, loads it with every
 * kernel set, and runs it. Beyond what the sanitizers see, it aborts if two kernel sets differ, a
 * value leaves its proven interval, or a program refuses its own state.
 * With $HDCC_FUZZ_KEEP set to a folder, accepted files go there, for the literal engine. */
#include <stdio.h>
#include <stdlib.h>

#include "ops/rules.h"
#include "ops/weights.h"

enum { HEADER_SIZE = sizeof(program_header), OPERATION_SIZE = sizeof(stored_operation) };
enum { ROOM = 1 << 17, MOST_CHANNELS = 1 << 13, TOKENS = 9 };

#define REQUIRE(condition) \
  if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), abort()

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);

static uint64_t next(uint64_t *seed) {
  *seed = *seed * 6364136223846793005u + 1442695040888963407u;
  return *seed >> 32 | *seed << 32;
}

static size_t operations_in(const uint8_t *file, size_t size) {
  return smaller(read_u32(file + 16), (size - HEADER_SIZE) / OPERATION_SIZE);
}

static size_t table_at(size_t index) { return HEADER_SIZE + index * OPERATION_SIZE; }

/* Byte mutations mostly hit blobs, so half of all mutations are aimed at the operation table. */
size_t LLVMFuzzerCustomMutator(uint8_t *file, size_t size, size_t most, unsigned given) {
  uint64_t seed = given;
  size_t count = size > HEADER_SIZE ? operations_in(file, size) : 0;
  if (!count || next(&seed) % 2) return LLVMFuzzerMutate(file, size, most);
  size_t index = next(&seed) % count;
  uint8_t *op = file + table_at(index);
  uint32_t width = read_u32(op + 4), number = (uint32_t)next(&seed);
  switch (next(&seed) % 7) {
    case 0: op[0] = (uint8_t)(number % OPCODES); break;
    case 1: write_u32(op + 8 + 4 * (next(&seed) % 3), number % 66 - 2); break;
    case 2:
      op[24 + 2 * (next(&seed) % (op[1] % 8u + !(op[1] % 8)))] = (uint8_t)(number % (index + 1));
      break;
    case 3: write_u32(file + 20, number % 123 - 61); break;
    case 4: write_u32(file + 24, 23 + number % 25); break;
    case 5: memmove(op, file + table_at(number % count), OPERATION_SIZE); break;
    default:
      number = 1 + (number >> (20 + next(&seed) % 12));
      for (op = file + table_at(0); op < file + table_at(count); op += OPERATION_SIZE)
        if (read_u32(op + 4) == width) write_u32(op + 4, number);
  }
  return size;
}

static void mend_blob(uint8_t *blob, opcode code, size_t width, size_t source, size_t planes) {
  for (size_t c = 0; c < width; c++) {
    if (code == OP_GATHER) {
      uint16_t index = (uint16_t)(read_u16(blob + 2 * c) % source);
      memcpy(blob + 2 * c, &index, 2);
    } else if (code == OP_NARROW && blob[2 * width + c] == MUTED) {
      memset(blob + 2 * c, 0, 2);
    } else if (code == OP_NARROW) {
      blob[2 * width + c] &= MAX_GAIN;
    } else if (code == OP_PROJECT) {
      if ((uint8_t)(blob[width + c] + 100) > 124)
        blob[width + c] = (uint8_t)(blob[width + c] % 32 - 40);
      for (size_t plane = 1; source % 8 && plane <= planes; plane++)
        blob[2 * width + (c * planes + plane) * ((source + 7) / 8) - 1] &= (1 << source % 8) - 1;
    }
  }
}

/* Makes the blobs and the record fit the operation table, so that a change to the table reaches
 * the proof and the kernels. Returns the size without the hash, or 0. */
static size_t mend(uint8_t *file, size_t count) {
  size_t at = table_at(count);
  for (size_t i = 0; i < count; i++) {
    const uint8_t *op = file + table_at(i);
    uint64_t width = read_u32(op + 4), planes = op[8] % 32;
    uint64_t source = read_u32(file + table_at(read_u16(op + 24) % count) + 4);
    if (width > MAX_WIDTH || source > MAX_WIDTH || !source) return 0;
    uint64_t size = width * (op[0] == OP_CONSTANT  ? 4
                             : op[0] == OP_GATHER  ? 2
                             : op[0] == OP_NARROW  ? 3
                             : op[0] == OP_PROJECT ? 2 + planes * ((source + 7) / 8)
                                                   : 0);
    if (!size) continue;
    if (at + ALIGNMENT + size >= ROOM) return 0;
    while (at % ALIGNMENT) file[at++] = 0;
    mend_blob(file + at, (opcode)op[0], width, source, planes);
    at += size;
  }
  write_u32(file + 16, (uint32_t)count);
  write_u32(file + 36, 0);
  write_u32(file + 40, 1);
  file[at] = 0x80; /* an empty map */
  return at + 1;
}

static int64_t draw(uint64_t *seed, int64_t low, int64_t high) {
  uint64_t kind = next(seed) % 4;
  return kind == 0   ? low
         : kind == 1 ? high
                     : low + (int64_t)(next(seed) % (uint64_t)(high - low + 1));
}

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

static void absorb(uint8_t *digest, const void *bytes, size_t size) {
  uint8_t both[2 * DIGEST_SIZE];
  memcpy(both, digest, DIGEST_SIZE);
  hdcc_sha256(bytes, size, both + DIGEST_SIZE);
  hdcc_sha256(both, sizeof both, digest);
}

static void tap(const hdcc_program *program, hdcc_workspace *workspace, void *state,
                const int64_t *input, uint8_t *digest) {
  const operation *ops = program->operations;
  int64_t *values[MAX_OPERATIONS];
  for (size_t i = 0; i < program->info.operations; i++)
    values[i] = malloc(TOKENS * (ops[i].width + is_operand(&ops[i])) * sizeof(int64_t));
  hdcc_status status = hdcc_tap(workspace, state, input, TOKENS, values);
  REQUIRE(!status || status == HDCC_TOO_LONG);
  for (size_t i = 0; i < program->info.operations; i++) {
    size_t row = ops[i].width + is_operand(&ops[i]);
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

static void keep(const uint8_t *file, size_t size) {
  const char *folder = getenv("HDCC_FUZZ_KEEP");
  if (!folder) return;
  char path[4096];
  snprintf(path, sizeof path, "%s/%08x.hdc", folder, read_u32(file + size - 4));
  FILE *kept = fopen(path, "wb");
  REQUIRE(kept && fwrite(file, 1, size, kept) == size && !fclose(kept));
}

static bool small(const hdcc_program *program) {
  size_t channels = program->info.state_size / 64;
  for (size_t i = 0; i < program->info.operations; i++) channels += program->operations[i].width;
  return channels <= MOST_CHANNELS;
}

/* Seals `body`, and returns whether the loader accepts it. */
static bool attempt(const uint8_t *body, size_t size) {
  uint8_t *file = memcpy(malloc(size + DIGEST_SIZE), body, size), first[DIGEST_SIZE];
  write_u32(file + 12, (uint32_t)size + DIGEST_SIZE);
  hdcc_sha256(file, size, file + size);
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
    if (!set) memcpy(first, digest, DIGEST_SIZE), keep(file, size + DIGEST_SIZE);
    REQUIRE(!memcmp(first, digest, DIGEST_SIZE));
    hdcc_free(program);
  }
  free(file);
  return set;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  static uint8_t file[ROOM];
  hdcc_program *program;
  if (!hdcc_load(data, size, NULL, &program, NULL)) hdcc_free(program);
  if (size < HEADER_SIZE + DIGEST_SIZE || size > ROOM) return 0;
  size -= DIGEST_SIZE;
  if (attempt(data, size)) return 0;
  for (size_t at = 0; at < ROOM; at += size) memcpy(file + at, data, smaller(size, ROOM - at));
  size = mend(file, operations_in(data, size));
  if (size) attempt(file, size);
  return 0;
}
