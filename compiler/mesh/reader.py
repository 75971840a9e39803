"""Reads a mesh as people really save it, or says everything that is wrong with the file."""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...runtime.array_files import read_arrays
from ...runtime.errors import HdccError
from ...runtime.files import PathLike
from ...runtime.format.ir import MAX_WIDTH
from .definition import Mesh
from .features import FORMS, Form, Shapes

MAX_EXPONENT = 60
MAX_MODEL_NAME = 1024
MAX_WEIGHT = 2.0**30
SETTINGS = ("s", "features", "model", "blocks", "precision", "provenance")

Stored = NDArray[Any]


def read_mesh(
    path: PathLike,
    *,
    scale: float | None = None,
    features: str | None = None,
    model: str | None = None,
    blocks: tuple[int, int] | str | None = None,
    keys: Mapping[str, str] | None = None,
    ignore: Collection[str] = (),
) -> Mesh:
    """Read `.npz` or `.safetensors`. `keys` maps hdcc's names to the file's; the rest override."""
    arrays = read_arrays(path, skip=ignore, texts=SETTINGS)
    keys = keys or {}
    if absent := [theirs for theirs in keys.values() if theirs not in arrays]:
        raise HdccError(f"{path} has no key {', '.join(absent)}; it has {', '.join(arrays)}")
    renamed = {ours: arrays[theirs] for ours, theirs in keys.items()}
    arrays = {key: array for key, array in arrays.items() if key not in keys.values()}
    if taken := renamed.keys() & arrays.keys():
        raise HdccError(f"{path} already has {', '.join(sorted(taken))}: --ignore it to replace it")
    given = {"s": scale, "features": features, "model": model, "blocks": blocks}
    overrides = {key: np.array(value) for key, value in given.items() if value is not None}
    return _Reading(arrays | renamed | overrides).mesh(str(path))


class _Reading:
    def __init__(self, arrays: dict[str, Stored]) -> None:
        self.arrays = arrays
        self.problems: list[str] = []

    def mesh(self, source: str) -> Mesh:
        features = self.take("features", _features) if "features" in self.arrays else self.infer()
        if "s" not in self.arrays:
            self.problems.append("s is missing: save it, or give the scale with --scale")
        scale, model = self.take("s", _scale), self.take("model", _model)
        blocks, samples = self.take("blocks", _blocks), self.take("samples", _numbers)
        precision, provenance = self.take("precision", _json), self.take("provenance", _json)
        weights = self.weights(features)
        if samples is not None and not self.problems:
            if samples.ndim != 3 or samples.shape[2] != len(weights["b"]):
                self.problems.append(
                    f"samples is {_size(samples.shape)}; "
                    f"expected sequences x tokens x {len(weights['b'])}"
                )
            samples = samples.astype(np.float32)
        if self.problems or features is None:
            lines = "\n" if len(self.problems) > 1 else " "
            raise HdccError(f"{source}:{lines}" + "\n".join(self.problems))
        return Mesh(
            features, weights, scale, model, blocks, samples, precision or {}, provenance or {}
        )

    def take(self, key: str, parse: Callable[[Stored], Any]) -> Any:
        if key not in self.arrays:
            return None
        try:
            return parse(self.arrays.pop(key))
        except (ValueError, RecursionError) as error:
            self.problems.append(f"{key} {error}")
            return None

    def infer(self) -> str | None:
        if self.arrays.keys().isdisjoint("EcACD"):
            return "bias" if "b" in self.arrays else "linear"
        encoder, mixer = (self.arrays.get(key, np.empty(0)).shape for key in "EC")
        if (
            len(mixer) == 2
            and mixer[1] - 1 not in encoder
            and any(columns == 6 * r + 1 for r in encoder for columns in mixer)
        ):
            self.problems.append(
                "features is missing, and C has 6r + 1 columns: "
                "save it, or give --features causal or --features multiscale"
            )
            return None
        return "linear"

    def weights(self, features: str | None) -> dict[str, NDArray[np.float64]]:
        form = FORMS[features or "causal"]
        known = list(dict.fromkeys(form.required + form.vectors + form.optional_matrices))
        unknown = [key for key in self.arrays if key not in known]
        if unknown:
            free = next((key for key in reversed(form.vectors) if key not in self.arrays), "KEY")
            self.problems.append(
                f"unknown {'keys' if unknown[1:] else 'key'} {', '.join(unknown)} "
                f"(the weights are {', '.join(known)}): rename with --key {free}={unknown[0]}, "
                f"or leave out with --ignore {unknown[0]}"
            )
        optional = form.optional_matrices
        required = form.required + (() if self.arrays.keys().isdisjoint(optional) else optional)
        self.problems += [
            f"{key} is missing: save it, or name the file's own key with --key {key}=NAME"
            for key in required
            if key not in self.arrays
        ]
        present = [key for key in known if key in self.arrays]
        taken = {
            key: self.take(key, _vector if key in form.vectors else _matrix) for key in present
        }
        weights = {key: weight for key, weight in taken.items() if weight is not None}
        if not weights.keys() >= set(required):
            return weights
        shapes = {key: weight.shape for key, weight in weights.items()}
        self.problems += _shape_problems(form, features or "causal or multiscale", shapes)
        zeros = {key: np.zeros(form.shapes(shapes)[key]) for key in form.vectors}
        unused = () if all(key in weights and weights[key].any() for key in optional) else optional
        return {key: weight for key, weight in (zeros | weights).items() if key not in unused}


