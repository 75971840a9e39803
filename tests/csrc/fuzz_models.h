/* The fuzzer's part for whole models: it changes one stage, repairs every size
 * and hash, and runs the model from a fresh stream and from a forged one. */
#include "fuzz_files.h"

enum { MOST_STAGES = 12, MOST_WORKSPACE = 1 << 22, MOST_TOKENS = 70 };

static bool is_model(const uint8_t *file, size_t size) {
  return size >= HEADER_SIZE && read_u32(file + 8) == MODEL_VERSION;
}

/* Where the list says that each stage begins, and the last ends. Returns their
 * number, or 0. */
static size_t find_stages(const uint8_t *file, size_t size, uint64_t starts[MOST_STAGES + 1]) {
  model_header header;
  memcpy(&header, file, sizeof header);
  starts[0] = front_size_of(&header);
  if (header.stages > MOST_STAGES || starts[0] > size) return 0;
  for (size_t i = 0; i < header.stages; i++) {
    const uint32_t own = read_u32(file + sizeof header + i * sizeof(stored_stage) + 4);
    if (own < HEADER_SIZE + DIGEST_SIZE || (starts[i + 1] = starts[i] + own) > size) return 0;
  }
  return header.stages;
}

static size_t mutate_model(uint8_t *file, size_t size, size_t most, uint64_t seed) {
  uint64_t starts[MOST_STAGES + 1];
  const size_t count = find_stages(file, size, starts), index = next(&seed) % (count + 1);
  if (!count) return LLVMFuzzerMutate(file, size, most);
  const size_t start = index ? starts[index - 1] : 0;
  mutate_program(file + start, starts[index] - start, starts[index] - start, seed);
  return size;
}

static uint32_t of_any_length(uint64_t *seed) {
  const uint64_t bits = next(seed) >> 32;
  return (uint32_t)(bits >> next(seed) % 33);
}

/* With a mask, biases and penalties of any size. It sums up the token and some log-probabilities.
 */
static void sample_adjusted(const hdcc_model_info *info, hdcc_model_workspace *workspace,
                            const float *logits, const hdcc_sampling *sampling, const uint32_t *ids,
                            size_t count, uint64_t *seed, uint8_t *digest) {
  const size_t words = (info->vocabulary + 31) / 32;
  uint32_t *mask = malloc(words * sizeof *mask), sizes[6], token;
  for (size_t i = 0; i < words; i++) mask[i] = of_any_length(seed);
  for (int i = 0; i < 6; i++) sizes[i] = of_any_length(seed);
  const hdcc_logit_bias biases[] = {{ids[0], (int32_t)sizes[0]},
                                    {ids[count - 1], (int32_t)sizes[1]}};
  const hdcc_adjustments adjustments = {mask,
                                        biases,
                                        2,
                                        ids,
                                        count,
                                        next(seed) % 4,
                                        sizes[2],
                                        (int32_t)sizes[3],
                                        (int32_t)sizes[4],
                                        sizes[5]};
  const hdcc_status status =
      hdcc_sample_adjusted(workspace, logits, sampling, &adjustments, 0, &token);
  if (status) token = 0;
  REQUIRE(status ? status == HDCC_ALL_MASKED
                 : token < info->vocabulary && mask[token / 32] >> token % 32 & 1);
  hdcc_log_probability found[4] = {{token, 0}};
  const size_t top = smaller(3, info->vocabulary);
  REQUIRE(!hdcc_log_probabilities(workspace, logits, found, found + 1, top));
  REQUIRE(found[0].value <= found[1].value && found[1].value <= 0);
  for (size_t i = 0; i <= top; i++) {
    absorb(digest, &found[i].token, sizeof found[i].token);
    absorb(digest, &found[i].value, sizeof found[i].value);
  }
  free(mask);
}

/* Feeds some tokens, and sums up their logits and a token sampled from the
 * last. */
