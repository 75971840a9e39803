/* Picks a token from logits, in integers, as docs/spec/sampling.md has it. The specification sorts
 * the tokens; this finds the same ones by halving the range of their ranks. */
#include "../ops/families/halving.h"
#include "model.h"

enum { TOKEN_BITS = 22, FARTHEST_BITS = 38, WEIGHT_BITS = 28 };
_Static_assert(MAX_VOCABULARY <= 1 << TOKEN_BITS, "a rank has room for every token");

/* Exact for a model's logits, in any float environment. NaN counts as the lowest. */
static inline int64_t as_q24(float logit) {
  const float most = 0x1p37f;
  return (int64_t)((logit > -most ? (logit < most ? logit : most) : -most) * 0x1p24f);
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

uint32_t hdcc_sample(hdcc_model_workspace *workspace, const float *logits,
                     const hdcc_sampling *sampling, uint32_t position) {
  const uint32_t vocabulary = workspace->model->info.vocabulary;
  uint32_t best = 0;
  float highest = -0x1p37f;
  for (uint32_t i = 0; i < vocabulary; i++)
    if (logits[i] > highest && highest < 0x1p37f) highest = logits[best = i];
  if (!sampling || !sampling->temperature) return best;

  const int64_t top = as_q24(highest), farthest = (int64_t)1 << FARTHEST_BITS;
  const uint64_t rate = UINT64_C(6196328019) / sampling->temperature; /* log2(e) * 2^32 */
  candidate *all = workspace->candidates;
  size_t count = 0;
  for (uint32_t i = 0; i < vocabulary; i++) {
    const int64_t gap = top - as_q24(logits[i]);
    const uint64_t below = (uint64_t)(gap < farthest ? gap : farthest);
    const uint64_t distance = (below >> 8) * rate >> 20, piece = distance >> 8 & 15;
    const uint64_t power = HALVING_STARTS[piece] - HALVING_SLOPES[piece] * (distance & 255);
    const uint64_t halvings = distance >> HALVING_BITS;
    const uint64_t weight = power << (WEIGHT_BITS - 24) >> (halvings < 63 ? halvings : 63);
    all[count] = (candidate){below << TOKEN_BITS | i, weight};
    count += weight != 0;
  }

  if (sampling->top_k && sampling->top_k < count)
    count = keep_best(all, count, sampling->top_k, false);
  if (sampling->top_p && sampling->top_p < 1 << 16)
    count = keep_best(all, count, (total_weight(all, count) >> 8) * sampling->top_p >> 8, true);
  const uint64_t drawn =
      split_mix(sampling->seed, (uint64_t)position + 1) % total_weight(all, count);
  return (uint32_t)all[keep_best(all, count, drawn + 1, true) - 1].rank & ((1 << TOKEN_BITS) - 1);
}
