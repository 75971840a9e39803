/* convolve: a causal depthwise convolution, over each channel's last few values. */
typedef struct {
  int32_t taps, shift;
} convolve_parameters;

enum { CONVOLVED_BITS = 48 }; /* what the argument is held to, which leaves room for large taps */

#ifdef RULES
static int64_t convolved_peak(const operation *op) {
  const int64_t most = (int64_t)1 << CONVOLVED_BITS;
  return peak(op->arguments[0]) < most ? peak(op->arguments[0]) : most;
}

static const char *convolve_type(operation *op) {
  return all_q64(op) ? channel_by_channel(op, HELD_Q64) : NOT_Q64;
}

static uint64_t convolve_blob_size(const operation *op) {
  return 4 * (uint64_t)op->width * (uint64_t)GIVEN(convolve, op).taps;
}

static size_t convolve_packed_size(const hdcc_program *program, const operation *op) {
  return (void)program, (size_t)convolve_blob_size(op);
}

static const char *convolve_pack(const hdcc_program *program, operation *op, int16_t *scratch) {
  (void)program, (void)scratch;
  const int exponent = GIVEN(convolve, op).shift - 24;
  for (size_t at = 0; at < convolve_blob_size(op); at += 4)
    write_u32(op->data + at, float_bits((int32_t)read_u32(op->blob + at), exponent));
  return NULL;
}

static range convolve_range(operation *op) {
  int64_t total = 0;
  for (size_t tap = 0; tap < (size_t)GIVEN(convolve, op).taps; tap++) {
    int64_t largest = 0;
    for (size_t c = 0; c < op->width; c++)
      largest = larger(largest, magnitude((int32_t)read_u32(op->blob + 4 * (tap * op->width + c))));
    const int64_t term = product(convolved_peak(op), largest, GIVEN(convolve, op).shift - 24);
    total = widened(sum(total, widened(term)));
  }
  return either_sign(total);
}

static uint32_t convolve_rows(const operation *op) {
  return (uint32_t)GIVEN(convolve, op).taps - 1;
}

static bool convolve_is_sound(const operation *op, const uint8_t *memory, int64_t position) {
  for (size_t i = 0; i < (size_t)convolve_rows(op) * op->width; i++) {
    const bool written = (int64_t)(i / op->width) < position;
    if (!holds_q64(memory + 4 * i, written ? convolved_peak(op) : 0)) return false;
  }
  return true;
}

DESCRIBE(convolve, ARGUMENTS(1, 1), .needs_model = true,
         .parameters = {{"taps", 2, 16}, {"shift", 0, 30}}, .blob_size = convolve_blob_size,
         .packed_size = convolve_packed_size, .pack = convolve_pack, .state_rows = convolve_rows,
         .state_is_sound = convolve_is_sound, .history = &CARRIED, .overwrites = 1);

#else
/* The state's rows are the latest values, newest first. Each token moves them down by one. */
KERNEL void run_convolve(tile *t, const operation *op) {
  const size_t width = op->width, rows = (size_t)GIVEN(convolve, op).taps - 1;
  const uint8_t *taps = op->data;
  const floats most = power_of_two(CONVOLVED_BITS);
  for (size_t r = 0; r < t->count; r++) {
    uint8_t *to = rows_of(t, op)[r], *memory = t->state[r] + op->state_at;
    const uint8_t *from = rows_of(t, op->arguments[0])[r];
    EACH_VECTOR(width, {
      floats later = clamp((floats)load(from, c, n), -most, most) + 0.0f;
      floats total = round_even(later * (floats)load(taps, c, n));
      for (size_t at = c; at < rows * width; at += width) {
        const floats earlier = (floats)load(memory, at, n);
        store(memory, at, n, (ints)later);
        total += round_even(earlier * (floats)load(taps, at + width, n));
        later = earlier;
      }
      store(to, c, n, (ints)total);
    });
  }
}
#endif
