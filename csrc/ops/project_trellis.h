/* project_trellis: `project`, with weights of 8 bits that are decoded from a trellis code. */
#ifdef RULES
static const char *project_trellis_type(operation *op) {
  if (op->arguments[0]->width % TRELLIS_GROUP) return "its activation's width is no multiple of 64";
  op->weights.half_bits = GIVEN(project_trellis, op).half_bits;
  return projection_type(op, 8);
}

static uint64_t project_trellis_blob_size(const operation *op) {
  return (uint64_t)op->width * (2 + strands_size(op)) + TRELLIS_TERMS * TRELLIS_ENTRIES;
}

static size_t project_trellis_packed_size(const hdcc_program *program, const operation *op) {
  return project_packed_size(program, op) + LEVEL_ROWS * ALIGNMENT;
}

static range project_trellis_range(operation *op) { return project_range(op); }

DESCRIBE(project_trellis, ARGUMENTS(2, 2), .takes_activation = true, .needs_model = true,
         .parameters = {{"half_bits", LEAST_HALF_BITS, MOST_HALF_BITS}},
         .blob_size = project_trellis_blob_size, .check_blob = project_check,
         .packed_size = project_trellis_packed_size, .pack = hdcc_pack_weights, .overwrites = 2,
         .applies_clip = true, .plan = project_plan);

#else
KERNEL void run_project_trellis(tile *t, const operation *op) { run_project(t, op); }
#endif
