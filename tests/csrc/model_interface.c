/* What hdcc.h promises about a whole model's memory, threads and failure:
 * model_interface MODEL */
#include "promises.h"

static const char *path;
static hdcc_model *model;
static size_t vocabulary;
static uint32_t ids[TOKENS];
static float *expected;

typedef struct {
  void *memory;
  hdcc_model_workspace *workspace;
  hdcc_stream *stream;
  float *logits;
} caller;

static caller begin(const hdcc_model *of, const hdcc_threads *threads) {
  size_t size = hdcc_model_workspace_size(of, threads);
  caller c = {malloc(size + 1), .logits = malloc(TOKENS * vocabulary * sizeof(float))};
  CHECK(hdcc_model_workspace_init(of, threads, c.memory, size - 1, &c.workspace) == HDCC_NO_MEMORY);
  CHECK(!hdcc_model_workspace_init(of, threads, (char *)c.memory + 1, size, &c.workspace));
  CHECK(!hdcc_stream_create(of, &c.stream));
  return c;
}

static void end(caller c) { hdcc_stream_free(c.stream), free(c.memory), free(c.logits); }

/* The stream's next tokens. Their logits must be right, or else the stream must
 * not move. */
static hdcc_status advance(caller c, size_t count) {
  const size_t at = hdcc_stream_position(c.stream);
  hdcc_feed feed = {c.stream, ids + at, count, c.logits, .wanted = count};
  hdcc_status status = hdcc_advance(c.workspace, &feed, 1);
  CHECK(status == feed.status && hdcc_stream_position(c.stream) == at + (status ? 0 : count));
  CHECK(status || !memcmp(c.logits, expected + at * vocabulary, count * vocabulary * 4));
  return status;
}

/* A prefill, in which threads take tiles of their own; then calls whose
 * operations they share. */
static void *stream(void *threads) {
  caller c = begin(model, threads);
  CHECK(!advance(c, TOKENS - 23) && !advance(c, 20));
  for (int i = 0; i < 3; i++) CHECK(!advance(c, 1));
  uint32_t taken[TOKENS];
  hdcc_stream_tokens(c.stream, taken);
  CHECK(!memcmp(taken, ids, sizeof ids));
  end(c);
  return NULL;
}

static void a_failed_load_leaks_nothing(const hdcc_threads *threads) {
  hdcc_model *loaded;
  int allowed = 0;
  ledger books;
  for (;; allowed++) {
    books.allowed = allowed, books.live = 0;
    hdcc_options options = {NULL, lend, take_back, &books};
    hdcc_status status = hdcc_model_load_file(path, &options, threads, &loaded, NULL);
    if (!status) break;
    CHECK(status == HDCC_NO_MEMORY && !loaded && !books.live);
  }
  CHECK(allowed > (int)hdcc_model_describe(loaded)->stages);
  books.allowed = 2;
  caller c = begin(loaded, NULL);
  CHECK(!advance(c, 5));
  hdcc_model_free(loaded);
  end(c); /* a stream may be freed after its model */
  CHECK(!books.live);
}

static void a_stream_that_cannot_grow_stays_as_it_was(void) {
  ledger books = {1000, 0};
  hdcc_model *loaded;
  CHECK(!hdcc_model_load_file(path, &(hdcc_options){NULL, lend, take_back, &books}, NULL, &loaded,
                              NULL));
  caller c = begin(loaded, NULL);
  CHECK(!advance(c, 60));
  size_t size = hdcc_stream_saved_size(c.stream);
  void *saved = malloc(size);
  hdcc_stream_save(c.stream, saved);

  const int live = books.live;
  hdcc_stream *other;
  books.allowed = 0;
  CHECK(hdcc_stream_copy(c.stream, &other) == HDCC_NO_MEMORY && !other);
  for (int allowed = 0; allowed < 2; allowed++) {
    books.allowed = allowed;
    CHECK(hdcc_stream_restore(loaded, saved, size, &other) == HDCC_NO_MEMORY && !other);
  }
  CHECK(hdcc_stream_create(loaded, &other) == HDCC_NO_MEMORY && !other);
  CHECK(advance(c, 5) == HDCC_NO_MEMORY && books.live == live);
  CHECK(!advance(c, 4)); /* within its page, it allocates nothing */
  books.allowed = 1;
  CHECK(!advance(c, 5));

  CHECK(hdcc_stream_mark(c.stream) == HDCC_NO_MEMORY);
  books.allowed = 1;
  CHECK(!hdcc_stream_mark(c.stream) && !advance(c, 3));
  books.allowed = 1; /* a copy shares the pages and the snapshot */
  CHECK(!hdcc_stream_copy(c.stream, &other));
  CHECK(advance(c, 1) == HDCC_NO_MEMORY); /* it would write to a shared page */
  books.allowed = 1;                      /* enough for the first feed alone */
  hdcc_feed feeds[] = {{other, ids, .count = 1}, {c.stream, ids, .count = 70}};
  CHECK(hdcc_advance(c.workspace, feeds, 2) == HDCC_NO_MEMORY && !feeds[0].status);
  CHECK(hdcc_stream_position(other) == 72 && !advance(c, 1));
  hdcc_stream_free(other);
  books.allowed = 1000;
  for (uint32_t kept = 70; kept > 60; kept -= 5)
    CHECK(!hdcc_stream_truncate(c.stream, kept) && !advance(c, 2));
  free(saved), end(c), hdcc_model_free(loaded);
  CHECK(!books.live);
}

