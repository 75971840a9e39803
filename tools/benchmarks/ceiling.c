/* What this CPU can do at best, and a loop of C calls to compare Python's with. */
#include <stddef.h>
#include <stdint.h>

#define TWELVE(instruction) ".irp r,0,1,2,3,4,5,6,7,8,9,10,11\n" instruction "\n.endr"

/* Runs independent 8-bit dot products, and returns how many multiply-adds they made. */
int64_t dot_products(int64_t rounds) {
#if defined(__AVX512VNNI__)
  enum { EACH = 64 };
#define BODY TWELVE("vpdpbusd %zmm14, %zmm15, %zmm\\r")
#elif defined(__AVXVNNI__)
  enum { EACH = 32 };
#define BODY TWELVE("{vex} vpdpbusd %ymm14, %ymm15, %ymm\\r")
#elif defined(__x86_64__)
  enum { EACH = 32 };
#define BODY TWELVE("vpmaddubsw %ymm14, %ymm15, %ymm\\r; vpmaddwd %ymm14, %ymm\\r, %ymm\\r")
#else
  enum { EACH = 16 };
#define BODY ".irp r,0,1,2,3,4,5,6,7,16,17,18,19\nsdot v\\r\\().4s, v30.16b, v31.16b\n.endr"
#endif
  for (int64_t i = 0; i < rounds; i++) __asm__ volatile(BODY);
  return rounds * 12 * EACH;
}

/* Reads `size` bytes, which start on a cache line. */
int64_t read_all(const void *bytes, size_t size) {
  typedef int64_t line __attribute__((vector_size(64)));
  const line *at = bytes;
  line even = {0}, odd = {0};
  for (size_t i = 0; i + 1 < size / sizeof *at; i += 2) even ^= at[i], odd ^= at[i + 1];
  int64_t total = 0;
  for (int i = 0; i < 8; i++) total += even[i] + odd[i];
  return total;
}

void repeat_step(int (*step)(void *, void *, void *, void *, size_t), void *workspace, void *state,
                 void *input, void *output, int calls) {
  while (calls--) step(workspace, state, input, output, 1);
}
