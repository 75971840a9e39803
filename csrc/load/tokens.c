/* A model's stop tokens and the bytes of each token, unpacked to just after its list of stages. */
#include "../engine/model.h"
#include "load.h"

/* `words` has the stop tokens, then the offset of each token's bytes, then that of their end. */
typedef struct {
  uint32_t stops;
  const char *bytes; /* NULL with no tokenizer */
  uint32_t words[];
} token_table;

static const token_table *tokens_of(const hdcc_model *model) {
  return (const token_table *)(model->stages + model->info.stages);
}

static unsigned number_bits(uint32_t vocabulary) {
  unsigned bits = 16;
  while (vocabulary >> bits) bits++;
  return bits;
}

static uint32_t packed_number(const uint8_t *numbers, unsigned bits, uint32_t index) {
  const uint64_t first = (uint64_t)index * bits;
  uint32_t number = 0;
  for (uint64_t at = (first + bits - 1) / 8 + 1; at-- > first / 8;)
    number = number << 8 | numbers[at];
  return number >> first % 8 & ((1u << bits) - 1);
}

/* Fills in `starts`, which must be zeroed, and `bytes` unless that is NULL. Returns what is wrong,
 * or NULL. */
static const char *unpack_token_bytes(const uint8_t *part, const model_header *header,
                                      uint32_t *starts, char *bytes) {
  const uint32_t tokens = header->vocabulary, bits = number_bits(tokens);
  size_t literal_at = (2 * (size_t)tokens * bits + 7) / 8;
  for (uint32_t token = 0; token < tokens; token++) {
    const uint32_t left = packed_number(part, bits, 2 * token);
    const uint32_t right = packed_number(part, bits, 2 * token + 1), at = starts[token];
    if (left == tokens) {
      if (right > header->token_bytes_size - literal_at) return "they are cut short";
      if (bytes) memcpy(bytes + at, part + literal_at, right);
      starts[token + 1] = at + right, literal_at += right;
      continue;
    }
    if (left >= token || right >= token) return "a token must join two earlier ones";
    const uint32_t first = starts[left + 1] - starts[left];
    const uint32_t second = starts[right + 1] - starts[right];
    if (first + second > MAX_JOINED_SIZE) return "a joined token is too long";
    if (bytes) {
      memcpy(bytes + at, bytes + starts[left], first);
      memcpy(bytes + at + first, bytes + starts[right], second);
    }
    starts[token + 1] = at + first + second;
  }
  return literal_at == header->token_bytes_size ? NULL : "some belong to no token";
}

static size_t starts_size(const model_header *header) {
  return header->token_bytes_size ? 4 * ((size_t)header->vocabulary + 1) : 0;
}

hdcc_status hdcc_check_tokens(const uint8_t *stops, const model_header *header,
                              const hdcc_options *options, size_t *size, hdcc_detail *detail) {
  for (uint32_t i = 0, least = 0, stop; i < header->stops; i++, least = stop + 1) {
    memcpy(&stop, stops + 4 * i, 4);
    if (stop < least || stop >= header->vocabulary)
      return hdcc_refuse(detail, HDCC_MALFORMED, "stop tokens must rise, within the vocabulary");
  }
  *size = sizeof(token_table) + 4 * header->stops + starts_size(header);
  if (!header->token_bytes_size) return HDCC_OK;
  if (header->token_bytes_size < (2 * header->vocabulary * number_bits(header->vocabulary) + 7) / 8)
    return hdcc_refuse(detail, HDCC_MALFORMED, "the tokens' bytes: they are cut short");
  uint32_t *starts = hdcc_allocate(options, starts_size(header));
  if (!starts) return hdcc_refuse(detail, HDCC_NO_MEMORY, "no room for the tokens' bytes");
  starts[0] = 0;
  const char *fault = unpack_token_bytes(stops + 4 * header->stops, header, starts, NULL);
  if (!fault) *size += starts[header->vocabulary];
  hdcc_release(options, starts);
  return fault ? hdcc_refuse(detail, HDCC_MALFORMED, "the tokens' bytes: %s", fault) : HDCC_OK;
}

void hdcc_unpack_tokens(const uint8_t *stops, const model_header *header, hdcc_model *model) {
  token_table *table = (token_table *)(model->stages + header->stages);
  table->stops = header->stops;
  memcpy(table->words, stops, 4 * header->stops);
  if (!header->token_bytes_size) return;
  uint32_t *starts = table->words + header->stops;
  char *bytes = (char *)starts + starts_size(header);
  unpack_token_bytes(stops + 4 * header->stops, header, starts, bytes);
  table->bytes = bytes;
}

const char *hdcc_token_bytes(const hdcc_model *model, uint32_t token, size_t *size) {
  const token_table *table = tokens_of(model);
  *size = 0;
  if (!table->bytes || token >= model->info.vocabulary) return NULL;
  const uint32_t *start = table->words + table->stops + token;
  *size = start[1] - start[0];
  return table->bytes + start[0];
}

int hdcc_token_stops(const hdcc_model *model, uint32_t token) {
  const token_table *table = tokens_of(model);
  for (uint32_t i = 0; i < table->stops; i++)
    if (table->words[i] == token) return 1;
  return 0;
}