def _shape_problems(form: Form, features: str, shapes: Shapes) -> list[str]:
    matrices = [key for key, shape in shapes.items() if len(shape) == 2]
    for count in range(min(len(matrices), 4) + 1):
        for flipped in combinations(matrices, count):
            trial = {key: shape[::-1] if key in flipped else shape for key, shape in shapes.items()}
            if trial.items() <= form.shapes(trial).items():
                return [
                    f"{key} is {_size(shapes[key])}; expected {_size(trial[key])}: transpose it"
                    for key in flipped
                ]
    expected, anchor = form.shapes(shapes), form.required[0]
    return [
        f"{key} is {_size(shape)}; expected {_size(expected[key])}, "
        f"for {features} features with {anchor} of {_size(shapes[anchor])}"
        for key, shape in shapes.items()
        if shape != expected[key]
    ]


def _size(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape)) or "a scalar"


def _numbers(array: Stored) -> NDArray[np.float64]:
    if array.dtype.kind not in "fiu" and array.dtype.name != "bfloat16":
        raise ValueError(f"holds {array.dtype}; expected real numbers")
    with np.errstate(invalid="ignore"):
        values = np.array(array, np.float64, order="C")
    bad = ~(np.abs(values) <= MAX_WEIGHT * 2.0**MAX_EXPONENT)
    if bad.any():
        place = np.argwhere(bad)[0].tolist()
        raise ValueError(f"holds {values[tuple(place)]} at {place}; expected finite numbers")
    return values


def _weight(array: Stored) -> NDArray[np.float64]:
    if not 1 <= min(array.shape) <= max(array.shape) <= MAX_WIDTH:
        raise ValueError(f"is {_size(array.shape)}; each side must be 1 to {MAX_WIDTH:,}")
    values = _numbers(array)
    if (largest := max(values.max(), -values.min())) > MAX_WEIGHT:
        raise ValueError(f"holds a weight of {largest:.3g}; the limit is 2^30")
    return values


def _vector(array: Stored) -> NDArray[np.float64]:
    if array.size != max(array.shape, default=1):
        raise ValueError(f"is {_size(array.shape)}; expected a vector")
    return _weight(array.reshape(-1))


def _matrix(array: Stored) -> NDArray[np.float64]:
    if array.ndim != 2:
        raise ValueError(f"is {_size(array.shape)}; expected a matrix")
    return _weight(array)


def _scale(array: Stored) -> float:
    if array.size != 1:
        raise ValueError(f"is {_size(array.shape)}; expected one number")
    scale = float(array.item() if array.dtype.kind in "US" else _numbers(array).item())
    fraction, exponent = math.frexp(scale)
    if fraction != 0.5 or abs(exponent - 1) > MAX_EXPONENT:
        raise ValueError(
            f"is {scale}; expected a power of two, from 2^-{MAX_EXPONENT} to 2^{MAX_EXPONENT}"
        )
    return scale


def _text(array: Stored) -> str:
    if array.dtype == np.uint8 or (array.dtype.kind == "S" and array.size == 1):
        return array.tobytes().decode().strip(" \t\r\n\0")
    if array.dtype.kind != "U" or array.size != 1:
        raise ValueError(
            f"holds {array.size} of {array.dtype}; expected one string, or uint8 bytes"
        )
    return str(array.item()).strip()


def _features(array: Stored) -> str:
    name = _text(array).lower()
    if name not in FORMS:
        raise ValueError(f"is {name[:80]!r}; expected one of {', '.join(FORMS)}")
    return name


def _model(array: Stored) -> str | None:
    name = _text(array)
    if len(name.encode()) > MAX_MODEL_NAME or "\0" in name:
        raise ValueError(f"must be a name of at most {MAX_MODEL_NAME} bytes")
    return name or None


def _blocks(array: Stored) -> tuple[int, int]:
    if array.dtype.kind in "US":
        written = re.fullmatch(r"\W*?(\d+)(?:\s*[-, ]\s*(\d+))?\W*", _text(array))
        array = np.array([int(written[1]), int(written[2] or written[1])] if written else [])
    numbers = _numbers(array).ravel()
    if len(numbers) != 2 or any(numbers % 1) or not 0 <= numbers[0] <= numbers[1] < 2**31:
        raise ValueError("must be two integers: the first and last block, from 0, as in 14-15")
    return int(numbers[0]), int(numbers[1])


def _json(array: Stored) -> dict[str, Any]:
    data = json.loads(_text(array))
    if not isinstance(data, dict):
        raise ValueError("must be a JSON object")
    return data
