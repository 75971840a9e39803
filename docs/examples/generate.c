/* Continues a prompt by up to 16 sampled tokens, and prints their text and why it ended.
 * generate model.hdc [STOP] */
#include <hdcc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The reply's bytes so far. Those past `shown` are held back, since they could begin the stop. */
static char reply[1 << 12];
static size_t length, shown;

/* Prints what it can, and returns whether the reply has reached the stop string. */
static int add_to_reply(const char *text, size_t size, const hdcc_stop *stop) {
  memcpy(reply + length, text, size);
  length += size;
  size_t more;
  const hdcc_stop *found = hdcc_find_stop(reply + shown, length - shown, stop, 1, &more);
  fwrite(reply + shown, 1, more, stdout);
  shown += more;
  if (found) length = shown;
  return found != NULL;
}

int main(int count, char **arguments) {
  hdcc_model *model;
  hdcc_detail detail;
  if (hdcc_model_load_file(count > 1 ? arguments[1] : "", NULL, NULL, &model, &detail))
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
  const hdcc_stop stop = {arguments[2], count > 2 ? strlen(arguments[2]) : 0};
  int stopped = 0;
  for (int i = 0; i < 16 && !stopped && !hdcc_advance(workspace, &feed, 1); i++, feed.count = 1) {
    ids[0] = hdcc_sample(workspace, logits, &sampling, hdcc_stream_position(stream));
    const char *text = hdcc_token_bytes(model, ids[0], &size);
    if (!text || size > sizeof reply - length) break;
    stopped = hdcc_token_stops(model, ids[0]) || add_to_reply(text, size, &stop);
  }
  if (feed.status) return fprintf(stderr, "%s\n", hdcc_message(feed.status)), 1;
  fwrite(reply + shown, 1, length - shown, stdout);
  fprintf(stderr, "\nfinish reason: %s\n", stopped ? "stop" : "length");

  hdcc_stream_free(stream);
  free(logits), free(memory);
  hdcc_model_free(model);
  return 0;
}
