/* One head of a binding memory: `delta_rule` or `state_space`. Each lane is a column of the state,
 * and no column depends on another, so no result depends on how many of them a kernel set takes at
 * once. */
enum {
  TOKENS_AT_ONCE = 8,
  STRIP_VECTORS = 4, /* of columns at once: enough sums to hide a product's latency */
  ERROR_BITS = 40,
  CHANGE_FRACTION = 16, /* a change has so many bits more than Q24 */
  WRITE_SHIFT = STEP_BITS - UNIT_BITS - CHANGE_FRACTION
};

/* A key or a query of unit length. */
typedef struct {
  uint8_t elements[4 * MAX_KEY_WIDTH]; /* each in a word's top half, to multiply a cell's */
  uint32_t half_sum;                   /* makes up for dropping the cells' lower halves */
  uint32_t peak;                       /* float32 bits */
  uint32_t length;                     /* float32 bits of the length that it had, as Q24 */
} unit_vector;

typedef struct {
  unit_vector key, query;
} unit_pair;

KERNEL void make_unit(unit_vector *to, const tile *t, const operation *op, const operation *source,
                      size_t row, size_t head) {
  const size_t width = (size_t)GIVEN(delta_rule, op).key_width;
  const int64_t epsilon_root = GIVEN(delta_rule, op).epsilon_root;
  const floats zero = {0};
  uint8_t *elements = to->elements;
  const uint32_t peak = write_group(elements, rows_of(t, source)[row] + 4 * head * width, width,
                                    source->held, to_q24_factor(t), zero);
  const int exponent = rms_exponent(peak, epsilon_root);
  const uint64_t squares = sum_of_squares(elements, width, HELD_Q64, zero, exponent);
  const int64_t size = rms_root(squares, width, epsilon_root, exponent);
  const floats factor = (floats)splat(rms_factor(size, exponent));
  const floats length =
      (floats)splat(float_bits(size * floor_square_root((int64_t)width << 32), exponent - 11 - 16));
  to->length = (uint32_t)((ints)clamp(round_even(length), zero, power_of_two(ERROR_BITS)))[0];
  const int64_t root = floor_square_root(((int64_t)1 << 46) / (int64_t)width);
  const floats shorter = (floats)splat(float_bits(root, UNIT_BITS - 23 - 24));
  ints sums = {0}, largest = (ints)power_of_two(0);
  EACH_VECTOR(width, {
    const floats v = round_even(round_even((floats)load(elements, c, n) * factor) * shorter);
    largest = larger_magnitude(largest, v);
    sums += CONVERT(v, ints);
    store(elements, c, n, (ints)((words)CONVERT(v, ints) << 16));
  });
  to->half_sum = (uint32_t)((int32_t)sum_of_lanes((words)sums) >> 1);
  to->peak = largest_lane(largest);
}

/* A strip is some columns of one run, with one token's arguments for them. */
typedef struct {
  uint8_t *sizes; /* the rows of cells follow */
  size_t stride, rows;
  const unit_pair *units;
  floats kept, written, values[STRIP_VECTORS];
  floats reading, lengthening; /* factors of what the key reads, and of what the query does */
  uint8_t *out;
} strip;

typedef struct {
  floats size;
  ints shift, change; /* a cell becomes (2 * cell >> shift) + key * change */
} rewrite;

/* Works out the update of the cells, from what the key read and the largest cell. The size doubles
 * or halves until the old cells and the change fit together. */
INLINE rewrite correct(const strip *s, floats size, floats value, ints read, ints peak) {
  const floats most = power_of_two(ERROR_BITS), key_peak = (floats)splat(s->units->key.peak);
  size = (floats)larger_ints((ints)round_even(size * s->kept), (ints)power_of_two(0));
  const floats held = round_even(CONVERT(read, floats) * s->reading * size);
  const floats change = round_even(clamp(value - held, -most, most) * s->written);
  const floats needed =
      round_even(CONVERT(peak, floats) * power_of_two(-CELL_BITS) * size) +
      round_even((floats)unsigned_bits(change) * power_of_two(WRITE_SHIFT - CELL_BITS) * key_peak);
  const ints least = larger_ints((ints)needed, (ints)power_of_two(LEAST_SIZE_BITS));
  const ints doublings = larger_ints((least - (ints)size + ((1 << 23) - 1)) >> 23, splat(~0u));
  size = (floats)((words)size + ((words)doublings << 23));
  return (rewrite){(floats)smaller_ints((ints)size, (ints)power_of_two(MOST_SIZE_BITS)),
                   smaller_ints(doublings + 1, splat(31)),
                   CONVERT(round_even(change * (power_of_two(WRITE_SHIFT) / size)), ints)};
}

