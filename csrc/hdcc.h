/* hdcc: run compiled meshes and whole models, with the same bits on every CPU.
 * No function prints, exits or aborts. Only loading, pools, streams and guessers allocate. */
#ifndef HDCC_H
#define HDCC_H

#include <stddef.h>
#include <stdint.h>

#define HDCC_VERSION "0.2.0"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum {
  HDCC_OK = 0,
  HDCC_BAD_ARGUMENT,
  HDCC_NO_MEMORY,
  HDCC_UNREADABLE,
  HDCC_NOT_AN_ARTIFACT,
  HDCC_UNKNOWN_VERSION,
  HDCC_DAMAGED,
  HDCC_MALFORMED,
  HDCC_OVER_LIMIT,
  HDCC_MAY_OVERFLOW,
  HDCC_UNKNOWN_ISA,
  HDCC_BAD_STATE,
  HDCC_BAD_INPUT,
  HDCC_TOO_LONG,
  HDCC_OVERLAP,
  HDCC_OTHER_KIND,
  HDCC_BAD_TOKEN,
  HDCC_CONTEXT_FULL,
  HDCC_ALL_MASKED,
  HDCC_UNWRITABLE
} hdcc_status;

const char *hdcc_version(void); /* the library's, to compare with the header's HDCC_VERSION */
const char *hdcc_message(hdcc_status status);
/* The kernel sets that this CPU runs, best first; NULL after the last. */
const char *hdcc_isa(unsigned index);

/* Programs are immutable: share one between threads. */
typedef struct hdcc_program hdcc_program;

typedef struct {
  const char *isa;                               /* NULL: $HDCC_ISA, or else the best */
  void *(*allocate)(void *context, size_t size); /* NULL: malloc; aligned as malloc aligns */
  void (*release)(void *context, void *memory);  /* NULL with `allocate` set: never released */
  void *context;
} hdcc_options;

typedef struct {
  char text[200]; /* printable ASCII: what is wrong, and where */
} hdcc_detail;

typedef struct {
  uint32_t width;
  int32_t exponent;                /* the mesh's scale s is 2^exponent */
  uint32_t input_bits;             /* inputs may reach 2^input_bits as Q24 */
  int32_t first_block, last_block; /* -1 if unknown */
  uint32_t operations;
  size_t state_size, saved_state_size;
  const char *model; /* text from the file, "" if unknown: escape it before you show it */
  const char *isa;
  uint8_t digest[32];
} hdcc_info;

/* What the loader proved of one operation's result. */
typedef struct {
  uint32_t width, bits; /* bits: 64 or 32; 8 or 16 for a quantised activation */
  int64_t low, high;
  int64_t accumulator; /* for a projection, the largest magnitude of its sums */
} hdcc_value;

/* On Windows a path is UTF-8. `options` and `detail` may be NULL. `bytes` may be anything, but must
 * not change during the call; the program keeps no pointer into them. */
hdcc_status hdcc_load(const void *bytes, size_t size, const hdcc_options *options,
                      hdcc_program **program, hdcc_detail *detail);
hdcc_status hdcc_load_file(const char *path, const hdcc_options *options, hdcc_program **program,
                           hdcc_detail *detail);
void hdcc_free(hdcc_program *program);
const hdcc_info *hdcc_describe(const hdcc_program *program);
hdcc_status hdcc_describe_value(const hdcc_program *program, uint32_t operation, hdcc_value *value);

/* A sequence's state is `state_size` flat bytes of yours: memcpy forks it. To store one, save
 * it as `saved_state_size` bytes; restoring checks them and changes nothing if they are bad. */
void hdcc_state_init(const hdcc_program *program, void *state);
uint32_t hdcc_state_position(const void *state);
void hdcc_state_save(const hdcc_program *program, const void *state, void *saved);
hdcc_status hdcc_state_restore(const hdcc_program *program, const void *saved, size_t size,
                               void *state);

/* `run` calls task(argument, i) once for each i < count, on any threads or all on one,
 * and returns when all have. Bring your own, or take a pool's. */
typedef void hdcc_task(void *argument, unsigned index);
typedef struct {
  unsigned count; /* 1 to 256 */
  void (*run)(void *context, hdcc_task *task, void *argument, unsigned count);
  void *context;
} hdcc_threads;

hdcc_status hdcc_pool_create(unsigned count, hdcc_threads **pool);
void hdcc_pool_free(hdcc_threads *pool);

