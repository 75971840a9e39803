/* A loaded program, as the loader builds it and the engine reads it. */
#ifndef HDCC_PROGRAM_H
#define HDCC_PROGRAM_H

#include <stdbool.h>
#include <string.h>

#include "hdcc.h"

#if defined(__FAST_MATH__) || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "hdcc needs IEEE arithmetic (no -ffast-math) and a little-endian CPU"
#endif

#pragma GCC visibility push(hidden)

enum {
  FORMAT_VERSION = 1,
  HEADER_SIZE = 64,
  OPERATION_SIZE = 40,
  DIGEST_SIZE = 32,
  STATE_HEADER_SIZE = 24,
  STATE_POSITION_AT = 20,
  ALIGNMENT = 64,

  MAX_FILE_SIZE = 1 << 30,
  MAX_RECORD_SIZE = 1 << 22,
  MAX_MODEL_NAME = 1024,
  MAX_OPERATIONS = 1024,
  MAX_ARGUMENTS = 8,
  MAX_WIDTH = 1 << 16,
  MAX_CHANNELS = 1 << 20,
  MAX_WEIGHTS = 1 << 29,
  MAX_STATE_SIZE = 1 << 24,
  MAX_POSITION = 1 << 30,
  MAX_EXPONENT = 60,
  MAX_INPUT_BITS = 46,
  MAX_THREADS = 256,

  MAX_GAIN = 15,
  MUTED = 255,
  Q32_BITS = 29,
  Q64_BITS = 62,
  NORMALISED_BITS = 40
};

typedef enum {
  OP_INPUT,
  OP_CONSTANT,
  OP_GATHER,
  OP_CONCATENATE,
  OP_ADD,
  OP_CLIP,
  OP_RELU,
  OP_BIND,
  OP_LAG,
  OP_PREFIX_MEAN,
  OP_DECAY,
  OP_NORMALISE,
  OP_FIRST,
  OP_NARROW,
  OP_PROJECT,
  OPCODES
} opcode;

/* How the engine holds a value. A q64 value has at most 24 significant bits, so a float32 lane
 * holds it exactly, and an IEEE sum or product of two is the specification's trimmed one. */
typedef enum {
  HELD_RAW,    /* the input, as the caller's float32: readers scale and round it */
  HELD_Q64,    /* float32 */
  HELD_Q32,    /* int32 */
  HELD_BYTES,  /* an operand, or 8-bit weights */
  HELD_HALVES, /* an operand or weights, as int16 */
  HELD_SEVENS, /* weights of at most 7 bits, as bytes, for a kernel set that gains by it */
  HELD_NIBBLES /* weights of at most 4 bits, two to a byte */
} holding;

typedef struct operation {
  opcode code;
  uint32_t width, count;
  int32_t parameters[4];
  struct operation *arguments[MAX_ARGUMENTS];
  const uint8_t *blob; /* valid only while loading */

  uint32_t index;
  holding held;
  int64_t low, high, accumulator;
  int64_t reach; /* narrow: no centred channel is larger than this, before its gain */
  size_t state_at;
  uint8_t *data;                /* the blob, repacked */
  bool borrows;                 /* its rows point into other values */
  const struct operation *home; /* a later value, whose rows its own are written into */
  size_t home_at;
  uint32_t readers;
  uint32_t needed_until; /* the last operation to read anything in its rows */
  uint32_t ceiling;      /* float32 bits of the bound of a clip that it applies, or 0 */
  bool rectifies;        /* it applies the relu after that clip, too */
  bool absorbed;         /* a clip or relu that an earlier operation applies */
  size_t stride;         /* bytes from row to row in a tile */
  holding weights;       /* project */
  uint32_t depth;        /* narrow and project: the operand's padded width */
  uint32_t weight_bits;  /* narrow: the most that any of its projections has */
  uint32_t offset;       /* narrow: added to each byte, for an instruction that wants it unsigned */
  uint32_t run;          /* project, 16 bits: so many products always fit in 32 bits */
} operation;

typedef struct kernel_set kernel_set;

struct hdcc_program {
  hdcc_info info;
  hdcc_options options;
  const kernel_set *kernels;
  void *memory;
  uint8_t fresh_header[STATE_HEADER_SIZE];
  char model[MAX_MODEL_NAME + 1];
  uint32_t widest;
  uint32_t screen; /* a narrow of the input that also finds each row's peak, or 0 */
  uint32_t first_stateful, last_stateful; /* 0 if there is none */
  uint64_t weight_count;
  operation operations[];
};

static inline size_t round_up(size_t n, size_t step) { return (n + step - 1) / step * step; }
static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline uint8_t *aligned(void *memory) {
  return (uint8_t *)memory + (-(uintptr_t)memory & (ALIGNMENT - 1));
}
static inline int64_t magnitude(int64_t n) { return n < 0 ? -n : n; }
static inline int bit_length(uint64_t n) { return n ? 64 - __builtin_clzll(n) : 0; }
static inline bool is_operand(const operation *op) { return op->code == OP_NARROW; }

static inline uint32_t read_u16(const uint8_t *at) { return at[0] | (uint32_t)at[1] << 8; }
static inline uint32_t read_u32(const uint8_t *at) {
  uint32_t n;
  memcpy(&n, at, sizeof n);
  return n;
}
static inline void write_u32(uint8_t *at, uint32_t n) { memcpy(at, &n, sizeof n); }

/* n / 2^shift, to nearest, ties to even; shift is 1 to 62, and |n| at most 2^62. */
static inline int64_t rounding_shift(int64_t n, int shift) {
  return (n + (((int64_t)1 << (shift - 1)) - 1) + ((n >> shift) & 1)) >> shift;
}

/* The float32 bits of 2^exponent, which must be a normal number. */
static inline uint32_t power_bits(int exponent) { return (uint32_t)(exponent + 127) << 23; }

/* The float32 bits of trim(n) * 2^exponent, whatever the float environment. */
static inline uint32_t float_bits(int64_t n, int exponent) {
  if (!n) return 0;
  int64_t size = magnitude(n);
  int excess = bit_length((uint64_t)size) - 24;
  int64_t significand = excess > 0 ? rounding_shift(size, excess) : size << -excess;
  return (n < 0 ? 1u << 31 : 0) + power_bits(exponent + excess + 22) + (uint32_t)significand;
}

hdcc_status hdcc_refuse(hdcc_detail *detail, hdcc_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void hdcc_sha256(const uint8_t *bytes, size_t size, uint8_t digest[DIGEST_SIZE]);
const kernel_set *hdcc_find_kernels(const char *name);

/* The loader's stages, in order. Decoding moves `*at` from the first blob to the record. */
hdcc_status hdcc_decode(hdcc_program *program, const uint8_t *file, size_t *at, size_t end,
                        hdcc_detail *detail);
void hdcc_plan(hdcc_program *program);
size_t hdcc_packed_size(const hdcc_program *program, const operation *op);
void hdcc_unpack_row(const operation *op, uint32_t row, int16_t *weights);
void hdcc_pack_row(const hdcc_program *program, operation *op, uint32_t row,
                   const int16_t *weights);
void hdcc_pack(operation *op);
hdcc_status hdcc_prove_row(operation *op, uint32_t row, const int16_t *weights,
                           hdcc_detail *detail);
hdcc_status hdcc_prove(const hdcc_program *program, operation *op, hdcc_detail *detail);

#pragma GCC visibility pop
#endif
