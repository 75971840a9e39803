"""Checkpoints as MLX saves them: its quantised matrices, and the tensors that it rearranges."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...runtime.errors import HdccError
from .settings import Settings

BITS = (2, 3, 4, 5, 6, 8)
ONLY = "of quantised checkpoints, hdcc reads only FP8, gpt-oss's MXFP4 and MLX's affine ones"


class Scheme(NamedTuple):
    """A weight is its group's scale times an unsigned number of `bits`, plus the group's bias."""

    bits: int
    group: int

    def columns(self, name: str, words: tuple[int, ...], *others: tuple[int, ...]) -> int:
        """A matrix's number of columns, from the shapes of its words, scales and biases."""
        columns = words[-1] * 32 // self.bits if len(words) > 1 else 0
        if not columns or any(
            shape[:-1] != words[:-1] or shape[-1] * self.group * self.bits != words[-1] * 32
            for shape in others
        ):
            raise HdccError(
                f"the tensor {name} has shape {list(words)}, and its scales and biases "
                f"{' and '.join(str(list(shape)) for shape in others)}: that is not "
                f"{self.bits} bits in groups of {self.group}, as config.json says"
            )
        return columns

    def unpacked(self, words: NDArray[np.uint32], scales: Any, biases: Any) -> NDArray[np.float32]:
        """A row's numbers follow each other from its lowest bit, so 8 of them fill `bits` bytes."""
        eights = np.zeros((words.nbytes // self.bits, 8), np.uint8)
        eights[:, : self.bits] = words.view(np.uint8).reshape(-1, self.bits)
        for count in 4, 2, 1:  # Each pass splits every lane in two, until each number has a byte.
            lanes, used = eights.view(f"<u{2 * count}"), count * self.bits
            upper = lanes >> used
            upper <<= 8 * count
            lanes &= (1 << used) - 1
            lanes |= upper
        groups = eights.reshape(*scales.shape, self.group) * scales[..., None]
        groups += biases[..., None]
        return np.asarray(groups.reshape(*words.shape[:-1], -1))


@dataclass(frozen=True)
class Quantisation:
    usual: Scheme
    own: Mapping[str, Scheme]
    """The schemes of the modules that differ, by their stored names."""

    def of(self, module: str) -> Scheme:
        return self.own.get(module, self.usual)


def read_mlx_quantisation(settings: Settings) -> Quantisation | None:
    given = settings.take("quantization", {})
    if not given:
        return None
    modules = {key: value for key, value in given.items() if isinstance(value, dict | bool)}
    own = {
        key: _scheme(value, f"quantization.{key}.")
        for key, value in modules.items()
        if isinstance(value, dict)
    }
    usual = {key: value for key, value in given.items() if key not in modules}
    return Quantisation(_scheme(usual, "quantization."), own)


def _scheme(given: Mapping[str, Any], within: str) -> Scheme:
    settings = Settings(given, within)
    if settings.take("mode", "affine") != "affine":
        raise settings.refusal("mode", ONLY)
    scheme = Scheme(settings.take("bits", 4), settings.take("group_size", 64))
    if scheme.bits not in BITS:
        raise settings.refusal("bits", f"MLX has {', '.join(map(str, BITS))}")
    if scheme.group % 32:
        raise settings.refusal("group_size", "it must be a multiple of 32")
    settings.refuse_unused()
    return scheme