static _Alignas(64) uint8_t packed[1 << 22];
static atomic_size_t packed_size;

static int write_packed(void *writes, size_t at, const void *bytes, size_t size) {
  if (((ledger *)writes)->allowed-- <= 0) return 1;
  CHECK(at + size <= sizeof packed);
  memcpy(packed + at, bytes, size);
  packed_size += size;
  return 0;
}

static void packed_weights_give_the_same_logits_or_are_refused(const hdcc_threads *threads) {
  ledger books = {1 << 30, 0}, writes;
  const hdcc_options options = {NULL, lend, take_back, &books};
  for (int allowed = 0;; allowed++) {
    writes.allowed = allowed, packed_size = 0;
    const hdcc_status status =
        hdcc_model_pack(path, write_packed, &writes, &options, threads, NULL);
    CHECK(!books.live && (!status || status == HDCC_UNWRITABLE));
    if (!status) break;
  }
  const size_t size = packed_size;
  hdcc_model *loaded;
  for (size_t back = 1; back <= size; back += 1 + back / 64) {
    packed[size - back] ^= (uint8_t)(1 << back % 8);
    CHECK(hdcc_model_load_packed(path, packed, size, &options, threads, &loaded, NULL) ==
          HDCC_DAMAGED);
    packed[size - back] ^= (uint8_t)(1 << back % 8);
    CHECK(hdcc_model_load_packed(path, packed, size - back, &options, threads, &loaded, NULL) ==
          HDCC_DAMAGED);
    CHECK(!loaded && !books.live);
  }
  CHECK(!hdcc_model_load_packed(path, packed, size, &options, threads, &loaded, NULL));
  caller c = begin(loaded, threads);
  CHECK(!advance(c, 70) && !advance(c, 1));
  end(c), hdcc_model_free(loaded);
  CHECK(!books.live);
}

/* An allocator that counts the bytes that it has lent. */
static void *lend_counted(void *total, size_t size) {
  max_align_t *memory = malloc(sizeof *memory + size);
  memcpy(memory, &size, sizeof size);
  *(size_t *)total += size;
  return memory + 1;
}

static void take_back_counted(void *total, void *memory) {
  size_t size;
  memcpy(&size, (max_align_t *)memory - 1, sizeof size);
  *(size_t *)total -= size;
  free((max_align_t *)memory - 1);
}

static void the_size_of_streams_is_what_they_took(void) {
  size_t total = 0;
  hdcc_model *loaded;
  const hdcc_options options = {NULL, lend_counted, take_back_counted, &total};
  CHECK(!hdcc_model_load_file(path, &options, NULL, &loaded, NULL));
  const size_t before = total;
  caller c = begin(loaded, NULL);
  hdcc_stream *all[12] = {c.stream};
  CHECK(!advance(c, 100));
  for (size_t i = 1; i < 12; i++) {
    CHECK(!hdcc_stream_mark(c.stream) && !hdcc_stream_copy(all[(size_t)rand() % i], &all[i]));
    c.stream = all[i];
    const uint32_t position = hdcc_stream_position(c.stream);
    CHECK(!hdcc_stream_truncate(c.stream, i % 3 ? position : position / 2));
    CHECK(!(i % 2) || !advance(c, 4));
    CHECK(hdcc_streams_size(all, i + 1) == total - before);
  }
  for (size_t i = 0; i < 11; i++) {
    hdcc_stream_free(all[i]);
    CHECK(hdcc_streams_size(all + i + 1, 11 - i) == total - before);
  }
  end(c), hdcc_model_free(loaded);
}

static void *lend_for_good(void *next, size_t size) {
  char *memory = *(char **)next;
  *(char **)next += (size + 63) / 64 * 64;
  return memory;
}