static void feed(const hdcc_model_info *info, hdcc_model_workspace *workspace, hdcc_stream *stream,
                 size_t count, uint64_t *seed, uint8_t *digest) {
  if (!(count = smaller(count, info->context - hdcc_stream_position(stream)))) return;
  uint32_t ids[MOST_TOKENS];
  for (size_t i = 0; i < count; i++) ids[i] = (uint32_t)(next(seed) % info->vocabulary);
  const size_t words = count * info->vocabulary;
  hdcc_feed given = {stream, ids, count, malloc(words * sizeof(float)), .wanted = count};
  REQUIRE(!hdcc_advance(workspace, &given, 1));
  for (size_t i = 0; i < words; i++)
    REQUIRE(given.logits[i] >= -0x1p38f && given.logits[i] <= 0x1p38f);
  absorb(digest, given.logits, words * sizeof(float));
  uint32_t settings[3];
  for (int i = 0; i < 3; i++) settings[i] = of_any_length(seed);
  const hdcc_sampling sampling = {settings[0], settings[1], settings[2], *seed};
  REQUIRE(hdcc_sample(workspace, given.logits, &sampling, ids[0]) < info->vocabulary);
  sample_adjusted(info, workspace, given.logits, &sampling, ids, count, seed, digest);
  free(given.logits);
}

/* Its own saved stream, or one with a correct hash and a few words at the edges
 * of their ranges. */
static hdcc_stream *restored(const hdcc_model *model, const hdcc_stream *stream, uint64_t *seed,
                             uint8_t *digest) {
  static const int16_t EDGES[] = {0, 1, -1, 30, 51, 52, 53, 54, 1023, -1023, 4095, -4095, -32768};
  const size_t size = hdcc_stream_saved_size(stream), body = size - DIGEST_SIZE;
  uint8_t *saved = malloc(size);
  hdcc_stream *own, *forged;
  hdcc_stream_save(stream, saved);
  absorb(digest, saved, size);
  REQUIRE(!hdcc_stream_restore(model, saved, size, &own));
  for (uint64_t left = 1 + next(seed) % 3; left--;) {
    const size_t at = next(seed) % (body / 2) * 2;
    memcpy(saved + at, &EDGES[next(seed) % (sizeof EDGES / sizeof *EDGES)], 2);
  }
  hdcc_sha256(saved, body, saved + body);
  if (!hdcc_stream_restore(model, saved, size, &forged)) hdcc_stream_free(own), own = forged;
  free(saved);
  return own;
}

/* Follows guesses where it can, and compares each row with that of a stream that makes none. */
static void guess_ahead(const hdcc_model *model, hdcc_model_workspace *workspace,
                        hdcc_stream *stream, uint64_t seed) {
  const hdcc_model_info *info = hdcc_model_describe(model);
  hdcc_reply reply = {.stream = stream, .most = 2};
  hdcc_feed plain = {.tokens = &reply.token, .count = 1, .wanted = 1};
  plain.logits = malloc((2 + HDCC_MOST_GUESSES) * (size_t)info->vocabulary * sizeof(float));
  REQUIRE(!hdcc_guesser_create(model, info->draft_count ? NULL : model, &reply.guesser));
  REQUIRE(!hdcc_stream_copy(stream, &plain.stream));
  for (int left = 3; left-- && !hdcc_advance(workspace, &plain, 1);) {
    const float *row = hdcc_follow(workspace, reply.guesser, stream, reply.token);
    if (!row) {
      REQUIRE(!hdcc_guess(workspace, workspace, &reply, 1, &(hdcc_costs){0.01f, 0.1f}));
      REQUIRE(!hdcc_check(workspace, &reply, 1, plain.logits + info->vocabulary));
      row = reply.logits;
    }
    REQUIRE(!memcmp(row, plain.logits, info->vocabulary * sizeof(float)));
    reply.token = hdcc_sample(workspace, row, &(hdcc_sampling){99 << 16, 2, 0, next(&seed)}, 0);
  }
  hdcc_guesser_free(reply.guesser), hdcc_stream_free(plain.stream), free(plain.logits);
}

static void absorb_tokens(const hdcc_model *model, uint32_t vocabulary, uint8_t *digest) {
  size_t size;
  for (uint32_t token = 0; token < smaller(vocabulary, MOST_TOKENS); token++) {
    const char *bytes = hdcc_token_bytes(model, vocabulary - 1 - token, &size);
    if (bytes) absorb(digest, bytes, size);
    *digest ^= (uint8_t)hdcc_token_stops(model, token);
  }
  REQUIRE(!hdcc_token_bytes(model, vocabulary, &size) && !hdcc_token_stops(model, vocabulary));
}

