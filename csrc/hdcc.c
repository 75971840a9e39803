/* The library but for its kernel sets, as one translation unit, so that the C files of this one
 * folder are a whole build. CMake compiles the same files one by one instead. */
#include "platform/features.h"

#include "platform/blocks.c"
#include "platform/cpu.c"
#include "platform/memory.c"
#include "platform/pool.c"
#include "platform/sha256.c"
#include "platform/status.c"

#include "isa/dispatch.c"

#include "ops/rules.c"
#include "ops/weights.c"

#include "load/decode.c"
#include "load/draft.c"
#include "load/envelope.c"
#include "load/model.c"
#include "load/prepare.c"
#include "load/program.c"
#include "load/tokens.c"

#include "engine/adjust.c"
#include "engine/advance.c"
#include "engine/draft.c"
#include "engine/log_softmax.c"
#include "engine/plan.c"
#include "engine/ranking.c"
#include "engine/run.c"
#include "engine/sample.c"
#include "engine/saved_stream.c"
#include "engine/state.c"
#include "engine/stop_strings.c"
#include "engine/stream.c"
#include "engine/tap.c"
#include "engine/tile.c"
#include "engine/workspace.c"
