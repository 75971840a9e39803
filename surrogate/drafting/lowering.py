"""From a trained draft mesh to its program, through the quantiser and the tracer of a block."""

from typing import Any

import numpy as np

from ...compiler.graph.block_lowering import BlockTracer
from ...compiler.graph.block_ops import BlockOps
from ...compiler.graph.ops import Singles, Value
from ...compiler.model.architecture import Part, Parts
from ...compiler.model.block_quantiser import BlockQuantiser
from ...compiler.model.lowering import lowered_map, program_of
from ...compiler.model.plan import LIKE_ANY_TOKEN, Plan
from .examples import Examples, Places
from .mesh import affine, encoded, normed, refined

ACTIVATION_BITS = 8


def whole_step(ops: BlockOps, parts: Parts, x: Value) -> Value:
    """From a hidden state and two embeddings, side by side, to the next state and the logits."""
    components, width = parts["reduction"].weight.shape
    hidden = normed(ops, ops.channels(x, 0, width), width)
    state = normed(ops, affine(ops, parts, "reduction", hidden), components)
    z = encoded(ops, parts, state, ops.channels(x, width, 3 * width))
    return affine(ops, parts, "out", refined(ops, parts, z))


def in_model_terms(parts: Parts, examples: Examples) -> dict[str, Part]:
    """The parts of `whole_step`, which read and write no principal components."""
    reduction, (weight, bias) = examples.embedding_reduction, parts["tokens"]
    before = weight.shape[1] - len(reduction)
    weight = np.hstack([weight[:, :before] @ reduction[:before], weight[:, before:] @ reduction])
    tokens = Part(weight, bias - weight @ np.tile(examples.embedding_centre, 2))
    # Of the hidden states with these components, this gives the least in standardised channels.
    squares = np.einsum("kc,kc->c", examples.reduction, examples.reduction)
    scales = 1 / np.sqrt(squares + 1e-6 * squares.mean())
    expansion = scales[:, None] * np.linalg.pinv(examples.reduction * scales)
    pairs = zip(parts["next"], parts["head"], strict=True)
    out = Part(*(np.concatenate([expansion @ state, head]) for state, head in pairs))
    kept = {name: part for name, part in parts.items() if name not in ("next", "head")}
    return kept | {"reduction": Part(examples.reduction), "tokens": tokens, "out": out}


def whole_inputs(examples: Examples, starts: Places) -> Singles:
    tokens = (examples.entered[examples.tokens[places]] for places in (starts, starts + 1))
    return np.hstack([examples.hidden(starts), *tokens])


def lower(parts: Parts, inputs: Singles, bits: int, record: dict[str, Any]) -> bytes:
    """The weights are rounded with error feedback, to suit `inputs`."""
    plan = Plan(bits, ACTIVATION_BITS, error_feedback=bits < 8)
    quantiser = BlockQuantiser(plan, 0, parts, None, dict.fromkeys(parts, LIKE_ANY_TOKEN))
    whole_step(quantiser, parts, inputs[None])
    maps = {name: lowered_map(parts[name], own) for name, own in quantiser.maps.items()}
    tracer = BlockTracer(inputs.shape[1], maps, ACTIVATION_BITS)
    return program_of(tracer, whole_step(tracer, parts, tracer.input), record)
