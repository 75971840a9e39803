/* What the scheduler and the kernels share: a tile of tokens, and one instruction set's entries. */
#ifndef HDCC_ENGINE_H
#define HDCC_ENGINE_H

#include <stdatomic.h>

#include "program.h"

#pragma GCC visibility push(hidden)

enum { TILE_ROWS = 24, LIMBS = 3, LIMB_BITS = 5 };

/* One token of an operand: this, then its elements. An escaped token has 16-bit elements; where
 * operands are held as bytes, they are split into LIMBS rows of bytes, the highest first. */
typedef struct {
  _Alignas(ALIGNMENT) int32_t exponent;
  bool escaped;
} operand_header;

/* Tokens that go through the program together. They may belong to different sequences. */
typedef struct {
  const hdcc_program *program;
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
  uint8_t **rows;                  /* [operation][TILE_ROWS] */
} tile;

struct kernel_set {
  const char *name;
  uint32_t lanes, panel_width, operand_offset;
  bool has_sevens; /* a faster dot product, of unsigned operands and weights of at most 7 bits */
  /* Sets the rows of the input and their peaks, and runs the program's `screen`. */
  void (*admit)(tile *t);
  void (*operate)(tile *t, const operation *op);
  /* Outputs `begin` to `end - 1`; `begin` is a multiple of panel_width. */
  void (*project)(const tile *t, const operation *op, uint32_t begin, uint32_t end);
  void (*emit)(const tile *t);
};

struct hdcc_workspace {
  const hdcc_program *program;
  hdcc_threads threads;
  uint8_t *spare_state;
  tile *tiles[]; /* one for each thread */
};

static inline uint8_t **rows_of(const tile *t, const operation *op) {
  return t->rows + (size_t)op->index * TILE_ROWS;
}

static inline const operation *last_operation(const hdcc_program *program) {
  return &program->operations[program->info.operations - 1];
}

/* Float32 bits of the largest input magnitude; those of NaN and infinity are larger still. */
static inline uint32_t input_limit(const hdcc_program *program) {
  return power_bits((int)program->info.input_bits - 24 + program->info.exponent);
}

/* Weights are packed in panels of panel_width outputs, then of halves of that, down to `lanes`.
 * A panel holds, each as a 32-bit lane an output: the starting sums, the scales, then the weights.
 */
static inline size_t bytes_per_output(const operation *op) {
  size_t depth = op->depth;
  return 8 + (op->weights == HELD_NIBBLES  ? depth / 2
              : op->weights == HELD_HALVES ? depth * 2
                                           : depth);
}

static inline void spin_once(void) {
#if defined(__x86_64__) || defined(__i386__)
  __asm__ volatile("pause");
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

/* Waits a little for another thread; `spins` counts the calls so far. */
void hdcc_relax(unsigned *spins);
bool hdcc_state_belongs(const hdcc_program *program, const void *state);
/* Loads up to a tile of one sequence's tokens, from `first`, behind those that the tile holds. */
void hdcc_fill_tile(tile *t, const hdcc_sequence *s, size_t first, size_t tokens);
/* Returns the first row with a bad value, or the tile's count. No state is touched. */
uint32_t hdcc_admit_tile(tile *t);
/* Runs operations `begin` to `end - 1`, with large projections split over `threads`, if given. */
void hdcc_run_operations(tile *t, uint32_t begin, uint32_t end, const hdcc_threads *threads);

#pragma GCC visibility pop
#endif
