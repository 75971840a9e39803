"""The mesh in torch, traced so that no Python runs between its operations: bfloat16 or int8."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...compiler import Mesh
from ...compiler.graph.arrays import ArrayOps, Past
from ...compiler.graph.ops import Array
from ...runtime.rows import Rows


class _Ops(ArrayOps):
    """The floating operations, with layers and constants that `peer` prepares only once."""

    def __init__(self, past: Past, peer: "_Peer") -> None:
        super().__init__(torch, past)
        self._peer = peer

    def affine(
        self, name: str, x: Array, weight: Array, bias: Array, first_bias: Array | None = None
    ) -> Array:
        layers = self._peer.layers
        if name not in layers:
            layers[name] = _layer(weight, bias, self._peer.int8)
        y = layers[name](x)
        if first_bias is not None and not self.past.position:
            y[0] += self._like(x, first_bias - bias)
        return y

    def constant(self, like: Array, vector: Array) -> Array:
        return self._like(like, vector)

    def prefix_mean(self, x: Array) -> Array:
        if len(x) > 1:
            return super().prefix_mean(x)
        totals = []
        for addition in (x.float(), torch.ones(1, 1)):  # the count is state too
            totals.append(self._recall(addition, 1) + addition)
            self._remember(totals[-1], 1)
        return (totals[0] / totals[1]).to(x.dtype)

    def _like(self, x: Array, values: Array) -> Array:
        key = values.shape, values.tobytes()
        if key not in self._peer.constants:
            self._peer.constants[key] = torch.tensor(values, dtype=x.dtype)
        return self._peer.constants[key]


def _layer(weight: Array, bias: Array, int8: bool) -> Any:
    layer = torch.nn.Linear(*weight.shape[::-1]).requires_grad_(False)
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    if not int8:
        return layer.bfloat16()
    settings = {torch.nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
    return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(layer), settings)


class _Peer(torch.nn.Module):
    def __init__(self, mesh: Mesh, int8: bool) -> None:
        super().__init__()
        self.mesh, self.int8, self.layers = mesh, int8, torch.nn.ModuleDict()
        self.constants: dict[Any, Array] = {}

    def step(self, rows: Array, past: Past) -> tuple[Array, ...]:
        ops = _Ops(past, self)
        update = self.mesh.update(ops, rows if self.int8 else rows.bfloat16())
        return rows + update, *(ops.after(1).memories if len(rows) == 1 else ())

    def forward(self, rows: Array, *memories: Array) -> tuple[Array, ...]:
        return self.step(rows, Past(int(len(rows) == 1), memories))


def torch_call(mesh: Mesh, x: Rows, int8: bool = False) -> Callable[[], Rows]:
    """A call that reads `x` in place. One token streams, with state; more start fresh."""
    torch.set_num_threads(1)
    peer, given = _Peer(mesh, int8).eval(), torch.from_numpy(x)
    with warnings.catch_warnings(action="ignore"):
        example = given, *peer.step(given, Past())[1:]
        peer(*example)
        frozen = torch.jit.freeze(torch.jit.trace(peer, example, check_trace=False))
    state: list[Array] | None = None

    def call() -> Rows:
        nonlocal state
        with torch.inference_mode():
            y, *state = peer.step(given, Past()) if state is None else frozen(given, *state)
        return np.asarray(y.numpy())

    return call
