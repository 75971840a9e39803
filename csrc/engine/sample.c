/* Picks a token from logits, in integers, as docs/spec/sampling.md has it. Only the tokens near the
 * top are listed, since nearly every draw falls there. */
#include "../platform/float_environment.h"
#include "ranking.h"

/* A token is near the top if it has this much weight. */
enum { NEAR_WEIGHT = 1 << 14 };

typedef struct {
  const kernel_set *kernels;
  ranking ranks;
  uint64_t rate;
  candidate *near;
  size_t count;       /* of the near tokens */
  uint64_t elsewhere; /* the weight of the others */
} choice;

/* Lists the tokens with at least this weight. No token outweighs one of a better rank. */
static void list_near(choice *c, uint32_t least) {
  const ranking *r = &c->ranks;
  size_t count = 0;
  uint64_t elsewhere = 0;
  for (uint32_t first = 0; first < r->vocabulary; first += RUN) {
    uint32_t weights[RUN];
    const uint32_t own = (uint32_t)smaller(RUN, r->vocabulary - first);
    uint64_t left = c->kernels->weigh_logits(weights, r->logits + first, own, r->top, c->rate);
    for (uint32_t i = 0; left >= least && i < own; i++) {
      if (weights[i] < least) continue;
      c->near[count++] = (candidate){rank_of(r, r->logits[first + i], first + i), weights[i]};
      left -= weights[i];
    }
    elsewhere += left;
  }
  c->count = count, c->elsewhere = elsewhere;
}

static uint64_t total_weight(const candidate *all, size_t count) {
  uint64_t total = 0;
  while (count) total += all[--count].weight;
  return total;
}

/* Output number `index` of SplitMix64, from 1. */
static uint64_t split_mix(uint64_t seed, uint64_t index) {
  uint64_t z = seed + index * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

/* A weight that the best `tokens` all have, if they have any: that of so many runs' peaks. */
static uint32_t weight_of_best(const choice *c, size_t tokens) {
  const ranking *r = &c->ranks;
  if (tokens > r->runs) return 1;
  const float *peak = &r->peaks[token_ranked(hdcc_rank_of_run(r, tokens, c->near)) / RUN];
  uint32_t weight;
  return c->kernels->weigh_logits(&weight, peak, 1, r->top, c->rate) ? weight : 1;
}

/* Keeps the fewest best tokens whose weights reach `target`, and lists more if it needs them. */
static void keep_weight(choice *c, uint64_t target) {
  if (target > total_weight(c->near, c->count)) list_near(c, 1);
  c->count = hdcc_keep_best(c->near, c->count, target, true);
  c->elsewhere = 0;
}

/* Keeps the tokens with at least this weight, which must all be listed. */
static void keep_heavy(choice *c, uint32_t least) {
  size_t kept = 0;
  for (size_t i = 0; i < c->count; i++)
    if (c->near[i].weight >= least) c->near[kept++] = c->near[i];
  c->count = kept, c->elsewhere = 0;
}

static uint32_t drawn(choice *c, const hdcc_sampling *sampling, uint32_t min_p, uint32_t position) {
  const uint32_t least = (uint32_t)((uint64_t)TOP_WEIGHT * smaller(min_p, 1 << 16) >> 16);
  c->rate = LOG2_E / sampling->temperature;
  if (sampling->top_k) {
    list_near(c, weight_of_best(c, sampling->top_k));
    c->count = hdcc_keep_best(c->near, c->count, smaller(sampling->top_k, c->count), false);
    c->elsewhere = 0;
  } else {
    list_near(c, min_p ? least : NEAR_WEIGHT);
  }
  if (sampling->top_p && sampling->top_p < 1 << 16)
    keep_weight(c, ((total_weight(c->near, c->count) + c->elsewhere) >> 8) * sampling->top_p >> 8);
  if (min_p) keep_heavy(c, least);
  const uint64_t number = split_mix(sampling->seed, (uint64_t)position + 1);
  keep_weight(c, number % (total_weight(c->near, c->count) + c->elsewhere) + 1);
  return token_ranked(c->near[c->count - 1].rank);
}

static choice choice_among(hdcc_model_workspace *workspace, const float *logits, uint32_t count) {
  return (choice){workspace->model->entry->program->kernels,
                  hdcc_rank_logits(workspace, logits, count), .near = workspace->candidates};
}

size_t hdcc_list_likely(hdcc_model_workspace *workspace, const float *logits, uint32_t count,
                        uint32_t temperature, size_t most, uint64_t *total) {
  choice c = choice_among(workspace, logits, count);
  c.rate = LOG2_E / temperature;
  list_near(&c, TOP_WEIGHT / 64);
  *total = total_weight(c.near, c.count) + c.elsewhere;
  return hdcc_keep_best(c.near, c.count, smaller(most, c.count), false);
}

static hdcc_status pick_token(hdcc_model_workspace *workspace, const float *logits,
                              const hdcc_sampling *sampling, const hdcc_adjustments *adjustments,
                              uint32_t position, uint32_t *token) {
  const hdcc_status status =
      adjustments ? hdcc_adjust_logits(workspace, adjustments, &logits) : HDCC_OK;
  if (status) return status;
  choice c = choice_among(workspace, logits, workspace->model->info.vocabulary);
  if (c.ranks.likeliest == c.ranks.vocabulary) return HDCC_ALL_MASKED;
  *token = sampling && sampling->temperature
               ? drawn(&c, sampling, adjustments ? adjustments->min_p : 0, position)
               : c.ranks.likeliest;
  return HDCC_OK;
}

hdcc_status hdcc_sample_adjusted(hdcc_model_workspace *workspace, const float *logits,
                                 const hdcc_sampling *sampling, const hdcc_adjustments *adjustments,
                                 uint32_t position, uint32_t *token) {
  if (!workspace || !logits || !token) return HDCC_BAD_ARGUMENT;
  float_environment callers;
  take_float_environment(&callers);
  const hdcc_status status = pick_token(workspace, logits, sampling, adjustments, position, token);
  set_float_environment(&callers);
  return status;
}

uint32_t hdcc_sample(hdcc_model_workspace *workspace, const float *logits,
                     const hdcc_sampling *sampling, uint32_t position) {
  uint32_t token = 0;
  hdcc_sample_adjusted(workspace, logits, sampling, NULL, position, &token);
  return token;
}
