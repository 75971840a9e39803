"""Finds each row's sensitivity: what an error in that row of a matrix would cost in output KL.

Near the floating model, KL is half the squared error under the Fisher information. That is the
second moment of the gradients of one random probe of the logits, which one backward pass gives for
every matrix. For a matrix, it is taken as the Hessian of its inputs times that of its outputs.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...runtime.heap import reusing_memory
from ..disk_cache import Arrays, DiskCache
from ..graph.block_gradients import BlockGradients, OnExpert, Taped
from ..graph.calibrating import CalibratingArrays
from ..graph.ops import Array, Singles
from ..graph.products import bands, cached_bands, gram, product
from ..mesh.fisher import by_saliency, fisher_probe
from ..model import decoder
from ..model.architecture import EXPERT_MAPS, ROUTER, Attention, Parts
from ..model.native import Ids, NativeModel
from ..model.plan import EMBEDDING, HEAD, LIKE_ANY_TOKEN, Map, Weighting
from ..model.quantiser import head_inputs, weights_of
from ..quantise.affine import Calibration
from ..quantise.cholesky import inverse
from ..quantise.gptq import column_factor, ldl
from ..quantise.hadamard import Rotation
from ..quantise.hessian import (
    FirstToken,
    RotatedInputs,
    column_norms,
    column_parts,
    damped,
    damping,
)
from ..quantise.outliers import evened, ordinary_tokens, squared_norms

LOGITS_AT_ONCE = 1 << 25
LEAST_FIRST_WEIGHT = 3.0
MOST_WEIGHT = 1e4
"""No token counts for more than so many others. A norm gives a row of zeros a vast gradient."""
UNSEEN_SHARE = 0.1
"""This share of the vocabulary's cost is spread evenly, for the tokens that the text lacks."""
UNSEEN_EXPERT = 0.25
"""Other text uses other experts, so each also has this share of the median one's cost."""
TOKENS_A_ROW = 4
"""With so many tokens for each row of a matrix, half of a correlation between rows is believed."""
MOST_JOINT_ROWS = 8192
MOST_INVERTED_ROWS = 2048
"""What YAQA gains is judged among so many rows at a time."""
SMOOTHING = 0.75
"""The bits are not yet known, so this is the quantiser's value for the usual ones."""


