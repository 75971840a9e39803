/* project: a quantised activation times a matrix of weights, plus an addend. */

/* A thread's scratch holds a tile's sums for one panel, and then any widened weights. */
static inline size_t sums_size(size_t panel_width) { return TILE_ROWS * LIMBS * 4 * panel_width; }

#ifdef RULES
static const char *projection_type(operation *op, int bits) {
  operation *activation = op->arguments[0], *addend = op->arguments[1];
  if (addend->held != HELD_Q64) return "its addend must be q64, and not the input";
  op->held = HELD_Q64;
  op->weights.depth = (uint32_t)round_up(activation->width, 8);
  op->weights.bits = bits;
  activation->activation.weight_bits = (uint32_t)larger(activation->activation.weight_bits, bits);
  return addend->width == op->width ? NULL : WRONG_WIDTH;
}

static const char *project_type(operation *op) {
  return projection_type(op, GIVEN(project, op).bits);
}

static uint64_t project_blob_size(const operation *op) {
  return (uint64_t)op->width * (2 + (uint32_t)op->weights.bits * op->weights.depth / 8);
}

static const char *project_check(const operation *op) {
  for (size_t row = 0; row < op->width; row++)
    if (row_exponent(op, row) < -100 || row_exponent(op, row) > 24)
      return "a row exponent is out of range";
  return NULL;
}

static void project_plan(hdcc_program *program, operation *op) {
  const operation *activation = op->arguments[0];
  const int bits = op->weights.bits;
  const bool nibbles = bits <= 4;
  op->weights.run = MAX_WIDTH;
  /* In a model the last projection always writes the stage's output, and not rows of its own. */
  if (program->role && op == last_operation(program) && op->arguments[1]->home != op)
    op->stride = 0;
  if (activation->held == HELD_HALVES)
    op->weights.held = HELD_HALVES;
  else if (op->weights.half_bits && program->kernels->sum_trellis)
    op->weights.held = HELD_TRELLIS;
  else if (program->role && bits < 8 && bits != 4 && op->weights.depth % 32 == 0 &&
           (!program->kernels->has_7_bit_dot || takes_7_bit_dot(program, activation)))
    op->weights.held = HELD_SUB_BYTE;
  else if (takes_7_bit_dot(program, activation))
    op->weights.held = nibbles ? HELD_NIBBLES : HELD_7_BIT;
  else
    op->weights.held = nibbles && !program->kernels->has_7_bit_dot ? HELD_NIBBLES : HELD_BYTES;
  const size_t across = program->kernels->panel_width;
  const bool widens = op->weights.held == HELD_SUB_BYTE || op->weights.held == HELD_TRELLIS;
  const size_t widened = widens ? across * (8 + op->weights.depth) : 0;
  if (program->role && sums_size(across) + widened > program->scratch_size)
    program->scratch_size = sums_size(across) + widened;
}

static size_t project_packed_size(const hdcc_program *program, const operation *op) {
  return round_up(op->width, program->kernels->lanes) * bytes_per_output(op);
}

/* Packing has read every weight, and left the largest product in `high`. */
static range project_range(operation *op) {
  const operation *addend = op->arguments[1];
  return (range){sum(widened(op->high), -addend->low), sum(widened(op->high), addend->high)};
}

DESCRIBE(project, ARGUMENTS(2, 2), .takes_activation = true, .parameters = {{"bits", 2, 16}},
         .blob_size = project_blob_size, .check_blob = project_check,
         .packed_size = project_packed_size, .pack = hdcc_pack_weights, .overwrites = 2,
         .applies_clip = true, .plan = project_plan);

#else
#include "families/sweeps.h"
#include "families/chunks.h"
#include "families/sub_byte.h"
#include "families/trellis.h"

/* Multiply-adds below which waking a thread costs more than it saves. */
enum { WORTH_SPLITTING = 1 << 23, PARTS_PER_THREAD = 4 };
/* In a model, the threads are awake already, and the weights come from memory. */
enum { WORTH_SPLITTING_IN_A_MODEL = 1 << 18 };

/* Takes every token of the tile across outputs `first` to `stop - 1`. `plain[r]` is how many tokens
 * from `r` on have not escaped. */
INLINE void sweep_tile(const projection *p, const uint8_t *plain, size_t count,
                       const uint8_t *panels, size_t first, size_t stop) {
  sweep *const *sweeps = SWEEPS_FOR[p->weights];
  const size_t rest = stop - (stop - first) % PANEL_WIDTH;
  for (size_t row = 0; row < count;) {
    size_t size = 0;
    while (SWEEP_ROWS[size] > plain[row]) size++;
    sweeps[size](p, row, panels, first, stop);
    if (rest < stop && !takes_narrow_panels(SWEEP_ROWS[size]))
      for (size_t r = row; r < row + SWEEP_ROWS[size]; r++)
        sweeps[ONE_TOKEN](p, r, panels + (rest - first) * p->output_size, rest, stop);
    row += plain[row] ? SWEEP_ROWS[size] : 1;
  }
}

