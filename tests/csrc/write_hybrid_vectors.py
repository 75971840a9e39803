"""How the vectors of carried states were drawn: `python -m tests.csrc.write_hybrid_vectors FOLDER`.

Add to them, and never replace them.
"""

import sys
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from hdcc.runtime.format.ir import Opcode
from hdcc.runtime.format.model_file import Role, encode_model

from .vector_format import ModelCase, comment
from .write_model_vectors import GATE, ONE, WILD, StageDraft, each_row, noise, shown, small_model


def associated(d, *given, key_heads=1, root=1483, code=Opcode.DELTA_RULE):
    shape = {"heads": d.width(given[3]), "key_heads": key_heads}
    shape |= {"key_width": d.width(given[1]) // key_heads, "epsilon_root": root}
    return d.push(code, d.width(given[2]), *given, **shape)


def convolved(d, source, weights, shift=0):
    weights = np.asarray(weights)
    return d.map(Opcode.CONVOLVE, source, taps=len(weights), shift=shift, weights=weights)


def bent(d, source, below=GATE, above=GATE, shift=24):
    return d.map(Opcode.SPLINE, source, shift=shift, below=below, above=above)


def from_rows(name, rows, root=1, code=Opcode.DELTA_RULE):
    """Each row is a query and a key of 2 channels, a value of 3, and the two shares."""
    d = StageDraft(9)
    given = [d.picked(0, range(*ends)) for ends in pairwise(accumulate((2, 2, 3, 1, 1), initial=0))]
    given[2] = d.times(given[2], [ONE, 1 << 30, -(1 << 30)], 0)
    d.picked(associated(d, *given, root=root, code=code), np.arange(9) % 3)
    return d.case(name).run(np.array(rows)).text


def association():
    rng = np.random.default_rng(0)

    def drawn(name, key_width, width, heads=1, key_heads=1, tokens=10, q32=False):
        d = StageDraft(8, seed=width)
        sizes = *[key_heads * key_width] * 2, heads * width, heads, heads
        given = [d.spread(0, size, 3 * i) for i, size in enumerate(sizes)]
        given = [d.q32(value, 29) for value in given] if q32 else given
        result = associated(d, *given, key_heads=key_heads)
        d.picked(result, np.linspace(0, heads * width - 1, 8).astype(int))
        case, x = d.case(name), rng.integers(-ONE // 2, ONE, (tokens, 8))
        case.input(x)
        case.output("q24")
        if key_width * width * heads < 300:
            case.state()
        return case.text

    yield comment("delta_rule: shared keys, arguments of each type, and runs of 64 columns.")
    yield drawn("shared", 3, 2, 6, 2, tokens=30)
    yield drawn("q32", 5, 3, 2, 2, q32=True)
    yield drawn("two-runs", 1, 67, 2)
    for key_width, width in (17, 15), (16, 33), (128, 128), (256, 16):
        yield drawn(f"head-{key_width}-{width}", key_width, width)

    yield comment("Shares at and past their ends, zero and tiny keys, and a zero query.")
    a, b, value = [ONE, 0], [-3, ONE], [ONE + 1, -77, 5]
    rows = [[*a, *a, *value, forget, write] for forget in (0, -9) for write in (0, 1, ONE, 2 * ONE)]
    rows += [
        [*b, 0, 0, *value, 1, ONE],
        [0, 0, *b, *value, ONE - 1, ONE],
        [*a, 1, -1, *value, 0, 9],
    ]
    rows += [[*a, *b, *value, ONE, 0], [*a, *b, 1, 0, 0, 2 * ONE, ONE]]
    yield from_rows("shares", rows) + from_rows("epsilon", rows, ONE)

    yield comment("Errors and sizes that are held; then sizes that halve, and that fade away.")
    huge = [[*a, 1, (-1) ** n * n, *[1 << 46] * 3, 0, ONE] for n in range(14)]
    erasing = [[*b, *key, 0, 0, 0, 0, ONE] for key in (a, b)] * 8
    yield from_rows("held", huge + erasing + [[*b, *a, *value, ONE - 300, 0]] * 5)
    yield from_rows("halving", [[*b, *a, *([1 << 34] * 3), 0, ONE], *erasing])

    yield comment("The largest sums: every element of the key alike, and full cells.")
    d = StageDraft(2)
    keys, shares = d.picked(0, [0] * 256), d.constants([ONE])
    associated(d, keys, keys, d.times(0), d.zeros(1), shares)
    (case := d.case("flat")).input(np.array([[1 << 30, -(2**30) + 70], [-(1 << 30), 1 << 29]]))
    case.output("q24")
    yield case.text


def hybrid_block(width):
    d = StageDraft(width, 40, seed=5)
    normed = d.quantised(d.standardised(0), 16)
    mixed = convolved(d, d.mapped(normed, 10), d.rng.integers(-ONE, ONE, (4, 10)))
    mixed = d.map(Opcode.ACTIVATE, mixed, shift=24, curve=GATE)
    three = (d.picked(mixed, range(*ends)) for ends in ((0, 3), (3, 6), (6, 10)))
    recalled = associated(d, *three, *(bent(d, d.mapped(normed, 2)) for _ in range(2)))
    d.mapped(d.quantised(d.standardised(recalled, 2), 16), width)
    return d.stage(Role.BLOCK)


def hybrid_model():
    """A whole model of 7 tokens: a block that associates, one that attends, and a mesh."""
    stages = small_model(mesh=True)
    return encode_model([*stages[:3], hybrid_block(6), *stages[3:]], 7, 80, {})


def hybrids():
    yield comment("spline: the ends of pieces and of the curves, on both sides, and zero.")
    rows = [[0, 1, -1, 3, -3, 2], *[[1023, 1024, -1024, 16383, 16384, -16385]] * 3, *noise(3, 6)]
    scales = [1, 1, 1, 1, 255, 131, 255], [0, 10, 14, 20, 0, 5, 23]
    for shift, sides in (24, (GATE, -GATE)), (20, (WILD, GATE)), (30, (GATE, WILD)):
        d = StageDraft(6)
        bent(d, d.times(0), *sides, shift)
        yield each_row(f"spline-{shift}", d, rows, *scales)

    yield comment("convolve: ties, extreme weights, held values, trimmed sums, and the most taps.")
    for name, weights, shift in [
        ("ties", [[ONE // 2] * 6, [-ONE // 2, 1, 0, 3, ONE, ONE + 1]], 0),
        ("extreme", [[2**31 - 1] * 6, [-(2**31)] * 6, WILD[0, :6]], 4),
        ("long", noise(16, 6) << 9, 0),
    ]:
        d = StageDraft(6)
        convolved(d, d.times(0, [ONE, 1 << 30] * 3), weights, shift)
        yield shown(f"convolve-{name}", d, rows, *scales, 32).run(np.arange(18) % 7).stream().text

    yield comment("A whole hybrid. After a prompt, the tokens are those that were sampled.")
    case = ModelCase("hybrid", hybrid_model())
    yield case.write([0, 6, 3], 67, temperature=1.5, top_k=6, seed=3).stream().text


if __name__ == "__main__":
    for group in association, hybrids:
        Path(sys.argv[1], f"{group.__name__}.txt").write_text("".join(group()))
