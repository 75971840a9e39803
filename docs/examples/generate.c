/* Continues a prompt by up to 16 sampled tokens, and prints their text.  generate model.hdc */
#include <hdcc.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char **arguments) {
  hdcc_model *model;
  hdcc_detail detail;
  if (hdcc_model_load_file(count == 2 ? arguments[1] : "", NULL, NULL, &model, &detail))
    return fprintf(stderr, "%s\n", detail.text), 1;

  size_t size = hdcc_model_workspace_size(model, NULL);
  void *memory = malloc(size);
  float *logits = malloc(hdcc_model_describe(model)->vocabulary * sizeof(float));
  hdcc_model_workspace *workspace;
  hdcc_stream *stream;
  if (!logits || hdcc_model_workspace_init(model, NULL, memory, size, &workspace) ||
      hdcc_stream_create(model, &stream))
    return 1;

  uint32_t ids[] = {57, 76, 73}; /* the prompt, from your tokenizer */
  hdcc_feed feed = {.stream = stream, .tokens = ids, .count = 3, .logits = logits, .wanted = 1};
  const hdcc_sampling sampling = {.temperature = 3 << 14 /* 0.75 */, .top_k = 40, .seed = 7};
  for (int i = 0; i < 16 && !hdcc_advance(workspace, &feed, 1); i++, feed.count = 1) {
    ids[0] = hdcc_sample(workspace, logits, &sampling, hdcc_stream_position(stream));
    const char *text = hdcc_token_bytes(model, ids[0], &size);
    if (!text || hdcc_token_stops(model, ids[0])) break;
    fwrite(text, 1, size, stdout);
  }
  if (feed.status) return fprintf(stderr, "%s\n", hdcc_message(feed.status)), 1;

  hdcc_stream_free(stream);
  free(logits), free(memory);
  hdcc_model_free(model);
  return 0;
}
