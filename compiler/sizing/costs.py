"""What compiling to a size will take on this machine. The factors were fitted to real runs."""

import timeit
from typing import Any

import numpy as np

from .pipeline import Sizer
from .search import Gate

SIDE = 768
EXPECTED_TRIES = 2
MESH_BITS = 3.3
"""Below so many bits a weight, a plan with meshes is usually tried too."""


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
    products = {
        "writing": 3000 + 0.4 * (fitted + validated),
        "probing": 6000 + 5 * probed,
        "quantising": tries * (10_000 + 4 * fitted + 2 * validated),
    }
    widths = 8 * a.width + 6 * a.hidden
    of_a_block = 8 * probed * a.width + 40 * a.width**2
    return {
        "stages": {stage: count * weights * rate for stage, count in products.items()},
        "memory_bytes": 3 * weights + 4 * max(fitted, 3 * probed) * widths,
        "disk_bytes": sizer.native.depth * of_a_block
        + tries * (8 * fitted * a.width + 3 * weights),
    }
