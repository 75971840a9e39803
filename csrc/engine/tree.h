/* A tree of tokens that one pass checks: a stream's next token, and guesses at those after it. */
#ifndef HDCC_TREE_H
#define HDCC_TREE_H

#include "model.h"

#pragma GCC visibility push(hidden)

enum { MOST_NODES = 1 + HDCC_MOST_GUESSES };

/* The nodes are in depth-first order, from the root, and a node's position is the root's plus its
 * depth. Each writes its place in the stream's own pages, over what an earlier branch left there.
 * So whenever a node runs, the places before its own hold its ancestors: with the depths
 * 0 1 2 2 1 2, the fourth node overwrites the third, and the fifth the second.
 *
 * The pass moves the stream over the root alone. The journal keeps what each operation with a
 * history was given at the other nodes, so that the stream can then follow any branch without the
 * weights, and never has to go back. */
typedef struct {
  size_t count;
  uint32_t tokens[MOST_NODES];
  uint8_t depths[MOST_NODES];
  uint8_t *journal; /* NULL until a tree needs one; then a spare state, and a record a guess */
} token_tree;

/* Makes the journal, if the tree needs one. Returns whether there was memory. */
bool hdcc_prepare_journal(const hdcc_model *model, token_tree *tree);
/* Runs a stage up to its last operation with a history, on a tile whose rows are the nodes of
 * `trees`, one tree after another. */
void hdcc_run_over_trees(tile *t, const hdcc_model *model, const stage *s,
                         const token_tree *const *trees, const hdcc_threads *threads);
/* Moves the stream over a node whose parent it ends with. Returns whether there was memory. */
bool hdcc_take_node(hdcc_model_workspace *workspace, hdcc_stream *stream, const token_tree *tree,
                    size_t node);

/* As hdcc_advance. With `trees`, each feed has its tree's tokens, and all fit in one tile. */
hdcc_status hdcc_advance_trees(hdcc_model_workspace *workspace, hdcc_feed *feeds,
                               const token_tree *const *trees, size_t count);

#pragma GCC visibility pop
#endif
