/* Where guesses come from: forced tokens, prompt lookup, a draft model and a draft mesh. */
#include "guesser.h"
#include "ranking.h"

/* A search takes the latest match of this length, without looking for a longer one. */
enum { LONG_MATCH = 12 };
/* A draft model reads so many tokens in the time of one step, and at most so many in one call. */
enum { TOKENS_A_STEP = 6, TOKENS_A_CALL = 2 * TILE_ROWS };

/* The stream's tokens, and then those from the root to a node. */
typedef struct {
  const hdcc_stream *stream;
  size_t length;
  uint32_t branch[MOST_NODES];
} guessed_text;

static guessed_text text_up_to(const guessing *g, const guess_node *node) {
  guessed_text text = {g->reply->stream, .length = g->reply->stream->position + node->depth + 1};
  for (; node; node = node->parent) text.branch[node->depth] = node->token;
  return text;
}

static inline uint32_t token_in(const guessed_text *text, size_t position) {
  const size_t held = text->stream->position;
  return position < held ? read_u32(token_of(text->stream, position))
                         : text->branch[position - held];
}

/* The longest match, and of those the latest. */
static text_match longest_match(const guessed_text *text) {
  text_match best = {0};
  const uint32_t last = token_in(text, text->length - 1);
  for (size_t end = text->length - 1; end && best.length < LONG_MATCH; end--) {
    if (token_in(text, end - 1) != last) continue;
    size_t length = 1;
    while (length < smaller(end, 4 * LONG_MATCH) &&
           token_in(text, end - 1 - length) == token_in(text, text->length - 1 - length))
      length++;
    if (length > best.length) best = (text_match){end, length};
  }
  return best;
}

static int lookup_kind(text_match match) { return (match.length > 2) + (match.length > 7); }
static float lookup_prior(text_match match) {
  return (float)match.length / ((float)match.length + 3);
}

void hdcc_offer_freely(const guessing *g, guess_node *node) {
  const hdcc_guesser *guesser = g->guesser;
  const guessed_text text = text_up_to(g, node);
  const bool inherits = node->parent || guesser->next_start == text.stream->position;
  const text_match before = node->parent ? node->parent->match : guesser->next_match;
  /* A short match may have a longer rival by now, but the guesses along it stay with it. */
  const bool goes_on = inherits && before.length >= (node->parent ? 1 : LONG_MATCH) &&
                       before.end + 1 < text.length && token_in(&text, before.end) == node->token;
  node->match = goes_on ? (text_match){before.end + 1, before.length + 1} : longest_match(&text);

  const uint32_t *forced = g->reply->forced;
  node->forced = !node->parent || (node->parent->forced && node->depth <= g->reply->forced_count &&
                                   forced[node->depth - 1] == node->token);
  if (node->forced && node->depth < g->reply->forced_count)
    node->offers[node->offer_count++] = (offer){forced[node->depth], FORCED, .prior = 0.95f};
  else if (node->match.length)
    node->offers[node->offer_count++] =
        (offer){token_in(&text, node->match.end), LOOKUP_ALONE + lookup_kind(node->match),
                .prior = lookup_prior(node->match)};
}

/* The draft model's tokens that need no reading again. The text's last token always does. */
static size_t tokens_drafted(const hdcc_stream *drafted, const guessed_text *text) {
  size_t same = 0;
  while (same < smaller(drafted->position, text->length - 1) &&
         read_u32(token_of(drafted, same)) == token_in(text, same))
    same++;
  return same;
}

static void replace_by_copy(hdcc_stream **stream, const hdcc_stream *original) {
  hdcc_stream *copy;
  if (hdcc_stream_copy(original, &copy)) return;
  hdcc_stream_free(*stream);
  *stream = copy;
}

