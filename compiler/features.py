"""Every feature set, each written once against `Ops`. A new one is a row of `FORMS`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from .ops import Array, Ops, Value

Shapes = Mapping[str, tuple[int, ...]]
Weights = Mapping[str, Array]


@dataclass(frozen=True)
class Form:
    """The weights of one kind of mesh, and the function that they define."""

    required: tuple[str, ...]
    vectors: tuple[str, ...]
    """Keys that hold a vector. One that is not required defaults to zero."""
    optional_matrices: tuple[str, ...]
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
}
