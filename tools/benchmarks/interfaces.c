/* Prints the seconds that calls to a model take from C: interfaces MODEL THREADS TOKENS CALLS */
#include <hdcc.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

int main(int count, char **arguments) {
  hdcc_threads *pool;
  hdcc_model *model;
  hdcc_model_workspace *workspace;
  hdcc_feed feed = {.wanted = 1};
  if (count != 5 || hdcc_pool_create((unsigned)atoi(arguments[2]), &pool) ||
      hdcc_model_load_file(arguments[1], NULL, pool, &model, NULL))
    return 1;
  const size_t size = hdcc_model_workspace_size(model, pool);
  uint32_t *tokens = calloc(feed.count = (size_t)atoi(arguments[3]), sizeof *tokens);
  feed.tokens = tokens;
  feed.logits = calloc(hdcc_model_describe(model)->vocabulary, sizeof(float));
  if (!tokens || hdcc_model_workspace_init(model, pool, malloc(size), size, &workspace) ||
      hdcc_stream_create(model, &feed.stream))
    return 1;
  for (uint32_t i = 0; i < feed.count; i++) tokens[i] = i;

  struct timespec start, end;
  for (int round = 0; round < 2; round++) { /* the first warms up */
    hdcc_stream_truncate(feed.stream, 0);
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int calls = atoi(arguments[4]); calls--;)
      if (hdcc_advance(workspace, &feed, 1)) return 1;
    clock_gettime(CLOCK_MONOTONIC, &end);
  }
  printf("%g\n", (double)(end.tv_sec - start.tv_sec) + (double)(end.tv_nsec - start.tv_nsec) / 1e9);
  return 0;
}