/* The bytes of a chunk. A small one stays in the L1 cache. A tile of many tokens gains more from
 * pausing its sums less often, unless it has to write the chunk. */
enum { SMALL_CHUNK = 16 * 1024, LARGE_CHUNK = 64 * 1024, MANY_ROWS = 4 * BLOCK_ROWS };

/* How a model's tile takes the whole panels of one matrix: see chunks.h. */
typedef struct {
  int bits;          /* that a weight is held in, unless it is in a trellis code */
  size_t step_size;  /* the bytes of 8 channels of a panel */
  bool in_groups;    /* each group of tokens widens the weights for itself */
  bool widens;       /* each chunk is first widened into the scratch */
  size_t channels;   /* in a chunk */
  size_t lead;       /* how many bytes ahead the weights are fetched */
  size_t sixteenths; /* of a byte that each token fetches for every 8 channels */
} chunking;

static inline bool held_in_trellis(const operation *op) {
  return HAS_LOOK_UP && op->weights.held == HELD_TRELLIS;
}

static inline chunking chunking_of(const operation *op, const uint8_t *plain, size_t count) {
  const bool sub_byte = op->weights.held == HELD_SUB_BYTE, all_plain = plain[0] == count;
  chunking c = {sub_byte ? op->weights.bits : op->weights.held == HELD_NIBBLES ? 4 : 8,
                .channels = op->weights.depth, .lead = FETCH_AHEAD};
  c.in_groups = sub_byte && all_plain && count <= FEW_ROWS;
  c.widens = held_in_trellis(op) || (sub_byte && !c.in_groups);
  const size_t step_size = c.step_size =
      PANEL_WIDTH * (size_t)(held_in_trellis(op) ? op->weights.half_bits : 2 * c.bits) / 2;
  c.sixteenths = (16 * step_size + count - 1) / count;
  if (all_plain && count <= BLOCK_ROWS && !c.widens) return c; /* One group needs no chunks. */
  const size_t size = c.widens || count < MANY_ROWS ? SMALL_CHUNK : LARGE_CHUNK;
  c.channels = smaller(c.channels, size / (c.widens ? 8 * PANEL_WIDTH : step_size) / 4 * 32);
  c.lead = c.channels / 8 * step_size;
  return c;
}

/* Takes a model's tile across the whole panel of output `first`. */
INLINE void sweep_chunks(const projection *p, const operation *op, const chunking *c,
                         const uint8_t *plain, size_t count, const uint8_t *panel, size_t first,
                         uint8_t *scratch) {
  const uint8_t *lines = panel + 2 * SUMS_SIZE;
  uint8_t *widened = scratch + sums_size(PANEL_WIDTH);
  chunk_kernel *const *kernels = chunk_kernels(p->weights);
  chunk_product job = {.short_run = p->short_run};
  trellis_reader reader;
  if (held_in_trellis(op)) start_reading(&reader, op);
  for (size_t start = 0; start < p->depth; start += c->channels) {
    job.depth = smaller(c->channels, p->depth - start);
    const bool last = start + job.depth == p->depth;
    if (held_in_trellis(op))
      decode_chunk(&reader, widened, lines, PANEL_WIDTH, job.depth);
    else if (c->widens)
      widen_chunk(widened, lines, PANEL_WIDTH, job.depth, c->bits);
    job.weights = c->widens ? widened : lines;
    job.apart = start ? SUMS_SIZE : 0;
    job.sums = scratch;
    job.ahead = (uintptr_t)lines + c->lead;
    for (size_t row = 0; row < count;) {
      const size_t rows = plain[row] ? rows_at_once(plain[row]) : LIMBS;
      const size_t tokens = plain[row] ? rows : 1;
      job.activation = p->activation + row * p->stride + start;
      job.stride = plain[row] ? p->stride : round_up(p->depth, ALIGNMENT);
      job.starts = start ? job.sums : panel;
      job.pace = (c->sixteenths * tokens + 15) / 16;
      for (size_t r = row; last && r < row + tokens; r++) fetch_ends(p, r, first);
      if (c->in_groups)
        multiply_group(&job, rows, c->bits);
      else
        kernels[rows](&job);
      if (last) finish_group(p, p->tokens + row, tokens, !plain[row], job.sums, panel, first);
      row += tokens, job.sums += rows * SUMS_SIZE;
      job.ahead += c->sixteenths * tokens * job.depth / (8 * 16);
    }
    lines += job.depth / 8 * c->step_size;
  }
}

