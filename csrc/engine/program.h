/* A loaded program, as the loader builds it and the engine reads it. */
#ifndef HDCC_PROGRAM_H
#define HDCC_PROGRAM_H

#include "../load/layout.h"
#include "../ops/table.h"

enum { Q32_BITS = 29, Q64_BITS = 62 };
enum { SATURATION_BITS = 56 }; /* what `activate` and `attend` hold their results to */
enum { PAGE_TOKENS = 64 };     /* in each page of a KV cache */

#define OPCODE(NAME, name) OP_##NAME,
typedef enum { EACH_OPERATION(OPCODE) OPCODES } opcode;
#undef OPCODE

/* How the engine holds a value. A q64 value has at most 24 significant bits, so a float32 lane
 * holds it exactly, and an IEEE sum or product of two is the specification's trimmed one. */
typedef enum {
  HELD_RAW,     /* the input, as the caller's float32: readers scale and round it */
  HELD_Q64,     /* float32 */
  HELD_Q32,     /* int32 */
  HELD_BYTES,   /* a quantised activation or weights, as int8 */
  HELD_HALVES,  /* the same, as int16 */
  HELD_7_BIT,   /* weights of at most 7 bits, as bytes, for a kernel set that gains by it */
  HELD_NIBBLES, /* weights of at most 4 bits, two to a byte */
  HELD_TRELLIS, /* weights in a trellis code, as the file has their strands */
  HELD_SUB_BYTE /* a model's weights of 2, 3, 5, 6 or 7 bits, in just those: see weights.h */
} holding;

/* A pointer that is read after loading must also be moved by `relocate`, in load/packed.c. */
typedef struct operation {
  /* What the file says. */
  opcode code;
  uint32_t index, width, count;
  int32_t parameters[MAX_PARAMETERS]; /* read them by name, with GIVEN */
  struct operation *arguments[MAX_ARGUMENTS];
  const uint8_t *blob; /* valid only while loading */

  /* What the loader finds. */
  holding held;
  int64_t low, high, accumulator;
  size_t state_at, page_at;
  uint8_t *data; /* the blob, repacked */

  /* Where its rows lie in a tile: see plan.c. */
  bool borrows;                 /* its rows point into other values */
  const struct operation *home; /* a later value, whose rows its own are written into */
  size_t home_at;
  size_t stride;           /* bytes from row to row, if it has rows of its own */
  size_t rows_at;          /* those rows begin at this times the tile's rows, in its buffer */
  struct operation *above; /* while planning: the next in that buffer */
  uint32_t table_at;       /* of its first row, in a tile's table of rows */
  uint32_t needed_from;
  uint32_t readers;
  uint32_t needed_until; /* the last operation to read anything in its rows */

  /* Work that moves from one operation to another. */
  uint32_t ceiling; /* float32 bits of the bound of a clip that it applies, or 0 */
  bool rectifies;   /* it applies the relu after that clip, too */
  bool idle;        /* admitting a tile leaves nothing for it to do */
  bool absorbed;    /* another operation does its work, unless every value is wanted */

  struct {
    uint32_t bits; /* 8 or 16; 0 if the value is no quantised activation */
    bool escapes;
    uint32_t weight_bits; /* the most that any of its projections has */
    uint32_t offset;      /* added to each byte, for an instruction that wants it unsigned */
    int64_t reach;        /* no channel is larger than this, before its gain */
    const uint8_t *gains; /* while loading: each channel's, as `narrow` stores them, or NULL */
  } activation;

  struct {
    holding held;
    int bits;       /* of its integers */
    int half_bits;  /* twice the bits that each takes in a trellis code, or 0 if it has none */
    const uint8_t *levels; /* of that code: each row is repeated to fill a cache line */
    uint32_t depth; /* the activation's padded width */
    uint32_t run;   /* at 16 bits, so many products always fit in 32 bits */
    /* A matrix stored as several projections runs as one, at the last, so threads meet once. */
    const struct operation *first_piece, *next_piece;
  } weights;
} operation;

/* An operation's parameters as the struct that its file declares: GIVEN(lag, op).tokens. */
#define GIVEN(name, op) (*(const name##_parameters *)(op)->parameters)

typedef struct kernel_set kernel_set;

struct hdcc_program {
  hdcc_info info;
  hdcc_options options;
  const kernel_set *kernels;
  void *memory;
  state_header fresh;
  char model[MAX_MODEL_NAME + 1];
  role role;
  uint32_t context; /* of its model */
  uint32_t widest;
  size_t row_size;                    /* of a tile's buffer, for each of its rows */
  size_t scratch_size;                /* that each part of a shared operation needs, in a model */
  size_t page_size, saved_token_size; /* of its histories, in a model */
  uint32_t input_narrow; /* a narrow of the input, which also finds each row's peak; or 0 */
  uint32_t first_stateful, last_stateful; /* 0 if there is none */
  uint64_t weight_count;
  operation operations[];
};

static inline size_t program_size_of(uint32_t operations) {
  return round_up(sizeof(hdcc_program) + operations * sizeof(operation), ALIGNMENT);
}

static inline bool is_activation(const operation *op) { return op->activation.bits; }

static inline bool is_projection(const operation *op) { return op->weights.bits; }

static inline bool adds_to_input(const hdcc_program *program) {
  return program->role == ROLE_ALONE || program->role == ROLE_BLOCK;
}

static inline const operation *last_operation(const hdcc_program *program) {
  return &program->operations[program->info.operations - 1];
}

#endif
