/* Finds the likeliest tokens in a row of logits, without sorting it. */
#include "ranking.h"

static inline float peak_of_run(const float *run, size_t left) {
  enum { APART = 16 };
  float peaks[APART], peak = -MOST_LOGIT;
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

ranking hdcc_rank_logits(hdcc_model_workspace *workspace, const float *logits,
                         uint32_t vocabulary) {
  ranking r = {logits, workspace->peaks, vocabulary, (vocabulary + RUN - 1) / RUN, 0, 0};
  float highest = -MOST_LOGIT;
  for (uint32_t run = 0; run < r.runs; run++) {
    r.peaks[run] = peak_of_run(logits + run * RUN, vocabulary - run * RUN);
    if (r.peaks[run] > highest && highest < MOST_LOGIT)
      highest = r.peaks[run], r.likeliest = run * RUN;
  }
  r.top = as_q24(highest);
  while (r.likeliest < vocabulary &&
         (is_masked(logits[r.likeliest]) || as_q24(logits[r.likeliest]) < r.top))
    r.likeliest++;
  return r;
}

size_t hdcc_keep_best(candidate *all, size_t count, uint64_t target, bool by_weight) {
  size_t begin = 0, end = count;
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

uint64_t hdcc_rank_of_run(const ranking *r, size_t place, candidate *scratch) {
  for (uint32_t run = 0; run < r->runs; run++)
    scratch[run] = (candidate){rank_of(r, r->peaks[run], run * RUN), 0};
  return scratch[hdcc_keep_best(scratch, r->runs, place, false) - 1].rank;
}