/* Takes one token through a strip of `vectors` vectors, each of `n` columns. */
INLINE void walk_strip(const strip *s, int vectors, size_t n) {
  const size_t stride = s->stride, rows = s->rows;
  const uint8_t *keys = s->units->key.elements, *queries = s->units->query.elements;
  ints sums[STRIP_VECTORS], highs[STRIP_VECTORS], lows[STRIP_VECTORS];
  rewrite by[STRIP_VECTORS];
  UNROLLED(v, vectors) sums[v] = splat(s->units->key.half_sum), highs[v] = lows[v] = splat(0);
  uint8_t *row = s->sizes;
  for (size_t i = 0; row += stride, i < rows; i++) {
    const ints key = splat(read_u32(keys + 4 * i));
    UNROLLED(v, vectors) {
      const ints cells = in_register(load(row, (size_t)v * LANES, n));
      sums[v] = dot_halves(sums[v], key, cells);
      highs[v] = larger_ints(highs[v], cells), lows[v] = smaller_ints(lows[v], cells);
    }
  }
  UNROLLED(v, vectors) {
    by[v] = correct(s, (floats)load(s->sizes, (size_t)v * LANES, n), s->values[v], sums[v],
                    larger_ints(highs[v], -lows[v]));
    store(s->sizes, (size_t)v * LANES, n, (ints)by[v].size);
    sums[v] = splat(s->units->query.half_sum);
  }
  row = s->sizes;
  for (size_t i = 0; row += stride, i < rows; i++) {
    const ints key = splat(read_u32(keys + 4 * i)) >> 16, asked = splat(read_u32(queries + 4 * i));
    UNROLLED(v, vectors) {
      ints cells = in_register(load(row, (size_t)v * LANES, n));
      cells = ((cells + cells) >> by[v].shift) + key * by[v].change;
      store(row, (size_t)v * LANES, n, cells);
      sums[v] = dot_halves(sums[v], asked, cells);
    }
  }
  UNROLLED(v, vectors) {
    const floats read = CONVERT(sums[v], floats) * power_of_two(-READ_SHIFT) * by[v].size;
    const floats most = power_of_two(SATURATION_BITS),
                 result = round_even(round_even(read) * s->lengthening);
    store(s->out, (size_t)v * LANES, n, (ints)(clamp(result, -most, most) + 0.0f));
  }
}

KERNEL void walk_whole_strip(const strip *s) { walk_strip(s, STRIP_VECTORS, LANES); }
KERNEL void walk_one_vector(const strip *s, size_t lanes) { walk_strip(s, 1, lanes); }

KERNEL floats argument_at(const tile *t, const operation *source, size_t row, size_t c,
                          size_t lanes) {
  return load_q64(rows_of(t, source)[row], c, lanes, source->held, to_q24_factor(t));
}

/* A head's forget gate or write gate, in every lane, held to 0 to 2^bits. */
INLINE floats gate_of(const tile *t, const operation *source, size_t row, size_t head, int bits) {
  const floats given = (floats)splat((uint32_t)((ints)argument_at(t, source, row, head, 1))[0]);
  return clamp(given, (floats){0}, power_of_two(bits));
}

/* Sets a token's factors, and returns that of its values. */
INLINE floats set_gates(strip *s, const tile *t, const operation *op, size_t row, size_t head) {
  const floats unit = power_of_two(-24), one = power_of_two(0);
  s->kept = 1.0f - gate_of(t, op->arguments[FORGETS], row, head, 24) * unit;
  if (op->code == OP_DELTA_RULE) {
    s->written =
        gate_of(t, op->arguments[WRITES], row, head, 24) * power_of_two(CHANGE_FRACTION - 24);
    s->reading = power_of_two(-READ_SHIFT), s->lengthening = one;
    return one;
  }
  s->written = power_of_two(CHANGE_FRACTION), s->reading = (floats){0};
  s->lengthening = (floats)splat(s->units->query.length) * unit;
  const floats step = gate_of(t, op->arguments[WRITES], row, head, ERROR_BITS);
  return round_even(step * ((floats)splat(s->units->key.length) * unit)) * unit;
}

/* Takes `count` tokens of one sequence through a head, a strip of columns at a time. */
KERNEL void delta_rule_head(const tile *t, const operation *op, size_t head, const unit_pair *units,
                            size_t first, size_t count) {
  const size_t width = op->width / (size_t)GIVEN(delta_rule, op).heads;
  strip s = {.rows = (size_t)GIVEN(delta_rule, op).key_width};
  for (size_t at = 0, columns; at < width; at += columns) {
    const size_t run = at - at % RUN_COLUMNS, c = head * width + at;
    const bool whole = width - at >= STRIP_VECTORS * LANES;
    columns = whole ? STRIP_VECTORS * LANES : smaller(LANES, width - at);
    s.stride = 4 * smaller(RUN_COLUMNS, width - run);
    s.sizes = t->state[first] + op->state_at + 4 * ((head * width + run) * (1 + s.rows) + at - run);
    for (size_t r = first; r < first + count; r++) {
      s.units = &units[r - first];
      const floats factor = set_gates(&s, t, op, r, head);
      for (size_t v = 0; v * LANES < columns; v++)
        s.values[v] = round_even(factor * argument_at(t, op->arguments[VALUES], r, c + v * LANES,
                                                      smaller(LANES, columns)));
      s.out = rows_of(t, op)[r] + 4 * c;
      if (whole)
        walk_whole_strip(&s);
      else
        walk_one_vector(&s, columns);
    }
  }
}
