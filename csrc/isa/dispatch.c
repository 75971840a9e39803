/* Picks the kernel set. A new one is a kernel_*.c file and a row of CHOICES. */
#include "../engine/tile.h"

#pragma GCC visibility push(hidden)
extern const kernel_set hdcc_avx512_vnni, hdcc_avx_vnni, hdcc_avx2, hdcc_neon_i8mm, hdcc_neon_dot,
    hdcc_portable;
#pragma GCC visibility pop

static const struct {
  const kernel_set *kernels;
  unsigned needs;
} CHOICES[] = {
#if defined(__x86_64__)
    {&hdcc_avx512_vnni, CPU_AVX512_VNNI},
    {&hdcc_avx_vnni, CPU_AVX_VNNI},
    {&hdcc_avx2, CPU_AVX2},
#elif defined(__aarch64__)
    {&hdcc_neon_i8mm, CPU_DOTPROD | CPU_I8MM},
    {&hdcc_neon_dot, CPU_DOTPROD},
#endif
    {&hdcc_portable, 0},
};

static const kernel_set *available(unsigned index) {
  for (size_t i = 0; i < sizeof CHOICES / sizeof *CHOICES; i++)
    if (!(CHOICES[i].needs & ~hdcc_cpu_features()) && index-- == 0) return CHOICES[i].kernels;
  return NULL;
}

const char *hdcc_isa(unsigned index) {
  const kernel_set *kernels = available(index);
  return kernels ? kernels->name : NULL;
}

const kernel_set *hdcc_find_kernels(const char *name) {
  const kernel_set *kernels;
  for (unsigned i = 0; (kernels = available(i)); i++)
    if (!name || !*name || !strcmp(name, kernels->name)) break;
  return kernels;
}