class RowSensitivities:
    @reusing_memory()
    def __init__(self, native: NativeModel, ids: Ids, tokens: int, cache: DiskCache) -> None:
        """They are measured on the passages `ids`, for a quantiser that will see `tokens`."""
        self._native, self.ids, self._tokens = native, ids, tokens
        self.cache = cache = cache.made_from(ids, tokens)
        blocks = range(native.depth)
        cache.fold("Running forward", blocks, self._enter, self._forward)
        first = cache.fold("Running backward", blocks[::-1], self._head, self._back)
        cache.once("vocabulary", lambda: self._vocabulary(first["gradient"]))

    def costs(self, which: Map) -> Singles:
        """For each row, the KL if rounding added as much variance to its weights as they have."""
        return np.asarray(self.cache[f"{which} costs"]["costs"])

    def weighting(self, which: Map) -> Weighting:
        found = self.cache[f"{which} weighting"]
        return Weighting(FirstToken(found["weight"], found["own_bias"]), found.get("hessian"))

    def calibration(self, which: Map) -> Calibration:
        hessian = self.cache[f"{which} inputs"]["hessian"]
        factors = [*map(column_factor, self._in_parts(hessian))]
        return Calibration(Rotation(**self.cache[f"{which} rotation"]), factors)

    def _in_parts(self, hessian: Array) -> list[Array]:
        return [hessian[part, part] for part in column_parts(len(hessian), self.ids.size)]

    def input(self, index: int) -> Singles:
        """A block's input. After the last block, it is that one's output."""
        return np.asarray(self.cache[f"input {index}"]["x"])

    def gradient(self, index: int) -> Singles:
        """The probe's gradient at a block's output."""
        return np.asarray(self.cache[f"gradient {index}"]["gradient"])

    def block(self, index: int) -> Arrays:
        """`neurons` lists the MLP's, most useful first. `dropped[n]` is the KL of keeping only n.
        `unattended` is the KL of replacing the block's attention by its mean."""
        return self.cache[f"halves {index}"]

    def neurons(self, index: int, count: int) -> Array:
        return np.sort(self.block(index)["neurons"][:count])

    def taped(
        self, index: int, parts: Parts | None = None, on_expert: OnExpert = lambda *_: None
    ) -> tuple[BlockGradients, Singles]:
        """A block's values with their gradients, and the gradient that it adds to its input's."""
        native, ops, x = self._native, BlockGradients(on_expert), Taped(self.input(index))
        update = decoder.block(ops, native.architecture, index, parts or native.block(index), x)
        ops.flow_back(update, self.gradient(index))
        return ops, np.asarray(x.gradient)

    def _enter(self) -> Arrays:
        self.cache["input 0"] = {"x": self._native.enter(self.ids)}
        return {}

    def _forward(self, index: int, _: Arrays) -> Arrays:
        native = self._native
        y = native.apply(index, self.input(index), CalibratingArrays(), native.block(index))
        self.cache[f"input {index + 1}"] = {"x": y}
        return {}

    def _head(self) -> Arrays:
        """The gradient of a random probe of the logits, at the last block's output."""
        native, ops, x = self._native, BlockGradients(), Taped(self.input(self._native.depth))
        seen = decoder.head_input(ops, native.architecture, native.outer, x)
        rows, random = seen.value.reshape(self.ids.size, -1), np.random.default_rng(0)
        gradients, doubts = np.zeros_like(rows), np.empty(len(rows), np.float32)
        masses = np.zeros(native.architecture.vocabulary)
        together, limit = max(LOGITS_AT_ONCE // len(masses), 256), native.architecture.logit_limit
        for some in (slice(at, at + together) for at in range(0, len(rows), together)):
            probes = native.logits_from(rows[some], rough=True)
            for at, logits in enumerate(probes, some.start):
                slopes = 1 - (logits / limit) ** 2 if limit else 1
                logits[:], variances = fisher_probe(logits, random)
                logits *= slopes
                variances *= slopes**2
                doubts[at] = variances.sum()
                masses += variances
            for part in native.slices:
                gradients[some] += product(probes[:, part], native.head(part), rough=True)
        self.cache["logits"] = {"seen": seen.value, "doubts": doubts, "masses": masses}
        ops.flow_back(seen, gradients.reshape(seen.value.shape))
        return {"gradient": np.asarray(x.gradient)}

    def _back(self, index: int, state: Arrays) -> Arrays:
        self.cache[f"gradient {index}"] = {"gradient": state["gradient"]}
        parts = self._native.block(index)
        of_experts = np.zeros((len(EXPERT_MAPS), len(self._native.experts(index))), np.float32)
        ops, added = self.taped(index, parts, partial(self._expert, of_experts))
        maps = {name: (x.value, np.asarray(y.gradient)) for name, (x, y) in ops.affines.items()}
        attended, hidden = ops.affines["out"][1], ops.affines.get("down", [None])[0]
        halves = {"unattended": kl_of(np.asarray(attended.gradient), less_means(attended.value))}
        del ops, attended  # The maps' outputs are wide, and are needed no more.
        if maps.pop(ROUTER, None):
            for name, costs in zip(EXPERT_MAPS, of_experts, strict=True):
                costs += UNSEEN_EXPERT * np.median(costs[costs >= costs.max() * 1e-12])
                self.cache[f"{Map(name, index)} costs"] = {"costs": costs}
        elif hidden:
            halves |= _by_use(np.asarray(hidden.gradient), less_means(hidden.value))
        del hidden
        for name in reversed(list(maps)):
            self._affine(Map(name, index), parts[name].weight, *maps.pop(name))
        self.cache[f"halves {index}"] = halves
        return {"gradient": state["gradient"] + added}

    def _expert(self, costs: Singles, number: int, parts: Parts, ops: BlockGradients) -> None:
        """An expert's cost is summed over its own tokens, and so grows with its use."""
        for own, name in zip(costs, EXPERT_MAPS, strict=True):
            (x, y), weight = ops.affines[name], parts[name].weight
            norms = column_norms(weight, unit_rows=True)
            inputs = RotatedInputs.of(x.value, norms, LIKE_ANY_TOKEN.first, SMOOTHING)
            effects = inputs.sizes @ np.square(np.asarray(y.gradient)[0]) / self.ids.size
            own[number] = effects @ inputs.rotation.mean_squares(weight) / 2

    def _affine(self, which: Map, weight: Singles, x: Singles, gradients: Singles) -> None:
        inputs = RotatedInputs.of(x, column_norms(weight, unit_rows=True), FirstToken(), SMOOTHING)
        ordinary, pulls = inputs.ordinary, squared_norms(gradients).ravel()
        first_weight = float(pulls[inputs.firsts].mean()) / float(pulls[ordinary].mean())
        first_weight = min(max(first_weight, LEAST_FIRST_WEIGHT), MOST_WEIGHT)
        inputs = replace(inputs, first=FirstToken(first_weight))
        left = _left_by_gptq(inputs.hessians(self._tokens))

        rows = gradients.reshape(len(ordinary), -1)[ordinary]
        rows *= np.sqrt(inputs.sizes[ordinary])[:, None]
        effects, hessian = np.einsum("tr,tr->r", rows, rows) / len(rows), None
        if has_output_hessian(which, len(weight)):
            own = self._native.architecture.attention[which.block or 0]
            together = own.head_width if which.name == "qkv" and isinstance(own, Attention) else 1
            hessian, shares = _output_hessian(evened(rows), together)
            effects *= shares
        variances = inputs.rotation.mean_squares(weight)
        self.cache[f"{which} costs"] = {"costs": effects * variances * (left / 2)}
        first = FirstToken(first_weight, inputs.first_mean is not None)
        self.cache[f"{which} weighting"] = first._asdict() | {"hessian": hessian}

    def _vocabulary(self, gradient: Singles) -> Arrays:
        """A row of the head counts by how often its token is in doubt, and one of the embedding by
        how often it is read. A tied row counts for both."""
        native, logits = self._native, self.cache["logits"]
        head = head_inputs(native, logits["seen"])
        masses = (logits["masses"] + 1e-30) / (logits["masses"] + 1e-30).sum()
        as_head = head.rows * np.sqrt(logits["doubts"])[:, None], masses

        table = (
            head.rotation if native.tied else Rotation.of_signs(native.architecture.embedding_width)
        )
        gains = (table.gains * native.architecture.embedding_scale).astype(np.float32)
        pulls = table.hadamard(gradient.reshape(self.ids.size, -1)[:, : len(gains)] * gains)
        sizes = squared_norms(pulls)
        pulls *= np.sqrt(np.minimum(MOST_WEIGHT * np.median(sizes) / sizes, 1))[:, None]
        read = np.bincount(self.ids.ravel(), squared_norms(pulls), len(masses))
        as_table = evened(pulls), (read / read.sum() + masses) / 2
        if native.tied:
            self._table(HEAD, head.rotation, as_head, as_table)
        else:
            self._table(HEAD, head.rotation, as_head)
            self._table(EMBEDDING, table, as_table)
        return {}

    def _table(self, which: Map, rotation: Rotation, *uses: tuple[Singles, Array]) -> None:
        """Each use has the vectors that the matrix's errors are multiplied by, and each row's
        share of those products."""
        rows = np.vstack([own for own, _ in uses])
        hessian = damped(gram(rows), damping(rows.shape[1], self.ids.size))
        left = _left_by_gptq(self._in_parts(hessian))
        effects = sum(squared_norms(own).mean() * shares for own, shares in uses)
        effects = (1 - UNSEEN_SHARE) * effects + UNSEEN_SHARE * np.mean(effects)
        variances = [rotation.mean_squares(own) for own in weights_of(self._native, which)]
        self.cache[f"{which} costs"] = {"costs": effects * np.concatenate(variances) * (left / 2)}
        self.cache[f"{which} inputs"] = {"hessian": hessian}
        self.cache[f"{which} rotation"] = vars(rotation)


def has_output_hessian(which: Map, rows: int) -> bool:
    """Whether a map is rounded by YAQA. An MLP's neurons are too little correlated to gain."""
    return (
        which.block is not None
        and which.name not in ("up", *EXPERT_MAPS)
        and rows <= MOST_JOINT_ROWS
    )


def kl_of(gradient: Singles, error: Singles) -> float:
    """What an error in some values would cost. Both are [passages, tokens, channels]."""
    return float(np.mean(np.einsum("ptc,ptc->pt", gradient, error) ** 2, dtype=np.float64)) / 2


def less_means(values: Singles) -> Singles:
    """What a bias for the first token, and another for the rest, would leave of them."""
    ordinary = ordinary_tokens(values)
    shares = (ordinary / ordinary.sum()).astype(values.dtype)
    left = values - shares @ values.reshape(len(ordinary), -1)
    left[:, 0] = values[:, 0] - values[:, 0].mean(axis=0)
    return np.asarray(left)


def _by_use(gradient: Singles, hidden: Singles) -> Arrays:
    """Rank neurons. One that seldom fires may seem idle by chance, so its size counts too."""
    gradient, hidden = (own.reshape(-1, own.shape[2]) for own in (gradient, hidden))
    pieces, effects = list(cached_bands(hidden)), gradient * hidden
    if_independent = squared_norms(gradient.T) * (squared_norms(hidden.T) / len(hidden))
    neurons = by_saliency(squared_norms(effects.T) + if_independent)
    together = (np.cumsum(effects[own].take(neurons[::-1], axis=1), axis=1) for own in pieces)
    dropped = np.asarray(sum(squared_norms(own.T) for own in together)) / (2 * len(hidden))
    return {"neurons": neurons, "dropped": dropped[::-1]}


def _left_by_gptq(hessians: Sequence[Array]) -> float:
    """The share of the cost of rounding that later columns cannot make up for."""
    return sum(ldl(own)[1] for own in hessians) / sum(float(own.trace()) for own in hessians)


def _output_hessian(gradients: Singles, together: int) -> tuple[Array, Array]:
    """The gradients' second hessian, and the share of each row's cost that YAQA leaves.

    Rows are far more alike within a run of `together` than across runs, and are believed more.
    """
    hessian = gram(gradients, rough=True)
    across, within = (
        len(gradients) / (len(gradients) + TOKENS_A_ROW * n) for n in (len(hessian), together)
    )
    own = hessian.diagonal() + np.float32(1e-30)
    hessian *= np.float32(across)
    for run in bands(len(own), together) if together > 1 else ():
        hessian[run, run] *= np.float32(within / across)
    hessian[np.diag_indices_from(hessian)] = own
    roots, undone = np.sqrt(own), []
    for part in bands(len(own), max(MOST_INVERTED_ROWS // together, 1) * together):
        correlations = hessian[part, part] / roots[part] / roots[part, None]
        correlations[np.diag_indices_from(correlations)] += 1 / 8
        undone.append(inverse(correlations).diagonal())
    return hessian, (9 / 8 * np.hstack(undone)) ** -0.5
