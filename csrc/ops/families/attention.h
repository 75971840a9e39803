/* The work of `attend` for one block of queries: scores, then softmax weights, then the weighted
 * values. Each query's true maximum is found before any exponential, and every sum is of integers,
 * so no result depends on how the work is cut up. */
_Static_assert(BLOCK_ROWS <= ATTENTION_ROWS, "the scratch has a row for each query of a block");

enum {
  SCORE_BITS = 29,
  UNSEEN = -(1 << 30), /* the score of a key that the query cannot see */
  WEIGHT_SHIFT = 9     /* from the exponential's 24 bits to a weight's 15 */
};

/* Rounds a head to elements of `bits`, and returns its exponent. The rest of the last vector
 * becomes zero. */
INLINE int round_head(uint8_t *to, const uint8_t *from, size_t width, int bits, element_format as) {
  const int exponent = token_exponent(peak_of(from, width, HELD_Q64, (floats){0}), bits);
  const floats factor = power_of_two(-exponent), lift = lift_for(as, 0);
  EACH_VECTOR(width, {
    ints lifted = (ints)exact_product_plus((floats)load(from, c, n), factor, lift);
    store_elements(to, c, width, lifted, as, 0);
  });
  return exponent;
}

/* Rounds a head to bytes as `quantise` does, which wastes none of so few bits. Returns its step. */
INLINE uint32_t round_to_step(uint8_t *to, const uint8_t *from, size_t width) {
  const uint32_t step = step_for(peak_of(from, width, HELD_Q64, (floats){0}), INT8_MAX);
  quantise_elements(to, from, width, step, AS_BYTES, 0);
  return step;
}

/* Vector `v` of a line of the KV cache, as pairs of int16. */
INLINE ints stored_pairs(const uint8_t *line, int v, bool in_bytes) {
  return in_bytes ? widened_bytes(line + v * VECTOR_SIZE / 2)
                  : load(line, (size_t)v * LANES, LANES);
}

/* The keys that a block reads, in one head of each page. */
typedef struct {
  uint8_t *const *pages; /* from the first that holds any */
  size_t head_at;
  size_t count; /* counted from the start of that page */
  uint8_t *scores;
  size_t stride; /* of the scores, which each query's weights then overwrite */
} key_range;

/* Multiplies `pairs` lines of the KV cache by as many pairs of elements of each row, and adds that
 * to the sums. Meanwhile it prefetches `next`, which lies too far off for the CPU to guess. */
INLINE void multiply_lines(block sums, int rows, const uint8_t *elements, size_t stride,
                           const uint8_t *line, const uint8_t *next, size_t pairs, bool in_bytes) {
  const size_t line_size = stored_size(in_bytes, 2 * PAGE_TOKENS);
  const int vectors = BLOCK_VECTORS;
  do {
    ints stored[BLOCK_VECTORS];
    UNROLLED(v, vectors) {
      stored[v] = in_register(stored_pairs(line, v, in_bytes));
      const size_t at = stored_size(in_bytes, (size_t)v * 2 * LANES);
      if (at % ALIGNMENT == 0) __builtin_prefetch(next + at, 0, 3);
    }
    EACH_SUM(r, v)
      sums[r][v] =
          dot_halves(sums[r][v], splat(read_u32(elements + (size_t)r * stride)), stored[v]);
    elements += 4, line += line_size, next += line_size;
  } while (--pairs);
}

INLINE void score_keys(const key_range *keys, const head_layout *h, const uint8_t *queries,
                       int rows, bool in_bytes) {
  const int vectors = BLOCK_VECTORS;
  for (size_t first = 0; first < keys->count; first += PANEL_WIDTH) {
    const size_t page = first / PAGE_TOKENS,
                 at = keys->head_at + stored_size(in_bytes, 2 * (first % PAGE_TOKENS));
    const bool last = (page + 1) * PAGE_TOKENS >= keys->count;
    const uint8_t *next = last ? keys->pages[0] + h->values_at : keys->pages[page + 1];
    block sums;
    EACH_SUM(r, v) sums[r][v] = splat(0);
    multiply_lines(sums, rows, queries, QUERY_STRIDE, keys->pages[page] + at, next + at,
                   (h->width + 1) / 2, in_bytes);
    EACH_SUM(r, v)
      store(keys->scores + (size_t)r * keys->stride, first + (size_t)v * LANES, LANES, sums[r][v]);
  }
}

/* One query's softmax. Each pass is over all the queries of a block, so that one's last sums and
 * division overlap the next one's loop. */
