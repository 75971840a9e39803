/* What this CPU, and the system that runs on it, can do. */
#ifndef HDCC_CPU_H
#define HDCC_CPU_H

#include "hdcc.h"

enum {
  CPU_AVX2 = 1 << 0, /* with FMA */
  CPU_AVX_VNNI = 1 << 1,
  CPU_AVX512_VNNI = 1 << 2, /* with F, BW, DQ and VL */
  CPU_SHA = 1 << 3,
  CPU_DOTPROD = 1 << 4,
  CPU_I8MM = 1 << 5
};

__attribute__((visibility("hidden"))) unsigned hdcc_cpu_features(void);

#endif