static bool run_draft_model(const guessing *g, const guess_node *node) {
  hdcc_guesser *guesser = g->guesser;
  const guessed_text text = text_up_to(g, node);
  size_t read = tokens_drafted(guesser->drafted, &text);
  if (read < guesser->drafted->position && guesser->at_a_root)
    replace_by_copy(&guesser->drafted, guesser->at_a_root);
  read = tokens_drafted(guesser->drafted, &text);
  hdcc_stream_truncate(guesser->drafted, (uint32_t)read);
  while (read < text.length) {
    uint32_t tokens[TOKENS_A_CALL];
    hdcc_feed feed = {guesser->drafted, tokens, smaller(TOKENS_A_CALL, text.length - read),
                      .logits = guesser->draft_logits};
    for (size_t i = 0; i < feed.count; i++) tokens[i] = token_in(&text, read++);
    feed.wanted = read == text.length;
    if (hdcc_advance(g->drafting, &feed, 1)) return false;
  }
  if (!node->parent && guesser->draft->largest_state)
    replace_by_copy(&guesser->at_a_root, guesser->drafted);
  return true;
}

/* The root starts from the model's own state, and any other node from its parent's guessed one. */
static void run_draft_mesh(const guessing *g, guess_node *node) {
  hdcc_guesser *guesser = g->guesser;
  const size_t width = guesser->model->info.width;
  guess_node *parent = node->parent;
  if (parent && !parent->stepped) run_draft_mesh(g, parent);
  const hdcc_stream *stream = g->reply->stream;
  hdcc_draft_step(g->workspace,
                  parent ? guesser->guessed_states + (size_t)(parent - guesser->nodes) * width
                         : guesser->state_before_root,
                  parent ? parent->token : read_u32(token_of(stream, stream->position - 1)),
                  node->token, guesser->guessed_states + (size_t)(node - guesser->nodes) * width,
                  guesser->draft_logits);
  node->stepped = true;
}

size_t hdcc_draft_steps(const guessing *g, const guess_node *node) {
  const hdcc_guesser *guesser = g->guesser;
  const size_t position = g->reply->stream->position;
  if (!guesser->drafts) return 0;
  if (guesser->draft) {
    const size_t unread = position - smaller(position, guesser->drafted->position);
    return 1 + (unread + node->depth) / TOKENS_A_STEP;
  }
  size_t steps = 1;
  while ((node = node->parent) && !node->stepped) steps++;
  return position && guesser->next_start == position ? steps : 0;
}

void hdcc_offer_from_draft(const guessing *g, guess_node *node) {
  hdcc_guesser *guesser = g->guesser;
  const hdcc_model_info *info = &guesser->model->info;
  const hdcc_model *draft = guesser->draft;
  node->asked = true;
  if (!draft)
    run_draft_mesh(g, node);
  else if (!(guesser->drafts = run_draft_model(g, node)))
    return;

  /* A mesh is fitted to give the chance of being the model's likeliest token. For a draft model,
   * that is nearer its softmax at a temperature of 0.64. Sampling flattens both. */
  hdcc_model_workspace *workspace = draft ? g->drafting : g->workspace;
  const uint32_t temperature = (draft ? 42000 : 1 << 16) + g->reply->temperature / 2;
  const uint32_t count = draft ? draft->info.vocabulary : info->draft_count + 1;
  uint64_t total;
  const size_t listed =
      hdcc_list_likely(workspace, guesser->draft_logits, count, temperature, DRAFT_OFFERS, &total);
  offer *found = node->offer_count ? node->offers : NULL;
  float share_of_found = 0;
  for (const candidate *c = workspace->candidates; c < workspace->candidates + listed; c++) {
    uint32_t token = token_ranked(c->rank);
    if (token >= (draft ? info->vocabulary : info->draft_count)) continue;
    token = draft ? token : info->draft_tokens[token];
    const float share = (float)c->weight / (float)total;
    if (found && found->token == token)
      share_of_found = share;
    else
      node->offers[node->offer_count++] =
          (offer){token, c->weight == TOP_WEIGHT ? DRAFTS_BEST : DRAFTS_OTHER, .prior = share};
  }
  if (!found || found->kind == FORCED) return;

  /* A draft model has read the text, so lookup tells it less than it tells a mesh. */
  const float news = (draft ? 0.2f : 0.7f) * lookup_prior(node->match);
  for (size_t i = 1; i < node->offer_count; i++) node->offers[i].prior *= 1 - news;
  found->kind = LOOKUP_WITH_DRAFT + lookup_kind(node->match);
  found->prior = share_of_found + (1 - share_of_found) * news;
}
