/* The entries for whole models, each through every kernel set. */
#include "entries.h"

typedef struct {
  const char *isa;
  hdcc_model *model;
  hdcc_model_workspace *workspaces[2]; /* alone, and with the pool */
  void *memory[2];
} model_engine;

/* What the entries so far have set. */
static model_engine models[MAX_SETS];
static size_t vocabulary, length;
static uint32_t *ids;
static buffer logits, stream_reached;

#include "sampling_entries.h"

static void unload_model(void) {
  for (model_engine *e = models; e < models + sets; e++) {
    hdcc_model_free(e->model);
    free(e->memory[0]);
    free(e->memory[1]);
    *e = (model_engine){0};
  }
}

static void load_model(long expected) {
  unload_model();
  require(scanf("%99s", name) == 1, NULL, "expected a name");
  buffer file = read_bytes();
  for (model_engine *e = models; e < models + sets; e++) {
    hdcc_options options = {.isa = e->isa = hdcc_isa((unsigned)(e - models))};
    hdcc_detail detail = {"it is accepted"};
    long status = (long)hdcc_model_load(file.bytes, file.size, &options, e == models ? pool : NULL,
                                        &e->model, &detail);
    require(status == expected, e->isa, detail.text);
    for (int shared = 0; !status && shared < 2; shared++) {
      const hdcc_threads *threads = shared ? pool : NULL;
      size_t size = hdcc_model_workspace_size(e->model, threads);
      void *memory = e->memory[shared] = memset(allocate(size), 0xff, size);
      require(!hdcc_model_workspace_init(e->model, threads, memory, size, &e->workspaces[shared]),
              e->isa, "workspace");
      vocabulary = hdcc_model_describe(e->model)->vocabulary;
    }
  }
  free(file.bytes);
}

static hdcc_stream *new_stream(const model_engine *e) {
  hdcc_stream *stream;
  require(!hdcc_stream_create(e->model, &stream), e->isa, "no stream");
  return stream;
}

static buffer save_stream(const hdcc_stream *stream) {
  size_t size = hdcc_stream_saved_size(stream);
  buffer saved = {allocate(size), size};
  hdcc_stream_save(stream, saved.bytes);
  return saved;
}

/* Every way of taking all the tokens must leave the same stream, which a
 * `stream` entry pins. */
static void end_stream(const model_engine *e, hdcc_stream *stream) {
  if (hdcc_stream_position(stream) == length) {
    buffer saved = save_stream(stream);
    require(!stream_reached.bytes || same(stream_reached, saved), e->isa, "streams differ");
    replace(&stream_reached, saved);
  }
  hdcc_stream_free(stream);
}

static hdcc_feed next_tokens(hdcc_stream *stream, size_t count, size_t wanted) {
  return (hdcc_feed){stream, ids + hdcc_stream_position(stream), count,
                     allocate(wanted * vocabulary * sizeof(float)), .wanted = wanted};
}

static void compare_logits(const model_engine *e, const char *how, hdcc_feed feed) {
  require(!feed.status, e->isa, hdcc_message(feed.status));
  const size_t first = (hdcc_stream_position(feed.stream) - feed.wanted) * vocabulary;
  for (size_t i = 0; i < feed.wanted * vocabulary; i++) {
    if (!memcmp(feed.logits + i, logits.bytes + (first + i) * sizeof(float), sizeof(float)))
      continue;
    printf("token %zu, logit %zu\n", (first + i) / vocabulary, i % vocabulary);
    require(false, e->isa, how);
  }
  free(feed.logits);
}

static void feed_whole(const model_engine *e, unsigned mode) {
  hdcc_feed feed = next_tokens(new_stream(e), length, length);
  set_float_mode(mode);
  unsigned long controls = float_controls();
  hdcc_advance(e->workspaces[mode % 2], &feed, 1);
  bool kept = float_controls() == controls;
  set_float_mode(0);
  require(kept, e->isa, "the caller's float environment changed");
  compare_logits(e, mode ? "in another float environment" : "in one call", feed);
  end_stream(e, feed.stream);
}

/* The same sequence again: after tokens that are taken back, as a copy, or
 * saved and restored. */
static hdcc_stream *disturbed(const model_engine *e, hdcc_stream *stream, size_t how) {
  const uint32_t position = hdcc_stream_position(stream);
  hdcc_stream *other;
  if (how == 0) {
    hdcc_feed wrong = {stream, ids, .count = length - position < 5 ? length - position : 5};
    require(position % 2 || !hdcc_stream_mark(stream), e->isa, "marking");
    require(!hdcc_advance(e->workspaces[0], &wrong, 1) && !hdcc_stream_truncate(stream, position),
            e->isa, "truncating");
    return stream;
  }
  if (how == 1) {
    require(!hdcc_stream_copy(stream, &other), e->isa, "copying");
  } else {
    buffer saved = save_stream(stream);
    require(!hdcc_stream_restore(e->model, saved.bytes, saved.size, &other), e->isa, "restoring");
    free(saved.bytes);
  }
  hdcc_stream_free(stream);
  return other;
}

