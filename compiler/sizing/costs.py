"""What compiling to a size will take on this machine. The factors were fitted to real runs."""

import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

from ..graph.ops import Array
from ..graph.products import product
from ..model.architecture import Attention
from ..model.passages import KV_CACHE_BYTES, LEAST_TOGETHER
from ..model.probes import TOKENS_AT_ONCE
from .pipeline import Sizer
from .search import Gate
from .sensitivity import has_output_hessian

SIDE = 1152
EXPECTED_TRIES = 2
MESH_BITS = 3.3
"""Below so many bits a weight, a plan with meshes is usually tried too."""
BASE_BYTES = 400_000_000
"""Python, its libraries, and what the allocator keeps."""


def seconds_a_product(
    multiply: Callable[[Array, Array], Array] = np.matmul,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """For one multiply-add of a large product of float32 matrices."""
    square = np.ones((SIDE, SIDE), np.float32)
    return min(timeit.repeat(lambda: multiply(square, square), "pass", clock, 4, 1)) / SIDE**3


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
    # A token goes through only its own experts.
    idle = sum(rows * width for which, (rows, width) in shapes.items() if which.of_experts)
    used = 1 - idle / weights * (1 - a.mixture.chosen / a.mixture.experts if a.mixture else 0)
    joint_rows = [rows for which, (rows, _) in shapes.items() if has_output_hessian(which, rows)]
    # Calibration's products are rough ones. The rest of the work has one core, and what is done for
    # each channel of a token weighs less in a wide model.
    rough = seconds_a_product(lambda left, right: product(left, right, rough=True))
    alone = seconds_a_product(clock=time.process_time)
    a_try = (
        used * (2.6 * fitted + 2 * validated) * rough
        + (14_400 + used * 440 * fitted / a.width) * alone
    )
    for_a_weight = {
        "writing": 0.17 * used * (fitted + validated) * rate + 1500 * alone,
        "probing": 3.2 * used * probed * rough + (850 + used * 1140 * probed / a.width) * alone,
        "quantising": tries * a_try,
    }

    # The steps follow one another, so the peak is that of the largest. An engine holds at most a
    # byte for each weight. The steps in floating point hold one block, and its activations.
    keys = sum(own.key_heads * own.head_width for own in a.attention if isinstance(own, Attention))
    of_a_passage = sizer.length * 4 * keys
    kv_cache = min(sizer.fitted * of_a_passage, max(KV_CACHE_BYTES, LEAST_TOGETHER * of_a_passage))
    qkv = max(rows for which, (rows, _) in shapes.items() if which.name == "qkv")
    block = 6 * a.width * (qkv + a.width + 3 * a.intermediate_size)
    block += 16 * max(joint_rows, default=0) ** 2
    held = {
        "writing": weights + kv_cache,
        "probing": block / 2 + 4 * probed * (8 * a.intermediate_size + 7 * a.width + 4 * qkv),
        "quantising": block + 4 * fitted * (a.intermediate_size + 6.5 * a.width + qkv),
        "measuring": weights + 12 * TOKENS_AT_ONCE * a.vocabulary,
    }
    of_a_block = 8 * probed * a.width + 40 * a.width**2
    of_a_try = 8 * fitted * a.width + 2 * weights
    return {
        "stages": {stage: seconds * weights for stage, seconds in for_a_weight.items()},
        "memory_bytes": BASE_BYTES + round(max(held.values())),
        "disk_bytes": sizer.native.depth * of_a_block + tries * of_a_try + weights,
    }
