"""The fast engine overwrites values and applies clips early. Neither may change a bit."""

import numpy as np
import pytest
from hdcc.runtime import kernel_sets, load
from hdcc.runtime.format.ir import Opcode, to_planes

from ..random_programs import Builder


def tangled(seed):
    """Chains of one width that also read, slice and join earlier links; all reach the output."""
    b = Builder(seed, (7, 16, 56, 70)[seed % 4])
    b.header, width = (0, 26), b.width(0)
    links = [0]

    def earlier():
        return b.pick(links[-2:] if b.rng.random() < 0.7 else links)

    def clip(a):
        return b.push(Opcode.CLIP, b.width(a), a, bits=b.pick((24, 25)))

    def relu(a):
        return b.push(Opcode.RELU, b.width(a), a)

    def pair(code):
        return lambda a: b.push(code, width, *b.rng.permutation([a, earlier()]).tolist())

    def joined(a):
        both = b.push(Opcode.CONCATENATE, 2 * width, a, earlier())
        both = (int, clip, relu)[b.pick((0, 1, 2))](both)
        return b.push(Opcode.GATHER, width, both, indices=np.arange(width) + b.pick(range(width)))

    def projected(a):
        weights = b.rng.integers(-8, 8, (width, width))
        zeros, addend = np.zeros(width), b.pick(links[1:] or [0])
        narrow = {"bits": 8, "centre_shift": 0, "escape": 19, "centres": zeros, "gains": zeros}
        operand = b.push(Opcode.NARROW, width, a, **narrow)
        if b.operations[addend].code is not Opcode.PROJECT:
            addend = b.push(Opcode.ADD, width, addend, 0)
        rows = {"multipliers": zeros + 200, "exponents": zeros - 13}
        return b.push(
            Opcode.PROJECT, width, operand, addend, bits=4, planes=to_planes(weights, 4), **rows
        )

    makers = [pair(code) for code in (Opcode.ADD, Opcode.BIND, Opcode.NORMALISE, Opcode.FIRST)]
    makers += [joined, projected, lambda a: b.push(Opcode.LAG, width, clip(a), tokens=3)]
    for _ in range(8):
        links.append(makers[b.pick(range(len(makers)))](earlier()))
        for step in (clip, relu)[: b.pick((0, 1, 2))]:
            result = step(links[-1])
            if b.rng.random() < 0.7:
                links.pop()
            links.append(result)
    read = {argument for op in b.operations for argument in op.arguments}
    total = 0
    for loose in sorted(set(links) - read):
        total = b.push(Opcode.ADD, width, total, loose)
    return b.data()


@pytest.mark.parametrize("seed", range(200))
def test_a_tangle_of_elementwise_operations_agrees(seed):
    literal = load(tangled(seed), "literal")
    x = np.random.default_rng(seed).uniform(-3, 3, (31, literal.width)).astype(np.float32)
    expected = literal(x).tobytes()
    for isa in kernel_sets():
        assert load(literal.data, isa=isa)(x).tobytes() == expected, isa
