/* The whole fast engine, written once. A kernel file includes this last, having defined:
 *   KERNEL_SET and KERNEL_NAME      its symbol, and its name in $HDCC_ISA
 *   BLOCK_ROWS and BLOCK_VECTORS    the sums that fit in its registers (at least 3 by 2)
 *   OPERAND_OFFSET                  128 if dot_bytes wants unsigned operands, else 0
 *   HAS_SEVENS, if it is 1          dot_sevens and from_nibbles, for weights of at most 7 bits
 *   dot_bytes, dot_halves           and any of primitives.h that it can do better */
#include "primitives.h"

#include "elementwise.h"
#include "memories.h"
#include "narrow.h"
#include "project.h"

#include "boundary.h"

static void operate(tile *t, const operation *op) {
  static void (*const OPERATIONS[OPCODES])(tile *, const operation *) = {
      [OP_GATHER] = gather,
      [OP_CONCATENATE] = concatenate,
      [OP_ADD] = add,
      [OP_CLIP] = clip,
      [OP_RELU] = relu,
      [OP_BIND] = bind_rows,
      [OP_LAG] = remember,
      [OP_PREFIX_MEAN] = remember,
      [OP_DECAY] = remember,
      [OP_NARROW] = narrow,
      [OP_NORMALISE] = normalise,
      [OP_FIRST] = select_first,
  };
  OPERATIONS[op->code](t, op);
}

__attribute__((visibility("hidden"))) const kernel_set KERNEL_SET = {
    KERNEL_NAME, LANES, PANEL_WIDTH, OPERAND_OFFSET, HAS_SEVENS, admit, operate, project, emit};
