/* What happens to logits before a token is drawn: the mask, logit bias, and the repetition,
 * presence and frequency penalties. Each step's result is trimmed, so a float32 holds it. */
#include "ranking.h"

static const int64_t MOST_Q24 = (int64_t)1 << (LOGIT_BITS + 24);

/* A masked token stays masked. */
static void set_logit(float *logit, int64_t z) {
  const uint32_t bits = float_bits(z < MOST_Q24 ? larger(z, -MOST_Q24) : MOST_Q24, -24);
  if (!is_masked(*logit)) memcpy(logit, &bits, sizeof bits);
}

/* size * times / over, rounded down, or MOST_Q24 if that is less. */
static int64_t times_ratio(uint64_t size, uint32_t times, uint32_t over) {
  const uint64_t whole = size / over;
  if (whole >> 29 && whole > (uint64_t)MOST_Q24 / times) return MOST_Q24;
  const uint64_t product = whole * times + size % over * times / over;
  return product < (uint64_t)MOST_Q24 ? (int64_t)product : MOST_Q24;
}

static bool has_penalty(const hdcc_adjustments *given) {
  return (given->repetition_penalty && given->repetition_penalty != 1 << 16) ||
         given->presence_penalty || given->frequency_penalty;
}

static int64_t penalised(const hdcc_adjustments *given, int64_t z, uint32_t times_written) {
  const uint32_t factor = given->repetition_penalty;
  if (factor)
    z = z > 0 ? times_ratio((uint64_t)z, 1 << 16, factor)
              : -times_ratio((uint64_t)-z, factor, 1 << 16);
  if (!times_written) return z;
  return z - 256 * (given->presence_penalty + (int64_t)times_written * given->frequency_penalty);
}

/* Only the history's own entries of `counts` are touched, so none has to be cleared. Each is one
 * more than the token's count in the reply, until the token has had its penalty. */
static void apply_penalties(const hdcc_adjustments *given, float *logits, uint32_t *counts) {
  const uint32_t *history = given->history;
  for (size_t i = 0; i < given->history_length; i++) counts[history[i]] = 1;
  for (size_t i = given->prompt_length; i < given->history_length; i++) counts[history[i]]++;
  for (size_t i = 0; i < given->history_length; i++) {
    const uint32_t token = history[i];
    if (!counts[token]) continue;
    set_logit(&logits[token], penalised(given, as_q24(logits[token]), counts[token] - 1));
    counts[token] = 0;
  }
}

static hdcc_status check_adjustments(const hdcc_adjustments *given, uint32_t vocabulary) {
  if ((given->bias_count && !given->biases) || (given->history_length && !given->history) ||
      given->history_length > MAX_CONTEXT)
    return HDCC_BAD_ARGUMENT;
  bool known = true;
  for (size_t i = 0; i < given->bias_count; i++) known &= given->biases[i].token < vocabulary;
  for (size_t i = 0; has_penalty(given) && i < given->history_length; i++)
    known &= given->history[i] < vocabulary;
  return known ? HDCC_OK : HDCC_BAD_TOKEN;
}

hdcc_status hdcc_adjust_logits(hdcc_model_workspace *workspace, const hdcc_adjustments *given,
                               const float **logits) {
  const uint32_t vocabulary = workspace->model->info.vocabulary;
  const hdcc_status status = check_adjustments(given, vocabulary);
  if (status || !(given->mask || given->bias_count || has_penalty(given))) return status;
  float *row = workspace->adjusted;
  if (given->mask)
    workspace->model->entry->program->kernels->mask_logits(row, *logits, given->mask, vocabulary);
  else
    memcpy(row, *logits, vocabulary * sizeof *row);
  for (size_t i = 0; i < given->bias_count; i++) {
    const hdcc_logit_bias own = given->biases[i];
    if (own.bias == INT32_MIN) row[own.token] = -__builtin_inff();
    set_logit(&row[own.token], as_q24(row[own.token]) + 256 * (int64_t)own.bias);
  }
  if (has_penalty(given)) apply_penalties(given, row, workspace->counts);
  *logits = row;
  return HDCC_OK;
}
