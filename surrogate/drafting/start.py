"""A draft mesh before training: a reduced-rank regression, read by the model's own head."""

import numpy as np

from ...compiler.graph.block_arrays import BlockArrays
from ...compiler.graph.ops import Array, Singles
from ...compiler.mesh.regression import principal, ridge_solve
from ...compiler.model.architecture import Part
from ...runtime import Model
from ...runtime.feeds import Feed
from ...runtime.model_stream import feed_streams
from .examples import Examples
from .mesh import LAYERS, Shape, normed

TOKENS_A_CHANNEL = 2.5
"""The logits are linear in the normalised hidden state, so few tokens give the head's rows."""
REGRESSION_TOKENS, OTHER_TOKENS, RIDGE = 40_000, 8_000, 0.1
UNPREDICTED_SHARE = 0.3
"""In choosing the mesh's directions, what only the gated layers could predict counts so much."""


def head_rows(model: Model, examples: Examples) -> Singles:
    """The short list's rows of the head, as the engine applies them, whatever their code."""
    rows, states, wanted = examples.transcript.tokens, [], []
    count = int(TOKENS_A_CHANNEL * model.width / (rows.shape[1] - 1)) + 1
    for row in rows[np.random.default_rng(0).permutation(len(rows))[:count]].astype(np.uint32):
        logits, hidden = (
            np.empty((len(row) - 1, n), np.float32) for n in (model.vocabulary, model.width)
        )
        stream = model.stream()
        feed_streams(model, [stream], [Feed(stream.cache, row, logits, hidden)])
        states.append(normed(BlockArrays(), hidden, model.width))
        wanted.append(logits[:, examples.short_list])
    x, y = np.concatenate(states).astype(float), np.concatenate(wanted)
    return np.asarray(ridge_solve(x.T @ x, x.T @ y, 1e-6 * len(x)).T, np.float32)


def starting_parts(examples: Examples, head: Singles, shape: Shape, seed: int) -> dict[str, Part]:
    """The gated layers as yet add nothing. The rank goes where the logits vary most."""
    random, frequencies = np.random.default_rng(seed), examples.frequencies
    places = random.permutation(examples.starts(held_out=False))[:REGRESSION_TOKENS]
    x = np.concatenate([examples.states[places], examples.token_inputs(places + 1)], axis=1)
    y = examples.hidden(places + 1)
    y -= (mean := y.mean(axis=0))
    weights = ridge_solve(x.T @ x, x.T @ y, RIDGE * len(x))

    listed = (frequencies[:-1] / frequencies[:-1].sum()).astype(np.float32)
    head = head - listed @ head
    x, y = x[:OTHER_TOKENS], y[:OTHER_TOKENS]
    encoder, decoder = _directions(x @ weights, y, (head.T * np.sqrt(listed)) @ head, shape.rank)
    inputs = (weights @ encoder).T
    logits = np.vstack([head @ decoder, np.zeros(shape.rank)]).astype(np.float32)
    z = normed(BlockArrays(), x[:2000] @ inputs.T, shape.rank).astype(np.float32)
    reduction = examples.reduction / np.sqrt(np.mean(((y + mean) @ examples.reduction.T) ** 2))

    matrices = {"state": inputs[:, : shape.components], "tokens": inputs[:, shape.components :]}
    for layer in range(LAYERS):
        up = random.normal(size=(2 * shape.neurons, shape.rank)) / np.sqrt(shape.rank)
        matrices |= {f"up {layer}": up, f"down {layer}": np.zeros((shape.rank, shape.neurons))}
    matrices |= {"next": reduction @ decoder, "head": logits}
    biases = {"next": reduction @ mean, "head": _bias_for(z @ logits.T, frequencies)}
    return {
        name: Part(*(np.array(a, np.float32) for a in (own, biases.get(name, np.zeros(len(own))))))
        for name, own in matrices.items()
    }


def _directions(predicted: Array, wanted: Array, metric: Array, rank: int) -> tuple[Array, Array]:
    """Columns that take a hidden state to `rank` coordinates of about unit size, and back."""
    values, vectors = principal(metric)
    roots = np.sqrt(values + 1e-6 * values.mean() + 1e-20)
    seen, whole = (rows @ (vectors * roots) for rows in (predicted, wanted))
    variances, within = principal(seen.T @ seen + UNPREDICTED_SHARE * whole.T @ whole)
    within, gains = within[:, :rank], (variances[:rank] + 1e-6 * variances.mean() + 1e-20) ** -0.25
    gains /= np.sqrt(np.mean((seen @ within * gains) ** 2)) + 1e-20
    return (vectors * roots) @ within * gains, (vectors / roots) @ within / gains


def _bias_for(logits: Singles, frequencies: Array) -> Array:
    """With it, the mean of the softmax is about `frequencies`."""
    bias = np.zeros(len(frequencies), np.float32)
    for _ in range(4):
        bias += np.log(frequencies / (softmax(logits + bias).mean(axis=0) + 1e-9))
    return bias


def softmax(logits: Singles) -> Singles:
    """It overwrites `logits`."""
    logits -= logits.max(axis=-1, keepdims=True)
    np.exp(np.maximum(logits, -40, out=logits), out=logits)
    logits /= logits.sum(axis=-1, keepdims=True)
    return logits
