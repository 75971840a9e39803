"""The mesh in ONNX Runtime: traced from its one definition, then given every advantage."""

import itertools
import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic

from ...compiler import Mesh
from ...compiler.graph.arrays import DECAY_BLOCK
from ...compiler.graph.ops import CLIP, EPSILON, Array
from ...runtime.rows import Rows
from .shapes import aligned

Node = tuple[str, int]
"""A tensor's name and width."""


class _Graph:
    """`Ops` for a fixed number of tokens. One token streams, with state; more start fresh."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.states: dict[str, tuple[str, Rows]] = {}
        """For each state input: the output that replaces it, and its first value."""

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"n{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def fixed(self, values: Any, dtype: Any = np.float32) -> str:
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(values, dtype, order="C"), name))
        return name

    def state(self, first: Rows, step: Callable[[str], str]) -> tuple[str, str]:
        name = f"s{len(self.states)}"
        self.states[name] = step(name), first.astype(np.float32)
        return name, self.states[name][0]

    def cut(self, x: str, axis: int, start: int, stop: int) -> str:
        return self.node("Slice", x, *(self.fixed([n], np.int64) for n in (start, stop, axis)))

    def later(self) -> str:
        """0 for a sequence's first token, 1 for the others."""
        if self.tokens > 1:
            return self.fixed(np.arange(self.tokens)[:, None] > 0)
        return self.state(np.zeros((1, 1)), lambda old: self.node("Max", old, self.fixed(1)))[0]

    def affine(
        self, name: str, x: Node, weight: Array, bias: Array, first_bias: Array | None = None
    ) -> Node:
        if first_bias is not None:
            # The first token's bias is one more column, which costs least.
            x = self.concatenate([x, (self.node("Sub", self.fixed(1), self.later()), 1)])
            weight = np.column_stack([weight, first_bias - bias])
        product = self.node("MatMul", x[0], self.fixed(weight.T))
        return self.node("Add", product, self.fixed(bias)) if bias.any() else product, len(bias)

    def constant(self, like: Node, vector: Array) -> Node:
        return self.fixed(vector), len(vector)

    def channels(self, x: Node, start: int, stop: int) -> Node:
        return self.cut(x[0], 1, start, stop), stop - start

    def concatenate(self, parts: Sequence[Node]) -> Node:
        names, widths = zip(*parts, strict=True)
        return self.node("Concat", *names, axis=1), sum(widths)

    def add(self, x: Node, y: Node) -> Node:
        return self.node("Add", x[0], y[0]), x[1]

    def clip(self, x: Node) -> Node:
        return self.node("Clip", x[0], self.fixed(-CLIP), self.fixed(CLIP)), x[1]

    def relu(self, x: Node) -> Node:
        return self.node("Relu", x[0]), x[1]

    def bind(self, x: Node, y: Node) -> Node:
        return self.node("Mul", x[0], y[0]), x[1]

    def lag(self, x: Node, tokens: int) -> Node:
        zeros = np.zeros((tokens, x[1]))
        if self.tokens > 1:
            return self.cut(
                self.node("Concat", self.fixed(zeros), x[0], axis=0), 0, 0, self.tokens
            ), x[1]
        if tokens == 1:
            return self.state(zeros, lambda _: self.node("Identity", x[0]))[0], x[1]
        old, _ = self.state(
            zeros, lambda old: self.node("Concat", self.cut(old, 0, 1, tokens), x[0], axis=0)
        )
        return self.cut(old, 0, 0, 1), x[1]

    def prefix_mean(self, x: Node) -> Node:
        if self.tokens > 1:
            sums = self.node("CumSum", x[0], self.fixed(0, np.int64))
            return self.node(
                "Mul", sums, self.fixed(1 / np.arange(1, self.tokens + 1)[:, None])
            ), x[1]
        _, total = self.state(np.zeros((1, x[1])), lambda old: self.node("Add", old, x[0]))
        _, count = self.state(np.zeros((1, 1)), lambda old: self.node("Add", old, self.fixed(1)))
        return self.node("Div", total, count), x[1]

    def decay(self, x: Node, shift: int) -> Node:
        keep = 1 - 2.0**-shift
        if self.tokens == 1:
            fresh = self.node("Mul", x[0], self.fixed(1 - keep))
            _, new = self.state(
                np.zeros((1, x[1])),
                lambda old: self.node("Add", self.node("Mul", old, self.fixed(keep)), fresh),
            )
            return new, x[1]
        # Small triangular products within blocks of tokens, then what each block hands on.
        size = min(self.tokens, DECAY_BLOCK // 4 if self.tokens > DECAY_BLOCK else DECAY_BLOCK)
        steps, blocks = np.arange(size), np.arange(self.tokens // size)
        within = np.tril((1 - keep) * keep ** np.abs(steps[:, None] - steps))
        if len(blocks) == 1:
            return self.node("MatMul", self.fixed(within), x[0]), x[1]
        across = np.tril(keep ** (size * np.abs(blocks[:, None] - blocks - 1)), -1)
        across[across < 2.0**-40] = 0  # subnormal products would be slow
        local = self.node("MatMul", self.fixed(within), self.shaped(x[0], -1, size, x[1]))
        ends = self.shaped(self.cut(local, 1, size - 1, size), -1, x[1])
        carried = self.shaped(self.node("MatMul", self.fixed(across), ends), -1, 1, x[1])
        faded = self.node("MatMul", self.fixed(keep ** (steps[:, None] + 1)), carried)
        return self.shaped(self.node("Add", local, faded), -1, x[1]), x[1]

    def shaped(self, x: str, *shape: int) -> str:
        return self.node("Reshape", x, self.fixed(shape, np.int64))

    def delta_rule(self, *given: Any, **named: Any) -> Node:
        raise NotImplementedError("no mesh that is timed here has a delta rule")

    def normalise(self, x: Node, reference: Node) -> Node:
        """The fastest of the forms tried; ReduceL2, ReduceSumSquare and MatMul were slower."""
        if x == reference:
            unit = self.node("LpNormalization", x[0], axis=1, p=2)
            return self.node("Mul", unit, self.fixed(x[1] ** 0.5)), x[1]
        mean = self.node("ReduceMean", self.node("Mul", reference[0], reference[0]), axes=[1])
        rms = self.node("Sqrt", self.node("Add", mean, self.fixed(EPSILON)))
        return self.node("Div", x[0], rms), x[1]

    def zero_first(self, x: Node) -> Node:
        return self.node("Mul", x[0], self.later()), x[1]


def _model(mesh: Mesh, tokens: int) -> tuple[onnx.ModelProto, _Graph]:
    graph = _Graph(tokens)
    update, _ = mesh.update(graph, ("x", mesh.width))
    graph.nodes.append(helper.make_node("Add", ["x", update], ["y"]))
    shape = (tokens, mesh.width)
    inputs = {"x": shape} | {name: first.shape for name, (_, first) in graph.states.items()}
    outputs = {"y": shape} | {name: first.shape for name, first in graph.states.values()}
    described = [
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, size)
            for name, size in side.items()
        ]
        for side in (inputs, outputs)
    ]
    body = helper.make_graph(graph.nodes, "mesh", described[0], described[1], graph.constants)
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), graph


