/* The arithmetic of the range proof. All of it is integer, so every platform accepts the same
 * files. It works on magnitudes, and every range holds zero. */
#ifndef HDCC_RANGES_H
#define HDCC_RANGES_H

#include "rules.h"

#define Q64_LIMIT ((int64_t)1 << Q64_BITS)
#define SATURATION ((int64_t)1 << SATURATION_BITS)
#define TOO_LARGE (Q64_LIMIT + 1) /* stands for anything past the limit */

static inline int64_t peak(const operation *op) { return larger(-op->low, op->high); }
static inline range either_sign(int64_t size) { return (range){size, size}; }

/* The range of an operation that selects or averages its arguments. */
static inline range of_arguments(const operation *op) {
  range all = {0, 0};
  for (uint32_t i = 0; i < op->count; i++) {
    all.below = larger(all.below, -op->arguments[i]->low);
    all.above = larger(all.above, op->arguments[i]->high);
  }
  return all;
}

static inline int64_t sum(int64_t a, int64_t b) { return a > Q64_LIMIT - b ? TOO_LARGE : a + b; }

/* Room for three trims, each of which can add one part in 2^24, and a rounding. A product needs
 * it however small it is, since it is trimmed before it is shifted down. */
static inline int64_t widened(int64_t n) { return n ? sum(n, (n >> 22) + 1) : 0; }
static inline int64_t trimmed(int64_t n) { return n <= 1 << 24 ? n : widened(n); }

/* An upper bound on a * b * 2^shift. */
static inline int64_t product(int64_t a, int64_t b, int shift) {
  if (!a || !b) return 0;
  if (a > Q64_LIMIT || b > Q64_LIMIT) return TOO_LARGE;
  for (; a > INT32_MAX; shift++) a = (a + 1) / 2;
  for (; b > INT32_MAX; shift++) b = (b + 1) / 2;
  if (shift <= 0) return shift < -62 ? 1 : ((a * b - 1) >> -shift) + 1;
  return bit_length((uint64_t)(a * b)) + shift > Q64_BITS ? TOO_LARGE : a * b << shift;
}

#endif
