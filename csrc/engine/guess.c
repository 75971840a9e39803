/* Grows each reply's tree of guesses, likeliest node first, for as long as that pays.
 *
 * Decoding waits for the weights, so a pass of n tokens takes about 1 + n * `token` of the time
 * that fetching them does. A guess is checked if its chance of being used is more than the tokens
 * that its time would otherwise give. So guessing fades out under load, and on text where it fails.
 */
#include "../platform/float_environment.h"
#include "guesser.h"

static const hdcc_costs USUAL_COSTS = {.token = 0.08f, .draft_step = 0.06f};
/* A guess must be worth so many times its cost, since both are estimates. */
static const float MARGIN = 1.15f;
/* A prior counts as so many guesses that held, and so many that missed. */
static const float PRIOR_WEIGHT = 2;
/* The draft is not asked where a guess that costs nothing has this chance. */
static const float SURE_ENOUGH = 0.7f;
/* A draft may catch up with a long text in this share of the time since it last ran. */
static const float SHARE_FOR_CATCHING_UP = 0.4f;

/* The tokens that a pass is expected to give, and its time. */
typedef struct {
  hdcc_costs costs;
  float tokens, time;
  size_t room; /* for guesses */
} outlook;

static bool pays(const outlook *pass, float tokens, float time) {
  return tokens * pass->time > MARGIN * time * pass->tokens;
}

/* Scales each offer's odds by how its kind has fared against its priors. */
static void read_records(const hdcc_guesser *guesser, guess_node *node) {
  for (offer *o = node->offers; o < node->offers + node->offer_count; o++) {
    const guess_record *r = &guesser->records[o->kind];
    const float holds = o->prior * (r->held + PRIOR_WEIGHT) / (r->expected_held + PRIOR_WEIGHT);
    const float misses =
        (1 - o->prior) * (r->missed + PRIOR_WEIGHT) / (r->expected_missed + PRIOR_WEIGHT);
    o->chance = holds / (holds + misses);
  }
}

static void add_node(const guessing *g, guess_node *parent, uint32_t token, float reach) {
  guess_node *node = &g->guesser->nodes[g->guesser->tree.count++];
  *node = (guess_node){token, parent ? parent->depth + 1 : 0, .parent = parent, .reach = reach};
  hdcc_offer_freely(g, node);
  read_records(g->guesser, node);
}

/* Taking an offer, or with none, asking the draft. */
typedef struct {
  guess_node *node;
  const offer *taken;
  float tokens;
} move;

static bool is_worth_asking(const guessing *g, const guess_node *node, const outlook *pass) {
  const hdcc_guesser *guesser = g->guesser;
  if (node->asked || (node->offer_count && node->offers[0].chance >= SURE_ENOUGH)) return false;
  const size_t steps = hdcc_draft_steps(g, node);
  const float step = pass->costs.draft_step;
  /* A draft model reads each token once, however late, so only one step is this node's cost. */
  const float own = guesser->draft ? step : (float)steps * step;
  return steps && pays(pass, node->reach * guesser->usual, own + pass->costs.token) &&
         (float)steps * step - own <= SHARE_FOR_CATCHING_UP * (float)(guesser->passes_unasked + 1);
}

static move best_move(const guessing *g, const outlook *pass) {
  hdcc_guesser *guesser = g->guesser;
  move best = {0};
  for (guess_node *node = guesser->nodes; node < guesser->nodes + guesser->tree.count; node++) {
    if (node->depth >= g->reply->most || node->reach <= best.tokens) continue;
    /* Where the draft is worth asking, it is heard before lookup's offer is taken. */
    if (is_worth_asking(g, node, pass)) {
      if (node->reach * guesser->usual > best.tokens)
        best = (move){node, NULL, node->reach * guesser->usual};
      continue;
    }
    for (const offer *o = node->offers; o < node->offers + node->offer_count; o++) {
      const float tokens = node->reach * o->chance;
      if (tokens > best.tokens && pays(pass, tokens, pass->costs.token) &&
          !child_of(guesser, node, o->token))
        best = (move){node, o, tokens};
    }
  }
  return best;
}

/* Lists a node and its descendants. Its likeliest child goes last, where the pages will keep it. */
static size_t lay_out_tree(hdcc_guesser *guesser, guess_node *node, size_t row) {
  guesser->tree.tokens[row] = node->token, guesser->tree.depths[row] = (uint8_t)node->depth;
  node->row = row++;
  for (guess_node *other = guesser->nodes + guesser->tree.count; --other > node;)
    if (other->parent == node) row = lay_out_tree(guesser, other, row);
  return row;
}

static void grow_tree(const guessing *g, outlook *pass) {
  hdcc_guesser *guesser = g->guesser;
  hdcc_reply *reply = g->reply;
  const size_t room = guesser->model->info.context - reply->stream->position;
  guesser->tree.count = reply->draft_steps = 0, guesser->at = NULL;
  add_node(g, NULL, reply->token, 1);
  for (move next; pass->room && guesser->tree.count < room && (next = best_move(g, pass)).node;)
    if (next.taken) {
      add_node(g, next.node, next.taken->token, next.tokens);
      pass->tokens += next.tokens, pass->time += pass->costs.token, pass->room--;
    } else {
      reply->draft_steps += (uint32_t)hdcc_draft_steps(g, next.node);
      hdcc_offer_from_draft(g, next.node);
      read_records(guesser, next.node);
      pass->time += pass->costs.draft_step;
    }
  lay_out_tree(guesser, guesser->nodes, 0);
  if (!hdcc_prepare_journal(guesser->model, &guesser->tree)) guesser->tree.count = 1;
  reply->guesses = (uint32_t)guesser->tree.count - 1;
  guesser->unchecked = true, guesser->start = reply->stream->position;
  /* A draft that has been failing is tried again in time. */
  guesser->passes_unasked = reply->draft_steps ? 0 : guesser->passes_unasked + 1;
  if (!reply->draft_steps && guesser->usual < 0.5f) guesser->usual += 0.004f;
}

hdcc_status hdcc_guess(hdcc_model_workspace *workspace, hdcc_model_workspace *drafting,
                       hdcc_reply *replies, size_t count, const hdcc_costs *costs) {
  const hdcc_status status = hdcc_check_replies(workspace, replies, count);
  if (status) return status;
  for (const hdcc_reply *reply = replies; reply < replies + count; reply++) {
    if (reply->forced_count && !reply->forced) return HDCC_BAD_ARGUMENT;
    if (reply->guesser->draft && (!drafting || drafting->model != reply->guesser->draft))
      return HDCC_BAD_STATE;
    for (size_t i = 0; i < reply->forced_count; i++)
      if (reply->forced[i] >= workspace->model->info.vocabulary) return HDCC_BAD_TOKEN;
  }
  float_environment callers;
  take_float_environment(&callers);
  outlook pass = {costs ? *costs : USUAL_COSTS, (float)count, .room = HDCC_MOST_GUESSES};
  pass.time = 1 + (float)count * pass.costs.token;
  for (hdcc_reply *reply = replies; reply < replies + count; reply++)
    grow_tree(&(guessing){reply->guesser, reply, workspace, drafting}, &pass);
  set_float_environment(&callers);
  return HDCC_OK;
}
