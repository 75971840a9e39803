/* `attend` for a lone token, whose few KV heads may not keep every thread busy. Each part then
 * takes some pages of the KV cache, for all heads. The parts first find their best scores, then
 * weigh their own keys against the best of all, and at last their exact sums are added. */

/* With fewer pages for each part, synchronising twice costs more than it saves. */
enum { LEAST_PAGES_APART = 4 };

/* A part's scratch holds, for each block of queries: a query_block, its sums, then its scores. */
typedef struct {
  head_layout h;
  page_range pages;
  size_t parts, blocks_a_head, blocks;
  size_t sums_at, scores_at, size; /* within one block's place */
} page_split;

static inline page_split split_by_pages(const tile *t, const operation *op) {
  page_split s = {.h = layout_of_heads(op), .pages = pages_seen(t, op, 0, 0)};
  const size_t pages = s.pages.end - s.pages.first, rows = smaller(BLOCK_ROWS, s.h.queries_per_key);
  s.parts = smaller(t->threads->count, (pages + LEAST_PAGES_APART - 1) / LEAST_PAGES_APART);
  s.blocks_a_head = (s.h.queries_per_key + BLOCK_ROWS - 1) / BLOCK_ROWS;
  s.blocks = s.h.key_heads * s.blocks_a_head;
  s.sums_at = round_up(sizeof(query_block), ALIGNMENT);
  s.scores_at = s.sums_at + rows * round_up(s.h.width, PANEL_WIDTH) * sizeof(double);
  s.size = s.scores_at + rows * score_stride((pages + s.parts - 1) / s.parts * PAGE_TOKENS);
  return s;
}

/* Whether the busiest thread would have a fifth more to do by blocks, and the scratch has room. */
static inline bool is_better_by_pages(const page_split *s, const tile *t) {
  const size_t busiest = (s->blocks + t->threads->count - 1) / t->threads->count;
  return 5 * busiest * s->parts >= 6 * s->blocks && s->parts > 1 &&
         (uint64_t)s->blocks * s->size <= t->program->scratch_size - ATTENTION_ROWS * QUERY_STRIDE;
}

static inline query_block *block_of(const page_split *s, const tile *t, size_t part, size_t index) {
  return (query_block *)(t->scratch[part] + ATTENTION_ROWS * QUERY_STRIDE + index * s->size);
}

/* A block's sums for the panel of channels that begins at `start`. */
static inline double *sums_of_block(const page_split *s, query_block *b, size_t start) {
  return (double *)((uint8_t *)b + s->sums_at) + b->rows * start;
}

KERNEL void score_own_pages(const tile *t, const operation *op, unsigned part, unsigned parts) {
  const page_split s = split_by_pages(t, op);
  const size_t pages = s.pages.end - s.pages.first;
  const page_range own = {s.pages.first + pages * part / parts,
                          s.pages.first + pages * (part + 1) / parts};
  for (size_t i = 0; i < s.blocks; i++) {
    query_block *b = block_of(&s, t, part, i);
    const size_t first = i % s.blocks_a_head * BLOCK_ROWS;
    b->rows = smaller(BLOCK_ROWS, s.h.queries_per_key - first);
    b->keys.scores = (uint8_t *)b + s.scores_at;
    score_block(b, t, op, &s.h, i / s.blocks_a_head, first, own, t->scratch[part]);
  }
}

static inline void agree_on_best(const page_split *s, const tile *t) {
  for (size_t i = 0; i < s->blocks; i++)
    for (size_t r = 0; r < block_of(s, t, 0, i)->rows; r++) {
      int64_t top = UNSEEN, heaviest = UNSEEN;
      for (size_t part = 0; part < s->parts; part++) {
        const query *q = &block_of(s, t, part, i)->queries[r];
        top = larger(top, q->top), heaviest = larger(heaviest, q->heaviest);
      }
      for (size_t part = 0; part < s->parts; part++) {
        query *q = &block_of(s, t, part, i)->queries[r];
        q->top = (int32_t)top, q->heaviest = (int32_t)heaviest;
      }
    }
}

KERNEL void sum_own_pages(const tile *t, const operation *op, unsigned part, unsigned parts) {
  const page_split s = ((void)parts, split_by_pages(t, op));
  for (size_t i = 0; i < s.blocks; i++) {
    query_block *b = block_of(&s, t, part, i);
    weigh_block(b, &s.h);
    for (size_t start = 0; start < s.h.width; start += PANEL_WIDTH)
      sum_page_by_page(sums_of_block(&s, b, start), b, values_from(b, &s.h, start), s.h.bytes);
  }
}

KERNEL void attend_by_pages(const page_split *s, const tile *t, const operation *op) {
  hdcc_share(t, op, score_own_pages, (unsigned)s->parts);
  agree_on_best(s, t);
  hdcc_share(t, op, sum_own_pages, (unsigned)s->parts);
  for (size_t i = 0; i < s->blocks; i++)
    for (size_t r = 0; r < block_of(s, t, 0, i)->rows; r++) {
      query q = block_of(s, t, 0, i)->queries[r];
      for (size_t part = 1; part < s->parts; part++)
        q.shares += block_of(s, t, part, i)->queries[r].shares;
      const floats factor = last_factor(&q);
      EACH_VECTOR(s->h.width, {
        doubles total = {0}, own;
        for (size_t part = 0; part < s->parts; part++, total += own) {
          const double *panel = sums_of_block(s, block_of(s, t, part, i), c - c % PANEL_WIDTH);
          load_doubles(&own, panel + r * PANEL_WIDTH + c % PANEL_WIDTH);
        }
        store(q.output, c, n, attended(CONVERT(total, floats), factor));
      });
    }
}
