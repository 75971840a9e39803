/* attend: causal softmax attention, over the KV cache. A fourth argument has each head's sink: a
 * score that takes its share of the softmax, and has no value.
 *
 * Keys and values are quantised once, as they enter the cache. In a page, each KV head has, in
 * order: its keys, as [pair of channels][token]; its values, as [64 channels][pair of
 * tokens][channel]; each key's step, as float32; and each value's exponent, times 2^HALVING_BITS.
 * Both matrices are thus runs of lines that dot_halves takes whole, whatever the kernel set. With
 * `bytes`, each element is stored in one byte, and is widened as it is read. */
typedef struct {
  int32_t heads, window, factor, bytes;
} attend_parameters;

enum { KEY_BITS = 13, VALUE_BITS = 11, WORD_LINE = 4 * PAGE_TOKENS };

typedef struct {
  size_t width, key_heads, queries_per_key;
  bool bytes;
  int key_bits, value_bits;
  size_t values_at, steps_at, exponents_at, size; /* within one head of a page */
} head_layout;

/* The bytes that so many elements take. A line has a pair for each token of a page. */
static inline size_t stored_size(bool in_bytes, size_t elements) { return elements << !in_bytes; }

static inline size_t key_at(const head_layout *h, size_t slot, size_t c) {
  return stored_size(h->bytes, c / 2 * 2 * PAGE_TOKENS + 2 * slot + c % 2);
}

static inline size_t value_at(const head_layout *h, size_t slot, size_t c) {
  const size_t line = c / 64 * (PAGE_TOKENS / 2) + slot / 2;
  return h->values_at + stored_size(h->bytes, line * 2 * 64 + 2 * (c % 64) + slot % 2);
}

static inline head_layout layout_of_heads(const operation *op) {
  head_layout h = {.width = op->width / (size_t)GIVEN(attend, op).heads};
  h.key_heads = op->arguments[1]->width / h.width;
  h.queries_per_key = (size_t)GIVEN(attend, op).heads / h.key_heads;
  h.bytes = GIVEN(attend, op).bytes;
  h.key_bits = h.bytes ? 8 : KEY_BITS, h.value_bits = h.bytes ? 8 : VALUE_BITS;
  h.values_at = key_at(&h, 0, round_up(h.width, 2));
  h.steps_at = value_at(&h, 0, round_up(h.width, 64));
  h.exponents_at = h.steps_at + WORD_LINE;
  h.size = h.exponents_at + WORD_LINE;
  return h;
}

/* The scratch holds ATTENTION_ROWS queries, and then a row of scores for each. */
enum { ATTENTION_ROWS = 6, QUERY_STRIDE = 2 * MAX_HEAD_WIDTH + ALIGNMENT };
static inline size_t score_stride(size_t keys) {
  return 4 * round_up(keys, PAGE_TOKENS) | ALIGNMENT;
}

/* Two tokens share each pair of a line: this writes one's, in a way that vectorises. */
static inline __attribute__((always_inline)) void put_in_line(uint8_t *restrict line,
                                                              const uint8_t *restrict value,
                                                              size_t count, size_t half,
                                                              bool in_bytes) {
  const uint32_t shift = 16 * (uint32_t)half, kept = 0xffff0000u >> shift;
  for (size_t c = 0; c < count && !in_bytes; c++)
    write_u32(line + 4 * c, (read_u32(line + 4 * c) & kept) | (uint32_t)read_u16(value + 2 * c)
                                                                  << shift);
  for (size_t c = 0; c < count && in_bytes; c++) {
    const uint16_t pair = (uint16_t)((read_u16(line + 2 * c) & 0xff00u >> shift / 2) |
                                     (uint32_t)value[c] << shift / 2);
    memcpy(line + 2 * c, &pair, sizeof pair);
  }
}

/* `key` and `value` are elements as the cache stores them, and `key_step` is float32 bits. */
static inline void put_in_kv_cache(uint8_t *head, const head_layout *layout, size_t slot,
                                   uint32_t key_step, int value_exponent, const uint8_t *key,
                                   const uint8_t *value) {
  const head_layout h = *layout;
  uint8_t *keys = head + key_at(&h, slot, 0);
  if (h.bytes) {
#pragma GCC unroll 4
    for (size_t c = 0; c + 1 < h.width; c += 2) memcpy(keys + c * PAGE_TOKENS, key + c, 2);
  } else {
#pragma GCC unroll 4
    for (size_t c = 0; c + 1 < h.width; c += 2) memcpy(keys + 2 * c * PAGE_TOKENS, key + 2 * c, 4);
  }
  if (h.width % 2)
    memcpy(head + key_at(&h, slot, h.width - 1), key + stored_size(h.bytes, h.width - 1),
           stored_size(h.bytes, 1));
  for (size_t start = 0; start < h.width; start += 64) {
    uint8_t *line = head + value_at(&h, slot - slot % 2, start);
    if (start + 64 > h.width)
      put_in_line(line, value + stored_size(h.bytes, start), h.width - start, slot % 2, h.bytes);
    else if (h.bytes)
      put_in_line(line, value + start, 64, slot % 2, true);
    else
      put_in_line(line, value + 2 * start, 64, slot % 2, false);
  }
  write_u32(head + h.steps_at + 4 * slot, key_step);
  write_u32(head + h.exponents_at + 4 * slot, (uint32_t)value_exponent << HALVING_BITS);
}

