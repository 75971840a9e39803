/* For operations whose state is carried, as the gated delta rule's is. A stream keeps no history of
 * it, so it takes no memory for each token, but only a snapshot can take it back. */
static size_t no_bytes(const operation *op) { return (void)op, 0; }

static const history_rules CARRIED = {.page_size = no_bytes, .saved_size = no_bytes};

/* Whether a word is the float32 of a whole number within `bound`, with no sign if it is zero. */
static bool holds_q64(const uint8_t *word, int64_t bound) {
  const uint32_t bits = read_u32(word);
  return (bits & INT32_MAX) <= float_bits(bound, 0) &&
         float_bits(nearest_integer(bits, 0), 0) == bits;
}
