/* The files, as docs/spec/format.md lays them out, and their limits. */
#ifndef HDCC_LAYOUT_H
#define HDCC_LAYOUT_H

#include "../platform/platform.h"

enum {
  PROGRAM_VERSION = 1,
  MODEL_VERSION = 2,
  SLIDING_STREAM_VERSION = 3, /* of a saved stream that leaves out what a window has passed */

  MAX_FILE_SIZE = 1 << 30,
  MAX_RECORD_SIZE = 1 << 22,
  MAX_MODEL_NAME = 1024,
  MAX_OPERATIONS = 1024,
  MAX_ARGUMENTS = 8,
  MAX_PARAMETERS = 4,
  MAX_WIDTH = 1 << 16,
  MAX_CHANNELS = 1 << 20,
  MAX_WEIGHTS = 1 << 29,
  MAX_STATE_SIZE = 1 << 24,
  MAX_POSITION = 1 << 30,
  MAX_EXPONENT = 60,
  MAX_INPUT_BITS = 46,

  MAX_STAGES = 1024, /* besides the experts */
  MAX_EXPERTS = 1 << 16,
  MAX_VOCABULARY = 1 << 22,
  MAX_CONTEXT = 1 << 20,
  MAX_HEAD_WIDTH = 1024,
  MAX_TOKENIZER_SIZE = 1 << 26,
  MAX_JOINED_SIZE = 64,
  MAX_STOPS = 1024
};

#define ARTIFACT_MAGIC "\x89HDCC\r\n\x1a"

typedef struct {
  uint8_t magic[8];
  uint32_t version, size, operations;
  int32_t exponent;
  uint32_t input_bits;
  int32_t first_block, last_block;
  uint32_t name_size, record_size;
  uint8_t spare[20];
} program_header;
_Static_assert(sizeof(program_header) == 64, "a program's header");

typedef struct {
  uint8_t code, count, spare[2];
  uint32_t width;
  int32_t parameters[MAX_PARAMETERS];
  uint16_t arguments[MAX_ARGUMENTS];
} stored_operation;
_Static_assert(sizeof(stored_operation) == 40, "a stored operation");

typedef struct {
  uint8_t magic[8];
  uint32_t version, stages;
  uint64_t size;
  uint32_t vocabulary, context, record_size, tokenizer_size, stops, token_bytes_size;
  uint8_t spare[16];
} model_header;
_Static_assert(sizeof(model_header) == 64, "a model's header");

/* What a program is for. A mesh or a block adds its last value to its input; an entry, a head
 * or an expert outputs that value. A table is never run: the rows of its last projection are
 * embeddings. */
typedef enum { ROLE_ALONE, ROLE_TABLE, ROLE_ENTRY, ROLE_BLOCK, ROLE_HEAD, ROLE_EXPERT } role;

typedef struct {
  uint32_t role, size;
  uint8_t digest[DIGEST_SIZE];
} stored_stage;
_Static_assert(sizeof(stored_stage) == 40, "a stored stage");

#define DRAFT_MAGIC "HDCDRAFT"

typedef struct {
  uint8_t magic[8];
  uint32_t count, program_size;
  uint8_t owner[DIGEST_SIZE];
  uint8_t spare[16];
} draft_header;
_Static_assert(sizeof(draft_header) == 64, "a draft's header");

/* Where the stop tokens are. The tokens' bytes follow them, and then the front's hash. */
static inline uint64_t stops_at(const model_header *header) {
  return sizeof *header + (uint64_t)header->stages * sizeof(stored_stage) + header->record_size +
         header->tokenizer_size;
}

static inline uint64_t front_size_of(const model_header *header) {
  return stops_at(header) + 4 * (uint64_t)header->stops + header->token_bytes_size + DIGEST_SIZE;
}

typedef struct {
  uint8_t magic[3], version;
  uint8_t owner[16]; /* the start of the artifact's digest */
  uint32_t position;
} state_header;
_Static_assert(sizeof(state_header) == 24, "a state's header");

static inline state_header fresh_header(uint8_t version, const uint8_t *digest) {
  state_header header = {{'H', 'D', 'S'}, version, {0}, 0};
  memcpy(header.owner, digest, sizeof header.owner);
  return header;
}

#endif