typedef struct {
  uint8_t *row;
  uint8_t *output;
  size_t begin, end;      /* the keys that it sees */
  uint32_t factor;        /* float32 bits, for its dot products */
  int32_t top, heaviest;  /* its best score, without and with a value's exponent */
  int32_t sink;           /* its sink's score, or UNSEEN */
  uint64_t shares, total; /* its softmax denominator, and the sum of its weights */
} query;

typedef struct {
  key_range keys;
  size_t rows;
  query queries[BLOCK_ROWS];
} query_block;

/* The exponent of a query's weights. */
static inline int32_t unit_of(const query *q) { return -((q->top - q->heaviest) >> HALVING_BITS); }

/* A value's exponent joins its weight, so that all values are summed in one unit. */
INLINE void find_scores(query *q, const key_range *keys, const head_layout *h) {
  const floats most = power_of_two(SCORE_BITS), factor = (floats)splat(q->factor);
  const size_t count = keys->count, begin = q->begin, end = q->end;
  uint8_t *const row = q->row;
  ints best = splat((uint32_t)UNSEEN), heaviest = best;
  for (size_t first = 0; first < count; first += PAGE_TOKENS) {
    const uint8_t *steps = keys->pages[first / PAGE_TOKENS] + keys->head_at + h->steps_at;
    const bool whole = first >= begin && first + PAGE_TOKENS <= end;
    UNROLLED(v, PAGE_TOKENS / LANES) {
      const size_t slot = (size_t)v * LANES, j = first + slot;
      if (!whole && j >= count) break;
      const floats exact =
          CONVERT(load(row, j, LANES), floats) * ((floats)load(steps, slot, LANES) * factor);
      ints score = nearest_ints(clamp(exact, -most, most));
      if (!whole) {
        const words place = (words)lane_numbers() + (uint32_t)(j - begin);
        score =
            choose(place < (words)splat((uint32_t)(end - begin)), score, splat((uint32_t)UNSEEN));
      }
      store(row, j, LANES, score);
      best = larger_ints(best, score);
      heaviest = larger_ints(heaviest, score + load(steps + WORD_LINE, slot, LANES));
    }
  }
  q->top = (int32_t)largest_lane(best);
  q->heaviest = (int32_t)largest_lane(heaviest);
}

/* The weights overwrite the scores. */
INLINE void find_weights(query *q, const key_range *keys, const head_layout *h) {
  const ints top = splat((uint32_t)q->top), unit = splat((uint32_t)unit_of(q) << HALVING_BITS);
  const size_t count = keys->count;
  uint8_t *const row = q->row;
  uint64_t shares = 0, total = 0;
  for (size_t first = 0; first < count;) {
    words share_sums = {0}, weight_sums = {0};
    for (const size_t stop = smaller(first + 128 * LANES, count); first < stop;
         first += PAGE_TOKENS) {
      const uint8_t *exponents = keys->pages[first / PAGE_TOKENS] + keys->head_at + h->exponents_at;
      UNROLLED(v, PAGE_TOKENS / LANES) {
        const size_t slot = (size_t)v * LANES, j = first + slot;
        if (j >= count) break;
        const ints distance = top - load(row, j, LANES);
        const words power = power_at(distance);
        const ints halvings = (distance + unit - load(exponents, slot, LANES)) >> HALVING_BITS;
        /* Dithering keeps the many small weights of a long context from rounding to zero. */
        const words dither = (((words)lane_numbers() + (uint32_t)slot) & 15) << 5 | 16;
        const words weight = (shifted_down(power, halvings) + dither) >> WEIGHT_SHIFT;
        share_sums += shifted_down(power, distance >> HALVING_BITS);
        weight_sums += weight;
        store_low_halves(row + 2 * j, (ints)weight);
      }
    }
    shares += sum_of_lanes(share_sums), total += sum_of_lanes(weight_sums);
  }
  q->shares = shares, q->total = total;
}

KERNEL void weigh_block(query_block *b, const head_layout *layout) {
  const key_range keys =
      b->keys; /* copies, so that the compiler knows that no store changes them */
  const head_layout h = *layout;
  for (size_t r = 0; r < b->rows; r++) find_weights(&b->queries[r], &keys, &h);
}

/* Sums one panel of channels over pages `page` to `end - 1`. */
INLINE void sum_values(block sums, const key_range *keys, size_t at, size_t page, size_t end,
                       int rows, bool in_bytes) {
  const int vectors = BLOCK_VECTORS;
  EACH_SUM(r, v) sums[r][v] = splat(0);
  for (; page < end; page++) {
    const size_t left = keys->count - page * PAGE_TOKENS;
    multiply_lines(sums, rows, keys->scores + 2 * PAGE_TOKENS * page, keys->stride,
                   keys->pages[page] + at, keys->pages[page + (left > PAGE_TOKENS)] + at,
                   (smaller(left, PAGE_TOKENS) + 1) / 2, in_bytes);
  }
}

