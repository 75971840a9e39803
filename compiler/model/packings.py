"""Checkpoints whose matrices are quantised. Each is read as the floating one that it stands for."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...runtime.errors import HdccError
from ..graph.ops import Singles
from .mlx import ONLY, Quantisation, read_mlx_quantisation
from .settings import Settings

Shape = tuple[int, ...]
Reader = Callable[[str, slice | None], Any]
"""From a tensor's name and some of its first axis, the numbers that are stored."""

FP8 = "F8_E4M3", "float8_e4m3fn"
FP8_SCALES = "_scale_inv", "_scale"
FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32) * np.array([[1], [-1]], np.float32)
FP4_BLOCK = 32


class SmallFloats(NamedTuple):
    """Weights in FP8 or MXFP4."""

    block: Shape = ()
    """The rows and columns that share a scale in FP8. With none, the scales' shape says."""


class Packed(NamedTuple):
    name: str
    shape: Shape
    bits: int
    others: tuple[str, ...]
    """The tensors that are a part of it, or that only say how activations were quantised."""
    read: Callable[[Reader, slice | None], Singles]


def read_quantisation(settings: Settings) -> Quantisation | SmallFloats | None:
    """Any other scheme is refused by name. MLX writes its own twice, and reads `quantization`."""
    given = settings.take("quantization_config", {})
    if (of_mlx := read_mlx_quantisation(settings)) or not given:
        return of_mlx
    method = given.get("quant_method", "a method that it does not name")
    floating = method == "compressed-tensors" and given.get("format") == "float-quantized"
    if not floating and method not in ("fp8", "fbgemm_fp8", "mxfp4"):
        raise HdccError(f"quantization_config says that it is quantised by {method!s:.40}: {ONLY}")
    own = Settings(given, "quantization_config.")
    block = own.take("weight_block_size", [])
    if block and (len(block) != 2 or not all(type(size) is int and size > 0 for size in block)):
        raise own.refusal("weight_block_size", "it must be two whole numbers above zero")
    return SmallFloats(tuple(block))


def packed(
    name: str,
    stored: str,
    dtype: str,
    shapes: Mapping[str, Shape],
    quantisation: Quantisation | SmallFloats | None,
) -> Packed:
    """What a tensor that is not floating stands for. `stored` is its name in its file."""
    if isinstance(quantisation, Quantisation) and dtype == "U32" and name.endswith(".weight"):
        return _of_mlx(name, stored, shapes, quantisation)
    if isinstance(quantisation, SmallFloats) and dtype in FP8 and len(shapes[name]) > 1:
        return _in_fp8(name, shapes, quantisation.block)
    if isinstance(quantisation, SmallFloats) and dtype == "U8" and name.endswith("_blocks"):
        return _in_mxfp4(name, shapes)
    raise HdccError(
        f"the tensor {stored} holds {dtype}, and is no matrix that config.json says is "
        f"quantised: {ONLY}"
    )


def _shape_of(name: str, shapes: Mapping[str, Shape]) -> Shape:
    if name not in shapes:
        raise HdccError(f"the checkpoint lacks the tensor {name}")
    return shapes[name]


def _of_mlx(name: str, stored: str, shapes: Mapping[str, Shape], given: Quantisation) -> Packed:
    others = tuple(name.removesuffix("weight") + kind for kind in ("scales", "biases"))
    scheme = given.of(stored.removesuffix(".weight"))
    columns = scheme.columns(stored, shapes[name], *(_shape_of(own, shapes) for own in others))

    def read(stored: Reader, rows: slice | None) -> Singles:
        factors = (np.asarray(stored(own, rows), np.float32) for own in others)
        return scheme.unpacked(stored(name, rows), *factors)

    return Packed(name, (*shapes[name][:-1], columns), scheme.bits, others, read)


def _in_fp8(name: str, shapes: Mapping[str, Shape], block: Shape) -> Packed:
    """A scale serves a block of a matrix, a row, or the whole."""
    found = [name + suffix for suffix in FP8_SCALES if name + suffix in shapes]
    scale, shape = (found or [name + FP8_SCALES[0]])[0], shapes[name]
    counts = (*_shape_of(scale, shapes), *[1] * len(shape))[: len(shape)]
    spans = [-(-size // max(count, 1)) for size, count in zip(shape, counts, strict=True)]
    if block and counts[-2:] != (1, 1):
        spans[-2:] = block
    if tuple(-(-size // span) for size, span in zip(shape, spans, strict=True)) != counts:
        raise HdccError(
            f"the tensor {scale} has shape {list(shapes[scale])}, which does not suit {name}"
        )

    def read(stored: Reader, rows: slice | None) -> Singles:
        places = [np.arange(size) // span for size, span in zip(shape, spans, strict=True)]
        scales = np.asarray(stored(scale, None), np.float32).reshape(counts)
        for axis, own in enumerate([places[0][rows or slice(None)], *places[1:]]):
            scales = scales.take(own, axis)
        return np.asarray(stored(name, rows).astype(np.float32) * scales)

    unread = (
        name.removesuffix("weight") + "input_scale",
        name.removesuffix("weight") + "activation_scale",
    )
    return Packed(name, shape, 8, (scale, *unread), read)


def _in_mxfp4(name: str, shapes: Mapping[str, Shape]) -> Packed:
    """gpt-oss's experts: [expert, row, block, byte], where a block shares a power of two."""
    whole = name.removesuffix("_blocks")
    scale, shape = f"{whole}_scales", shapes[name]
    if shape != (*_shape_of(scale, shapes), FP4_BLOCK // 2) or len(shape) != 4:
        raise HdccError(f"the tensor {name} has shape {list(shape)}, which does not suit {scale}")
    return Packed(
        whole,
        (shape[0], FP4_BLOCK * shape[2], shape[1]),
        4,
        (scale,),
        partial(_from_fp4, name, scale),
    )


def _from_fp4(name: str, scale: str, stored: Reader, rows: slice | None) -> Singles:
    pairs, values = stored(name, rows), FP4_VALUES.ravel()
    blocks = np.stack([values[pairs & 15], values[pairs >> 4]], axis=-1)
    blocks *= np.exp2(stored(scale, rows).astype(np.float32) - 127)[..., None, None]
    return np.asarray(blocks.reshape(*pairs.shape[:2], -1).swapaxes(1, 2))
