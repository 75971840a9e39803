/* Picks a token from logits, in integers, as docs/spec/sampling.md has it. The specification sorts
 * all the tokens. This lists only those near the top, where nearly every draw falls, and finds the
 * same ones among them by halving the range of their ranks. */
#include "../platform/float_environment.h"
#include "model.h"

enum { TOKEN_BITS = 22, RUN = LOGITS_IN_A_RUN };
_Static_assert(MAX_VOCABULARY <= 1 << TOKEN_BITS, "a rank has room for every token");
/* A token is near the top if it has this much weight. The top one has about 2^28. */
enum { NEAR_WEIGHT = 1 << 14 };
static const float MOST_LOGIT = (float)((int64_t)1 << LOGIT_BITS);

/* Exact for a model's logits. NaN counts as the lowest. */
static inline int64_t as_q24(float logit) {
  const float above = logit > -MOST_LOGIT ? logit : -MOST_LOGIT;
  return (int64_t)((above < MOST_LOGIT ? above : MOST_LOGIT) * 0x1p24f);
}

typedef struct {
  const kernel_set *kernels;
  const float *logits;
  uint32_t vocabulary;
  int64_t top;
  uint64_t rate;
  candidate *near;
  size_t count;       /* of the near tokens */
  uint64_t elsewhere; /* the weight of the others */
} choice;

static inline uint64_t rank_of(const choice *c, float logit, uint32_t token) {
  const uint64_t gap = (uint64_t)(c->top - as_q24(logit));
  return (gap >> GAP_BITS ? (uint64_t)1 << GAP_BITS : gap) << TOKEN_BITS | token;
}

/* The highest logit of the run that begins at `first`. */
static inline float peak_of_run(const choice *c, uint32_t first) {
  enum { APART = 16 };
  const float *run = c->logits + first;
  float peaks[APART], peak = -MOST_LOGIT;
  size_t left = c->vocabulary - first;
  if (left >= RUN) {
    for (int i = 0; i < APART; i++) { /* so written that compilers use vectors */
      float own = -MOST_LOGIT;
#pragma GCC unroll 8
      for (int at = 0; at < RUN; at += APART) own = run[at + i] > own ? run[at + i] : own;
      peaks[i] = own;
    }
    for (int i = 0; i < 4; i++) {
      float own = peaks[i];
#pragma GCC unroll 4
      for (int at = 4; at < APART; at += 4) own = peaks[at + i] > own ? peaks[at + i] : own;
      peaks[i] = own;
    }
    run = peaks, left = 4;
  }
  while (left--) peak = run[left] > peak ? run[left] : peak;
  return peak;
}

/* Lists the tokens with at least this weight. No token outweighs one of a better rank. */
static void list_near(choice *c, uint32_t least) {
  size_t count = 0;
  uint64_t elsewhere = 0;
  for (uint32_t first = 0; first < c->vocabulary; first += RUN) {
    uint32_t weights[RUN];
    const uint32_t own = (uint32_t)smaller(RUN, c->vocabulary - first);
    uint64_t left = c->kernels->weigh_logits(weights, c->logits + first, own, c->top, c->rate);
    for (uint32_t i = 0; left >= least && i < own; i++) {
      if (weights[i] < least) continue;
      c->near[count++] = (candidate){rank_of(c, c->logits[first + i], first + i), weights[i]};
      left -= weights[i];
    }
    elsewhere += left;
  }
  c->count = count, c->elsewhere = elsewhere;
}

/* Moves the fewest best-ranked candidates whose measure reaches `target` to the front, with the
 * worst of them last, and returns how many they are. */
static size_t keep_best(candidate *all, size_t end, uint64_t target, bool by_weight) {
  size_t begin = 0;
  while (end - begin > 1) {
    uint64_t least = UINT64_MAX, most = 0;
    for (size_t i = begin; i < end; i++) {
      least = all[i].rank < least ? all[i].rank : least;
      most = all[i].rank > most ? all[i].rank : most;
    }
    const uint64_t middle = least + (most - least) / 2;
    uint64_t weight = 0;
    size_t split = begin;
    for (size_t i = begin; i < end; i++) {
      const candidate own = all[i];
      if (own.rank > middle) continue;
      weight += own.weight;
      all[i] = all[split];
      all[split++] = own;
    }
    const uint64_t measure = by_weight ? weight : split - begin;
    if (measure >= target)
      end = split;
    else
      target -= measure, begin = split;
  }
  return end;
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
  size_t runs = 0;
  for (uint32_t first = 0; first < c->vocabulary; first += RUN)
    c->near[runs++] = (candidate){rank_of(c, peak_of_run(c, first), first), first};
  if (tokens > runs) return 1;
  const candidate last = c->near[keep_best(c->near, runs, tokens, false) - 1];
  const float peak = peak_of_run(c, (uint32_t)last.weight);
  uint32_t weight;
  return c->kernels->weigh_logits(&weight, &peak, 1, c->top, c->rate) ? weight : 1;
}

/* Keeps the fewest best tokens whose weights reach `target`, and lists more if it needs them. */
static void keep_weight(choice *c, uint64_t target) {
  if (target > total_weight(c->near, c->count)) list_near(c, 1);
  c->count = keep_best(c->near, c->count, target, true);
  c->elsewhere = 0;
}

static uint32_t likeliest(const choice *c) {
  uint32_t best = 0;
  float highest = -MOST_LOGIT;
  for (uint32_t first = 0; first < c->vocabulary; first += RUN) {
    if (peak_of_run(c, first) <= highest) continue;
    for (uint32_t i = first; i < smaller(first + RUN, c->vocabulary); i++)
      if (c->logits[i] > highest && highest < MOST_LOGIT) highest = c->logits[best = i];
  }
  return best;
}

static uint32_t drawn(choice *c, const hdcc_sampling *sampling, uint32_t position) {
  c->rate = UINT64_C(6196328019) / sampling->temperature; /* log2(e) * 2^32 */
  list_near(c, sampling->top_k ? weight_of_best(c, sampling->top_k) : NEAR_WEIGHT);
  if (sampling->top_k) {
    c->count = keep_best(c->near, c->count, smaller(sampling->top_k, c->count), false);
    c->elsewhere = 0;
  }
  if (sampling->top_p && sampling->top_p < 1 << 16)
    keep_weight(c, ((total_weight(c->near, c->count) + c->elsewhere) >> 8) * sampling->top_p >> 8);
  const uint64_t number = split_mix(sampling->seed, (uint64_t)position + 1);
  keep_weight(c, number % (total_weight(c->near, c->count) + c->elsewhere) + 1);
  return (uint32_t)c->near[c->count - 1].rank & ((1 << TOKEN_BITS) - 1);
}

uint32_t hdcc_sample(hdcc_model_workspace *workspace, const float *logits,
                     const hdcc_sampling *sampling, uint32_t position) {
  const hdcc_model *model = workspace->model;
  choice c = {model->entry->program->kernels, logits, model->info.vocabulary,
              .near = workspace->candidates};
  float_environment callers;
  take_float_environment(&callers);
  uint32_t token = likeliest(&c);
  c.top = as_q24(logits[token]);
  if (sampling && sampling->temperature) token = drawn(&c, sampling, position);
  set_float_environment(&callers);
  return token;
}