#ifdef RULES
static const char *attend_type(operation *op) {
  const uint32_t heads = (uint32_t)GIVEN(attend, op).heads, width = op->width / heads;
  const uint32_t keys = op->arguments[1]->width;
  if (op->width % heads || width > MAX_HEAD_WIDTH || keys % width || heads % (keys / width) ||
      op->arguments[2]->width != keys)
    return "its heads do not divide its queries, keys and values evenly, or are too wide";
  if (op->count > 3 && op->arguments[3]->width != heads) return "it needs one sink for each head";
  op->held = HELD_Q64;
  return all_q64(op) ? as_wide_as(op, 1) : NOT_Q64;
}

static range attend_range(operation *op) { return (void)op, either_sign(SATURATION); }

static size_t attend_page_size(const operation *op) {
  const head_layout h = layout_of_heads(op);
  return h.key_heads * h.size;
}

/* A token is saved as elements: for each KV head, the key's exponent, the value's, with `bytes` the
 * multiplier of the key's step less 128, the key, and then the value. */
static size_t saved_head_size(const head_layout *h) {
  return stored_size(h->bytes, 2 + h->bytes + 2 * h->width);
}

static size_t attend_saved_size(const operation *op) {
  const head_layout h = layout_of_heads(op);
  return h.key_heads * saved_head_size(&h);
}

static void attend_save(const operation *op, const uint8_t *page, size_t slot, uint8_t *to) {
  const head_layout h = layout_of_heads(op);
  const size_t size = stored_size(h.bytes, 1);
  for (size_t i = 0; i < h.key_heads; i++, page += h.size, to += saved_head_size(&h)) {
    const uint32_t step = read_u32(page + h.steps_at + 4 * slot);
    const int exponent = (int)larger((int)(step >> 23) - 127 - 7 * h.bytes, 0);
    const int words[] = {exponent,
                         (int)(read_u32(page + h.exponents_at + 4 * slot) >> HALVING_BITS),
                         (int)nearest_integer(step, -exponent) - 128};
    for (size_t k = 0; k < 2u + h.bytes; k++) memcpy(to + k * size, &words[k], size);
    uint8_t *key = to + (2 + h.bytes) * size, *value = key + h.width * size;
    for (size_t c = 0; c < h.width; c++) {
      memcpy(key + c * size, page + key_at(&h, slot, c), size);
      memcpy(value + c * size, page + value_at(&h, slot, c), size);
    }
  }
}

static int element_at(const head_layout *h, const uint8_t *elements, size_t c) {
  return h->bytes ? (int8_t)elements[c] : (int16_t)read_u16(elements + 2 * c);
}

static bool fits_bits(const head_layout *h, const uint8_t *elements, int exponent, int bits) {
  bool fits = exponent >= 0 && exponent <= Q64_BITS + 2 - bits;
  for (size_t c = 0; c < h->width; c++)
    fits &= magnitude(element_at(h, elements, c)) < 1 << (bits - 1);
  return fits;
}

static bool attend_restore(const operation *op, uint8_t *page, size_t slot, const uint8_t *from) {
  const head_layout h = layout_of_heads(op);
  for (size_t i = 0; i < h.key_heads; i++, page += h.size, from += saved_head_size(&h)) {
    const int exponent = element_at(&h, from, 0), value_exponent = element_at(&h, from, 1);
    const int multiplier = h.bytes ? element_at(&h, from, 2) + 128 : 1;
    const uint8_t *key = from + stored_size(h.bytes, 2 + h.bytes);
    const uint8_t *value = key + stored_size(h.bytes, h.width);
    if (!fits_bits(&h, key, exponent, h.key_bits) ||
        !fits_bits(&h, value, value_exponent, h.value_bits) ||
        multiplier < (h.bytes && exponent ? 128 : 1))
      return false;
    put_in_kv_cache(page, &h, slot, float_bits(multiplier, exponent), value_exponent, key, value);
  }
  return true;
}

static void attend_plan(hdcc_program *program, operation *op) {
  const size_t size = ATTENTION_ROWS * (QUERY_STRIDE + score_stride(program->context));
  if ((void)op, size > program->scratch_size) program->scratch_size = size;
}

static uint32_t attend_window(const operation *op) { return (uint32_t)GIVEN(attend, op).window; }

static const history_rules ATTEND_HISTORY = {attend_page_size, attend_saved_size, attend_save,
                                             attend_restore, attend_window};

DESCRIBE(attend, ARGUMENTS(3, 4), .needs_model = true,
         .parameters = {{"heads", 1, MAX_WIDTH},
                        {"window", 0, MAX_CONTEXT},
                        {"factor", 1, 1 << 30},
                        {"bytes", 0, 1}},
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
    const uint8_t *given = rows_of(t, op->arguments[1])[r] + at;
    const uint32_t key_step =
        h->bytes ? round_to_step(key, given, h->width)
                 : power_bits(round_head(key, given, h->width, KEY_BITS, AS_HALVES));
    given = rows_of(t, op->arguments[2])[r] + at;
    const int value_exponent = h->bytes ? round_head(value, given, h->width, 8, AS_BYTES)
                                        : round_head(value, given, h->width, VALUE_BITS, AS_HALVES);
    put_in_kv_cache(page_of(t, op, r, t->position[r]) + head * h->size, h,
                    t->position[r] % PAGE_TOKENS, key_step, value_exponent, key, value);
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
