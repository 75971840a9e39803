"""Random meshes and inputs of any shape, with a scale of 1."""

from dataclasses import replace
from itertools import cycle

import numpy as np

from ...compiler import Mesh
from ...compiler.mesh.features import CLASSIC, FORMS
from ...runtime.rows import Rows
from ...surrogate.fitting.sizes import default_budget, size_within


def random_mesh(width: int, features: str, rank: int, seed: int = 0) -> Mesh:
    """A classic mesh whose values are near 1 on Gaussian inputs."""
    rng = np.random.default_rng(seed)
    shapes = FORMS[features].shapes({"E": (rank, width), "C": (rank, 0)})
    weights = {
        key: rng.standard_normal(shape) / (np.sqrt(shape[1]) if shape[1:] else 10)
        for key, shape in shapes.items()
        if key != "A"
    }
    return Mesh(features, weights, 1.0)


def drawn_shapes(count: int, seed: int) -> list[tuple[int, str, int]]:
    """Widths and ranks are even in the logarithm. A rank is at most half the width."""
    rng = np.random.default_rng(seed)

    def draw(low: int, high: int, step: int) -> int:
        return step * round(float(low * (high / low) ** rng.random()) / step)

    widths = sorted(draw(576, 5120, 64) for _ in range(count))
    return [
        (width, features, draw(64, min(1024, width // 2), 8))
        for width, features in zip(widths, cycle(CLASSIC))
    ]


def default_fit_shape(width: int) -> Mesh:
    """Random weights, with the shapes and bits that `hdcc fit` picks for its default budget."""
    rng = np.random.default_rng(0)
    size = size_within("gated", Mesh("bias", {"b": np.zeros(width)}, 1.0), default_budget(width))
    weights = {key: rng.standard_normal(shape) / 10 for key, shape in size.shapes.items()}
    for key, bits in size.bits.items():
        top, shape = 2 ** (bits - 1) - 1, size.shapes[key]
        weights[key] = rng.integers(-top, top + 1, shape) / (top * np.sqrt(shape[1] / 3))
    return Mesh("gated", weights, 1.0, precision={"weight_bits": dict(size.bits), "on_grid": True})


def gaussian_inputs(sequences: int, tokens: int, width: int, seed: int = 0) -> Rows:
    return np.random.default_rng(seed).standard_normal((sequences, tokens, width), np.float32)


def aligned(array: Rows) -> Rows:
    """A copy that starts on a cache line, as a framework's tensors do."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def lengthened(passage: Rows, tokens: int) -> Rows:
    """`tokens` rows of a real passage: its first token, then the others over and over."""
    return aligned(passage[np.append(0, np.resize(np.arange(1, len(passage)), tokens - 1))])


def at_scale_one(mesh: Mesh, inputs: Rows) -> tuple[Mesh, Rows]:
    """The same arithmetic with `s` divided out, so that a peer need not spend time on it."""
    return replace(mesh, scale=1.0, samples=None), (inputs / mesh.scale).astype(np.float32)


def widened(real: Rows, width: int, seed: int = 0) -> Rows:
    """Real activations, made wider: further channels are other tokens' ordinary channels.

    The outlier channels and the huge first token stay as they are. A usual value becomes 1.
    """
    rng = np.random.default_rng(seed)
    ordinary = np.argsort(np.abs(real).max(axis=(0, 1)))[: real.shape[2] * 9 // 10]
    shape = (*real.shape[:2], width - real.shape[2])
    tokens = rng.integers(1, real.shape[1], shape)
    more = real[np.arange(len(real))[:, None, None], tokens, rng.choice(ordinary, shape[2])]
    return np.asarray(np.concatenate([real, more], axis=2) / real[:, 1:].std())
