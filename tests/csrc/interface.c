/* What hdcc.h promises about memory, threads and failure: interface ARTIFACT */
#include "promises.h"

static const char *path;
static hdcc_program *program;
static size_t width, size, state_size;
static float *input, *expected;

static void a_failed_allocation_is_an_error_and_leaks_nothing(void) {
  hdcc_program *loaded;
  unsigned allowed = 0;
  ledger books;
  for (;; allowed++) {
    books.allowed = (int)allowed, books.live = 0;
    hdcc_options options = {NULL, lend, take_back, &books};
    hdcc_status status = hdcc_load_file(path, &options, &loaded, NULL);
    if (!status) break;
    CHECK(status == HDCC_NO_MEMORY && !loaded && !books.live);
  }
  CHECK(allowed >= 3 && books.live);
  hdcc_free(loaded);
  CHECK(!books.live);
}

typedef struct {
  void *memory, *state;
  hdcc_workspace *workspace;
  float *output;
} caller;

static void *fresh_state(void) {
  void *state = malloc(state_size);
  hdcc_state_init(program, state);
  return state;
}

static caller begin(const hdcc_threads *threads) {
  size_t needed = hdcc_workspace_size(program, threads);
  caller c = {malloc(needed + 1), fresh_state(), NULL, malloc(size)};
  CHECK(hdcc_workspace_init(program, threads, c.memory, needed - 1, &c.workspace) ==
        HDCC_NO_MEMORY);
  CHECK(!hdcc_workspace_init(program, threads, (char *)c.memory + 1, needed, &c.workspace));
  return c;
}

static void end(caller c) { free(c.memory), free(c.state), free(c.output); }

/* A prefill, a short chunk, then one token at a time. */
static void *stream(void *threads) {
  caller c = begin(threads);
  for (size_t at = 0, count = TOKENS - 23; at < TOKENS; at += count, count = count > 20 ? 20 : 1)
    CHECK(!hdcc_step(c.workspace, c.state, input + at * width, c.output + at * width, count));
  CHECK(!memcmp(c.output, expected, size) && hdcc_state_position(c.state) == TOKENS);
  end(c);
  return NULL;
}

static void the_caller_may_bring_the_threads(void) {
  unsigned calls = 0;
  stream(&(hdcc_threads){5, run_backwards, &calls});
  CHECK(calls);
}

static void one_bad_sequence_fails_alone(const hdcc_threads *threads) {
  caller c = begin(threads);
  const size_t lengths[] = {1, 3, TOKENS, TOKENS, 2, 1, 1};
  enum { COUNT = sizeof lengths / sizeof *lengths, SHORT = 1, LONG = 2, FOREIGN = 5 };
  hdcc_sequence all[COUNT];
  for (size_t i = 0; i < COUNT; i++) {
    float *rows = memcpy(malloc(size), input, size);
    if (i == SHORT || i == LONG) rows[lengths[i] * width - 2] = NAN;
    all[i] = (hdcc_sequence){fresh_state(), lengths[i], rows, .output = rows};
  }
  ((char *)all[FOREIGN].state)[7] ^= 1;
  CHECK(hdcc_run(c.workspace, NULL, all, COUNT) == HDCC_BAD_INPUT);
  for (size_t i = 0; i < COUNT; i++) {
    const hdcc_sequence *s = &all[i];
    size_t bytes = s->tokens * width * sizeof(float);
    if (i == SHORT || i == LONG) {
      CHECK(s->status == HDCC_BAD_INPUT);
      CHECK(s->bad_token == s->tokens - 1 && s->bad_channel == width - 2);
      CHECK(!memcmp(s->state, c.state, state_size) && !memcmp(s->input, input, bytes - 8));
    } else if (i == FOREIGN) {
      CHECK(s->status == HDCC_BAD_STATE && !memcmp(s->input, input, bytes));
    } else {
      CHECK(!s->status && !memcmp(s->output, expected, bytes));
    }
  }
  /* Not in place, threads have begun by the time that one of them meets the bad value. */
  CHECK(hdcc_step(c.workspace, all[LONG].state, all[LONG].input, c.output, TOKENS) ==
        HDCC_BAD_INPUT);
  CHECK(!memcmp(all[LONG].state, c.state, state_size));
  for (size_t i = 0; i < COUNT; i++) free(all[i].state), free(all[i].output);
  end(c);
}