/* A workspace is scratch for one call at a time, laid out in memory of yours, of any alignment,
 * which you free when done. `threads` may be NULL; it and the program must outlive the workspace.
 */
typedef struct hdcc_workspace hdcc_workspace;

size_t hdcc_workspace_size(const hdcc_program *program, const hdcc_threads *threads);
hdcc_status hdcc_workspace_init(const hdcc_program *program, const hdcc_threads *threads,
                                void *memory, size_t size, hdcc_workspace **workspace);

typedef enum { HDCC_FLOAT32, HDCC_BFLOAT16, HDCC_FLOAT16, HDCC_Q24 } hdcc_format;

typedef struct {
  hdcc_format input, output; /* HDCC_Q24 is int64_t, in units of s / 2^24 */
  int32_t input_shift;       /* Q24 from another program: its exponent minus this one's */
} hdcc_formats;

typedef struct {
  void *state; /* NULL: start fresh and keep nothing. No two sequences of a call share one. */
  size_t tokens;
  const void *input;
  void *output;                       /* may be `input`, with the same format and stride */
  size_t input_stride, output_stride; /* bytes from row to row; 0 for packed rows */
  hdcc_status status;                 /* set by the call */
  uint32_t bad_channel;               /* with bad_token, the place of an HDCC_BAD_INPUT */
  size_t bad_token;
} hdcc_sequence;

/* Advances every sequence, and returns the first status that is not HDCC_OK. One that fails does
 * so alone: its state and input stay as they were. `formats` may be NULL, for float32. */
hdcc_status hdcc_run(hdcc_workspace *workspace, const hdcc_formats *formats,
                     hdcc_sequence *sequences, size_t count);
/* The same for one sequence of packed float32 rows. */
hdcc_status hdcc_step(hdcc_workspace *workspace, void *state, const float *input, float *output,
                      size_t tokens);
/* For finding a mismatch: advances `state` over packed Q24 rows, and writes operation i's result to
 * values[i] as [tokens][width]. A quantised activation's row also ends in its exponent. */
hdcc_status hdcc_tap(hdcc_workspace *workspace, void *state, const int64_t *input, size_t tokens,
                     int64_t *const *values);

/* A whole model: tokens in, logits out. It is immutable, as a program is. */
typedef struct hdcc_model hdcc_model;

typedef struct {
  uint32_t vocabulary, context, width, stages;
  size_t bytes_per_token; /* of a stream's KV cache */
  const char *isa;
  uint8_t digest[32];
  size_t snapshot_size;         /* 0 if the model needs none: see hdcc_stream_mark */
  uint32_t draft_count;         /* the tokens that its draft mesh can guess; 0 if it has none */
  const uint32_t *draft_tokens; /* rising */
  size_t draft_size;            /* in the file */
  uint8_t draft_digest[32];
  uint32_t window;                /* the longest sliding window, or 0 */
  size_t sliding_bytes_per_token; /* the part of `bytes_per_token` that is freed behind it */
} hdcc_model_info;

/* As hdcc_load. `threads` may be NULL; if not, they share the load, and call your allocator. */
hdcc_status hdcc_model_load(const void *bytes, size_t size, const hdcc_options *options,
                            const hdcc_threads *threads, hdcc_model **model, hdcc_detail *detail);
hdcc_status hdcc_model_load_file(const char *path, const hdcc_options *options,
                                 const hdcc_threads *threads, hdcc_model **model,
                                 hdcc_detail *detail);

/* A load is mostly repacking weights. To do that only once, keep what `hdcc_model_pack` writes, and
 * map it. `write` may be called on several threads at once, and returns 0 if it wrote. */
typedef int hdcc_writer(void *context, size_t at, const void *bytes, size_t size);
hdcc_status hdcc_model_pack(const char *path, hdcc_writer *write, void *context,
                            const hdcc_options *options, const hdcc_threads *threads,
                            hdcc_detail *detail);
/* It reads no stage of the file. `packed` is aligned to 64 bytes, and stays unchanged while the
 * model lives. Damage to it is found, but forgery is not: it must be what this very build of the
 * library wrote, and be kept where no one else can write. */
hdcc_status hdcc_model_load_packed(const char *path, const void *packed, size_t size,
                                   const hdcc_options *options, const hdcc_threads *threads,
                                   hdcc_model **model, hdcc_detail *detail);

