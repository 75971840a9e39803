"""A transcript as a mesh is trained on it: in principal components, over a short list of tokens."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ...compiler.graph.block_arrays import BlockArrays
from ...compiler.graph.ops import Array, Singles
from ...compiler.mesh.regression import principal
from ...compiler.quantise.outliers import floored
from ...runtime import Model
from ...runtime.literal.model import LiteralModel
from .mesh import Shape, normed
from .transcript import Transcript

Places = NDArray[np.intp]
"""Positions in the transcript, with its rows laid end to end."""

TEMPERATURE = 0.6
"""The mesh learns the model's distribution at this temperature."""
WHITENING = 0.35
"""A component is divided by this power of its variance. At 0.5, all would have the same size."""
SAMPLED_TOKENS = 30_000
HELD_OUT_EVERY = 32
MOST_STEPS = 4
"""So many tokens follow each place at which the mesh starts."""


@dataclass(frozen=True)
class Examples:
    transcript: Transcript
    reduction: Singles
    """From a hidden state to its components, which are then normalised."""
    states: Singles
    embedding_reduction: Singles
    embedding_centre: Singles
    entered: Singles
    """What the model's entry makes of each token that occurs."""
    embeddings: Singles
    """The components of those."""
    tokens: NDArray[np.intp]
    """For each place, its token's row in `embeddings`."""
    short_list: NDArray[np.uint32]
    candidates: NDArray[np.intp]
    """For each place, the likeliest next tokens, by their places in the list or just past it."""
    chances: Singles

    @classmethod
    def of(cls, model: Model, transcript: Transcript, shape: Shape, seed: int) -> Self:
        flat: list[Array] = [a.reshape(-1, *a.shape[2:]) for a in transcript]
        ids, hidden, likeliest, gaps = flat
        sample = np.random.default_rng(seed).permutation(len(ids))[:SAMPLED_TOKENS]
        reduction = _components(hidden[sample].astype(np.float32), shape.components)
        states = np.concatenate(
            [
                normed(BlockArrays(), rows.astype(np.float32) @ reduction.T, shape.components)
                for rows in np.array_split(hidden, len(hidden) // 4096 + 1)
            ]
        )

        seen, tokens = np.unique(ids, return_inverse=True)
        literal = LiteralModel(model.file, model.context, model.engine.new_cache)
        entered = np.stack([literal.entered(token) for token in seen.tolist()])
        centre = entered[tokens[sample]].mean(axis=0)
        of_embedding = _components(entered[tokens[sample]] - centre, shape.components)
        embeddings = (entered - centre) @ of_embedding.T

        chances = np.exp(gaps.astype(np.float32) / -TEMPERATURE)
        chances /= chances.sum(axis=1, keepdims=True)
        totals = np.bincount(likeliest.ravel(), np.sqrt(chances).ravel(), model.vocabulary)
        short_list = np.sort(np.argsort(-totals)[: shape.tokens]).astype(np.uint32)
        places = np.full(model.vocabulary, len(short_list))
        places[short_list] = range(len(short_list))
        inputs = reduction, states, of_embedding, centre, entered, embeddings, tokens
        return cls(transcript, *inputs, short_list, places[likeliest], chances)

    def starts(self, held_out: bool) -> Places:
        """A row's first state is left out, since at the start of a text it is often massive."""
        rows, length = self.transcript.tokens.shape
        chosen = np.flatnonzero((np.arange(rows) % HELD_OUT_EVERY == 0) == held_out)
        return np.ravel(np.add.outer(chosen * length, np.arange(1, length - MOST_STEPS)))

    def token_inputs(self, places: Places) -> Singles:
        """The components of the tokens at these places, and the first third of those before."""
        before = self.embeddings[self.tokens[places - 1], : self.embeddings.shape[1] // 3]
        return np.concatenate([before, self.embeddings[self.tokens[places]]], axis=1)

    def hidden(self, places: Places) -> Singles:
        hidden = self.transcript.hidden
        return hidden.reshape(-1, hidden.shape[2])[places].astype(np.float32)

    @property
    def frequencies(self) -> Array:
        """Of each token in the short list, and of all the others together."""
        totals = np.bincount(
            self.candidates.ravel(), self.chances.ravel(), len(self.short_list) + 1
        )
        return (totals + 0.01) / len(self.chances)


def _components(rows: Singles, count: int) -> Singles:
    """Rows that read the main directions of the standardised channels, at a mean square of 1.

    Nothing is centred, so that the size of an input does not change the direction of its result.
    """
    spreads = floored(rows.std(axis=0).astype(float)).astype(np.float32)
    rows = rows / spreads
    variances, vectors = principal((rows.T @ rows / len(rows)).astype(float))
    variances = np.maximum(variances[:count], 1e-4 * variances.mean() + 1e-30)
    # The first direction is mostly the mean, which must not drown the others.
    sizes = np.minimum(variances, variances[min(3, count - 1)]) ** (0.5 - WHITENING)
    gains = sizes / np.sqrt(variances * np.mean(sizes**2))
    return np.asarray((vectors[:, :count] * gains).T / spreads, np.float32)
