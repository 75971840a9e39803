"""Finds what an error in each row of each matrix would cost in output KL.

Near the native model, KL is half the squared error under the Fisher information. That is the
second moment of the gradients of one random probe of the logits, which one backward pass gives for
every matrix. For a matrix, it is taken as its inputs' moments times those of its gradients.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..graph.block_arrays import BlockArrays
from ..graph.block_gradients import BlockGradients, Taped
from ..graph.ops import Array
from ..model import decoder
from ..model.building import EMBEDDING, HEAD, TIED_GAINS, Map, table_rotation, weights_of
from ..model.native import Ids, NativeModel
from ..precision.feedback import column_parts, factored
from ..precision.rotation import Rotation, Singles, ordinary_tokens, rotation_for
from .keeping import Arrays, Kept
from .operands import Operands, damping, energies, steadied

LOGITS_AT_ONCE = 1 << 25
LEAST_FIRST_WEIGHT = 3.0
MOST_WEIGHT = 1e4
"""No token counts for more than so many others. A norm gives a row of zeros a vast gradient."""
UNSEEN_SHARE = 0.1
"""Of the vocabulary's cost, this much is spread evenly, for the tokens that the text lacks."""
TOKENS_A_ROW = 4
"""With this many for each row of a matrix, half of the correlation of two rows is believed."""
MOST_JOINT_ROWS = 8192
OPERAND_SHARE = 0.75
"""Of each channel's unevenness. Weights have fewer bits, and their feedback makes use of it."""


@dataclass(frozen=True)
class Surveyed:
    """One affine map."""

    rotation: Rotation
    costs: Singles
    """For each row, the KL if rounding added as much variance to its weights as they have."""
    spread: Singles | None = None
    first_weight: float = 1.0
    first_apart: bool = False
    """Whether first tokens have a bias of their own."""
    outputs: Singles | None = None
    """The second moments of the rows' gradients, where they are correlated enough to use."""
    inputs: Singles | None = None
    """Of the vocabulary's matrices, which are rounded before all else, those of the columns."""

    def meeting(self, seen: Singles, weight: Singles) -> "Surveyed":
        """For a map with the same outputs as this one, but other inputs."""
        rotation, _, spread = _rotated(seen, ordinary_tokens(seen), weight)
        return replace(self, rotation=rotation, spread=spread)

    def stored(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "rotation"} | vars(
            self.rotation
        )

    @classmethod
    def read(cls, stored: Arrays) -> "Surveyed":
        own: dict[str, Any] = {key: a if a.ndim else a.item() for key, a in stored.items()}
        rotation = Rotation(*(own.pop(key, None) for key in ("centre", "gains", "escape", "first")))
        return cls(rotation, **own)


