/* The entries for sampling. model_entries.h includes this, after the logits that they read. */

static hdcc_adjustments adjustments;
static buffer biases, mask;

static const float *logits_row(size_t t) {
  return (const float *)(void *)logits.bytes + t * vocabulary;
}

static long long read_long_number(void) {
  long long n;
  require(scanf("%lld", &n) == 1, NULL, "expected a number");
  return n;
}

static void read_adjustments(void) {
  adjustments.min_p = (uint32_t)read_long_number();
  adjustments.repetition_penalty = (uint32_t)read_long_number();
  adjustments.presence_penalty = (int32_t)read_number();
  adjustments.frequency_penalty = (int32_t)read_number();
  adjustments.prompt_length = (size_t)read_number();
  const size_t count = adjustments.bias_count = (size_t)read_number();
  hdcc_logit_bias *own = allocate(count * sizeof *own);
  for (size_t i = 0; i < count; i++) {
    own[i].token = (uint32_t)read_number();
    own[i].bias = (int32_t)read_number();
  }
  replace(&biases, (buffer){(unsigned char *)own, 0});
  replace(&mask, read_words(4 * (size_t)read_number(), 4));
  adjustments.biases = own;
  adjustments.mask = mask.size ? (const uint32_t *)(void *)mask.bytes : NULL;
  adjustments.history = ids;
}

static void check_samples(void) {
  unsigned long long given[4];
  for (int i = 0; i < 4; i++) require(scanf("%llu", &given[i]) == 1, NULL, "expected a setting");
  hdcc_sampling sampling = {(uint32_t)given[0], (uint32_t)given[1], (uint32_t)given[2], given[3]};
  for (uint32_t t = 0; t < length; t++) {
    const uint32_t expected = (uint32_t)read_number();
    adjustments.history_length = t + 1;
    for (const model_engine *e = models; e < models + sets; e++)
      for (unsigned mode = 0; mode < FLOAT_MODES; mode++) {
        uint32_t token = UINT32_MAX;
        set_float_mode(mode);
        if (adjustments.history)
          hdcc_sample_adjusted(e->workspaces[0], logits_row(t), &sampling, &adjustments, t + 1,
                               &token);
        else
          token = hdcc_sample(e->workspaces[0], logits_row(t), &sampling, t + 1);
        set_float_mode(0);
        if (token != expected) printf("position %u\n", (unsigned)t + 1);
        require(token == expected, e->isa, "a sampled token");
      }
  }
}

static void check_log_probabilities(void) {
  const size_t count = 1 + (size_t)read_number(); /* the row's own token, then the likeliest */
  hdcc_log_probability *expected = allocate(2 * count * sizeof *expected),
                       *found = expected + count;
  for (size_t t = 0; t < length; t++) {
    for (size_t i = 0; i < count; i++) {
      expected[i].token = (uint32_t)read_number();
      expected[i].value = read_long_number();
    }
    for (const model_engine *e = models; e < models + sets; e++)
      for (unsigned mode = 0; mode < FLOAT_MODES; mode++) {
        memset(found, 0, count * sizeof *found);
        found->token = ids[t];
        set_float_mode(mode);
        hdcc_log_probabilities(e->workspaces[0], logits_row(t), found, found + 1, count - 1);
        set_float_mode(0);
        for (size_t i = 0; i < count; i++)
          require(found[i].token == expected[i].token && found[i].value == expected[i].value,
                  e->isa, "a log-probability");
      }
  }
  free(expected);
}
