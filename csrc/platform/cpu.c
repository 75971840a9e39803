/* Asks the CPU and the system which instructions may be used. */
#include "features.h"

#include <stdatomic.h>

#include "platform.h"

#if defined(__x86_64__)
#include <cpuid.h>

static bool all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static unsigned detect(void) {
  unsigned a, b, c, d, basic, found = 0;
  if (!__get_cpuid(1, &a, &b, &basic, &d) || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return 0;
  if (all(b, bit_SHA) && all(basic, bit_SSSE3)) found |= CPU_SHA;
  if (!all(basic, bit_OSXSAVE | bit_AVX | bit_FMA) || !all(b, bit_AVX2)) return found;

  unsigned saved_registers;
  __asm__ volatile("xgetbv" : "=a"(saved_registers), "=d"(d) : "c"(0));
  if (!all(saved_registers, 0x06)) return found;
  found |= CPU_AVX2;
  if (all(saved_registers, 0xe0) && all(c, bit_AVX512VNNI) &&
      all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL))
    found |= CPU_AVX512_VNNI | (all(c, bit_AVX512VBMI) ? CPU_AVX512_VBMI : 0u);
  if (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && all(a, 1 << 4)) found |= CPU_AVX_VNNI;
  return found;
}

#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static bool has(const char *name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}

static unsigned detect(void) {
  /* Every Apple silicon Mac has the dot product; macOS 11 has no name to ask for it by. */
  return CPU_SHA | CPU_DOTPROD | (has("hw.optional.arm.FEAT_I8MM") ? CPU_I8MM : 0);
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static unsigned detect(void) {
  enum { SHA2 = 1 << 6, ASIMDDP = 1 << 20, I8MM = 1 << 13 };
  return (getauxval(AT_HWCAP) & SHA2 ? CPU_SHA : 0u) |
         (getauxval(AT_HWCAP) & ASIMDDP ? CPU_DOTPROD : 0u) |
         (getauxval(AT_HWCAP2) & I8MM ? CPU_I8MM : 0u);
}

#elif defined(__aarch64__) && defined(_WIN32)
static unsigned detect(void) {
  enum { CRYPTO = 30, V82_DP = 43, V82_I8MM = 66 };
  return (IsProcessorFeaturePresent(CRYPTO) ? CPU_SHA : 0u) |
         (IsProcessorFeaturePresent(V82_DP) ? CPU_DOTPROD : 0u) |
         (IsProcessorFeaturePresent(V82_I8MM) ? CPU_I8MM : 0u);
}

#else
static unsigned detect(void) { return 0; }
#endif

unsigned hdcc_cpu_features(void) {
  static atomic_uint known; /* CPUID is slow under a hypervisor */
  unsigned features = atomic_load(&known);
  if (!features) atomic_store(&known, features = detect() | 1u << 31);
  return features;
}