/* Chunks of 1, 2, 3 ... tokens. */
static void feed_chunks(const model_engine *e) {
  hdcc_stream *stream = new_stream(e);
  for (size_t count = 1, left; (left = length - hdcc_stream_position(stream)); count++) {
    hdcc_feed feed = next_tokens(stream, count < left ? count : left, count < left ? count : left);
    hdcc_advance(e->workspaces[count % 2], &feed, 1);
    compare_logits(e, "in chunks", feed);
    stream = disturbed(e, stream, (count - 1) % 3);
  }
  end_stream(e, stream);
}

/* Several beginnings of the tokens as the streams of one call, each with some
 * of its logits. */
static void feed_ragged(const model_engine *e) {
  const size_t half = length / 2;
  const size_t sizes[][2] = {{1, 1}, {length, half}, {0, 0}, {half, half > 0}, {1, 0}};
  enum { COUNT = sizeof sizes / sizeof *sizes };
  hdcc_feed all[COUNT];
  for (size_t i = 0; i < COUNT; i++) all[i] = next_tokens(new_stream(e), sizes[i][0], sizes[i][1]);
  hdcc_advance(e->workspaces[1], all, COUNT);
  for (size_t i = 0; i < COUNT; i++) {
    compare_logits(e, "in a ragged call", all[i]);
    end_stream(e, all[i].stream);
  }
}

/* By speculative decoding, with the model as its own draft and guesses all but free. Some of the
 * tokens are forced, so that long branches hold too. */
static void feed_guessed(const model_engine *e) {
  hdcc_reply reply = {.stream = new_stream(e), .temperature = 4 << 16};
  require(!hdcc_guesser_create(e->model, e->model, &reply.guesser), e->isa, "no guesser");
  const size_t row_size = vocabulary * sizeof(float);
  float *rows = allocate((1 + HDCC_MOST_GUESSES) * row_size);
  for (size_t at = 0, passes = 0; at < length && passes < 6; at++) {
    const float *row = hdcc_follow(e->workspaces[at % 2], reply.guesser, reply.stream, ids[at]);
    if (!row) {
      reply.token = ids[at], reply.most = 9, reply.forced = ids + at + 1;
      reply.forced_count = ++passes % 2 && at + 8 < length ? 7 : 0;
      require(
          !hdcc_guess(e->workspaces[0], e->workspaces[1], &reply, 1, &(hdcc_costs){1e-3f, 0.02f}) &&
              !hdcc_check(e->workspaces[passes % 2], &reply, 1, rows),
          e->isa, "guessing");
      row = reply.logits;
    }
    require(!memcmp(row, logits.bytes + at * row_size, row_size), e->isa, "with guesses");
  }
  const size_t left = length - hdcc_stream_position(reply.stream);
  hdcc_feed rest = next_tokens(reply.stream, left, left);
  hdcc_advance(e->workspaces[0], &rest, 1);
  compare_logits(e, "after guesses", rest);
  hdcc_guesser_free(reply.guesser), free(rows);
  end_stream(e, reply.stream);
}

static void check_logits(void) {
  replace(&logits, read_words(length * vocabulary * sizeof(float), sizeof(float)));
  replace(&stream_reached, (buffer){0});
  for (const model_engine *e = models; e < models + sets; e++) {
    for (unsigned mode = 0; mode < FLOAT_MODES; mode++) feed_whole(e, mode);
    feed_chunks(e);
    feed_ragged(e);
    feed_guessed(e);
  }
}

static void check_text(void) {
  buffer expected = read_bytes();
  size_t at = 0;
  for (size_t t = 0, size; t < length; t++, at += size) {
    const char *own = hdcc_token_bytes(models->model, ids[t], &size);
    require(own && size <= expected.size - at && !memcmp(own, expected.bytes + at, size),
            models->isa, "a token's bytes");
  }
  require(at == expected.size, models->isa, "the text is cut short");
  free(expected.bytes);
}

static void check_refused_stream(long expected) {
  require(scanf("%99s", name) == 1, NULL, "expected a name");
  buffer saved = read_bytes();
  hdcc_stream *stream;
  long status = (long)hdcc_stream_restore(models->model, saved.bytes, saved.size, &stream);
  require(status == expected && !stream, models->isa, hdcc_message((hdcc_status)status));
  free(saved.bytes);
}

/* Returns whether the entry was a check. */
static bool read_model_entry(const char *entry) {
  if (!strcmp(entry, "model")) return load_model(HDCC_OK), false;
  if (!strcmp(entry, "adjust")) return read_adjustments(), false;
  if (!strcmp(entry, "tokens")) {
    free(ids);
    adjustments.history = NULL;
    ids = allocate((length = (size_t)read_number()) * sizeof *ids);
    for (size_t t = 0; t < length; t++) ids[t] = (uint32_t)read_number();
    return false;
  }
  if (!strcmp(entry, "logits")) {
    check_logits();
  } else if (!strcmp(entry, "sample")) {
    check_samples();
  } else if (!strcmp(entry, "logprobs")) {
    check_log_probabilities();
  } else if (!strcmp(entry, "text")) {
    check_text();
  } else if (!strcmp(entry, "stream")) {
    buffer expected = read_bytes();
    require(same(expected, stream_reached), models->isa, "the saved stream");
    free(expected.bytes);
  } else if (!strcmp(entry, "refused-model")) {
    load_model(read_number());
  } else {
    require(!strcmp(entry, "refused-stream"), NULL, "unknown entry");
    check_refused_stream(read_number());
  }
  return true;
}
