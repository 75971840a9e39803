/* attend: causal softmax attention, over the KV cache.
 *
 * Keys and values are quantised once, as they enter the cache. In a page, each KV head has, in
 * order: its keys, as [pair of channels][token]; its values, as [64 channels][pair of
 * tokens][channel]; each key's step, as float32; and each value's exponent, times 2^HALVING_BITS.
 * Both matrices are thus runs of LINE bytes that dot_halves takes whole, whatever the kernel
 * set. */
typedef struct {
  int32_t heads, window, factor;
} attend_parameters;

enum {
  KEY_BITS = 13,
  VALUE_BITS = 11,
  LINE = 4 * PAGE_TOKENS,
  VALUE_PANEL = LINE * PAGE_TOKENS / 2
};

typedef struct {
  size_t width, key_heads, queries_per_key;
  size_t values_at, steps_at, exponents_at, size; /* within one head of a page */
} head_layout;

static inline head_layout layout_of_heads(const operation *op) {
  head_layout h = {.width = op->width / (size_t)GIVEN(attend, op).heads};
  h.key_heads = op->arguments[1]->width / h.width;
  h.queries_per_key = (size_t)GIVEN(attend, op).heads / h.key_heads;
  h.values_at = (h.width + 1) / 2 * LINE;
  h.steps_at = h.values_at + round_up(h.width, 64) / 64 * VALUE_PANEL;
  h.exponents_at = h.steps_at + LINE;
  h.size = h.exponents_at + LINE;
  return h;
}

/* The scratch holds ATTENTION_ROWS queries, and then a row of scores for each. */
enum { ATTENTION_ROWS = 6, QUERY_STRIDE = 2 * MAX_HEAD_WIDTH + ALIGNMENT };
static inline size_t score_stride(size_t keys) {
  return 4 * round_up(keys, PAGE_TOKENS) | ALIGNMENT;
}

static inline size_t key_at(size_t slot, size_t c) { return c / 2 * LINE + 4 * slot + 2 * (c % 2); }

static inline size_t value_at(size_t slot, size_t c) {
  return c / 64 * VALUE_PANEL + slot / 2 * LINE + 4 * (c % 64) + 2 * (slot % 2);
}

/* Two tokens share each word of a line: this writes one's halves, in a way that vectorises. */
static inline __attribute__((always_inline)) void put_in_line(uint8_t *restrict line,
                                                              const uint8_t *restrict value,
                                                              size_t count, size_t half) {
  const uint32_t shift = 16 * (uint32_t)half, kept = 0xffff0000u >> shift;
  for (size_t c = 0; c < count; c++) {
    uint16_t own;
    memcpy(&own, value + 2 * c, sizeof own);
    write_u32(line + 4 * c, (read_u32(line + 4 * c) & kept) | (uint32_t)own << shift);
  }
}

static inline void put_in_kv_cache(uint8_t *head, const head_layout *h, size_t slot,
                                   int key_exponent, int value_exponent, const uint8_t *key,
                                   const uint8_t *value) {
  const size_t width = h->width;
  uint8_t *values = head + h->values_at, *keys = head + key_at(slot, 0);
#pragma GCC unroll 4
  for (size_t pair = 0; pair < width / 2; pair++) memcpy(keys + pair * LINE, key + 4 * pair, 4);
  if (width % 2) memcpy(head + key_at(slot, width - 1), key + 2 * (width - 1), 2);
  size_t start = 0;
  for (; start + 64 <= width; start += 64)
    put_in_line(values + value_at(slot - slot % 2, start), value + 2 * start, 64, slot % 2);
  if (start < width)
    put_in_line(values + value_at(slot - slot % 2, start), value + 2 * start, width - start,
                slot % 2);
  write_u32(head + h->steps_at + 4 * slot, power_bits(key_exponent));
  write_u32(head + h->exponents_at + 4 * slot, (uint32_t)value_exponent << HALVING_BITS);
}

#ifdef RULES
static const char *attend_type(operation *op) {
  const uint32_t heads = (uint32_t)GIVEN(attend, op).heads, width = op->width / heads;
  const uint32_t keys = op->arguments[1]->width;
  if (op->width % heads || width > MAX_HEAD_WIDTH || keys % width || heads % (keys / width) ||
      op->arguments[2]->width != keys)
    return "its heads do not divide its queries, keys and values evenly, or are too wide";
  op->held = HELD_Q64;
  return all_q64(op) ? as_wide_as(op, 1) : NOT_Q64;
}

static range attend_range(operation *op) { return (void)op, either_sign(SATURATION); }

static size_t attend_page_size(const operation *op) {
  const head_layout h = layout_of_heads(op);
  return h.key_heads * h.size;
}

/* A token is saved as int16: for each KV head, two exponents, the key, then the value. */
static size_t attend_saved_size(const operation *op) {
  const head_layout h = layout_of_heads(op);
  return h.key_heads * 4 * (1 + h.width);
}

static void attend_save(const operation *op, const uint8_t *page, size_t slot, uint8_t *to) {
  const head_layout h = layout_of_heads(op);
  for (size_t i = 0; i < h.key_heads; i++, page += h.size, to += 4 * (1 + h.width)) {
    write_u32(to, ((read_u32(page + h.steps_at + 4 * slot) >> 23) - 127) |
                      read_u32(page + h.exponents_at + 4 * slot) >> HALVING_BITS << 16);
    for (size_t c = 0; c < h.width; c++) {
      memcpy(to + 4 + 2 * c, page + key_at(slot, c), 2);
      memcpy(to + 4 + 2 * (h.width + c), page + h.values_at + value_at(slot, c), 2);
    }
  }
}

