/* Sizes, unaligned words, and the integer arithmetic that is no operation's own. */
#ifndef HDCC_INTEGERS_H
#define HDCC_INTEGERS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__FAST_MATH__) || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "hdcc needs IEEE arithmetic (no -ffast-math) and a little-endian CPU"
#endif

#if defined(_WIN32) && !defined(__clang__)
#error "on Windows hdcc needs clang, since gcc does not align wide vectors on the stack there"
#endif

enum { ALIGNMENT = 64 };

static inline size_t round_up(size_t n, size_t step) { return (n + step - 1) / step * step; }
static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t magnitude(int64_t n) { return n < 0 ? -n : n; }
static inline int bit_length(uint64_t n) { return n ? 64 - __builtin_clzll(n) : 0; }

static inline uint8_t *aligned(void *memory) {
  return (uint8_t *)memory + (-(uintptr_t)memory & (ALIGNMENT - 1));
}

static inline bool all_zero(const uint8_t *from, size_t size) {
  while (size && !from[size - 1]) size--;
  return !size;
}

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

/* n / divisor, to nearest, ties to even; the divisor is positive. */
static inline int64_t rounding_divide(int64_t n, int64_t divisor) {
  const int64_t quotient = magnitude(n) / divisor, remainder = magnitude(n) % divisor;
  return (quotient + (2 * remainder + (quotient & 1) > divisor)) * (n < 0 ? -1 : 1);
}

/* The number of bits in an integer that is given as the float32 bits of its magnitude. */
static inline int length_of(uint32_t bits) { return bits ? (int)(bits >> 23) - 126 : 0; }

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

/* The integer nearest to a float32 times 2^exponent, which must be within 2^62. */
static inline int64_t nearest_integer(uint32_t bits, int exponent) {
  int shift = (int)(bits >> 23 & 0xff) - 150 + exponent;
  if (!(bits << 1) || shift < -30) return 0;
  int64_t size = (bits & 0x7fffff) | 0x800000;
  size = shift < 0 ? rounding_shift(size, -shift) : size << shift;
  return bits >> 31 ? -size : size;
}

#endif
