/* A guesser: the tree that it is growing, its sources' state, and the record of its guesses. Its
 * chances are floating point, since no choice of guesses can change a reply. */
#ifndef HDCC_GUESSER_H
#define HDCC_GUESSER_H

#include "tree.h"

#pragma GCC visibility push(hidden)

/* A draft offers up to so many tokens at a node, and lookup one more. */
enum { DRAFT_OFFERS = 5 };

/* Guesses of one kind share a record. Lookup's kinds are by the length of its match, and by whether
 * the draft was asked too. */
enum {
  FORCED,
  DRAFTS_BEST,
  DRAFTS_OTHER,
  LOOKUP_ALONE,
  LOOKUP_WITH_DRAFT = LOOKUP_ALONE + 3,
  KINDS = LOOKUP_WITH_DRAFT + 3
};

/* A token that may follow a node. */
typedef struct {
  uint32_t token;
  int kind;
  float prior, chance; /* that it holds if the node does: before and after the record is read */
} offer;

/* The text before `end` ends with the same `length` tokens as the text up to a node. */
typedef struct {
  size_t end, length;
} text_match;

typedef struct guess_node {
  uint32_t token;
  size_t depth, row;         /* the row is its place in depth-first order */
  struct guess_node *parent; /* NULL for the root */
  float reach;               /* the chance that the reply gets here */
  text_match match;
  bool forced;  /* it and its ancestors are tokens that the reply must have */
  bool asked;   /* the draft has made its offers */
  bool stepped; /* the draft mesh has worked out its state */
  size_t offer_count;
  offer offers[DRAFT_OFFERS + 1];
} guess_node;

/* How many guesses held and missed, and how many their priors expected to. */
typedef struct {
  float held, missed, expected_held, expected_missed;
} guess_record;

struct hdcc_guesser {
  const hdcc_model *model, *draft;
  hdcc_options options;

  guess_node nodes[MOST_NODES]; /* in the order in which they were chosen */
  token_tree tree;
  bool unchecked;            /* the tree was grown for the next check */
  const hdcc_stream *stream; /* of the last check */
  const float *logits;       /* of that check's rows */
  const guess_node *at;      /* where the reply is in the tree; NULL once it has left it */
  size_t start;              /* the root's position */

  /* What the next root inherits from the node at which the reply left the tree. */
  size_t next_start; /* 0 if nothing */
  text_match next_match;

  guess_record records[KINDS];
  float usual;            /* how often the draft's likeliest token holds */
  size_t passes_unasked;  /* since the draft last took a step */
  bool drafts;            /* it has a draft, and that has not failed */
  hdcc_stream *drafted;   /* the draft model's: the text, and then some branch */
  hdcc_stream *at_a_root; /* a copy of that, to go back to if the draft model has a state */
  float *draft_logits;
  /* Rows of the model's width, for the draft mesh. */
  float *checked_states, *guessed_states, *state_before_root;
};

/* What choosing one reply's guesses is given. */
typedef struct {
  hdcc_guesser *guesser;
  hdcc_reply *reply;
  hdcc_model_workspace *workspace, *drafting;
} guessing;

/* What hdcc_guess and hdcc_check both refuse. */
hdcc_status hdcc_check_replies(const hdcc_model_workspace *workspace, const hdcc_reply *replies,
                               size_t count);
/* Sets the node's match, and offers the token that is forced or that lookup finds, if any. */
void hdcc_offer_freely(const guessing *g, guess_node *node);
/* The steps that the draft would take to make its offers at the node; 0 if it cannot. */
size_t hdcc_draft_steps(const guessing *g, const guess_node *node);
/* Adds the draft's offers to the node's, and weighs lookup's against them. */
void hdcc_offer_from_draft(const guessing *g, guess_node *node);

static inline guess_node *child_of(hdcc_guesser *guesser, const guess_node *node, uint32_t token) {
  for (guess_node *other = guesser->nodes; other < guesser->nodes + guesser->tree.count; other++)
    if (other->parent == node && other->token == token) return other;
  return NULL;
}

#pragma GCC visibility pop
#endif
