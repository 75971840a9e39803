/* Checks the library against the vectors on standard input, with every kernel set of this CPU.
 * docs/guide/porting.md describes them. */
#include "model_entries.h"

enum { FORMATS = 4, SLACK = 3 };

static const char *const FORMAT_NAMES[FORMATS] = {"float32", "bfloat16", "float16", "q24"};
static const size_t ELEMENT_SIZES[FORMATS] = {4, 2, 2, 8};

typedef struct {
  const char *isa;
  hdcc_program *program;
  hdcc_workspace *alone, *shared;
  void *memory[2];
} engine;

/* What the entries so far have set. */
static engine engines[MAX_SETS];
static hdcc_formats formats;
static size_t tokens;
static buffer start, input, reached;

static size_t row_size(hdcc_format format) {
  return hdcc_describe(engines->program)->width * ELEMENT_SIZES[format];
}

static hdcc_format read_format(void) {
  char word[16];
  unsigned format = 0;
  require(scanf("%15s", word) == 1, NULL, "expected a format");
  while (format < FORMATS && strcmp(word, FORMAT_NAMES[format])) format++;
  require(format < FORMATS, NULL, "unknown format");
  return (hdcc_format)format;
}

static buffer read_rows(hdcc_format format) {
  return read_words(tokens * row_size(format), ELEMENT_SIZES[format]);
}

static void unload(void) {
  for (engine *e = engines; e < engines + sets; e++) {
    hdcc_free(e->program);
    free(e->memory[0]);
    free(e->memory[1]);
    *e = (engine){0};
  }
  replace(&start, (buffer){0});
}

static hdcc_workspace *make_workspace(const engine *e, const hdcc_threads *threads, void **memory) {
  size_t size = hdcc_workspace_size(e->program, threads);
  hdcc_workspace *workspace;
  *memory = memset(allocate(size), 0xff, size);
  require(!hdcc_workspace_init(e->program, threads, *memory, size, &workspace), e->isa,
          "workspace");
  return workspace;
}

static void load(long expected) {
  unload();
  require(scanf("%99s", name) == 1, NULL, "expected a name");
  buffer file = read_bytes();
  for (engine *e = engines; e < engines + sets; e++) {
    hdcc_options options = {.isa = e->isa = hdcc_isa((unsigned)(e - engines))};
    hdcc_detail detail = {"it is accepted"};
    long status = (long)hdcc_load(file.bytes, file.size, &options, &e->program, &detail);
    require(status == expected, NULL, detail.text);
    if (status) continue;
    e->alone = make_workspace(e, NULL, &e->memory[0]);
    e->shared = make_workspace(e, pool, &e->memory[1]);
  }
  free(file.bytes);
}

static void *begin(const engine *e) {
  void *state = allocate(hdcc_describe(e->program)->state_size);
  hdcc_state_init(e->program, state);
  if (start.bytes)
    require(!hdcc_state_restore(e->program, start.bytes, start.size, state), e->isa, "restoring");
  return state;
}

static buffer save(const engine *e, const void *state) {
  size_t size = hdcc_describe(e->program)->saved_state_size;
  buffer saved = {allocate(size), size};
  hdcc_state_save(e->program, state, saved.bytes);
  return saved;
}

/* Every way of running must leave the same state, which a `state` entry then pins. */
static void end(const engine *e, void *state) {
  buffer saved = save(e, state);
  require(!reached.bytes || same(reached, saved), e->isa, "states differ");
  replace(&reached, saved);
  free(state);
}

static void compare(const engine *e, const char *how, const hdcc_sequence *s, size_t first,
                    buffer expected) {
  size_t row = row_size(formats.output), stride = s->output_stride ? s->output_stride : row;
  require(!s->status, e->isa, hdcc_message(s->status));
  for (size_t t = 0; t < s->tokens; t++) {
    const unsigned char *found = (unsigned char *)s->output + t * stride;
    for (size_t at = 0; at < row; at++) {
      if (found[at] == expected.bytes[(first + t) * row + at]) continue;
      printf("token %zu, channel %zu of %s\n", first + t, at / ELEMENT_SIZES[formats.output],
             FORMAT_NAMES[formats.output]);
      require(false, e->isa, how);
    }
  }
}

static void run_whole(const engine *e, unsigned mode, buffer expected) {
  hdcc_sequence s = {begin(e), tokens, input.bytes, .output = allocate(expected.size)};
  set_float_mode(mode);
  unsigned long controls = float_controls();
  hdcc_run(mode % 2 ? e->shared : e->alone, &formats, &s, 1);
  bool kept = float_controls() == controls;
  set_float_mode(0);
  require(kept, e->isa, "the caller's float environment changed");
  compare(e, mode ? "in another float environment" : "in one call", &s, 0, expected);
  end(e, s.state);
  free(s.output);
}

/* Chunks of 1, 2, 3 ... tokens, in unaligned rows with gaps, saved and restored in between.
 * Where the formats allow it, in place. */
