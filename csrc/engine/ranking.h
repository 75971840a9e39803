/* The order of tokens, for sampling and for log-probabilities. The specification sorts them all.
 * Here the vocabulary is cut into runs, whose highest logits say where the best tokens are, and
 * the best of a list are found by halving the range of their ranks. */
#ifndef HDCC_RANKING_H
#define HDCC_RANKING_H

#include "model.h"

#pragma GCC visibility push(hidden)

enum { TOKEN_BITS = 22, RUN = LOGITS_IN_A_RUN };
_Static_assert(MAX_VOCABULARY <= 1 << TOKEN_BITS, "a rank has room for every token");
enum { TOP_WEIGHT = 16 * 16776704 }; /* the likeliest token's, which is just under 2^28 */
#define MOST_LOGIT ((float)((int64_t)1 << LOGIT_BITS))

/* Exact for a model's logits. NaN counts as the lowest. */
static inline int64_t as_q24(float logit) {
  const float above = logit > -MOST_LOGIT ? logit : -MOST_LOGIT;
  return (int64_t)((above < MOST_LOGIT ? above : MOST_LOGIT) * 0x1p24f);
}

static inline bool is_masked(float logit) { return !(logit > -__builtin_inff()); }

typedef struct {
  const float *logits;
  float *peaks; /* the highest logit of each run, and at least -MOST_LOGIT */
  uint32_t vocabulary, runs;
  uint32_t likeliest; /* the vocabulary's size, if every token is masked */
  int64_t top;        /* its logit, in Q24 */
} ranking;

/* A lower rank is better: it is the distance below the top logit, and then the token. */
static inline uint64_t rank_of(const ranking *r, float logit, uint32_t token) {
  const uint64_t gap = (uint64_t)(r->top - as_q24(logit));
  return (gap >> GAP_BITS ? (uint64_t)1 << GAP_BITS : gap) << TOKEN_BITS | token;
}

static inline uint32_t token_ranked(uint64_t rank) { return rank & ((1 << TOKEN_BITS) - 1); }

ranking hdcc_rank_logits(hdcc_model_workspace *workspace, const float *logits, uint32_t vocabulary);
/* Moves the fewest best-ranked candidates whose number, or else weight, reaches `target` to the
 * front, with the worst of them last, and returns how many they are. */
size_t hdcc_keep_best(candidate *all, size_t count, uint64_t target, bool by_weight);
/* The rank of the `place`th best run, from 1: that of its peak, if this were its first token. */
uint64_t hdcc_rank_of_run(const ranking *r, size_t place, candidate *scratch);

/* Lists, in any order, up to `most` of the likeliest of `count` logits at a temperature, leaving
 * out any under 1/64 of the likeliest. Returns how many, and sets the weight of all the logits. */
size_t hdcc_list_likely(hdcc_model_workspace *workspace, const float *logits, uint32_t count,
                        uint32_t temperature, size_t most, uint64_t *total);

/* Points `*logits` at a copy in the workspace, with the biases, penalties and mask applied. */
hdcc_status hdcc_adjust_logits(hdcc_model_workspace *workspace, const hdcc_adjustments *given,
                               const float **logits);

#pragma GCC visibility pop
#endif
