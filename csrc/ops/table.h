/* Every operation, in the order of their codes. A new one is a file in this folder, and a line in
 * each of the two lists here.
 *
 * An operation's file is read twice over. With RULES defined, rules.c takes its description, which
 * the loader follows: see rules.h. Without, each kernel set takes its `run_` function. Nothing has
 * a default, so a file that lacks its type, its range or its kernel does not compile. */
#ifndef EACH_OPERATION
#define EACH_OPERATION(X)             \
  X(INPUT, input)                     \
  X(CONSTANT, constant)               \
  X(GATHER, gather)                   \
  X(CONCATENATE, concatenate)         \
  X(ADD, add)                         \
  X(CLIP, clip)                       \
  X(RELU, relu)                       \
  X(BIND, bind)                       \
  X(LAG, lag)                         \
  X(PREFIX_MEAN, prefix_mean)         \
  X(DECAY, decay)                     \
  X(NORMALISE, normalise)             \
  X(FIRST, first)                     \
  X(NARROW, narrow)                   \
  X(PROJECT, project)                 \
  X(RMS_NORM, rms_norm)               \
  X(HADAMARD, hadamard)               \
  X(QUANTISE, quantise)               \
  X(ACTIVATE, activate)               \
  X(POSITION, position)               \
  X(ROPE, rope)                       \
  X(ATTEND, attend)                   \
  X(DELTA_RULE, delta_rule)           \
  X(CONVOLVE, convolve)               \
  X(SPLINE, spline)                   \
  X(PROJECT_TRELLIS, project_trellis) \
  X(ROUTE, route)                     \
  X(EXPERTS, experts)                 \
  X(STATE_SPACE, state_space)
#endif

#ifdef WITH_OPERATIONS
#include "input.h"
#include "constant.h"
#include "gather.h"
#include "concatenate.h"
#include "add.h"
#include "clip.h"
#include "relu.h"
#include "bind.h"
#include "lag.h"
#include "prefix_mean.h"
#include "decay.h"
#include "normalise.h"
#include "first.h"
#include "narrow.h"
#include "project.h"
#include "rms_norm.h"
#include "hadamard.h"
#include "quantise.h"
#include "activate.h"
#include "position.h"
#include "rope.h"
#include "attend.h"
#include "delta_rule.h"
#include "convolve.h"
#include "spline.h"
#include "project_trellis.h"
#include "route.h"
#include "experts.h"
#include "state_space.h"
#endif
