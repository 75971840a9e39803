/* One sequence: a prompt of three tokens, then two more, one at a time.  stream mesh.hdc */
#include <hdcc.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char **arguments) {
  hdcc_program *program;
  hdcc_detail detail;
  if (hdcc_load_file(count == 2 ? arguments[1] : "", NULL, &program, &detail))
    return fprintf(stderr, "%s\n", detail.text), 1;

  const hdcc_info *info = hdcc_describe(program);
  size_t width = info->width, size = hdcc_workspace_size(program, NULL);
  void *memory = malloc(size), *state = malloc(info->state_size);
  float *rows = malloc(5 * width * sizeof(float));
  hdcc_workspace *workspace;
  if (!state || !rows || hdcc_workspace_init(program, NULL, memory, size, &workspace)) return 1;
  for (size_t i = 0; i < 5 * width; i++) rows[i] = (float)(i % 7) - 3;

  hdcc_state_init(program, state);
  hdcc_status status = hdcc_step(workspace, state, rows, rows, 3); /* in place */
  for (float *row = rows + 3 * width; !status && row < rows + 5 * width; row += width)
    status = hdcc_step(workspace, state, row, row, 1);
  if (status) return fprintf(stderr, "%s\n", hdcc_message(status)), 1;
  for (size_t token = 0; token < 5; token++) printf("%.9g\n", rows[token * width]);

  free(rows), free(state), free(memory);
  hdcc_free(program);
  return 0;
}
