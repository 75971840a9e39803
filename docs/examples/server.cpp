// One step of a server: a prefill, a decode and a broken request, in one call.  server mesh.hdc
#include <hdcc.h>

#include <cmath>
#include <cstdio>
#include <memory>
#include <vector>

int main(int count, char **arguments) {
  hdcc_program *program;
  hdcc_threads *pool;
  if (count != 2 || hdcc_load_file(arguments[1], nullptr, &program, nullptr)) return 1;
  std::unique_ptr<hdcc_program, decltype(&hdcc_free)> own_program(program, hdcc_free);
  if (hdcc_pool_create(2, &pool)) return 1;
  std::unique_ptr<hdcc_threads, decltype(&hdcc_pool_free)> own_pool(pool, hdcc_pool_free);

  std::vector<char> memory(hdcc_workspace_size(program, pool));
  hdcc_workspace *workspace;
  if (hdcc_workspace_init(program, pool, memory.data(), memory.size(), &workspace)) return 1;

  const hdcc_info &info = *hdcc_describe(program);
  std::vector<char> fresh(info.state_size);
  hdcc_state_init(program, fresh.data());
  std::vector<std::vector<char>> states(3, fresh);  // a state is plain bytes

  std::vector<float> x(5 * info.width), y(x.size());
  for (size_t i = 0; i < x.size(); i++) x[i] = float(i % 7) - 3;
  x.back() = NAN;

  const size_t starts[] = {0, 3, 4, 5};
  hdcc_sequence sequences[3] = {};
  for (size_t i = 0; i < 3; i++) {
    sequences[i].state = states[i].data();
    sequences[i].tokens = starts[i + 1] - starts[i];
    sequences[i].input = &x[starts[i] * info.width];
    sequences[i].output = &y[starts[i] * info.width];
  }
  hdcc_run(workspace, nullptr, sequences, 3);
  for (size_t i = 0; i < 3; i++) {
    if (sequences[i].status)
      std::puts(hdcc_message(sequences[i].status));
    else
      std::printf("%.9g\n", y[(starts[i + 1] - 1) * info.width]);
  }
}