void hdcc_model_free(hdcc_model *model); /* its streams can then only be freed */
const hdcc_model_info *hdcc_model_describe(const hdcc_model *model);
hdcc_status hdcc_model_describe_value(const hdcc_model *model, uint32_t stage, uint32_t operation,
                                      hdcc_value *value);

/* A token's `size` bytes, with no zero after them. They may be part of a UTF-8 character, or a
 * control code. NULL if the model has no tokenizer or no such token. */
const char *hdcc_token_bytes(const hdcc_model *model, uint32_t token, size_t *size);
int hdcc_token_stops(const hdcc_model *model, uint32_t token); /* whether it ends a reply */

/* One sequence of a model, with its KV cache. It grows from the allocator that the load was
 * given. */
typedef struct hdcc_stream hdcc_stream;

hdcc_status hdcc_stream_create(const hdcc_model *model, hdcc_stream **stream);
/* The two share pages until one writes there. Each may be used and freed on any thread. */
hdcc_status hdcc_stream_copy(const hdcc_stream *stream, hdcc_stream **copy);
void hdcc_stream_free(hdcc_stream *stream);
/* The bytes that these streams hold together, with what they share counted once. */
size_t hdcc_streams_size(hdcc_stream *const *streams, size_t count);
uint32_t hdcc_stream_position(const hdcc_stream *stream);
void hdcc_stream_tokens(const hdcc_stream *stream, uint32_t *tokens); /* `position` of them */
hdcc_status hdcc_stream_truncate(hdcc_stream *stream, uint32_t tokens);
/* A state such as Qwen3.5's cannot be wound back, and a sliding window only by HDCC_WAY_BACK
 * tokens. After such a truncation, the next advance first reads again the tokens since the last
 * snapshot, or else all of them. `mark` takes a snapshot. */
enum { HDCC_WAY_BACK = 256 };
hdcc_status hdcc_stream_mark(hdcc_stream *stream);
uint32_t hdcc_stream_settled(const hdcc_stream *stream); /* the tokens that need no reading again */
size_t hdcc_stream_saved_size(const hdcc_stream *stream);
void hdcc_stream_save(const hdcc_stream *stream, void *saved);
hdcc_status hdcc_stream_restore(const hdcc_model *model, const void *saved, size_t size,
                                hdcc_stream **stream);

typedef struct hdcc_model_workspace hdcc_model_workspace; /* as hdcc_workspace */

size_t hdcc_model_workspace_size(const hdcc_model *model, const hdcc_threads *threads);
hdcc_status hdcc_model_workspace_init(const hdcc_model *model, const hdcc_threads *threads,
                                      void *memory, size_t size, hdcc_model_workspace **workspace);

typedef struct {
  hdcc_stream *stream;
  const uint32_t *tokens;
  size_t count;
  float *logits; /* [wanted][vocabulary], for the last `wanted` of the tokens */
  size_t wanted;
  hdcc_status status; /* set by the call */
  float *hidden;      /* NULL, or [wanted][width]: the last hidden states, which the head reads */
} hdcc_feed;

/* Advances every stream, sharing passes over the weights. If any feed fails, no stream moves. */
hdcc_status hdcc_advance(hdcc_model_workspace *workspace, hdcc_feed *feeds, size_t count);
/* Reads again up to `most` of the tokens that are not settled, which an advance would do at once.
 */
hdcc_status hdcc_settle(hdcc_model_workspace *workspace, hdcc_stream *stream, size_t most);
/* The draft mesh guesses what follows `token`, from the `hidden` state at `previous`, the token
 * before. It writes a state for its own next step, which may take the place of `hidden`, and
 * `draft_count + 1` logits: one for each of `draft_tokens`, and the last for all other tokens. */
hdcc_status hdcc_draft_step(hdcc_model_workspace *workspace, const float *hidden, uint32_t previous,
                            uint32_t token, float *next_hidden, float *logits);

typedef struct {
  uint32_t temperature; /* in units of 2^-16; 0 takes the likeliest token */
  uint32_t top_k;       /* 0: no limit */
  uint32_t top_p;       /* in units of 2^-16; 0: no limit */
  uint64_t seed;
} hdcc_sampling;

/* The token for `position`, from one row of logits. `sampling` may be NULL, for the likeliest.
 * A logit of minus infinity masks its token. If all are masked, the result is 0. */