static void going_back_takes_no_more_from_an_allocator_that_never_releases(void) {
  char *arena = malloc(1 << 26), *next = arena, *after_one_round = NULL;
  hdcc_model *loaded;
  CHECK(!hdcc_model_load_file(path, &(hdcc_options){NULL, lend_for_good, NULL, &next}, NULL,
                              &loaded, NULL));
  caller c = begin(loaded, NULL);
  for (int round = 0; round < 3; round++) {
    CHECK(!advance(c, 70) && !hdcc_stream_mark(c.stream) && !hdcc_stream_truncate(c.stream, 0));
    if (!round) after_one_round = next;
  }
  CHECK(next == after_one_round);
  end(c), hdcc_model_free(loaded), free(arena);
}

/* Each thread goes on from copies of one stream, and frees them, while the others do. */
static void *branch_off(void *trunk) {
  caller c = begin(model, NULL);
  for (uint32_t kept = 60; kept <= 70; kept += 5) {
    hdcc_stream_free(c.stream);
    CHECK(!hdcc_stream_copy(trunk, &c.stream) && !hdcc_stream_truncate(c.stream, kept));
    CHECK(!advance(c, 6) && !hdcc_stream_mark(c.stream));
  }
  end(c);
  return NULL;
}

/* The last of these threads to write to a page does so in place, and the last to end frees it. */
static void *take_a_branch(void *branches) {
  static atomic_int taken;
  caller c = begin(model, NULL);
  hdcc_stream_free(c.stream);
  c.stream = ((hdcc_stream **)branches)[taken++];
  CHECK(!advance(c, 3));
  end(c);
  return NULL;
}

static void streams_share_pages_between_threads(void) {
  caller c = begin(model, NULL);
  CHECK(!advance(c, 65) && !hdcc_stream_mark(c.stream) && !advance(c, 5));
  call_together(branch_off, c.stream);
  CHECK(!advance(c, 1));
  hdcc_stream *branches[CALLERS];
  for (int i = 0; i < CALLERS; i++) CHECK(!hdcc_stream_copy(c.stream, &branches[i]));
  end(c);
  call_together(take_a_branch, branches);
}

static void bad_sampling_is_a_status(caller c) {
  uint32_t token = 99, nothing[1] = {0}, unknown = (uint32_t)vocabulary;
  const struct {
    hdcc_adjustments given;
    hdcc_status status;
  } faults[] = {
      {{.mask = nothing}, HDCC_ALL_MASKED},
      {{.biases = &(hdcc_logit_bias){2, INT32_MIN}, .bias_count = 1}, HDCC_ALL_MASKED},
      {{.biases = &(hdcc_logit_bias){unknown, 1}, .bias_count = 1}, HDCC_BAD_TOKEN},
      {{.history = &unknown, .history_length = 1, .presence_penalty = 1}, HDCC_BAD_TOKEN},
      {{.history = ids, .history_length = SIZE_MAX}, HDCC_BAD_ARGUMENT},
      {{.history_length = 1}, HDCC_BAD_ARGUMENT},
      {{.bias_count = 1}, HDCC_BAD_ARGUMENT},
  };
  for (size_t i = 0; i < sizeof faults / sizeof *faults; i++)
    CHECK(hdcc_sample_adjusted(c.workspace, c.logits, NULL, &faults[i].given, 0, &token) ==
              faults[i].status &&
          token == 99);
  CHECK(!hdcc_sample_adjusted(c.workspace, c.logits, NULL, &(hdcc_adjustments){0}, 0, &token) &&
        token == 2);
  hdcc_log_probability one = {unknown, 0};
  CHECK(hdcc_log_probabilities(c.workspace, c.logits, &one, NULL, 0) == HDCC_BAD_TOKEN);
  CHECK(hdcc_log_probabilities(c.workspace, c.logits, NULL, &one, vocabulary + 1) ==
        HDCC_BAD_ARGUMENT);
  CHECK(!hdcc_log_probabilities(c.workspace, c.logits, NULL, &one, 1) && one.token == 2 &&
        !one.value);
}

