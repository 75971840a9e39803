/* Arm64 with the dot product: every Apple silicon chip, Graviton 2 and later. */
#include "engine/tile.h"
#ifdef __aarch64__

#define KERNEL_SET hdcc_neon_dot
#define KERNEL_NAME "neon-dot"
#ifdef __clang__
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#include "isa/neon.h"

#include "isa/kernels.h"
#endif
