"""Every feature set, each written once against `Ops`. A new one is a row of `FORMS`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from ..graph.ops import Array, Ops, Value

Shapes = Mapping[str, tuple[int, ...]]
Weights = Mapping[str, Array]


@dataclass(frozen=True)
class Form:
    """The weights of one kind of mesh, and the function that they define."""

    required: tuple[str, ...]
    vectors: tuple[str, ...]
    """Keys that hold a vector. One that is not required defaults to zero."""
    optional_matrices: tuple[str, ...]
    """A mesh has all of these, or none."""
    shapes: Callable[[Shapes], Shapes]
    """From the shapes of the required weights, the shape that every weight must have."""
    update: Callable[[Ops, Weights, Value], Value]
    """`y^ / s - u`, from `u = x / s`."""


def _linear(ops: Ops, z: Value) -> Value:
    return z


def _causal(ops: Ops, z: Value) -> Value:
    mean = ops.prefix_mean(z)
    bound = ops.clip(ops.bind(z, mean))
    return ops.concatenate([z, ops.relu(z), mean, ops.lag(z, 1), ops.lag(z, 4), bound])


def _multiscale(ops: Ops, z: Value) -> Value:
    memories = [ops.decay(z, shift) for shift in (1, 3, 5)]
    return ops.concatenate([z, ops.relu(z), *memories, ops.clip(ops.bind(z, memories[-1]))])


CLASSIC: dict[str, Callable[[Ops, Value], Value]] = {
    "linear": _linear,
    "causal": _causal,
    "multiscale": _multiscale,
}
"""`phi` without its constant column."""


def _classic_update(phi: Callable[[Ops, Value], Value], ops: Ops, w: Weights, u: Value) -> Value:
    def mix(name: str, z: Value) -> Value:
        return ops.affine(name, phi(ops, z), w[name][:, :-1], w[name][:, -1])

    z = ops.clip(ops.affine("E", u, w["E"], -w["c"]))
    if "A" in w:
        z = ops.clip(ops.add(z, mix("A", z)))
    return ops.affine("D", ops.clip(mix("C", z)), w["D"], w["b"])


def _classic(phi: Callable[[Ops, Value], Value], groups: int) -> Form:
    def shapes(given: Shapes) -> Shapes:
        (r, d), q = given["E"], given["C"][0]
        columns = groups * r + 1
        return {
            "E": (r, d),
            "c": (r,),
            "A": (r, columns),
            "C": (q, columns),
            "D": (d, q),
            "b": (d,),
        }

    return Form(("E", "C", "D"), ("c", "b"), ("A",), shapes, partial(_classic_update, phi))


FIRST_TOKEN_PATH = ("P", "Q")
MEMORY_SHIFTS = (1, 2, 3, 5)
"""A gated mesh's memory channels, in equal parts, forget over about 2, 4, 8 and 32 tokens."""


def encoded(ops: Ops, w: Weights, u: Value) -> Value:
    """`clip(E u / rms(u) - c)`. Dividing after the projection saves a pass over `u`."""
    z = ops.normalise(ops.affine("E", u, w["E"], 0 * w["c"]), u)
    return ops.clip(ops.add(z, ops.constant(z, -w["c"])))


def gates_of(ops: Ops, gate: Value, value: Value) -> Value:
    return ops.clip(ops.bind(ops.relu(gate), value))


def _decoded(ops: Ops, w: Weights, u: Value, z: Value) -> Value:
    """A sequence's first token takes `b_first + Q P u` in place of `b + D z`."""
    update = ops.affine("D", ops.zero_first(z), w["D"], w["b"], w["b_first"])
    if "P" not in w:
        return update
    read = ops.affine("P", u, w["P"][:, :-1], w["P"][:, -1])
    minus_later = ops.bind(ops.zero_first(read), ops.constant(read, 0 * w["P"][:, -1] - 1))
    return ops.add(update, ops.affine("Q", ops.add(read, minus_later), w["Q"], 0 * w["b"]))


def _normalised_update(ops: Ops, w: Weights, u: Value) -> Value:
    return _decoded(ops, w, u, encoded(ops, w, u))


def _gated_update(ops: Ops, w: Weights, u: Value) -> Value:
    z = encoded(ops, w, u)
    unit = ops.normalise(z, z)
    gate, value, kept = (ops.clip(ops.affine(key, unit, w[key], w[key.lower()])) for key in "GVM")
    kept = ops.zero_first(kept)
    features = [gates_of(ops, gate, value)]
    for part, shift in enumerate(MEMORY_SHIFTS):
        start, stop = (len(w["m"]) * n // len(MEMORY_SHIFTS) for n in (part, part + 1))
        if start < stop:
            features.append(ops.decay(ops.channels(kept, start, stop), shift))
    mixed = ops.affine("C", ops.concatenate(features), w["C"], w["k"])
    return _decoded(ops, w, u, ops.clip(ops.add(z, mixed)))


def _normalised_shapes(given: Shapes) -> Shapes:
    r, d = given["E"]
    shapes = {"E": (r, d), "c": (r,), "D": (d, r), "b": (d,), "b_first": (d,)}
    if "P" not in given:
        return shapes
    return shapes | {"P": (given["P"][0], d + 1), "Q": (d, given["P"][0])}


def _gated_shapes(given: Shapes) -> Shapes:
    r, gates, memories = (given[key][0] for key in "EGM")
    return {
        **_normalised_shapes(given),
        "G": (gates, r),
        "g": (gates,),
        "V": (gates, r),
        "v": (gates,),
        "M": (memories, r),
        "m": (memories,),
        "C": (r, gates + memories),
        "k": (r,),
    }


FORMS: dict[str, Form] = {
    "bias": Form(
        required=("b",),
        vectors=("b",),
        optional_matrices=(),
        shapes=lambda given: {"b": given["b"]},
        update=lambda ops, w, u: ops.constant(u, w["b"]),
    ),
    "linear": _classic(_linear, 1),
    "causal": _classic(_causal, 6),
    "multiscale": _classic(_multiscale, 6),
    "normalised": Form(
        required=("E", "D"),
        vectors=("c", "b_first", "b"),
        optional_matrices=FIRST_TOKEN_PATH,
        shapes=_normalised_shapes,
        update=_normalised_update,
    ),
    "gated": Form(
        required=("E", "G", "V", "M", "C", "D"),
        vectors=("c", "g", "v", "m", "k", "b_first", "b"),
        optional_matrices=FIRST_TOKEN_PATH,
        shapes=_gated_shapes,
        update=_gated_update,
    ),
}