typedef void key_scorer(const key_range *keys, const head_layout *h, const uint8_t *queries);
typedef void value_summer(block out, const key_range *keys, size_t at, size_t page, size_t end);

#define FOR_ROWS_AND_SIZE(count, in_bytes)                                                       \
  KERNEL void score_##count##_##in_bytes(const key_range *keys, const head_layout *h,            \
                                         const uint8_t *queries) {                               \
    const key_range own = *keys;                                                                 \
    score_keys(&own, h, queries, count, in_bytes);                                               \
  }                                                                                              \
  KERNEL void sum_##count##_##in_bytes(block out, const key_range *keys, size_t at, size_t page, \
                                       size_t end) {                                             \
    const int rows = count, vectors = BLOCK_VECTORS;                                             \
    block sums;                                                                                  \
    sum_values(sums, keys, at, page, end, rows, in_bytes);                                       \
    EACH_SUM(r, v) out[r][v] = sums[r][v];                                                       \
  }
#define FOR_ROWS(count) FOR_ROWS_AND_SIZE(count, 0) FOR_ROWS_AND_SIZE(count, 1)
#if BLOCK_ROWS == 6
#define EACH_COUNT(X) X(1) X(2) X(3) X(4) X(5) X(6)
#elif BLOCK_ROWS == 4
#define EACH_COUNT(X) X(1) X(2) X(3) X(4)
#else
#define EACH_COUNT(X) X(1) X(2) X(3)
#endif
EACH_COUNT(FOR_ROWS)
#define BOTH(count) {{score_##count##_0, sum_##count##_0}, {score_##count##_1, sum_##count##_1}},
static const struct {
  key_scorer *score;
  value_summer *sum;
} ATTENTION_FOR[BLOCK_ROWS][2] = {EACH_COUNT(BOTH)};

/* One page's sums always fit in 32 bits, and doubles join them exactly. */
KERNEL void sum_page_by_page(double *out, const query_block *b, size_t at, bool in_bytes) {
  doubles totals[BLOCK_ROWS][BLOCK_VECTORS];
  memset(totals, 0, b->rows * sizeof *totals);
  for (size_t page = 0; page * PAGE_TOKENS < b->keys.count; page++) {
    block sums;
    ATTENTION_FOR[b->rows - 1][in_bytes].sum(sums, &b->keys, at, page, page + 1);
    for (size_t r = 0; r < b->rows; r++)
      UNROLLED(v, BLOCK_VECTORS) totals[r][v] += CONVERT(sums[r][v], doubles);
  }
  memcpy(out, totals, b->rows * sizeof *totals);
}

typedef struct {
  size_t first, end;
} page_range;

static inline size_t window_of(const operation *op) {
  return GIVEN(attend, op).window ? (size_t)GIVEN(attend, op).window : MAX_CONTEXT;
}

/* The pages that a tile's rows `first` to `last`, all of one sequence, attend to. */
static inline page_range pages_seen(const tile *t, const operation *op, size_t first, size_t last) {
  const size_t end = t->position[first] + 1;
  return (page_range){(end - smaller(end, window_of(op))) / PAGE_TOKENS,
                      t->position[last] / PAGE_TOKENS + 1};
}

static inline int32_t sink_of(const tile *t, const operation *op, size_t row, size_t head) {
  if (op->count < 4) return UNSEEN;
  const uint32_t bits = read_u32(rows_of(t, op->arguments[3])[row] + 4 * head);
  const uint32_t held = (uint32_t)smaller(bits & INT32_MAX, power_bits(SCORE_BITS));
  return (int32_t)nearest_integer((bits & 1u << 31) | held, 0);
}

/* Scores `b->rows` queries from `first` on, against some pages, into `b->keys.scores`. Query `i` of
 * a KV head belongs to row i / queries_per_key. */
