/* Vector types of LANES 32-bit lanes. A kernel file defines LANES and TARGET, then includes this.
 */
#include "../engine/tile.h"

#define INLINE static inline __attribute__((always_inline)) TARGET
#define KERNEL static __attribute__((noinline)) TARGET
/* A loop whose count is a small constant once inlined, so that its arrays can be registers. */
#ifdef __clang__
#define UNROLLED(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (count); i++)
#pragma clang diagnostic ignored "-Wpass-failed" /* sanitizers can prevent it */
#else
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
#endif

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES))); /* for sums that may wrap */
typedef double doubles __attribute__((vector_size(8 * LANES)));
typedef uint64_t long_words __attribute__((vector_size(8 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(LANES)));

#define CONVERT(vector, type) __builtin_convertvector(vector, type)

#if LANES == 4
#define EACH_LANE(apart) 0 ^ apart, 1 ^ apart, 2 ^ apart, 3 ^ apart
#elif LANES == 8
#define EACH_LANE(apart) \
  0 ^ apart, 1 ^ apart, 2 ^ apart, 3 ^ apart, 4 ^ apart, 5 ^ apart, 6 ^ apart, 7 ^ apart
#else
#define EACH_LANE(apart)                                                                  \
  0 ^ apart, 1 ^ apart, 2 ^ apart, 3 ^ apart, 4 ^ apart, 5 ^ apart, 6 ^ apart, 7 ^ apart, \
      8 ^ apart, 9 ^ apart, 10 ^ apart, 11 ^ apart, 12 ^ apart, 13 ^ apart, 14 ^ apart, 15 ^ apart
#endif

/* Each lane changes places with the one whose number differs by the bit `apart`. */
#ifdef __clang__
#define SWAPPED(v, apart) __builtin_shufflevector(v, v, EACH_LANE((apart)))
#else
#define SWAPPED(v, apart) __builtin_shuffle(v, (ints){EACH_LANE((apart))})
#endif

INLINE ints lane_numbers(void) { return (ints){EACH_LANE((0))}; }
INLINE ints splat(uint32_t n) { return (ints)((words){0} + n); }
INLINE floats power_of_two(int exponent) { return (floats)splat(power_bits(exponent)); }
INLINE ints choose(ints mask, ints yes, ints no) { return (mask & yes) | (~mask & no); }
/* For float32, bit patterns without the sign are ordered as the magnitudes are. */
INLINE ints unsigned_bits(floats v) { return (ints)v & INT32_MAX; }
