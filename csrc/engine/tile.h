/* What the scheduler and the kernels share: a tile of tokens, and one instruction set's entries. */
#ifndef HDCC_TILE_H
#define HDCC_TILE_H

#include <stdatomic.h>

#include "program.h"

#pragma GCC visibility push(hidden)

/* A tile's tokens share each pass over the weights. A model's weights come from memory, so its
 * tiles are large. A mesh's fit in the CPU's cache, and a smaller tile keeps its values there
 * too. */
enum { TILE_ROWS = 96, MESH_TILE_ROWS = 24 };

/* Tokens that go through the program together. They may belong to different sequences. */
typedef struct {
  const hdcc_program *program;
  const hdcc_threads *threads; /* that may share an operation, or NULL */
  uint32_t count;
  hdcc_formats formats;
  bool fused;  /* the last projection adds the input and writes the output */
  bool tapped; /* every value is wanted, so no operation applies a later one's clip */
  const uint8_t *input[TILE_ROWS];
  uint8_t *output[TILE_ROWS];
  uint8_t *state[TILE_ROWS];
  uint32_t position[TILE_ROWS];
  uint32_t peak[TILE_ROWS];        /* float32 bits of each input row's largest magnitude */
  uint8_t *staged;                 /* input rows of other formats, as float32 */
  uint8_t *zeros;                  /* the widest row */
  uint8_t guesses[MAX_OPERATIONS]; /* each narrow's last exponent: only its speed depends on it */
  uint8_t **rows;                  /* [operation][row] */

  /* In a model only. */
  uint8_t *const *pages[TILE_ROWS]; /* of each row's stream */
  size_t page_at;                   /* of the stage, in a page */
  bool only_history;                /* no result is read, so attention only adds to its KV cache */
  uint8_t *const *scratch;          /* for each part of a shared operation */
  const struct stage *experts;      /* all of the model's */
  struct lane *expert_lane;
} tile;

/* Sampling holds a logit to 2^LOGIT_BITS, and its gap below the top one, in Q24, to 2^GAP_BITS. */
enum { LOGITS_IN_A_RUN = 128, LOGIT_BITS = 37, GAP_BITS = 38 };
#define LOG2_E UINT64_C(6196328019) /* in units of 2^-32 */
#define MASKED_BITS 0xff800000u     /* float32's minus infinity, which is a masked token's logit */

typedef void kernel(tile *t, const operation *op);

enum { MOST_PANEL_WIDTH = 64 };

typedef struct {
  uint32_t total, magnitudes; /* of a row of weights; the first wraps */
} row_sums;

struct kernel_set {
  const char *name;
  uint32_t lanes, panel_width, activation_offset;
  bool has_7_bit_dot; /* a faster product, of unsigned activations and weights of at most 7 bits */
  /* Sets the rows of the input and their peaks, and runs the program's `input_narrow`. */
  void (*admit)(tile *t);
  void (*emit)(const tile *t);
  /* Writes the sampling weights of up to LOGITS_IN_A_RUN logits, and returns their sum. */
  uint64_t (*weigh_logits)(uint32_t *weights, const float *logits, size_t count, int64_t top,
                           uint64_t rate);
  /* The denominator of the softmax, for log-probabilities. */
  uint64_t (*softmax_total)(const float *logits, size_t count, int64_t top);
  void (*mask_logits)(float *to, const float *logits, const uint32_t *mask, size_t count);
  /* Sums each row of a panel that is HELD_TRELLIS. It is NULL if the set cannot decode quickly. */
  void (*sum_trellis)(const operation *op, const uint8_t *lines, size_t across, row_sums *to);
  kernel *run[OPCODES];
};

struct hdcc_workspace {
  const hdcc_program *program;
  hdcc_threads threads;
  uint8_t *spare_state;
  tile *tiles[]; /* one for each thread */
};

static inline size_t tile_rows(const hdcc_program *program) {
  return program->role ? TILE_ROWS : MESH_TILE_ROWS;
}

static inline uint8_t **rows_of(const tile *t, const operation *op) {
  return t->rows + op->table_at;
}

/* The row after the last one that belongs to the sequence of row `first`. */
static inline size_t end_of_sequence(const tile *t, size_t first) {
  size_t end = first + 1;
  while (end < t->count && t->state[end] == t->state[first]) end++;
  return end;
}

/* The same, but it also ends where a tree's next branch goes back to an earlier position. */
static inline size_t end_of_branch(const tile *t, size_t first) {
  size_t end = first + 1;
  while (end < t->count && t->state[end] == t->state[first] &&
         t->position[end] > t->position[end - 1])
    end++;
  return end;
}

/* An operation's history, in the page of a row's stream that holds `position`. */
static inline uint8_t *page_of(const tile *t, const operation *op, size_t row, size_t position) {
  return t->pages[row][position / PAGE_TOKENS] + t->page_at + op->page_at;
}

/* A memory's history is its argument's rows. */
static inline uint8_t *input_in_history(const tile *t, const operation *op, size_t row) {
  const size_t position = t->position[row];
  return page_of(t, op, row, position) + position % PAGE_TOKENS * 4 * op->width;
}

/* Float32 bits of the largest input magnitude; those of NaN and infinity are larger still. */
static inline uint32_t input_limit(const hdcc_program *program) {
  return power_bits((int)program->info.input_bits - 24 + program->info.exponent);
}

/* The named kernel set, or with no name the best; NULL if this CPU cannot run it. */
const kernel_set *hdcc_find_kernels(const char *name);

bool hdcc_state_belongs(const hdcc_program *program, const void *state);
void hdcc_state_move(void *state, size_t tokens);

/* Points the first `count` rows of each value at their places, most of them in `buffer`. */
void hdcc_place_rows(tile *t, uint8_t *buffer, size_t count);
/* Loads up to a tile of one sequence's tokens, from `first`, behind those that the tile holds. */
void hdcc_fill_tile(tile *t, const hdcc_sequence *s, size_t first, size_t tokens);
/* Returns the first row with a bad value, or the tile's count. No state is touched. */
uint32_t hdcc_admit_tile(tile *t);
/* Runs operations `begin` to `end - 1`, with large ones shared among `threads`, if given. */
void hdcc_run_operations(tile *t, uint32_t begin, uint32_t end, const hdcc_threads *threads);
/* Runs the operations from `begin` on, and writes the outputs. */
void hdcc_finish_tile(tile *t, uint32_t begin, const hdcc_threads *threads);
/* Runs the operations up to the last that has a state, on this thread alone, for the tile that
 * begins at row `first` of a call. Those with state wait until `*turn` is `first`, and then move it
 * on by the tile's count. Returns false, at once, if `failed` is given and becomes true. */
bool hdcc_run_in_turn(tile *t, atomic_size_t *turn, size_t first, const atomic_bool *failed);

/* Runs an expert on `count` of the rows of `origin`, and returns the rows of its results. */
uint8_t *const *hdcc_run_expert(const tile *t, size_t expert, const operation *origin,
                                const uint8_t *rows, uint32_t count);

/* For a kernel that shares its work: calls `part` for each of `parts`, on the tile's threads. */
typedef void kernel_part(const tile *t, const operation *op, unsigned part, unsigned parts);
void hdcc_share(const tile *t, const operation *op, kernel_part *part, unsigned parts);

#pragma GCC visibility pop
#endif
