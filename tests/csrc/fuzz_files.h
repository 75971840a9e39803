/* The fuzzer's ways to change a program's file, and to make it whole again. */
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
static size_t mutate_program(uint8_t *file, size_t size, size_t most, uint64_t seed) {
  size_t count = size > HEADER_SIZE ? operations_in(file, size) : 0;
  if (!count || next(&seed) % 2) return LLVMFuzzerMutate(file, size, most);
  size_t index = next(&seed) % count;
  uint8_t *op = file + table_at(index);
  uint32_t width = read_u32(op + 4), number = (uint32_t)next(&seed);
  switch (next(&seed) % 7) {
    case 0: op[0] = (uint8_t)(number % OPCODES); break;
    case 1: write_u32(op + 8 + 4 * (next(&seed) % 4), number % 66 - 2); break;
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
    } else if (code == OP_PROJECT || code == OP_PROJECT_TRELLIS) {
      if ((uint8_t)(blob[width + c] + 100) > 124)
        blob[width + c] = (uint8_t)(blob[width + c] % 32 - 40);
      for (size_t plane = 1; code == OP_PROJECT && source % 8 && plane <= planes; plane++)
        blob[2 * width + (c * planes + plane) * ((source + 7) / 8) - 1] &= (1 << source % 8) - 1;
    }
  }
}

static uint64_t blob_size(const uint8_t *op, uint64_t width, uint64_t source, uint64_t planes) {
  switch (op[0]) {
    case OP_CONSTANT: return 4 * width;
    case OP_GATHER: return 2 * width;
    case OP_NARROW: return 3 * width;
    case OP_PROJECT: return width * (2 + planes * ((source + 7) / 8));
    case OP_PROJECT_TRELLIS: return width * (2 + planes * (source / 16)) + 64;
    case OP_HADAMARD: return 8 * source;
    case OP_ACTIVATE: return 256;
    case OP_SPLINE: return 512;
    case OP_CONVOLVE: return 4 * width * read_u32(op + 8);
    case OP_POSITION: return 2 * width * read_u32(op + 8);
    case OP_ROPE: return 256 + 4 * (uint64_t)read_u32(op + 12);
    default: return 0;
  }
}

/* Makes the blobs and the record fit the operation table, so that a change to the table reaches
 * the proof and the kernels. Neither `data` nor the result has a hash. Returns the size, or 0. */
static size_t mend(uint8_t file[ROOM], const uint8_t *data, size_t given) {
  const size_t count = operations_in(data, given);
  for (size_t at = 0; at < ROOM; at += given) memcpy(file + at, data, smaller(given, ROOM - at));
  size_t at = table_at(count);
  for (size_t i = 0; i < count; i++) {
    const uint8_t *op = file + table_at(i);
    uint64_t width = read_u32(op + 4), planes = op[8] % 32;
    uint64_t source = read_u32(file + table_at(read_u16(op + 24) % count) + 4);
    if (width > MAX_WIDTH || source > MAX_WIDTH || !source) return 0;
    uint64_t size = blob_size(op, width, source, planes);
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

/* Gives a program of so many bytes its size and its hash. */
static void seal(uint8_t *file, size_t size) {
  write_u32(file + 12, (uint32_t)size + DIGEST_SIZE);
  hdcc_sha256(file, size, file + size);
}

static int64_t draw(uint64_t *seed, int64_t low, int64_t high) {
  uint64_t kind = next(seed) % 4;
  return kind == 0   ? low
         : kind == 1 ? high
                     : low + (int64_t)(next(seed) % (uint64_t)(high - low + 1));
}

static void absorb(uint8_t *digest, const void *bytes, size_t size) {
  uint8_t both[2 * DIGEST_SIZE];
  memcpy(both, digest, DIGEST_SIZE);
  hdcc_sha256(bytes, size, both + DIGEST_SIZE);
  hdcc_sha256(both, sizeof both, digest);
}

static void keep(const uint8_t *file, size_t size, const uint8_t *digest) {
  const char *folder = getenv("HDCC_FUZZ_KEEP");
  if (!folder) return;
  char path[4096];
  snprintf(path, sizeof path, "%s/%08x.hdc", folder, read_u32(digest));
  FILE *kept = fopen(path, "wb");
  REQUIRE(kept && fwrite(file, 1, size, kept) == size && !fclose(kept));
}
