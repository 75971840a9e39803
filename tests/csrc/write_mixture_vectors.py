"""How the vectors of experts, sinks and Mamba-2's state were drawn.

`python -m tests.csrc.write_mixture_vectors FOLDER` writes them.
Add to them, and never replace them.
"""

import sys
from pathlib import Path

import numpy as np
from hdcc.runtime.format.ir import Opcode
from hdcc.runtime.format.model_file import Role, encode_model

from .vector_format import ModelCase, comment
from .write_hybrid_vectors import associated, from_rows
from .write_model_vectors import GATE, ONE, StageDraft, each_row, noise, shown, small_model, table


def routed(d, scores, chosen=1, among_all=0):
    return d.map(Opcode.ROUTE, scores, chosen=chosen, among_all=among_all)


def mixed(d, source, weights, first=0):
    return d.map(Opcode.EXPERTS, source, weights, first=first)


def expert(width, seed=0, shift=0):
    d = StageDraft(width, exponent=24, seed=seed)
    up = d.mapped(d.quantised(d.standardised(0), 8, 30), 9)
    down = d.mapped(d.quantised(d.map(Opcode.ACTIVATE, up, shift=24, curve=GATE), 16), width)
    d.times(down, ONE, shift)
    return d.stage(Role.EXPERT)


def mixture_model(weights=None, shift=0):
    """A whole model of 7 tokens, with two blocks of experts. The last expert is never used."""
    blocks = []
    for first, count in (0, 4), (4, 2):
        d = StageDraft(6, 40, seed=first)
        normed = d.standardised(0)
        scores = d.mapped(d.quantised(normed, 16), count, 16)
        given = routed(d, scores, count // 2, first // 4)
        mixed(d, normed, d.constants(weights[:count]) if weights else given, first)
        blocks.append(d.stage(Role.BLOCK))
    stages, experts = small_model(), [expert(6, seed, shift) for seed in range(7)]
    return encode_model([*stages[:3], *blocks, *stages[3:], *experts], 7, 80, {})


def summed(name, factors, shift):
    """The logits are a token's row, and the sum of experts that each multiply it by a factor."""
    entry, block, head = (StageDraft(3, 45) for _ in range(3))
    experts = [StageDraft(3, exponent=24) for _ in factors]
    entry.times(0), head.times(0)
    mixed(block, block.times(0), block.constants([ONE] * len(factors)))
    for own, factor in zip(experts, factors, strict=True):
        own.times(0, factor, shift)
    roles = Role.ENTRY, Role.BLOCK, Role.HEAD, *[Role.EXPERT] * len(factors)
    stages = map(StageDraft.stage, (entry, block, head, *experts), roles)
    embedding = table([[1, -2, 3], [255, -77, 0], [9000, -30000, 1]], 255, [0, 10, 22])
    return ModelCase(name, encode_model([embedding, *stages], 3, 3, {})).run(range(3)).text


def mixtures():
    yield comment("route: ties, gaps of one step, and gaps that leave a chosen expert no weight.")
    rows = [[0] * 6, [1, 2, 2, 1, 2, 0], [-1, 0, -1, 0, 0, -2], *[[9, -9, 4, 4, 0, 8]] * 4]
    scales = [1, 1, 1, 255, 177, 255, 255, 99, 3], [0, 0, 0, 4, 14, 17, 23, 3, 10]
    for chosen, among_all in (1, 0), (1, 1), (2, 0), (3, 1), (6, 0):
        d = StageDraft(6)
        routed(d, d.times(0), chosen, among_all)
        yield each_row(f"route-{chosen}-{among_all}", d, [*rows, *noise(2, 6)], *scales)
    d = StageDraft(6)
    d.picked(routed(d, d.spread(0, 131), 64, 1), [0, 15, 16, 64, 127, 128, 130])
    yield each_row("route-wide", d, noise(5, 6), 255, 3)

    yield comment("experts: routed, with weights of either sign and of zero, and large results.")
    case = ModelCase("experts", mixture_model())
    yield case.write([0, 6, 3], 40, temperature=1.5, top_k=6, seed=3).stream().text
    for name, shift in ("signed", 0), ("held", 30):
        case = ModelCase(f"experts-{name}", mixture_model([ONE, -ONE // 3, 0, 1], shift))
        yield case.run(np.arange(9) % 7).text

    yield comment("experts: sums whose order matters, and sums that are held on the way.")
    yield summed("experts-order", [ONE << 6, -ONE << 6, ONE // 3], 0)
    yield summed("experts-limit", [ONE, ONE, -ONE, 1 - ONE], 12)

    yield comment("attend: sinks far below the scores, among them, and past both their limits.")
    d = StageDraft(6)
    given = [d.spread(0, width, first) for first, width in enumerate((14, 2, 2))]
    sinks = d.constants([-(2**31), -9000, 0, 4096, 30 * 4096 - 1, 200_000, 2**31 - 1])
    d.attend(*given, sinks, heads=7, window=5)
    yield shown("sinks", d, noise(7, 6), 255, 2, 32).run(np.arange(20) % 7).stream().text

    yield comment("state_space: keys and queries of every length, and steps past both their ends.")
    for name, heads, key_heads, key_width, width in ("shared", 4, 2, 3, 2), ("long", 1, 1, 128, 67):
        d = StageDraft(8, seed=width)
        sizes = *[key_heads * key_width] * 2, heads * width, heads, heads
        given = [d.spread(0, size, 3 * i) for i, size in enumerate(sizes)]
        result = associated(d, *given, key_heads=key_heads, code=Opcode.STATE_SPACE)
        d.picked(result, np.linspace(0, heads * width - 1, 8).astype(int))
        x = d.rng.integers(-ONE, 2 * ONE, (12, 8)) >> d.rng.integers(0, 6, (12, 8))
        yield d.case(f"state-{name}").run(x).text
    rows = [[ONE, 0, 3, ONE, ONE + 1, -77, 5, 9, step] for step in (-1, 0, 1, ONE, 5 * ONE)]
    rows += [[0, 0, 0, 0, 1, 2, 3, 0, ONE], *[[1 << 46] * 7 + [0, 1 << 46]] * 3, rows[3]]
    yield from_rows("state-held", rows, code=Opcode.STATE_SPACE)


if __name__ == "__main__":
    Path(sys.argv[1], "mixtures.txt").write_text("".join(mixtures()))
