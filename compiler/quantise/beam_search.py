"""Finds a path through the trellis whose levels lie close to a run of weights.

This is the M-algorithm: Viterbi's search, in which only the best 16 paths survive each step. Each
tries the two levels nearest its target, and carries its own error feedback. A path is one lane.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...runtime.literal.jit import jit
from ..graph.ops import Singles
from .lanes import (
    LANES,
    Lanes,
    bits_of,
    from_bits,
    lane_numbers,
    load,
    store,
    take,
    to_floats,
    to_ints,
)

Words = NDArray[np.int32]

BLOCK = 32
"""A path's feedback reaches to the end of the next block of so many columns. Then the best path
settles this block, and gives its feedback to the columns beyond. Paths that disagree drop out."""
PARTS = 2 * BLOCK // LANES
"""The vectors in two blocks."""
PLACES = 512
"""A target is looked up to the nearest half, from -128 to 128."""
OUT_OF_THE_RUNNING = 0x7E000000
"""The bits of a cost that no path reaches."""


class SearchTables(NamedTuple):
    """For each rate, by its half-bits. A weight's *branch* is the bits that end with its own,
    and are at least four; its *state* is the lowest four of them."""

    nearest: Words
    """[rate, the branch's bits from before, odd or even weight, place]. Each half is a branch, and
    above it the signed byte that this branch adds to the level."""
    earlier: Singles
    """[rate, 2, state]: what a weight adds to the level of the next one, and of the one after."""


@jit
def search(
    weights: Singles,
    targets: Singles,
    feedback: Singles,
    half_bits: int,
    tables: SearchTables,
    first_step: int,
    rounded: Singles,
    branches: NDArray[np.uint8],
) -> None:
    """Fills `rounded` and `branches` for a run of one strand. It starts `first_step` weights along
    the strand, and `branches` begins with the two before it. The rows of `feedback` are padded to
    whole vectors. `gptq.py` explains the rest."""
    count, lane, nearest = len(weights), lane_numbers(), tables.nearest[half_bits]
    to_next = load(tables.earlier, 2 * half_bits)
    to_one_after = load(tables.earlier, 2 * half_bits + 1)
    paths, keys = np.empty((count, LANES), np.int32), np.empty(LANES, np.int32)
    # Each path's feedback to this block and the next. Steps read one half and write the other.
    near, errors = np.zeros((2, LANES, 2 * BLOCK), np.float32), np.empty(LANES, np.float32)

    branch = (lane & 0) + branches[1]
    inherited = take(to_next, branch & 15) + tables.earlier[half_bits, 1, branches[0] & 15]
    cost = from_bits((lane > 0) & OUT_OF_THE_RUNNING)
    for start in range(0, count, BLOCK):
        stop, reach = min(start + BLOCK, count), min(2 * BLOCK, count - start)
        root, fed = lane, take(near, lane * 2 * BLOCK)
        for column in range(start, stop):
            odd = (first_step + column) & 1
            wanted = fed + (targets[column] - inherited)
            place = to_ints(min(max(wanted * 2 + PLACES // 2, 0), PLACES - 1))
            older = branch >> ((half_bits + odd) >> 1)
            pair = take(nearest, place + (older * 2 + odd) * PLACES)
            first, second = wanted - to_floats(pair << 16 >> 24), wanted - to_floats(pair >> 24)

            # A key is a cost, whose lowest bits name the parent and which of its pair was taken.
            key = _least_half(
                bits_of(cost + first * first) & -2 * LANES | lane,
                bits_of(cost + second * second) & -2 * LANES | (lane + LANES),
            )
            parent = key & (LANES - 1)
            taken, last_state = take(pair, parent) >> (key & LANES), take(branch, parent) & 15
            branch, level = taken & 255, to_floats(taken << 16 >> 24) + take(inherited, parent)
            inherited = take(to_next, branch & 15) + take(to_one_after, last_state)
            key = max(key, _beaten(key, (branch & 15) << 4 | last_state) & OUT_OF_THE_RUNNING)
            cost, root = from_bits(key), take(root, parent)
            store(keys, 0, key)
            store(paths, column, to_ints(level) << 16 | branch << 8 | parent)

            error = weights[column] - level
            store(errors, 0, error)
            old, following = (column & 1) * LANES, min(column + 1 - start, reach - 1)
            fed = take(take(near, (lane + old) * 2 * BLOCK + following), parent)
            fed = fed + error * feedback[column, start + following]
            for part in range(following // LANES, -(-reach // LANES)):
                shares = load(feedback, (column * feedback.shape[1] + start) // LANES + part)
                for path in range(LANES):
                    before = load(near, (old + (paths[column, path] & 255)) * PARTS + part)
                    store(near, (LANES - old + path) * PARTS + part, before + shares * errors[path])

        best, settled = keys.argmin(), max(start - BLOCK, 0)
        leader = (lane & 0) + best
        strayed = (root == take(root, leader)) ^ -1
        cost = from_bits(max(bits_of(cost - take(cost, leader)), strayed & OUT_OF_THE_RUNNING))
        for column in range(stop - 1, (settled if stop < count else 0) - 1, -1):
            step = paths[column, best]
            rounded[column], branches[2 + column], best = step >> 16, step >> 8 & 255, step & 255
        for column in range(settled, start):
            add_multiple(targets[stop:], weights[column] - rounded[column], feedback[column, stop:])
        for path in range(LANES):
            for part in range(path * PARTS, path * PARTS + PARTS // 2):
                store(near, part, load(near, part + PARTS // 2))
                store(near, part + PARTS // 2, to_floats(lane & 0))


@jit
def _least_half(some: Lanes, others: Lanes) -> Lanes:
    """The least 16 of 32 keys, in any order."""
    return min(_sorted(some), take(_sorted(others), lane_numbers() ^ (LANES - 1)))


@jit
def _sorted(keys: Lanes) -> Lanes:
    """Batcher's bitonic sort."""
    keys = _exchanged(keys, 1)
    keys = _exchanged(_exchanged(keys, 3), 1)
    keys = _exchanged(_exchanged(_exchanged(keys, 7), 2), 1)
    return _exchanged(_exchanged(_exchanged(_exchanged(keys, 15), 4), 2), 1)


@jit
def _exchanged(keys: Lanes, apart: int) -> Lanes:
    """Of two lanes whose numbers differ in the bits `apart`, the lower takes the lesser key."""
    partner = lane_numbers() ^ apart
    others, lower = take(keys, partner), partner > lane_numbers()
    return min(keys, others) & lower | max(keys, others) & (lower ^ -1)


@jit
def _beaten(keys: Lanes, states: Lanes) -> Lanes:
    """Which paths have merged with a better one."""
    beaten = keys & 0
    for apart in range(1, LANES):
        partner = lane_numbers() ^ apart
        beaten = beaten | (take(states, partner) == states) & (keys > take(keys, partner))
    return beaten


@jit
def add_multiple(total: Singles, factor: float, row: Singles) -> None:
    for column in range(len(total)):
        total[column] += factor * row[column]