static bool fits_bits(const uint8_t *elements, size_t count, uint32_t exponent, int bits) {
  bool fits = exponent <= (uint32_t)(Q64_BITS + 2 - bits);
  for (size_t c = 0; c < count; c++)
    fits &= magnitude((int16_t)read_u16(elements + 2 * c)) < 1 << (bits - 1);
  return fits;
}

static bool attend_restore(const operation *op, uint8_t *page, size_t slot, const uint8_t *from) {
  const head_layout h = layout_of_heads(op);
  for (size_t i = 0; i < h.key_heads; i++, page += h.size, from += 4 * (1 + h.width)) {
    const uint8_t *key = from + 4, *value = key + 2 * h.width;
    if (!fits_bits(key, h.width, read_u16(from), KEY_BITS) ||
        !fits_bits(value, h.width, read_u16(from + 2), VALUE_BITS))
      return false;
    put_in_kv_cache(page, &h, slot, (int)read_u16(from), (int)read_u16(from + 2), key, value);
  }
  return true;
}

static void attend_plan(hdcc_program *program, operation *op) {
  const size_t size = ATTENTION_ROWS * (QUERY_STRIDE + score_stride(program->context));
  if ((void)op, size > program->scratch_size) program->scratch_size = size;
}

static const history_rules ATTEND_HISTORY = {attend_page_size, attend_saved_size, attend_save,
                                             attend_restore};

DESCRIBE(attend, ARGUMENTS(3, 3), .needs_model = true,
         .parameters = {{"heads", 1, MAX_WIDTH},
                        {"window", 0, MAX_CONTEXT},
                        {"factor", 1, 1 << 30}},
         .history = &ATTEND_HISTORY, .plan = attend_plan);

#else
#include "families/attention.h"
#include "families/attention_by_pages.h"

/* Multiply-adds below which waking a thread costs more than it saves. */
enum { WORTH_ATTENDING_APART = 1 << 14 };

/* Adds one KV head of rows `first` to `end - 1`. */
KERNEL void append_to_kv_cache(const tile *t, const operation *op, const head_layout *h,
                               size_t head, size_t first, size_t end) {
  uint8_t key[2 * MAX_HEAD_WIDTH], value[2 * MAX_HEAD_WIDTH];
  for (size_t r = first, at = 4 * h->width * head; r < end; r++) {
    int key_exponent = round_head(key, rows_of(t, op->arguments[1])[r] + at, h->width, KEY_BITS);
    int value_exponent =
        round_head(value, rows_of(t, op->arguments[2])[r] + at, h->width, VALUE_BITS);
    put_in_kv_cache(page_of(t, op, r, t->position[r]) + head * h->size, h,
                    t->position[r] % PAGE_TOKENS, key_exponent, value_exponent, key, value);
  }
}

/* The queries that read one KV head of one sequence go in blocks, which are dealt out to the
 * parts. */
KERNEL void attend_by_blocks(const tile *t, const operation *op, unsigned part, unsigned parts) {
  const head_layout h = layout_of_heads(op);
  size_t turn = 0;
  for (size_t first = 0, end; first < t->count; first = end) {
    end = end_of_sequence(t, first);
    for (size_t head = 0; head < h.key_heads; head++)
      for (size_t at = first * h.queries_per_key, last = end * h.queries_per_key; at < last;
           at += BLOCK_ROWS)
        if (turn++ % parts == part)
          attend_block(t, op, &h, head, at, smaller(BLOCK_ROWS, last - at), t->scratch[part]);
  }
}

/* Whole KV heads of a sequence are dealt out instead, and each part adds to its own. A tree's
 * branches overwrite one another, so each is read before the next is added. */
KERNEL void attend_by_heads(const tile *t, const operation *op, unsigned part, unsigned parts) {
  const head_layout h = layout_of_heads(op);
  size_t turn = 0;
  for (size_t start = 0, stop; start < t->count; start = stop) {
    stop = end_of_sequence(t, start);
    for (size_t head = 0; head < h.key_heads; head++) {
      if (turn++ % parts != part) continue;
      for (size_t first = start, end; first < stop; first = end) {
        append_to_kv_cache(t, op, &h, head, first, end = end_of_branch(t, first));
        for (size_t at = first * h.queries_per_key, last = end * h.queries_per_key;
             at < last && !t->only_history; at += BLOCK_ROWS)
          attend_block(t, op, &h, head, at, smaller(BLOCK_ROWS, last - at), t->scratch[part]);
      }
    }
  }
}

/* Whether dealing out whole heads is needed, or keeps the parts about evenly busy. */
static inline bool goes_by_heads(const tile *t, const head_layout *h, unsigned parts) {
  size_t heads = 0;
  for (size_t first = 0, end; first < t->count; first = end, heads += h->key_heads)
    if ((end = end_of_sequence(t, first)) != end_of_branch(t, first)) return true;
  return t->only_history || h->key_heads % parts == 0 || heads >= 8 * parts;
}

KERNEL void run_attend(tile *t, const operation *op) {
  const head_layout h = layout_of_heads(op);
  const uint64_t work = (uint64_t)op->width * t->count * (t->position[0] + 1);
  const unsigned parts = t->threads && work >= WORTH_ATTENDING_APART ? t->threads->count : 1;
  if (parts == 1) {
    attend_by_heads(t, op, 0, 1);
  } else if (goes_by_heads(t, &h, parts)) {
    hdcc_share(t, op, attend_by_heads, parts);
  } else {
    for (size_t head = 0; head < h.key_heads; head++)
      append_to_kv_cache(t, op, &h, head, 0, t->count);
    const page_split split = split_by_pages(t, op);
    if (t->count == 1 && is_better_by_pages(&split, t))
      attend_by_pages(&split, t, op);
    else
      hdcc_share(t, op, attend_by_blocks, parts);
  }
}
#endif