KERNEL void score_block(query_block *b, const tile *t, const operation *op,
                        const head_layout *layout, size_t head, size_t first, page_range pages,
                        uint8_t *scratch) {
  const head_layout h = *layout;
  const int query_bits = (int)smaller(16, (size_t)(33 - h.key_bits - bit_length(h.width - 1)));
  const size_t rows = b->rows, skipped = pages.first * PAGE_TOKENS, stop = pages.end * PAGE_TOKENS;
  size_t row = first / h.queries_per_key;
  const size_t count =
      smaller(t->position[(first + rows - 1) / h.queries_per_key] + 1, stop) - skipped;
  const key_range keys = b->keys =
      (key_range){t->pages[row] + pages.first, t->page_at + op->page_at + head * h.size, count,
                  b->keys.scores, score_stride(count)};
  for (size_t r = 0, own = first % h.queries_per_key; r < rows; r++) {
    const size_t at = 4 * h.width * (head * h.queries_per_key + own), end = t->position[row] + 1;
    const size_t begin = end - smaller(end, window_of(op));
    const int exponent =
        round_head(scratch + r * QUERY_STRIDE, rows_of(t, op->arguments[0])[row] + at, h.width,
                   query_bits, AS_HALVES);
    b->queries[r] = (query){.row = keys.scores + r * keys.stride,
                            .output = rows_of(t, op)[row] + at,
                            .begin = begin - smaller(begin, skipped),
                            .end = smaller(end, stop) - skipped,
                            .factor = float_bits(GIVEN(attend, op).factor, exponent - 60),
                            .sink = sink_of(t, op, row, head * h.queries_per_key + own)};
    if (++own == h.queries_per_key) own = 0, row++;
  }
  ATTENTION_FOR[rows - 1][h.bytes].score(&keys, layout, scratch);
  for (size_t r = 0; r < rows; r++) find_scores(&b->queries[r], &keys, &h);
}

static inline size_t values_from(const query_block *b, const head_layout *h, size_t channel) {
  return b->keys.head_at + value_at(h, 0, channel);
}

/* A sink may be far above the best key, and then has up to 2^30 times its share. */
static inline uint64_t share_of_sink(const query *q) {
  const int64_t distance = larger((int64_t)q->top - q->sink, -30 * (1 << HALVING_BITS));
  const size_t piece = (size_t)(distance >> 8 & 15),
               halvings = (size_t)(distance >> HALVING_BITS) + 30;
  const uint64_t power = HALVING_STARTS[piece] - HALVING_SLOPES[piece] * (uint32_t)(distance & 255);
  return power << 30 >> smaller(halvings, 63);
}

/* The factor from a query's sums to its result, which divides by the softmax denominator. */
INLINE floats last_factor(const query *q) {
  const int64_t shares = (int64_t)(q->shares + share_of_sink(q));
  return power_of_two(unit_of(q) + WEIGHT_SHIFT) / (floats)splat(float_bits(shares, 0));
}

INLINE ints attended(floats sums, floats factor) {
  const floats most = power_of_two(SATURATION_BITS);
  return (ints)clamp(round_even(sums * factor), -most, most);
}

INLINE void load_doubles(doubles *to, const double *from) { memcpy(to, from, sizeof *to); }

KERNEL void attend_block(const tile *t, const operation *op, const head_layout *h, size_t head,
                         size_t first, size_t rows, uint8_t *scratch) {
  query_block b;
  b.rows = rows, b.keys.scores = scratch + ATTENTION_ROWS * QUERY_STRIDE;
  const page_range pages =
      pages_seen(t, op, first / h->queries_per_key, (first + rows - 1) / h->queries_per_key);
  score_block(&b, t, op, h, head, first, pages, scratch);
  weigh_block(&b, h);
  bool fits = true;
  floats factors[BLOCK_ROWS];
  for (size_t r = 0; r < rows; r++) {
    fits &= b.queries[r].total <= (uint64_t)1 << (32 - h->value_bits); /* so its sums fit 32 bits */
    factors[r] = last_factor(&b.queries[r]);
  }

  for (size_t start = 0; start < h->width; start += PANEL_WIDTH) {
    block sums;
    double totals[BLOCK_ROWS * PANEL_WIDTH];
    if (fits)
      ATTENTION_FOR[rows - 1][h->bytes].sum(sums, &b.keys, values_from(&b, h, start), 0,
                                            pages.end - pages.first);
    else
      sum_page_by_page(totals, &b, values_from(&b, h, start), h->bytes);
    for (size_t r = 0; r < rows; r++)
      EACH_VECTOR(smaller(PANEL_WIDTH, h->width - start), {
        doubles total = {0};
        if (!fits) load_doubles(&total, totals + r * PANEL_WIDTH + c);
        const floats v = fits ? CONVERT(sums[r][c / LANES], floats) : CONVERT(total, floats);
        store(b.queries[r].output, start + c, n, attended(v, factors[r]));
      });
  }
}