def onnx_call(mesh: Mesh, x: Rows, int8: bool) -> Callable[[], Rows]:
    """A call that reads `x` in place. Every buffer is bound beforehand, the state's included."""
    model, graph = _model(mesh, len(x))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "mesh.onnx")
        if int8:
            logging.disable(logging.WARNING)  # advice to pre-process, which the session does itself
            quantize_dynamic(model, path, ["MatMul"], per_channel=True, weight_type=QuantType.QInt8)
            logging.disable(logging.NOTSET)
        else:
            onnx.save(model, path)
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    y, wrap = aligned(x), onnxruntime.OrtValue.ortvalue_from_numpy
    ends = wrap(x), wrap(y)
    pairs = {
        name: [wrap(first.copy()) for _ in range(2)] for name, (_, first) in graph.states.items()
    }
    bindings = [session.io_binding() for _ in range(2)]
    for turn, binding in enumerate(bindings):
        binding.bind_ortvalue_input("x", ends[0])
        binding.bind_ortvalue_output("y", ends[1])
        for name, (output, _) in graph.states.items():
            binding.bind_ortvalue_input(name, pairs[name][turn])
            binding.bind_ortvalue_output(output, pairs[name][1 - turn])
    turns, run = itertools.cycle(bindings), session.run_with_iobinding

    def call(keep_alive: object = (ends, pairs)) -> Rows:
        run(next(turns))
        return y

    return call
