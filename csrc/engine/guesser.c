/* A guesser's life: it is made, its trees are checked, and it follows the reply through them. */
#include "guesser.h"

#include "../platform/float_environment.h"

_Static_assert(HDCC_MOST_REPLIES + HDCC_MOST_GUESSES <= (int)TILE_ROWS, "a check is one tile");

/* With each new guess, those in a record count for so much of what they did. */
static const float FADING = 0.98f;

static hdcc_guesser *lay_out_guesser(const hdcc_model *model, const hdcc_model *draft,
                                     arena *from) {
  const bool has_mesh = !draft && model->info.draft_count;
  const size_t row = has_mesh ? 4 * (size_t)model->info.width : 0;
  const size_t logits = draft ? draft->info.vocabulary : model->info.draft_count + 1;
  hdcc_guesser *guesser = take(from, sizeof *guesser);
  float *draft_logits = take(from, 4 * logits), *before = take(from, row);
  float *checked = take(from, MOST_NODES * row), *guessed = take(from, MOST_NODES * row);
  if (guesser)
    *guesser = (hdcc_guesser){.model = model,
                              .draft = draft,
                              .options = model->options,
                              .usual = draft ? 0.65f : 0.45f,
                              .drafts = draft || has_mesh,
                              .draft_logits = draft_logits,
                              .checked_states = has_mesh ? checked : NULL,
                              .guessed_states = guessed,
                              .state_before_root = before};
  return guesser;
}

hdcc_status hdcc_guesser_create(const hdcc_model *model, const hdcc_model *draft,
                                hdcc_guesser **created) {
  if (!model || !created) return HDCC_BAD_ARGUMENT;
  arena measured = {0};
  lay_out_guesser(model, draft, &measured);
  arena memory = {hdcc_allocate(&model->options, (size_t)measured.used), 0};
  if (!(*created = lay_out_guesser(model, draft, &memory))) return HDCC_NO_MEMORY;
  if (!draft || !hdcc_stream_create(draft, &(*created)->drafted)) return HDCC_OK;
  hdcc_guesser_free(*created);
  return *created = NULL, HDCC_NO_MEMORY;
}

void hdcc_guesser_free(hdcc_guesser *guesser) {
  if (!guesser) return;
  const hdcc_options options = guesser->options;
  hdcc_stream_free(guesser->drafted), hdcc_stream_free(guesser->at_a_root);
  hdcc_release(&options, guesser->tree.journal);
  hdcc_release(&options, guesser);
}

hdcc_status hdcc_check_replies(const hdcc_model_workspace *workspace, const hdcc_reply *replies,
                               size_t count) {
  if (!workspace || (count && !replies) || count > HDCC_MOST_REPLIES) return HDCC_BAD_ARGUMENT;
  const hdcc_model *model = workspace->model;
  for (size_t i = 0; i < count; i++) {
    const hdcc_reply *reply = &replies[i];
    if (!reply->guesser || !reply->stream) return HDCC_BAD_ARGUMENT;
    for (size_t other = 0; other < i; other++)
      if (replies[other].guesser == reply->guesser) return HDCC_BAD_ARGUMENT;
    if (reply->guesser->model != model || reply->stream->model != model) return HDCC_BAD_STATE;
    if (reply->token >= model->info.vocabulary) return HDCC_BAD_TOKEN;
    if (reply->stream->position == model->info.context) return HDCC_CONTEXT_FULL;
  }
  return HDCC_OK;
}

/* Only the root, unless hdcc_guess has just grown a tree for this reply. */
static const token_tree *tree_to_check(const hdcc_reply *reply, size_t room) {
  hdcc_guesser *guesser = reply->guesser;
  token_tree *tree = &guesser->tree;
  if (!guesser->unchecked || guesser->start != reply->stream->position ||
      tree->tokens[0] != reply->token || tree->count - 1 > smaller(room, reply->guesses)) {
    guesser->nodes[0] = (guess_node){.token = tree->tokens[0] = reply->token};
    tree->count = 1, guesser->start = reply->stream->position;
  }
  guesser->unchecked = false, guesser->at = NULL;
  return tree;
}

hdcc_status hdcc_check(hdcc_model_workspace *workspace, hdcc_reply *replies, size_t count,
                       float *logits) {
  hdcc_status status = logits ? hdcc_check_replies(workspace, replies, count) : HDCC_BAD_ARGUMENT;
  if (status) return status;
  hdcc_feed feeds[HDCC_MOST_REPLIES];
  const token_tree *trees[HDCC_MOST_REPLIES];
  size_t guesses = 0;
  for (size_t i = 0; i < count; i++) {
    const token_tree *tree = trees[i] = tree_to_check(&replies[i], HDCC_MOST_GUESSES - guesses);
    feeds[i] = (hdcc_feed){replies[i].stream, tree->tokens,
                           tree->count,       logits,
                           tree->count,       .hidden = replies[i].guesser->checked_states};
    logits += tree->count * workspace->model->info.vocabulary, guesses += tree->count - 1;
  }
  if ((status = hdcc_advance_trees(workspace, feeds, guesses ? trees : NULL, count))) return status;
  for (size_t i = 0; i < count; i++) {
    hdcc_guesser *guesser = replies[i].guesser;
    guesser->stream = replies[i].stream, replies[i].stream->guesser = guesser;
    guesser->at = guesser->nodes, replies[i].logits = guesser->logits = feeds[i].logits;
  }
  return HDCC_OK;
}

/* The reply shows whether each offer held, even one that was not worth checking. */
static void learn(hdcc_guesser *guesser, const guess_node *node, uint32_t token) {
  float_environment callers;
  take_float_environment(&callers);
  const offer *best = node->offers;
  for (const offer *o = node->offers; o < node->offers + node->offer_count; o++) {
    guess_record *r = &guesser->records[o->kind];
    const float held = o->token == token;
    *r = (guess_record){FADING * r->held + held, FADING * r->missed + 1 - held,
                        FADING * r->expected_held + o->prior,
                        FADING * r->expected_missed + 1 - o->prior};
    if (o->chance > best->chance) best = o;
  }
  const float held = node->offer_count && best->token == token;
  if (node->asked) guesser->usual += 0.04f * (held - guesser->usual);
  set_float_environment(&callers);
}

const float *hdcc_follow(hdcc_model_workspace *workspace, hdcc_guesser *guesser,
                         hdcc_stream *stream, uint32_t token) {
  if (!workspace || !guesser || !stream || !guesser->at || guesser->stream != stream ||
      stream->guesser != guesser || workspace->model != stream->model)
    return NULL;
  const hdcc_model_info *info = &stream->model->info;
  const guess_node *node = guesser->at, *child = child_of(guesser, node, token);
  learn(guesser, node, token);
  if (child && hdcc_take_node(workspace, stream, &guesser->tree, child->row))
    return guesser->logits + (guesser->at = child)->row * info->vocabulary;

  guesser->at = NULL, guesser->next_start = stream->position, guesser->next_match = node->match;
  if (guesser->checked_states)
    memcpy(guesser->state_before_root, guesser->checked_states + node->row * info->width,
           4 * (size_t)info->width);
  return NULL;
}