class Survey:
    def __init__(self, native: NativeModel, ids: Ids, tokens: int, kept: Kept) -> None:
        """It is made on the passages `ids`, for a rounding that will see so many `tokens`."""
        self._native, self.ids, self._tokens = native, ids, tokens
        self.kept = kept = kept.made_from(ids, tokens)
        blocks = range(native.depth)
        last = kept.in_turn("Reading", blocks, lambda: {"x": native.enter(ids)}, self._forward)
        first = kept.in_turn("Surveying", blocks[::-1], lambda: self._head(last["x"]), self._back)
        kept.once("vocabulary", lambda: self._vocabulary(first["gradient"]))

    def __getitem__(self, which: Map) -> Surveyed:
        return Surveyed.read(self.kept[which])

    def input(self, index: int) -> Singles:
        """Of a block. After the last block, it is what that one gives."""
        return np.asarray(
            self.kept[f"input {index}" if index < self._native.depth else "Reading"]["x"]
        )

    def gradient(self, index: int) -> Singles:
        """Of a block's output."""
        return np.asarray(self.kept[f"gradient {index}"]["gradient"])

    def block(self, index: int) -> Arrays:
        """Its `neurons`, from the most useful; the KL of all those from each on being `dropped`;
        and the KL of leaving it `unattended`, with the mean in the place of its attention."""
        return self.kept[f"halves {index}"]

    def neurons(self, index: int, count: int) -> Array:
        return np.sort(self.block(index)["neurons"][:count])

    def taped(self, index: int) -> tuple[BlockGradients, Singles]:
        """A block's values with their gradients, and the gradient that it adds to its input's."""
        native, ops, x = self._native, BlockGradients(), Taped(self.input(index))
        update = decoder.block(ops, native.architecture, index, native.block(index), x)
        ops.flow_back(update, self.gradient(index))
        return ops, np.asarray(x.gradient)

    def _forward(self, index: int, state: Arrays) -> Arrays:
        self.kept[f"input {index}"] = {"x": (x := state["x"])}
        return {"x": self._native.apply(index, x, BlockArrays(), self._native.block(index))}

    def _head(self, residual: Singles) -> Arrays:
        native, ops, x = self._native, BlockGradients(), Taped(residual)
        seen = decoder.normed(ops, native.architecture, native.outer["norm"], x)
        rows, random = seen.value.reshape(self.ids.size, -1), np.random.default_rng(0)
        gradients, doubts = np.zeros_like(rows), np.empty(len(rows), np.float32)
        masses = np.zeros(native.architecture.vocabulary)
        together = max(LOGITS_AT_ONCE // len(masses), 256)
        for some in (slice(at, at + together) for at in range(0, len(rows), together)):
            probes = native.logits_from(rows[some])
            for at, logits in enumerate(probes, some.start):
                logits[:], variances = _probe(logits, random)
                doubts[at] = variances.sum()
                masses += variances
            for part in native.slices:
                gradients[some] += probes[:, part] @ native.head(part)
        self.kept["logits"] = {"seen": seen.value, "doubts": doubts, "masses": masses}
        ops.flow_back(seen, gradients.reshape(residual.shape))
        return {"gradient": np.asarray(x.gradient)}

    def _back(self, index: int, state: Arrays) -> Arrays:
        self.kept[f"gradient {index}"] = {"gradient": state["gradient"]}
        (ops, added), parts = self.taped(index), self._native.block(index)
        for name, (seen, made) in ops.affines.items():
            surveyed = self._affine(name, parts[name].weight, seen.value, np.asarray(made.gradient))
            self.kept[Map(name, index)] = surveyed.stored()
        attended, hidden = ops.affines["out"][1], ops.affines["down"][0]
        unattended = kl_of(np.asarray(attended.gradient), less_means(attended.value))
        neurons = _by_use(np.asarray(hidden.gradient), less_means(hidden.value))
        self.kept[f"halves {index}"] = {"unattended": unattended, **neurons}
        return {"gradient": state["gradient"] + added}

    def _affine(self, name: str, weight: Singles, seen: Singles, gradients: Singles) -> Surveyed:
        ordinary, length = ordinary_tokens(seen), seen.shape[1]
        rotation, rotated, spread = _rotated(seen, ordinary, weight)
        pulls, operand = energies(gradients).ravel(), energies(rotated)
        first_weight = float(pulls[::length].mean()) / float(pulls[ordinary].mean())
        first_weight = min(max(first_weight, LEAST_FIRST_WEIGHT), MOST_WEIGHT)
        first = rotated[::length].mean(axis=0)
        apart = bool(first_weight * float(first @ first) > length * operand[ordinary].mean())

        operands = Operands(rotated, length, ordinary, first_weight, apart)
        left = _left_by_feedback(operands.moments(rotation, spread, self._tokens))

        rows = gradients.reshape(len(ordinary), -1)[ordinary] * np.sqrt(operand[ordinary])[:, None]
        effects, outputs = np.einsum("tr,tr->r", rows, rows) / len(rows), None
        if name != "up" and len(weight) <= MOST_JOINT_ROWS:  # Gating leaves neurons uncorrelated.
            together = self._native.architecture.head_width if name == "qkv" else 1
            outputs, shares = _correlated(steadied(rows), together)
            effects *= shares
        costs = effects * np.mean(rotation.weights(weight) ** 2, axis=1) * (left / 2)
        return Surveyed(rotation, costs, spread, first_weight, apart, outputs)

    def _vocabulary(self, gradient: Singles) -> Arrays:
        """A row of the head counts by how often its token is in doubt, and one of the embedding by
        how often it is read. A tied row counts for both."""
        native, logits = self._native, self.kept["logits"]
        squares = sum(np.einsum("rc,rc->c", w, w) for w in weights_of(native, HEAD))
        seen, limit = logits["seen"], TIED_GAINS if native.tied else np.inf
        columns = np.sqrt(np.asarray(squares, np.float64))
        rotation, rotated = rotation_for(seen, ordinary_tokens(seen), columns, limit)
        masses = (logits["masses"] + 1e-30) / (logits["masses"] + 1e-30).sum()
        as_head = rotated * np.sqrt(logits["doubts"])[:, None], masses

        table = rotation if native.tied else table_rotation(native)
        gains = (table.gains * native.architecture.embedding_scale).astype(np.float32)
        pulls = table.mixed(gradient.reshape(self.ids.size, -1) * gains)
        sizes = energies(pulls)
        pulls *= np.sqrt(np.minimum(MOST_WEIGHT * np.median(sizes) / sizes, 1))[:, None]
        read = np.bincount(self.ids.ravel(), energies(pulls), len(masses))
        as_table = steadied(pulls), (read / read.sum() + masses) / 2
        if native.tied:
            self._keep(HEAD, rotation, as_head, as_table)
        else:
            self._keep(HEAD, rotation, as_head)
            self._keep(EMBEDDING, table, as_table)
        return {}

    def _keep(self, which: Map, rotation: Rotation, *uses: tuple[Singles, Array]) -> None:
        """Each use has the rows that meet the errors, and each token's share of them."""
        rows = np.vstack([own for own, _ in uses])
        inputs = rows.T @ rows
        added = damping(len(inputs), self.ids.size) * inputs.diagonal().mean()
        inputs[np.diag_indices_from(inputs)] += added + 1e-20
        left = _left_by_feedback([inputs[part, part] for part in column_parts(len(inputs))])
        effects = sum(energies(own).mean() * shares for own, shares in uses)
        effects = (1 - UNSEEN_SHARE) * effects + UNSEEN_SHARE * np.mean(effects)
        variances = [
            np.mean(rotation.weights(w) ** 2, axis=1) for w in weights_of(self._native, which)
        ]
        costs = effects * np.concatenate(variances) * (left / 2)
        self.kept[which] = Surveyed(rotation, costs, inputs=inputs).stored()


def kl_of(gradient: Singles, error: Singles) -> float:
    """What an error in some values would cost. Both are [passages, tokens, channels]."""
    return float(np.mean(np.einsum("ptc,ptc->pt", gradient, error) ** 2, dtype=np.float64)) / 2


def less_means(values: Singles) -> Singles:
    """What a bias for the first token, and another for the rest, would leave of them."""
    ordinary = ordinary_tokens(values)
    left = values - values.reshape(len(ordinary), -1)[ordinary].mean(axis=0)
    left[:, 0] = values[:, 0] - values[:, 0].mean(axis=0)
    return np.asarray(left)


def _by_use(gradient: Singles, hidden: Singles) -> Arrays:
    """A neuron that seldom fires may seem idle by chance, so its size counts too."""
    gradient, hidden = (own.reshape(-1, own.shape[2]) for own in (gradient, hidden))
    effects = gradient * hidden
    uses = energies(effects.T) + energies(gradient.T) * (energies(hidden.T) / len(hidden))
    neurons = np.argsort(uses, kind="stable")
    together = np.cumsum(effects.take(neurons, axis=1), axis=1)
    return {"neurons": neurons[::-1], "dropped": energies(together.T)[::-1] / (2 * len(hidden))}


def _rotated(seen: Singles, ordinary: Array, weight: Singles) -> tuple[Rotation, Singles, Singles]:
    """A map's rotation, its operands, and the spread of each channel of its input."""
    sizes = np.sqrt(np.einsum("rc,r->c", weight**2, 1 / energies(weight)), dtype=np.float64)
    rotation, rotated = rotation_for(seen, ordinary, sizes, operand_share=OPERAND_SHARE)
    return rotation, rotated, seen.reshape(len(ordinary), -1)[ordinary].std(axis=0)


def _left_by_feedback(moments: list[Singles]) -> float:
    """The share of the cost of rounding that later columns cannot make up for."""
    return sum(factored(own)[1] for own in moments) / sum(float(own.trace()) for own in moments)


def _probe(logits: Singles, random: np.random.Generator) -> tuple[Array, Array]:
    """A random gradient of one token's logits, whose covariance is the Fisher information of their
    distribution; and that information's diagonal."""
    roots = np.exp(np.maximum((logits - logits.max()) / 2, -20))
    roots /= np.sqrt(roots @ roots)
    bits = np.unpackbits(
        np.frombuffer(random.bytes(len(roots) // 8 + 1), np.uint8), count=len(roots)
    )
    signed, shares = roots * (2 * bits.astype(np.float32) - 1), roots * roots
    return signed - shares * signed.sum(), np.maximum(shares * (1 - shares), 0)


def _correlated(gradients: Singles, together: int) -> tuple[Array, Array]:
    """Their second moments, and the share of each row's cost that the others cannot make up for.

    Rows are far more alike within a run of `together` than across runs, and are believed more.
    """
    moments, runs = gradients.T @ gradients, np.arange(gradients.shape[1]) // together
    across, within = (
        len(gradients) / (len(gradients) + TOKENS_A_ROW * n) for n in (len(runs), together)
    )
    own = moments.diagonal() + np.float32(1e-30)
    moments *= np.where(runs[:, None] == runs, np.float32(within), np.float32(across))
    moments[np.diag_indices_from(moments)] = own
    roots = np.sqrt(own)
    correlations = moments / roots / roots[:, None] + np.eye(len(own), dtype=np.float32) / 8
    return moments, (9 / 8 * np.linalg.inv(correlations).diagonal()) ** -0.5
