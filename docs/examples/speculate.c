/* Writes up to 64 tokens by speculative decoding, and says how many passes that took.
 * speculate model.hdc */
#include <hdcc.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char **arguments) {
  hdcc_model *model;
  hdcc_detail detail;
  if (hdcc_model_load_file(count > 1 ? arguments[1] : "", NULL, NULL, &model, &detail))
    return fprintf(stderr, "%s\n", detail.text), 1;

  const size_t vocabulary = hdcc_model_describe(model)->vocabulary;
  size_t size = hdcc_model_workspace_size(model, NULL);
  void *memory = malloc(size);
  float *rows = malloc((1 + HDCC_MOST_GUESSES) * vocabulary * sizeof(float));
  hdcc_model_workspace *workspace;
  hdcc_reply reply = {.token = 73}; /* the prompt's last token */
  if (!rows || hdcc_model_workspace_init(model, NULL, memory, size, &workspace) ||
      hdcc_stream_create(model, &reply.stream) || hdcc_guesser_create(model, NULL, &reply.guesser))
    return 1;

  hdcc_feed rest_of_prompt = {.stream = reply.stream, .tokens = (uint32_t[]){57, 76}, .count = 2};
  hdcc_status status = hdcc_advance(workspace, &rest_of_prompt, 1);
  int passes = 0;
  for (reply.most = 64; !status && reply.most--;) {
    const float *logits = hdcc_follow(workspace, reply.guesser, reply.stream, reply.token);
    if (!logits) {
      if ((status = hdcc_guess(workspace, NULL, &reply, 1, NULL))) break;
      if ((status = hdcc_check(workspace, &reply, 1, rows))) break;
      logits = reply.logits, passes++;
    }
    reply.token = hdcc_sample(workspace, logits, NULL, hdcc_stream_position(reply.stream));
    const char *text = hdcc_token_bytes(model, reply.token, &size);
    if (!text || hdcc_token_stops(model, reply.token)) break;
    fwrite(text, 1, size, stdout);
  }
  if (status) return fprintf(stderr, "%s\n", hdcc_message(status)), 1;
  fprintf(stderr, "\n%d passes\n", passes);

  hdcc_guesser_free(reply.guesser);
  hdcc_stream_free(reply.stream);
  free(rows), free(memory);
  hdcc_model_free(model);
  return 0;
}
