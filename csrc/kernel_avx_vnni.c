/* x86-64 with the 256-bit VNNI instructions. */
#include "engine/tile.h"
#ifdef __x86_64__

#define KERNEL_SET hdcc_avx_vnni
#define KERNEL_NAME "avx-vnni"
#define TARGET __attribute__((target("avx2,fma,avxvnni")))
#define BLOCK_ROWS 6
#define BLOCK_VECTORS 2
#define ACTIVATION_OFFSET 128
#include "isa/avx2.h"

/* Without {vex} the assembler would choose the AVX-512 encoding. */
INLINE ints dot_bytes(ints sums, ints activation, ints weights) {
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(activation), "x"(weights));
  return sums;
}

INLINE ints dot_halves(ints sums, ints activation, ints weights) {
  __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(activation), "x"(weights));
  return sums;
}

#include "isa/kernels.h"
#endif
