"""What compiling to a size will take on this machine. The factors were fitted to real runs."""

import timeit
from typing import Any

import numpy as np

from ..model.decoder import Attention
from ..model.probes import TOKENS_AT_ONCE
from .pipeline import Sizer
from .search import Gate
from .sensitivity import has_output_hessian

SIDE = 768
EXPECTED_TRIES = 2
MESH_BITS = 3.3
"""Below so many bits a weight, a plan with meshes is usually tried too."""
BASE_BYTES = 400_000_000
"""Python, its libraries, and what the allocator keeps."""


def seconds_a_product() -> float:
    """For one multiply-add of a large product of float32 matrices."""
    square = np.ones((SIDE, SIDE), np.float32)
    return min(timeit.repeat(lambda: square @ square, number=1, repeat=4)) / SIDE**3


def costs(sizer: Sizer, rate: float) -> dict[str, Any]:
    """The seconds of each stage, the memory and the disk, at `rate` seconds a multiply-add."""
    a, weights = sizer.native.architecture, sizer.overheads.weights
    fitted, probed, validated = (
        count * sizer.length for count in (sizer.fitted, sizer.probed, sizer.validated)
    )
    tries = EXPECTED_TRIES if isinstance(sizer.goal, Gate) else 1
    if (
        sizer.meshes
        and isinstance(sizer.goal, int)
        and sizer.goal < sizer.overheads.uniform(MESH_BITS)
    ):
        tries += 1
    shapes = sizer.overheads.shapes
    joint_rows = [rows for which, (rows, _) in shapes.items() if has_output_hessian(which, rows)]
    factoring = sum(rows**3 for rows in joint_rows)
    products = {
        "writing": (3000 + 0.4 * (fitted + validated)) * weights,
        "probing": (6000 + 5 * probed) * weights + 3.5 * factoring,
        "quantising": tries * ((10_000 + 4 * fitted + 2 * validated) * weights + 2 * factoring),
    }

    # The steps follow one another, so the peak is that of the largest. An engine holds at most a
    # byte for each weight. The steps in floating point hold one block, and its activations.
    attending = sum(isinstance(own, Attention) for own in a.attention)
    kv_cache = (fitted + validated) * attending * 4 * a.key_heads * a.head_width
    qkv = max(rows for which, (rows, _) in shapes.items() if which.name == "qkv")
    block = 8 * a.width * (qkv + a.width + 3 * a.intermediate_size)
    block += 40 * max(joint_rows, default=0) ** 2
    held = {
        "writing": weights + kv_cache,
        "probing": block + 4 * probed * (11 * a.intermediate_size + 10 * a.width + 5 * qkv),
        "quantising": block + 4 * fitted * (7.6 * a.intermediate_size + 7 * a.width + 3 * qkv),
        "measuring": weights + 12 * TOKENS_AT_ONCE * a.vocabulary,
    }
    of_a_block = 8 * probed * a.width + 40 * a.width**2
    of_a_try = 8 * fitted * a.width + 2 * weights
    return {
        "stages": {stage: count * rate for stage, count in products.items()},
        "memory_bytes": BASE_BYTES + round(max(held.values())),
        "disk_bytes": sizer.native.depth * of_a_block + tries * of_a_try + weights,
    }