static void run_chunks(const engine *e, buffer expected) {
  size_t in_row = row_size(formats.input), out_row = row_size(formats.output);
  void *state = begin(e);
  for (size_t first = 0, count = 1; first < tokens; first += count++) {
    if (count > tokens - first) count = tokens - first;
    unsigned char *in = allocate(count * (in_row + SLACK));
    unsigned char *out = formats.input == formats.output ? in : allocate(count * (out_row + SLACK));
    for (size_t t = 0; t < count; t++)
      memcpy(in + SLACK + t * (in_row + SLACK), input.bytes + (first + t) * in_row, in_row);
    hdcc_sequence s = {state,       count,          in + SLACK,
                       out + SLACK, in_row + SLACK, .output_stride = out_row + SLACK};
    hdcc_run(e->alone, &formats, &s, 1);
    compare(e, "in strided chunks", &s, first, expected);
    for (size_t t = 0; t < count; t++)
      require(!memcmp(out + t * (out_row + SLACK), "\0\0", SLACK), e->isa, "a gap was written");

    buffer saved = save(e, state);
    hdcc_state_init(e->program, state);
    require(!hdcc_state_restore(e->program, saved.bytes, saved.size, state), e->isa,
            "its own state");
    free(saved.bytes);
    if (out != in) free(out);
    free(in);
  }
  end(e, state);
}

/* Several beginnings of the input, as the sequences of one call. */
static void run_ragged(const engine *e, buffer expected) {
  const size_t lengths[] = {1, tokens, 0, 2, tokens / 2, 1};
  enum { COUNT = sizeof lengths / sizeof *lengths };
  hdcc_sequence all[COUNT];
  for (size_t i = 0; i < COUNT; i++) {
    size_t count = lengths[i] < tokens ? lengths[i] : tokens;
    all[i] = (hdcc_sequence){begin(e), count, input.bytes,
                             .output = allocate(count * row_size(formats.output))};
  }
  hdcc_run(e->shared, &formats, all, COUNT);
  for (hdcc_sequence *s = all; s < all + COUNT; s++) {
    compare(e, "in a ragged call", s, 0, expected);
    if (s->tokens == tokens)
      end(e, s->state);
    else
      free(s->state);
    free(s->output);
  }
}

static void check_output(void) {
  formats.output = read_format();
  buffer expected = read_rows(formats.output);
  for (const engine *e = engines; e < engines + sets; e++) {
    for (unsigned mode = 0; mode < FLOAT_MODES; mode++) run_whole(e, mode, expected);
    run_chunks(e, expected);
    run_ragged(e, expected);
  }
  free(expected.bytes);
}

static void check_state(void) {
  buffer expected = read_bytes();
  require(same(expected, reached), engines->isa, "the state");
  free(expected.bytes);
}

static void check_bad_input(void) {
  size_t token = (size_t)read_number(), channel = (size_t)read_number();
  formats.output = HDCC_FLOAT32;
  for (const engine *e = engines; e < engines + sets; e++) {
    hdcc_sequence s = {begin(e), tokens, input.bytes,
                       .output = allocate(tokens * row_size(HDCC_FLOAT32))};
    require(hdcc_run(e->alone, &formats, &s, 1) == HDCC_BAD_INPUT, e->isa,
            "a bad input is accepted");
    require(s.bad_token == token && s.bad_channel == channel, e->isa, "the place of a bad input");
    end(e, s.state);
    end(e, begin(e));
    free(s.output);
  }
}

int main(void) {
  while (hdcc_isa(sets)) sets++;
  require(!hdcc_pool_create(3, &pool), NULL, "no threads");
  unsigned checks = 0;
  for (char entry[16]; scanf("%15s", entry) == 1;) {
    if (*entry == '#') {
      require(scanf("%*[^\n]") != EOF, NULL, "the last line is cut short");
    } else if (!strcmp(entry, "program")) {
      load(HDCC_OK);
    } else if (!strcmp(entry, "refused")) {
      load(read_number()), checks++;
    } else if (!strcmp(entry, "from")) {
      replace(&start, read_bytes());
    } else if (!strcmp(entry, "input")) {
      formats.input = read_format();
      formats.input_shift = (int32_t)read_number();
      tokens = (size_t)read_number();
      replace(&input, read_rows(formats.input));
      replace(&reached, (buffer){0});
    } else if (!strcmp(entry, "output")) {
      check_output(), checks++;
    } else if (!strcmp(entry, "state")) {
      check_state(), checks++;
    } else if (!strcmp(entry, "bad")) {
      check_bad_input(), checks++;
    } else {
      checks += read_model_entry(entry);
    }
  }
  unload();
  unload_model();
  hdcc_pool_free(pool);
  printf("%u checks pass with", checks);
  for (unsigned i = 0; i < sets; i++) printf(" %s", hdcc_isa(i));
  printf("\n");
  return !checks;
}
