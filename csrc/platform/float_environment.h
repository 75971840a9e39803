/* The kernels need round-to-nearest, no flushing and no traps, whatever the caller has set. */
#ifndef HDCC_FLOAT_ENVIRONMENT_H
#define HDCC_FLOAT_ENVIRONMENT_H

#include <stdint.h>

#if defined(__x86_64__) || defined(__i386__)
typedef struct {
  uint32_t sse;
  uint16_t x87;
} float_environment;

static inline void set_float_environment(const float_environment *wanted) {
  __asm__ volatile("ldmxcsr %0" : : "m"(wanted->sse) : "memory");
#ifdef __i386__
  __asm__ volatile("fnclex; fldcw %0" : : "m"(wanted->x87) : "memory");
#endif
}

static inline void take_float_environment(float_environment *saved) {
  __asm__ volatile("stmxcsr %0" : "=m"(saved->sse));
#ifdef __i386__
  __asm__ volatile("fnstcw %0" : "=m"(saved->x87));
#endif
  /* The flags stay as they are: changing only them would cost a pipeline flush. */
  const float_environment standard = {0x1f80 | (saved->sse & 0x3f), 0x37f};
  set_float_environment(&standard);
}

#elif defined(__aarch64__)
typedef uint64_t float_environment;

static inline void set_float_environment(const float_environment *wanted) {
  if (*wanted) __asm__ volatile("msr fpcr, %0" : : "r"(*wanted) : "memory");
}

static inline void take_float_environment(float_environment *saved) {
  __asm__ volatile("mrs %0, fpcr" : "=r"(*saved));
  if (*saved) __asm__ volatile("msr fpcr, xzr" : : : "memory");
}

#elif defined(__wasm__)
typedef char float_environment; /* WebAssembly has only the standard one. */
static inline void set_float_environment(const float_environment *wanted) { (void)wanted; }
static inline void take_float_environment(float_environment *saved) { *saved = 0; }

#else /* Any other CPU asks libm, which the build then links. */
#include <fenv.h>
typedef fenv_t float_environment;
static inline void set_float_environment(const float_environment *wanted) { fesetenv(wanted); }
static inline void take_float_environment(float_environment *saved) {
  fegetenv(saved);
  fesetenv(FE_DFL_ENV);
}
#endif

#endif