uint32_t hdcc_sample(hdcc_model_workspace *workspace, const float *logits,
                     const hdcc_sampling *sampling, uint32_t position);

typedef struct {
  uint32_t token;
  int32_t bias; /* in units of 2^-16; INT32_MIN masks the token */
} hdcc_logit_bias;

/* Start from {0}, which adjusts nothing. Penalties and min_p are in units of 2^-16. */
typedef struct {
  const uint32_t *mask; /* NULL, or bit t % 32 of word t / 32 is set if token t is allowed */
  const hdcc_logit_bias *biases;
  size_t bias_count;
  const uint32_t *history; /* for the penalties: the prompt, and then the reply so far */
  size_t history_length, prompt_length;
  uint32_t repetition_penalty;                 /* a factor, for tokens anywhere in the history */
  int32_t presence_penalty, frequency_penalty; /* subtracted, for tokens in the reply */
  uint32_t min_p;
} hdcc_adjustments;

hdcc_status hdcc_sample_adjusted(hdcc_model_workspace *workspace, const float *logits,
                                 const hdcc_sampling *sampling, const hdcc_adjustments *adjustments,
                                 uint32_t position, uint32_t *token);

typedef struct {
  uint32_t token;
  int64_t value; /* the natural logarithm, in units of 2^-24 */
} hdcc_log_probability;

/* Sets the value of `chosen->token`, unless `chosen` is NULL, and lists the `count` likeliest. */
hdcc_status hdcc_log_probabilities(hdcc_model_workspace *workspace, const float *logits,
                                   hdcc_log_probability *chosen, hdcc_log_probability *top,
                                   size_t count);

typedef struct {
  const char *bytes;
  size_t size;
} hdcc_stop;

/* Returns the one of `stops` that ends first in `text`, or NULL. `*shown` is how many bytes come
 * before it or, with none, before what could begin one: hold the rest back, and pass it again. */
const hdcc_stop *hdcc_find_stop(const char *text, size_t size, const hdcc_stop *stops, size_t count,
                                size_t *shown);

/* Speculative decoding. A pass takes a reply's next token together with a tree of guesses at those
 * after it. The logits are the same as hdcc_advance gives, whatever is guessed. */
enum { HDCC_MOST_GUESSES = 32, HDCC_MOST_REPLIES = 64 }; /* in one pass */

/* It serves one reply, and learns how often its guesses hold. It guesses by lookup, and with
 * `draft`, a smaller model of the same tokens, or if that is NULL with the model's draft mesh. */
typedef struct hdcc_guesser hdcc_guesser;

hdcc_status hdcc_guesser_create(const hdcc_model *model, const hdcc_model *draft,
                                hdcc_guesser **guesser);
void hdcc_guesser_free(hdcc_guesser *guesser);

typedef struct {
  hdcc_guesser *guesser;
  hdcc_stream *stream;
  uint32_t token;         /* the next one, which the stream lacks */
  uint32_t most;          /* how many tokens after it are worth guessing */
  uint32_t temperature;   /* as the reply is sampled */
  const uint32_t *forced; /* tokens that are known to follow, as under a grammar */
  size_t forced_count;
  uint32_t guesses;     /* set by hdcc_guess; make it 0 to have none of them checked */
  uint32_t draft_steps; /* set by hdcc_guess */
  const float *logits;  /* set by hdcc_check: the row that follows `token` */
} hdcc_reply;

/* The time of a token in a pass, and of a step of the draft, where a pass of no tokens takes 1. */
typedef struct {
  float token, draft_step;
} hdcc_costs;

/* Chooses the guesses that are worth their cost. `drafting` is a workspace of the draft model, or
 * NULL if there is none. `costs` may be NULL, for those of a usual CPU. */
hdcc_status hdcc_guess(hdcc_model_workspace *workspace, hdcc_model_workspace *drafting,
                       hdcc_reply *replies, size_t count, const hdcc_costs *costs);
/* Advances each stream by its reply's token. `logits` has a row for each reply and each guess. */
hdcc_status hdcc_check(hdcc_model_workspace *workspace, hdcc_reply *replies, size_t count,
                       float *logits);
/* Give it each token that is sampled. If the last check guessed that token, this advances the
 * stream by it and returns its row of that check's logits. If not, it returns NULL. */
const float *hdcc_follow(hdcc_model_workspace *workspace, hdcc_guesser *guesser,
                         hdcc_stream *stream, uint32_t token);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