static void exercise_model(const hdcc_model *model, uint8_t *digest) {
  const hdcc_model_info *info = hdcc_model_describe(model);
  const size_t size = hdcc_model_workspace_size(model, NULL);
  absorb_tokens(model, info->vocabulary, digest);
  if (size > MOST_WORKSPACE) return;
  uint64_t seed = read_u32(info->digest);
  void *memory = memset(malloc(size), 0xff, size);
  hdcc_model_workspace *workspace;
  hdcc_stream *stream;
  REQUIRE(!hdcc_model_workspace_init(model, NULL, memory, size, &workspace));
  REQUIRE(!hdcc_stream_create(model, &stream));
  feed(info, workspace, stream, next(&seed) % 16 ? 5 : MOST_TOKENS, &seed, digest);
  hdcc_stream *second = restored(model, stream, &seed, digest);
  for (int round = 0; round < 2; round++) {
    if (next(&seed) % 2) REQUIRE(!hdcc_stream_mark(second));
    const uint32_t position = hdcc_stream_position(second);
    REQUIRE(!hdcc_stream_truncate(second, position - (uint32_t)smaller(next(&seed) % 3, position)));
    hdcc_stream *both[2] = {second};
    REQUIRE(!hdcc_stream_copy(second, &both[1]));
    REQUIRE(!hdcc_settle(workspace, both[1], next(&seed) % 3));
    feed(info, workspace, both[1], 1, &seed, digest);
    feed(info, workspace, second, 2, &seed, digest);
    REQUIRE(hdcc_streams_size(both, 2) > hdcc_streams_size(both, 1));
    hdcc_stream_free(both[1]);
  }
  if (next(&seed) % 4 == 0) guess_ahead(model, workspace, second, seed);
  hdcc_stream_free(stream), hdcc_stream_free(second), free(memory);
}

/* Returns whether the loader accepts it. */
static bool attempt_model(const uint8_t *bytes, size_t size) {
  uint8_t *file = memcpy(malloc(size), bytes, size), first[DIGEST_SIZE];
  unsigned set = 0;
  for (hdcc_options options = {0}; (options.isa = hdcc_isa(set)); set++) {
    hdcc_model *model;
    hdcc_detail detail;
    if (hdcc_model_load(file, size, &options, NULL, &model, &detail)) {
      REQUIRE(!set && !model);
      break;
    }
    uint8_t digest[DIGEST_SIZE] = {0};
    exercise_model(model, digest);
    if (!set)
      memcpy(first, digest, DIGEST_SIZE), keep(file, size, hdcc_model_describe(model)->digest);
    REQUIRE(!memcmp(first, digest, DIGEST_SIZE));
    hdcc_model_free(model);
  }
  free(file);
  return set;
}

/* As it is; with its hashes repaired; and with each stage mended too. */
static void test_model(const uint8_t *data, size_t size) {
  static uint8_t file[(MOST_STAGES + 1) * (ROOM + DIGEST_SIZE)];
  uint64_t starts[MOST_STAGES + 1];
  const size_t count = find_stages(data, size, starts);
  if (attempt_model(data, size) || !count) return;
  for (int mending = 0; mending < 2; mending++) {
    uint64_t end = starts[0];
    memcpy(file, data, end);
    for (size_t i = 0; i < count; i++) {
      size_t body = starts[i + 1] - starts[i] - DIGEST_SIZE;
      memcpy(file + end, data + starts[i], body);
      if (mending && !(body = mend(file + end, data + starts[i], body))) return;
      seal(file + end, body);
      uint8_t *listed = file + sizeof(model_header) + i * sizeof(stored_stage);
      write_u32(listed + offsetof(stored_stage, size), (uint32_t)body + DIGEST_SIZE);
      memcpy(listed + offsetof(stored_stage, digest), file + end + body, DIGEST_SIZE);
      end += body + DIGEST_SIZE;
    }
    memcpy(file + offsetof(model_header, size), &end, sizeof end);
    hdcc_sha256(file, starts[0] - DIGEST_SIZE, file + starts[0] - DIGEST_SIZE);
    if (attempt_model(file, end)) return;
  }
}
