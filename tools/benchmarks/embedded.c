/* Prints the seconds that one hdcc_step takes, over a run of calls: embedded ARTIFACT ROWS CALLS
 * ROWS is a file of raw float32, which every call takes whole. */
#include <hdcc.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

/* NumPy asks for huge pages for its large arrays, so this does too. */
static float *allocate_rows(size_t bytes) {
  void *rows;
  if (posix_memalign(&rows, 4096, bytes)) return NULL;
#ifdef MADV_HUGEPAGE
  if (bytes >= 1 << 22) madvise(rows, bytes, MADV_HUGEPAGE);
#endif
  return rows;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

int main(int count, char **arguments) {
  hdcc_program *program;
  FILE *file = count == 4 ? fopen(arguments[2], "rb") : NULL;
  if (!file || fseek(file, 0, SEEK_END) || hdcc_load_file(arguments[1], NULL, &program, NULL))
    return 1;
  const hdcc_info *info = hdcc_describe(program);
  size_t bytes = (size_t)ftell(file), size = hdcc_workspace_size(program, NULL);
  float *x = allocate_rows(bytes), *y = allocate_rows(bytes);
  void *state = malloc(info->state_size);
  hdcc_workspace *workspace;
  rewind(file);
  if (!x || !y || !state || fread(x, 1, bytes, file) != bytes ||
      hdcc_workspace_init(program, NULL, malloc(size), size, &workspace))
    return 1;
  hdcc_state_init(program, state);

  int calls = atoi(arguments[3]);
  double start = 0;
  for (int call = -calls; call < calls; call++) { /* the first half warms up */
    if (!call) start = now();
    if (hdcc_step(workspace, state, x, y, bytes / sizeof *x / info->width)) return 1;
  }
  printf("%g\n", (now() - start) / calls);
  return 0;
}
