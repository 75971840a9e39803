/* A loaded model, and a stream of it. A model is a list of stages, each a program: the embedding's
 * tables, an entry, one for each block or mesh, the head's slices of the vocabulary, and any
 * experts. */
#ifndef HDCC_MODEL_H
#define HDCC_MODEL_H

#include "../ops/rules.h"

/* A stage with a sliding window keeps its history in pages that are freed as the window passes. */
typedef enum { LASTING, SLIDING, PAGE_KINDS } page_kind;

typedef struct stage {
  hdcc_program *program;
  uint64_t file_at;
  page_kind page_kind;
  size_t state_at, page_at; /* in a stream's state, and in each of its pages of that kind */
  size_t record_at;         /* in each record of a tree's journal */
  uint32_t first_token;     /* of a table or a slice of the head */
} stage;

struct hdcc_model {
  hdcc_model_info info;
  hdcc_options options;
  void *weights; /* most stages' packed tables, together so that they fill huge pages */
  const stage *entry, *heads, *end;
  const stage *experts_end;         /* the experts begin at `end` */
  const stage *tables, *tables_end; /* the head's own, where they are tied */
  stage draft;                      /* its program is NULL if the file has none */
  size_t state_size, page_size[PAGE_KINDS], saved_token_size[PAGE_KINDS];
  size_t carried_size; /* of the states that cannot be wound back, such as the gated delta rule's */
  size_t largest_state; /* of one stage; 0 if no operation has a state */
  uint64_t record_size; /* of one node, in a tree's journal */
  state_header fresh;
  stage stages[];
};

/* A copy of a stream's state, from which it can go on again. */
typedef struct {
  uint32_t position; /* 0 if there is none */
  uint8_t *state;    /* a block, which copies of the stream share */
} snapshot;

enum { SNAPSHOT_ASKED_FOR, SNAPSHOT_GONE_BACK_TO, SNAPSHOTS };

/* The KV cache only grows at its end, a page at a time, so that going back is a change of length. A
 * page has PAGE_TOKENS token ids, then the history of each operation that keeps one. A mesh's
 * memory cannot be wound back: its history is its inputs, from which it is worked out again.
 *
 * A carried state has no history either. Going back puts it at the last snapshot before, or the
 * start, and the next call first takes the tokens since then through the model again.
 *
 * A sliding page is kept only while a window needs it: that at the stream's end, or a short way
 * back from there, or at a snapshot. Going back to where one is missing is as for a carried state.
 *
 * Copies of a stream share its pages, and a stream copies a shared page before it writes there.
 * Two streams that share a lasting page also share every one before it. */
struct hdcc_stream {
  const hdcc_model *model;
  hdcc_options options;
  uint32_t position;
  uint32_t settled; /* the tokens that the carried states have taken; if there are none, all */
  snapshot snapshots[SNAPSHOTS];
  bool stale;                  /* the other memories in `state` are not those of `settled` */
  bool claimed;                /* by the call that is checking its sequences */
  const hdcc_guesser *guesser; /* whose tree it is in, until something else moves it */
  size_t page_count;
  uint8_t **pages[PAGE_KINDS]; /* blocks, or NULL; each table has room for the model's context */
  uint8_t *state;              /* each stage's, in order */
};

/* What one thread needs to take a tile through every stage. The stages share its scratch. */
typedef struct lane {
  tile t;
  uint8_t *residuals[TILE_ROWS];
  uint8_t *buffer; /* of the stage's values */
} lane;

typedef struct {
  _Alignas(2 *
           ALIGNMENT) atomic_size_t rows; /* the call's rows that have updated the stage's state */
} stage_turn;

typedef struct {
  uint64_t rank; /* the distance below the top logit, then the token */
  uint64_t weight;
} candidate;

struct hdcc_model_workspace {
  const hdcc_model *model;
  hdcc_threads threads;
  stage_turn *turns;     /* for each stage */
  uint8_t **scratch;     /* for each thread */
  candidate *candidates; /* for sampling, as the next three are: one for each token */
  float *adjusted;
  uint32_t *counts;
  float *peaks;        /* one for each run of logits */
  uint8_t *draft_rows; /* the draft mesh's input, and then its output */
  lane *lanes[];       /* for each thread */
};

/* From the entry on, this goes through the stages that run, with the experts, then the draft, and
 * ends in NULL. */
static inline const stage *next_to_run(const hdcc_model *model, const stage *s) {
  if (s == &model->draft) return NULL;
  return s + 1 < model->experts_end ? s + 1 : model->draft.program ? &model->draft : NULL;
}

static inline bool has_experts(const hdcc_model *model) { return model->end < model->experts_end; }

static inline uint8_t *token_of(const hdcc_stream *stream, size_t position) {
  return stream->pages[LASTING][position / PAGE_TOKENS] + 4 * (position % PAGE_TOKENS);
}

/* The first page that the sliding window needs, to go on from so many tokens. */
static inline size_t first_in_window(const hdcc_model *model, size_t tokens) {
  return (tokens - smaller(tokens, model->info.window)) / PAGE_TOKENS;
}

#pragma GCC visibility push(hidden)
/* Lets the stream write from its settled tokens up to `end`, in pages of its own. Returns whether
 * there was memory. */
bool hdcc_stream_reserve(hdcc_stream *stream, size_t end);
/* The same, with sliding pages only for some tokens. */
bool hdcc_stream_make_room(hdcc_stream *stream, size_t end, size_t sliding_first,
                           size_t sliding_end);
/* Releases the pages past the stream's position. */
void hdcc_stream_trim(hdcc_stream *stream);
/* Releases the sliding pages that no window needs any more. */
void hdcc_stream_slide(hdcc_stream *stream);
/* Sets one of the stream's snapshots to its state. Returns whether there was memory. */
bool hdcc_take_snapshot(hdcc_stream *stream, int which);
#pragma GCC visibility pop

#endif