/* Outputs `begin` to `end - 1`; `begin` is a multiple of PANEL_WIDTH. */
KERNEL void project_outputs(const tile *t, const operation *op, size_t begin, size_t end,
                            unsigned part) {
  const operation *activation = op->arguments[0];
  const bool fused = t->fused && op == last_operation(t->program);
  const bool sub_byte = op->weights.held == HELD_SUB_BYTE, coded = held_in_trellis(op);
  const size_t count = t->count, stored_size = bytes_per_output(op);
  projection p; /* not zeroed: most of it is unused in a short call */
  p.activation = rows_of(t, activation)[0] + sizeof(activation_header);
  p.stride = activation->stride;
  p.depth = op->weights.depth;
  p.run = op->weights.run;
  p.output_size = sub_byte || coded ? 8 + p.depth : stored_size;
  p.width = op->width;
  p.weights = sub_byte && HAS_7_BIT_DOT ? HELD_7_BIT
              : sub_byte || coded       ? HELD_BYTES
                                        : op->weights.held;
  p.short_run = (size_t)512 >> op->weights.bits;
  p.bounds = limits_of(t, op);
  p.unit = power_bits(fused ? t->program->info.exponent - 24 : 0);
  p.far = t->program->role != ROLE_ALONE;
  uint8_t plain[TILE_ROWS + 1];
  plain[count] = 0;
  for (size_t r = count; r--;) {
    const activation_header *header = (const activation_header *)rows_of(t, activation)[r];
    p.tokens[r] = (token_rows){
        .addend = rows_of(t, op->arguments[1])[r],
        .input =
            fused && adds_to_input(t->program) ? rows_of(t, t->program->operations)[r] : t->zeros,
        .output = fused ? t->output[r] : rows_of(t, op)[r],
        .step = header->step,
    };
    plain[r] = header->escaped && p.weights != HELD_HALVES ? 0 : (uint8_t)(plain[r + 1] + 1);
  }
  if (p.far && (sub_byte || coded || count > 1) && p.weights != HELD_HALVES) {
    const chunking chunks = chunking_of(op, plain, count);
    for (; begin + PANEL_WIDTH <= end; begin += PANEL_WIDTH) {
      const uint8_t *panel = op->data + begin * stored_size;
      fetch_skipped(panel);
      if (coded && plain[0] == count && count <= FEW_TRELLIS_ROWS)
        sweep_trellis(&p, op, count, panel, begin, t->scratch[part]);
      else
        sweep_chunks(&p, op, &chunks, plain, count, panel, begin, t->scratch[part]);
    }
  }

  /* That leaves a mesh's panels, those of a lone token or of 16 bits, and the last narrow ones. */
  end = round_up(end, LANES);
  const size_t stretch = count > 1 ? round_up(STRETCH / stored_size + 1, PANEL_WIDTH) : end;
  for (size_t first = begin; first < end; first += stretch) {
    const size_t stop = smaller(first + stretch, end);
    const uint8_t *panels = op->data + first * stored_size;
    if (sub_byte) widen_panels(t->scratch[part], panels, op, stop - first);
    if (coded) decode_panels(t->scratch[part], panels, op, stop - first);
    sweep_tile(&p, plain, count, sub_byte || coded ? t->scratch[part] : panels, first, stop);
  }
}

static inline size_t panels_of(const operation *op) {
  return (op->width + PANEL_WIDTH - 1) / PANEL_WIDTH;
}

#define EACH_PIECE(piece)                                                                      \
  for (const operation *piece = op->weights.first_piece ? op->weights.first_piece : op; piece; \
       piece = piece->weights.next_piece)

/* Each part takes about as many bytes of weights: the panels whose middles lie in its share. */
KERNEL void project_part(const tile *t, const operation *op, unsigned part, unsigned parts) {
  uint64_t total = 0;
  EACH_PIECE(piece) total += panels_of(piece) * bytes_per_output(piece);
  int64_t from = (int64_t)(total * part / parts), to = (int64_t)(total * (part + 1) / parts);
  EACH_PIECE(piece) {
    const int64_t size = (int64_t)bytes_per_output(piece), whole = size * (int64_t)panels_of(piece);
    const size_t begin = (size_t)((larger(from, 0) + size / 2) / size) * PANEL_WIDTH;
    const size_t end = (size_t)((larger(to, 0) + size / 2) / size) * PANEL_WIDTH;
    if (begin < smaller(end, piece->width))
      project_outputs(t, piece, begin, smaller(end, piece->width), part);
    from -= whole, to -= whole;
  }
}

KERNEL void run_project(tile *t, const operation *op) {
  size_t width = 0;
  EACH_PIECE(piece) width += piece->width;
  /* Below four tokens, the time goes on fetching weights. */
  const uint64_t work = (uint64_t)width * op->weights.depth * (t->count < 4 ? 4 : t->count);
  const uint64_t worth = t->program->role ? WORTH_SPLITTING_IN_A_MODEL : WORTH_SPLITTING;
  const size_t panels = (width + PANEL_WIDTH - 1) / PANEL_WIDTH;
  if (!t->threads || work < worth || panels < 2) {
    EACH_PIECE(piece) project_outputs(t, piece, 0, piece->width, 0);
    return;
  }
  /* In a model a part has a thread's scratch, and fetches ahead, which short parts would waste. */
  const size_t parts = (size_t)t->threads->count * (t->program->role ? 1 : PARTS_PER_THREAD);
  hdcc_share(t, op, project_part, (unsigned)smaller(panels, parts));
}
#endif
