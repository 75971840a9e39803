/* Float environments that a caller might have set. Mode 0 is the standard one. The others flush
 * subnormals to zero and take each rounding direction in turn; on x86 they also trap. */
#include <stdint.h>

#if defined(__x86_64__) || defined(__i386__)
enum { FLOAT_MODES = 5 };

static void set_float_mode(unsigned mode) {
  uint32_t sse = mode ? 0x8040 | (mode - 1) << 13 : 0x1f80;
  uint16_t x87 = (uint16_t)(mode ? 0x40 | (mode - 1) << 10 : 0x37f); /* with 24-bit precision */
  __asm__ volatile("ldmxcsr %0; fnclex; fldcw %1" : : "m"(sse), "m"(x87) : "memory");
}

static unsigned long float_controls(void) {
  uint32_t sse;
  uint16_t x87;
  __asm__ volatile("stmxcsr %0; fnstcw %1" : "=m"(sse), "=m"(x87) : : "memory");
  return (sse & 0xffc0) << 16 | x87;
}

#elif defined(__aarch64__)
enum { FLOAT_MODES = 5 };

static void set_float_mode(unsigned mode) {
  uint64_t fpcr = mode ? 3 << 24 | (mode - 1) << 22 : 0;
  __asm__ volatile("msr fpcr, %0" : : "r"(fpcr) : "memory");
}

static unsigned long float_controls(void) {
  uint64_t fpcr;
  __asm__ volatile("mrs %0, fpcr" : "=r"(fpcr) : : "memory");
  return fpcr;
}

#else
enum { FLOAT_MODES = 1 };
static void set_float_mode(unsigned mode) { (void)mode; }
static unsigned long float_controls(void) { return 0; }
#endif