static void misuse_is_a_status(void) {
  caller c = begin(NULL);
  hdcc_program *loaded;
  hdcc_threads *pool;
  hdcc_detail detail;
  CHECK(hdcc_load_file("", NULL, &loaded, &detail) == HDCC_UNREADABLE && !loaded);
  CHECK(hdcc_load_file(".", NULL, &loaded, &detail) == HDCC_UNREADABLE);
  CHECK(hdcc_load(NULL, 0, NULL, &loaded, &detail) == HDCC_NOT_AN_ARTIFACT);
  CHECK(hdcc_load(NULL, 1, NULL, &loaded, &detail) == HDCC_BAD_ARGUMENT);
  CHECK(hdcc_load_file(path, &(hdcc_options){.isa = "\033[2J"}, &loaded, &detail) ==
        HDCC_UNKNOWN_ISA);
  CHECK(strstr(detail.text, "?[2J"));
  CHECK(hdcc_pool_create(0, &pool) == HDCC_BAD_ARGUMENT);
  CHECK(hdcc_pool_create(257, &pool) == HDCC_BAD_ARGUMENT);
  CHECK(hdcc_step(NULL, NULL, input, c.output, 1) == HDCC_BAD_ARGUMENT);
  CHECK(hdcc_step(c.workspace, NULL, NULL, c.output, 1) == HDCC_BAD_ARGUMENT);
  CHECK(hdcc_step(c.workspace, NULL, c.output, c.output + 1, 2) == HDCC_OVERLAP);
  CHECK(hdcc_step(c.workspace, NULL, input, c.output, ((size_t)1 << 30) + 1) == HDCC_TOO_LONG);
  hdcc_sequence s = {NULL, 2, input, c.output, .input_stride = 4};
  CHECK(hdcc_run(c.workspace, NULL, &s, 1) == HDCC_BAD_ARGUMENT);
  s.input_stride = 0;
  CHECK(hdcc_run(c.workspace, &(hdcc_formats){.input = 4}, &s, 1) == HDCC_BAD_ARGUMENT);
  CHECK(hdcc_state_restore(program, c.state, state_size, c.state) == HDCC_BAD_STATE);
  for (hdcc_status status = HDCC_OK; status <= HDCC_UNWRITABLE; status++)
    CHECK(strcmp(hdcc_message(status), hdcc_message(HDCC_UNWRITABLE + 1)));
  CHECK(!strcmp(hdcc_version(), HDCC_VERSION));
  hdcc_free(NULL);
  hdcc_pool_free(NULL);
  end(c);
}

int main(int count, char **arguments) {
  CHECK(count == 2 && !hdcc_load_file(path = arguments[1], NULL, &program, NULL));
  width = hdcc_describe(program)->width;
  state_size = hdcc_describe(program)->state_size;
  size = TOKENS * width * sizeof(float);
  input = malloc(size);
  for (size_t i = 0; i < TOKENS * width; i++) input[i] = (float)(rand() % 2001 - 1000) / 500;
  caller serial = begin(NULL);
  CHECK(!hdcc_step(serial.workspace, NULL, input, expected = serial.output, TOKENS));

  hdcc_threads *pool;
  CHECK(!hdcc_pool_create(3, &pool));
  a_failed_allocation_is_an_error_and_leaks_nothing();
  misuse_is_a_status();
  the_caller_may_bring_the_threads();
  stream(pool);
  call_together(stream, NULL);
  call_together(stream, pool);
  one_bad_sequence_fails_alone(NULL);
  one_bad_sequence_fails_alone(pool);

  hdcc_pool_free(pool);
  end(serial);
  free(input);
  hdcc_free(program);
  puts("all promises are kept");
  return 0;
}
