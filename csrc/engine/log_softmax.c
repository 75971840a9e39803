/* Log-probabilities, in integers, as docs/spec/sampling.md has them. */
#include "../platform/float_environment.h"
#include "ranking.h"

static const uint64_t LN_2 = 2977044472; /* in units of 2^-32 */

/* log2(n) in Q24, for n of 2^31 or more. Each squaring gives one more bit. */
static uint64_t log2_q24(uint64_t n) {
  uint64_t result = (uint64_t)bit_length(n) - 1, x = n >> (result - 31);
  for (int i = 0; i < 24; i++) {
    x = x * x >> 31;
    result = 2 * result + (x >> 32);
    x >>= x >> 32;
  }
  return result;
}

static void sort_by_rank(candidate *all, size_t count) {
  if (count < 2) return;
  const size_t half = hdcc_keep_best(all, count, count / 2, false);
  sort_by_rank(all, half);
  sort_by_rank(all + half, count - half);
}

/* Puts the `count` likeliest tokens first, in order. They lie in as many of the best runs. */
static void list_likeliest(const ranking *r, candidate *all, size_t count) {
  const uint64_t worst = count < r->runs ? hdcc_rank_of_run(r, count, all) + RUN - 1 : UINT64_MAX;
  size_t listed = 0;
  for (uint32_t first = 0; first < r->vocabulary; first += RUN) {
    if (rank_of(r, r->peaks[first / RUN], first) > worst) continue;
    for (uint32_t token = first; token < smaller(first + RUN, r->vocabulary); token++) {
      const uint64_t rank = rank_of(r, r->logits[token], token);
      if (rank <= worst) all[listed++] = (candidate){rank, 0};
    }
  }
  sort_by_rank(all, hdcc_keep_best(all, listed, count, false));
}

hdcc_status hdcc_log_probabilities(hdcc_model_workspace *workspace, const float *logits,
                                   hdcc_log_probability *chosen, hdcc_log_probability *top,
                                   size_t count) {
  if (!workspace || !logits || (count && !top) || count > workspace->model->info.vocabulary)
    return HDCC_BAD_ARGUMENT;
  if (chosen && chosen->token >= workspace->model->info.vocabulary) return HDCC_BAD_TOKEN;
  float_environment callers;
  take_float_environment(&callers);
  const ranking r = hdcc_rank_logits(workspace, logits, workspace->model->info.vocabulary);
  const uint64_t total =
      workspace->model->entry->program->kernels->softmax_total(logits, r.vocabulary, r.top);
  const uint64_t halvings = log2_q24(total) - log2_q24((uint64_t)TOP_WEIGHT << 12);
  const int64_t log_total = r.top + (int64_t)(halvings * LN_2 >> 32);
  if (chosen) chosen->value = as_q24(logits[chosen->token]) - log_total;
  if (count) list_likeliest(&r, workspace->candidates, count);
  for (size_t i = 0; i < count; i++) {
    const uint32_t token = token_ranked(workspace->candidates[i].rank);
    top[i] = (hdcc_log_probability){token, as_q24(logits[token]) - log_total};
  }
  set_float_environment(&callers);
  return HDCC_OK;
}
