/* Takes the operations that have a history over a tree's branches, and a stream along one. */
#include "tree.h"

#include "../platform/float_environment.h"
#include "stages.h"

/* No later node overwrites such a node's place in the pages. */
static bool is_on_last_branch(const token_tree *tree, size_t node) {
  for (size_t later = node + 1; later < tree->count; later++)
    if (tree->depths[later] <= tree->depths[node]) return false;
  return true;
}

static bool needs_record(const token_tree *tree, size_t node, bool for_state) {
  return node && (for_state || !is_on_last_branch(tree, node));
}

static uint8_t *record_of(const hdcc_model *model, const token_tree *tree, size_t node) {
  return tree->journal + model->largest_state + (node - 1) * model->record_size;
}

bool hdcc_prepare_journal(const hdcc_model *model, token_tree *tree) {
  bool needed = false;
  for (size_t node = 0; node < tree->count; node++)
    needed |= needs_record(tree, node, model->largest_state);
  if (!needed || tree->journal) return true;
  /* A small file must not be able to ask for a great deal of memory. */
  const uint64_t size = model->largest_state + HDCC_MOST_GUESSES * model->record_size;
  if (model->record_size >
          (uint64_t)PAGE_TOKENS * model->info.bytes_per_token + model->state_size ||
      size > SIZE_MAX / 2)
    return false;
  return (tree->journal = hdcc_allocate(&model->options, (size_t)size));
}

static void write_record(const tile *t, const operation *op, size_t row, uint8_t *to) {
  for (uint32_t i = 0; i < op->count; to += recorded_size(op->arguments[i++]))
    memcpy(to, rows_of(t, op->arguments[i])[row], 4 * (size_t)op->arguments[i]->width);
}

/* Runs the operation on the view's one row, with its arguments from a record. */
static void run_recorded(tile *view, const operation *op, uint8_t *record) {
  uint8_t *usual[MAX_ARGUMENTS];
  for (uint32_t i = 0; i < op->count; i++) usual[i] = *rows_of(view, op->arguments[i]);
  for (uint32_t i = 0; i < op->count; record += recorded_size(op->arguments[i++]))
    *rows_of(view, op->arguments[i]) = record;
  view->program->kernels->run[op->code](view, op);
  for (uint32_t i = 0; i < op->count; i++) *rows_of(view, op->arguments[i]) = usual[i];
}

/* Makes `view`, which began as a copy of `t`, a tile of just one of its rows. */
static tile *narrowed(tile *view, const tile *t, size_t row, uint8_t *state) {
  view->count = 1, view->rows = t->rows + row, view->state[0] = state;
  view->position[0] = t->position[row], view->pages[0] = t->pages[row];
  return view;
}

/* The root moves the stream's own state. Each branch then starts from a copy of that, and runs the
 * nodes that it shares with the branch before it again. */
static void run_with_state(const tile *t, const hdcc_model *model, const operation *op,
                           const token_tree *tree, size_t root, size_t at) {
  tile view = *t;
  t->program->kernels->run[op->code](narrowed(&view, t, root, t->state[root]), op);
  size_t path[MOST_NODES];
  for (size_t node = 1; node < tree->count; node++) {
    size_t depth = tree->depths[node];
    path[depth] = node;
    if (node == 1 || depth <= tree->depths[node - 1]) {
      memcpy(tree->journal + op->state_at, t->state[root] + op->state_at, state_size_of(op));
      depth = 1;
    }
    for (; depth <= tree->depths[node]; depth++)
      run_recorded(narrowed(&view, t, root + path[depth], tree->journal), op,
                   record_of(model, tree, path[depth]) + at);
  }
}

void hdcc_run_over_trees(tile *t, const hdcc_model *model, const stage *s,
                         const token_tree *const *trees, const hdcc_threads *threads) {
  size_t at = s->record_at;
  for (uint32_t i = 0; i <= s->program->last_stateful; i++) {
    const operation *op = &s->program->operations[i];
    const token_tree *const *tree = trees;
    for (size_t root = 0; hdcc_rules(op->code)->history && root < t->count;
         root += (*tree++)->count) {
      for (size_t node = 0; node < (*tree)->count; node++)
        if (needs_record(*tree, node, op->state_at))
          write_record(t, op, root + node, record_of(model, *tree, node) + at);
      if (op->state_at) run_with_state(t, model, op, *tree, root, at);
    }
    if (!op->state_at) hdcc_run_operations(t, i, i + 1, threads);
    at += record_size_of(op);
  }
}

bool hdcc_take_node(hdcc_model_workspace *workspace, hdcc_stream *stream, const token_tree *tree,
                    size_t node) {
  const hdcc_model *model = stream->model;
  if (!hdcc_stream_reserve(stream, stream->position + 1)) return false;
  write_u32(token_of(stream, stream->position), tree->tokens[node]);
  lane *l = workspace->lanes[0];
  tile *t = &l->t;
  t->count = 1, t->position[0] = stream->position;
  t->threads = workspace->threads.count > 1 ? &workspace->threads : NULL;
  t->only_history = true;
  float_environment callers;
  take_float_environment(&callers);
  for (const stage *s = model->entry; s < model->heads; s++) {
    if (!needs_record(tree, node, model->largest_state)) break;
    enter_stage(l, s, 1);
    t->state[0] = stream->state + s->state_at, t->pages[0] = stream->pages[s->page_kind];
    uint8_t *record = record_of(model, tree, node) + s->record_at;
    for (const operation *op = s->program->operations; op <= last_operation(s->program);
         record += record_size_of(op++))
      if (hdcc_rules(op->code)->history && needs_record(tree, node, op->state_at))
        run_recorded(t, op, record);
  }
  set_float_environment(&callers);
  t->only_history = false;
  stream->settled = ++stream->position;
  return true;
}