static void if_one_feed_fails_no_stream_moves(void) {
  caller c = begin(model, NULL), d = begin(model, NULL);
  hdcc_model *twin;
  CHECK(!hdcc_model_load_file(path, NULL, NULL, &twin, NULL));
  caller foreign = begin(twin, NULL);
  const uint32_t unknown[] = {0, (uint32_t)vocabulary};
  const struct {
    hdcc_feed feed;
    hdcc_status status;
  } faults[] = {
      {{d.stream, unknown, .count = 2}, HDCC_BAD_TOKEN},
      {{d.stream, ids, .count = hdcc_model_describe(model)->context + 1}, HDCC_CONTEXT_FULL},
      {{d.stream, ids, .count = SIZE_MAX}, HDCC_CONTEXT_FULL},
      {{foreign.stream, ids, .count = 1}, HDCC_BAD_STATE},
      {{c.stream, ids, .count = 1}, HDCC_BAD_ARGUMENT},
      {{NULL, ids, .count = 1}, HDCC_BAD_ARGUMENT},
      {{d.stream, NULL, .count = 1}, HDCC_BAD_ARGUMENT},
      {{d.stream, ids, 1, NULL, .wanted = 1}, HDCC_BAD_ARGUMENT},
      {{d.stream, ids, 1, d.logits, .wanted = 2}, HDCC_BAD_ARGUMENT},
  };
  for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) {
    hdcc_feed feeds[] = {{c.stream, ids + 9, .count = 3}, faults[i].feed};
    CHECK(hdcc_advance(c.workspace, feeds, 2) == faults[i].status);
    CHECK(!feeds[0].status && feeds[1].status == faults[i].status);
    CHECK(hdcc_stream_position(c.stream) == i && !advance(c, 1) && !advance(d, 1));
  }
  end(c), end(d), end(foreign), hdcc_model_free(twin);
}

static void misuse_is_a_status(void) {
  caller c = begin(model, NULL);
  hdcc_model *loaded;
  hdcc_program *program;
  hdcc_stream *other;
  hdcc_value value;
  CHECK(hdcc_model_load_file("", NULL, NULL, &loaded, NULL) == HDCC_UNREADABLE && !loaded);
  CHECK(hdcc_model_load_file(".", NULL, NULL, &loaded, NULL) == HDCC_UNREADABLE);
  CHECK(hdcc_model_load("", 0, NULL, NULL, &loaded, NULL) == HDCC_NOT_AN_ARTIFACT);
  CHECK(hdcc_model_load(NULL, 1, NULL, NULL, &loaded, NULL) == HDCC_BAD_ARGUMENT);
  CHECK(hdcc_load_file(path, NULL, &program, NULL) == HDCC_OTHER_KIND);
  CHECK(hdcc_advance(NULL, NULL, 0) == HDCC_BAD_ARGUMENT && !hdcc_advance(c.workspace, NULL, 0));
  CHECK(hdcc_stream_truncate(c.stream, 1) == HDCC_BAD_ARGUMENT);
  CHECK(hdcc_stream_copy(NULL, &other) == HDCC_BAD_ARGUMENT);
  CHECK(hdcc_stream_restore(model, "", 0, &other) == HDCC_BAD_STATE && !other);
  CHECK(hdcc_model_describe_value(model, hdcc_model_describe(model)->stages, 0, &value));
  for (size_t i = 0; i < vocabulary; i++) c.logits[i] = i % 2 ? NAN : -INFINITY;
  c.logits[2] = INFINITY;
  CHECK(hdcc_sample(c.workspace, c.logits, NULL, 0) == 2);
  CHECK(hdcc_sample(c.workspace, c.logits, &(hdcc_sampling){.temperature = 1 << 16}, 0) == 2);
  bad_sampling_is_a_status(c);
  CHECK(hdcc_settle(c.workspace, NULL, 1) == HDCC_BAD_ARGUMENT);
  hdcc_model_free(NULL);
  hdcc_stream_free(NULL);
  end(c);
}

int main(int count, char **arguments) {
  CHECK(count == 2 && !hdcc_model_load_file(path = arguments[1], NULL, NULL, &model, NULL));
  vocabulary = hdcc_model_describe(model)->vocabulary;
  for (size_t i = 0; i < TOKENS; i++) ids[i] = (uint32_t)((size_t)rand() % vocabulary);
  caller serial = begin(model, NULL);
  hdcc_feed all = {serial.stream, ids, TOKENS, expected = serial.logits, .wanted = TOKENS};
  CHECK(!hdcc_advance(serial.workspace, &all, 1));

  hdcc_threads *pool;
  unsigned calls = 0;
  CHECK(!hdcc_pool_create(3, &pool));
  a_failed_load_leaks_nothing(NULL);
  a_failed_load_leaks_nothing(pool);
  packed_weights_give_the_same_logits_or_are_refused(pool);
  a_stream_that_cannot_grow_stays_as_it_was();
  the_size_of_streams_is_what_they_took();
  going_back_takes_no_more_from_an_allocator_that_never_releases();
  streams_share_pages_between_threads();
  if_one_feed_fails_no_stream_moves();
  misuse_is_a_status();
  stream(&(hdcc_threads){5, run_backwards, &calls});
  CHECK(calls > 4 * 2); /* the prefill, then the projection and the attention of
                           each later call */
  stream(pool);
  call_together(stream, pool);

  hdcc_pool_free(pool);
  end(serial);
  hdcc_model_free(model);
  puts("all promises are kept");
  return 0;
}
