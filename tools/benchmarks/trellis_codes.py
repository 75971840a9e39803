"""Trains the levels of the trellis codes on normal weights, and writes them into the compiler.

    python -m hdcc.tools.benchmarks.trellis_codes [BITS]...

This is Lloyd's algorithm with momentum: search, then move each level by its weights' mean error.
It finds only a local best, so it starts several times, and the worse half drops out each round.
Every file holds its own levels, so new ones change no stored model.
"""

import json
import sys
from statistics import NormalDist

import numpy as np

from ...compiler.graph.ops import Doubles, Singles
from ...compiler.quantise.codebook import TRAINED_CODES, TRELLIS, Codebook, TrellisCode
from ...compiler.quantise.gptq import ldlq
from ...runtime.format.trellis import HALF_BITS, Bytes, branch_bits, in_bits, level_indices

WIDTH, ROWS, MEASURED_ROWS = 1024, 16, 512
STARTS, STEPS_A_ROUND, MOMENTUM = 8, 120, 0.9
NO_FEEDBACK = [np.eye(WIDTH, dtype=np.float32)]


def as_code(levels: Doubles, half_bits: int) -> TrellisCode:
    """From levels for weights of unit variance, with the finest step at which no sum wraps."""
    branches = np.arange(1 << (size := branch_bits(half_bits)))
    if size == 4:  # Both of the first two rows have the same index.
        levels = np.stack([0 * levels[0], levels[0] + levels[1], *levels[2:]])
    deviation = 128 / np.abs(levels).max(axis=1).max()
    while True:
        whole = np.rint(levels * deviation)
        own = whole[0, branches >> size - 4] + whole[1, branches & 15]
        low, high = own.min() + whole[2:].min(axis=1).sum(), own.max() + whole[2:].max(axis=1).sum()
        if max(-low, high, np.abs(whole).max(), np.abs(own).max()) <= 127:
            return TrellisCode(whole.astype(np.int8), round(deviation, 2), 0)
        deviation *= 0.99


def searched(code: TrellisCode, half_bits: int, weights: Singles) -> tuple[Doubles, Bytes]:
    """The errors, in units of the weights, and the branches."""
    bits, scaled = in_bits(half_bits), weights * np.float32(code.deviation)
    integers, branches = ldlq(
        scaled, np.full(len(scaled), bits), Codebook({bits: code}), NO_FEEDBACK
    )
    return (scaled - integers) / code.deviation, branches


def measured(code: TrellisCode, half_bits: int, seed: int) -> TrellisCode:
    weights = np.random.default_rng(seed).standard_normal((MEASURED_ROWS, WIDTH), np.float32)
    distortion = np.mean(searched(code, half_bits, weights)[0] ** 2)
    return code._replace(distortion=float(f"{distortion:.3g}"))


def start(half_bits: int, random: np.random.Generator) -> Doubles:
    """Normal quantiles, a fine step within each if there are bits for it, and random dither."""
    fine, levels = 1 << branch_bits(half_bits) - 4, np.zeros((4, 16))
    levels[0] = [1.05 * NormalDist().inv_cdf((n + 0.5) / 16) for n in range(16)]
    levels[1] = (np.arange(16) % fine - (fine - 1) / 2) * 0.22 / fine
    spread = random.uniform(0.3, 0.7, (2, 1)) * 2 ** (0.8 - half_bits / 10)
    levels[2:] = spread * random.uniform(-1, 1, (2, 16))
    return levels


def improve(levels: Doubles, half_bits: int, rate: float, random: np.random.Generator) -> float:
    """Changes the levels in place. Gives their distortion over the last half of the steps."""
    velocity, distortions = np.zeros_like(levels), []
    for _ in range(STEPS_A_ROUND):
        weights = random.standard_normal((ROWS, WIDTH), np.float32)
        errors, branches = searched(as_code(levels, half_bits), half_bits, weights)
        velocity *= MOMENTUM
        for row, indices in zip(velocity, level_indices(branches, half_bits), strict=True):
            totals = np.bincount(indices.ravel(), errors.ravel(), 16)
            row += totals / (np.bincount(indices.ravel(), minlength=16) + 1)
        levels += rate * velocity
        distortions.append(np.mean(errors**2))
    return float(np.mean(distortions[STEPS_A_ROUND // 2 :]))


def trained(half_bits: int) -> TrellisCode:
    random = np.random.default_rng(half_bits)
    rivals = [start(half_bits, random) for _ in range(STARTS)]
    for turn in range(STARTS.bit_length() + 1):
        # Rivals see the same weights, so that luck does not decide between them.
        rate = 1.0 if len(rivals) > 1 else 2.0 ** (STARTS.bit_length() - turn - 2) * 0.5
        rivals.sort(key=lambda own: improve(own, half_bits, rate, np.random.default_rng(turn + 1)))
        rivals = rivals[: max(1, len(rivals) // 2)]
    return measured(as_code(rivals[0], half_bits), half_bits, 0)


def main(wanted: list[str]) -> None:
    codes = dict(TRELLIS.codes)
    for half_bits in [round(2 * float(bits)) for bits in wanted] or HALF_BITS:
        code = codes[(bits := in_bits(half_bits))] = trained(half_bits)
        print(f"{bits} bits: {code.distortion * 4**bits:.3f} times the ideal squared error")
    lines = [
        json.dumps({"bits": bits} | code._asdict() | {"levels": code.levels.tolist()})
        for bits, code in sorted(codes.items())
    ]
    TRAINED_CODES.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main(sys.argv[1:])
