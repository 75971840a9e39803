/* The whole fast engine, written once. A kernel file includes this last, having defined:
 *   KERNEL_SET and KERNEL_NAME      its symbol, and its name in $HDCC_ISA
 *   BLOCK_ROWS and BLOCK_VECTORS    the sums that fit in its registers (at least 3 by 2)
 *   ACTIVATION_OFFSET               128 if dot_bytes wants unsigned activations, else 0
 *   HAS_7_BIT_DOT, if it is 1       dot_7_bit, dot_to_halves and from_nibbles, for up to 7 bits
 *   HAS_LOOK_UP, if it is 1         look_up, as one instruction, for a trellis code
 *   HAS_WIDE_LOOK_UP, if it can     whether this CPU has wide_look_up, which is faster still
 *   dot_bytes, dot_halves           and any of primitives.h that it can do better */
#include "primitives.h"
#include "rows.h"

#include "../ops/families/curves.h"
#include "../ops/families/elementwise.h"
#include "../ops/families/softmax.h"
#include "../ops/families/memories.h"
#include "../ops/families/activations.h"
#include "../ops/families/squares.h"
#define WITH_OPERATIONS
#include "../ops/table.h"

#include "../engine/boundary.h"
#include "../engine/logits.h"

#define KERNEL_OF(NAME, name) run_##name,
__attribute__((visibility("hidden"))) const kernel_set KERNEL_SET = {
    KERNEL_NAME,
    LANES,
    PANEL_WIDTH,
    ACTIVATION_OFFSET,
    HAS_7_BIT_DOT,
    admit,
    emit,
    weigh_logits,
    softmax_total,
    mask_logits,
    HAS_LOOK_UP ? sum_trellis : NULL,
    {EACH_OPERATION(KERNEL_OF)}};
